"""Reading gin files, from the working folder or else from those that ship in the package."""

import contextlib
import inspect
import logging
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import gin

from ctx_tf.errors import UserError, own_message
from ctx_tf.files import PathLike, local_path
from ctx_tf.settings import check_setting


def shipped_folder() -> Path:
    """The `gin` folder: inside an installed package, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "gin_files" if (package / "gin_files").is_dir() else package.parent / "gin"


def shipped_files() -> list[str]:
    """Every shipped gin file, by the name that `--gin_file` takes."""
    folder = shipped_folder()
    return sorted(f"gin/{path.relative_to(folder).as_posix()}" for path in folder.rglob("*.gin"))


@contextlib.contextmanager
def gin_config(files: Sequence[PathLike] = (), bindings: Sequence[str] = ()) -> Iterator[None]:
    """Puts a checked config in force, then brings back the host program's own.

    Later files override earlier ones, and the bindings come last.
    """
    states = gin.config._CONFIG, gin.config._OPERATIVE_CONFIG
    hosts = [dict(state) for state in states]
    with gin.unlock_config():
        try:
            for state in states:
                state.clear()
            _parse(files, bindings)
            _check()
            yield
        except UserError as error:
            if own_message(error) == str(error):
                raise
            raise UserError(own_message(error)) from error.__cause__
        finally:
            for state, host in zip(states, hosts, strict=True):
                state.clear()
                state.update(host)


def is_bound(target: str, parameter: str) -> bool:
    return parameter in gin.get_bindings(target, resolve_references=False)


def _locate(name: PathLike) -> Path:
    path = local_path(name)
    shipped = shipped_folder() / path.as_posix().removeprefix("gin/")
    return path if path.is_file() else shipped


def _open(name: PathLike) -> TextIO:
    return _locate(name).open(encoding="utf-8-sig")


def _parse(files: Sequence[PathLike], bindings: Sequence[str]) -> None:
    for name in files:
        if not _locate(name).is_file():
            shipped = ", ".join(shipped_files())
            raise UserError(f"There is no gin file {name}. These ship with ctx_tf: {shipped}.")

    def is_not_gins(record: logging.LogRecord) -> bool:
        """gin takes an included file's folder for a Python package, and logs that it is none."""
        return record.pathname != gin.resource_reader.__file__

    gin.config.register_file_reader(_open, lambda name: _locate(name).is_file())
    logging.getLogger().addFilter(is_not_gins)
    try:
        for name in files:
            with _open(name) as file:
                gin.parse_config(file)
        gin.parse_config(list(bindings))
    except (ValueError, SyntaxError, OSError, ImportError, tokenize.TokenError) as error:
        raise UserError(f"Cannot read the gin config: {error}") from error
    finally:
        gin.config._FILE_READERS.pop()
        logging.getLogger().removeFilter(is_not_gins)


def _check() -> None:
    config = gin.config._CONFIG
    scopes = {"", *(scope for (scope, _), settings in config.items() if "name" in settings)}
    scopes |= {s for reference in gin.config.iterate_references(config) for s in reference.scopes}
    for (scope, selector), settings in config.items():
        if selector == "gin.macro":
            continue
        # gin accepts any scope, so a misspelt stage name would silently do nothing.
        if len(scopes) > 1 and not scopes.issuperset(scope.split("/")):
            raise UserError(f"The gin config has bindings for {scope}/, but no such stage.")
        target = gin.config._REGISTRY[selector].wrapped
        for name, value in settings.items():
            key = f"{scope}/{selector.rpartition('.')[2]}.{name}".removeprefix("/")
            with contextlib.suppress(_UnknownValueError):
                check_setting(key, target, _stand_in(value))


class _UnknownValueError(Exception):
    """The value is known only once a function has run."""


def _stand_in(value: Any) -> Any:
    """A value of the type that a binding will have, without building anything."""
    if isinstance(value, list | tuple):
        return tuple(map(_stand_in, value))
    if not isinstance(value, gin.config.ConfigurableReference):
        return value
    if value.selector == "gin.macro":
        macro = gin.config._CONFIG.get(("/".join(value.scopes), "gin.macro"))
        if macro is None:
            raise UserError(f"The gin config uses {value!r}, and does not set it.")
        return _stand_in(macro["value"])
    target = value.configurable.wrapped
    if value.evaluate and not inspect.isclass(target):
        raise _UnknownValueError
    return object.__new__(target) if value.evaluate else target
