"""Reading gin files, from the working folder or else from those that ship in the package."""

import importlib
import logging
import re
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import gin

import ctx_tf
from ctx_tf.errors import UserError

_CONFIGURABLE_MODULES = (
    "ctx_tf.data.synthetic.scenes",
    "ctx_tf.training.person_objectives",
    "ctx_tf.training.rescoring",
    "ctx_tf.training.trainer",
)


def shipped_folder() -> Path:
    """The `gin` folder: inside an installed package, and beside it in a checkout."""
    package = Path(ctx_tf.__file__).parent
    return package / "gin_files" if (package / "gin_files").is_dir() else package.parent / "gin"


def shipped_files() -> list[str]:
    """Every shipped gin file, by the name that `--gin_file` takes."""
    folder = shipped_folder()
    return sorted(f"gin/{path.relative_to(folder).as_posix()}" for path in folder.rglob("*.gin"))


def _locate(name: str) -> Path:
    path = Path(name)
    return (
        path if path.is_file() else shipped_folder() / name.removeprefix("./").removeprefix("gin/")
    )


def _open(name: str) -> TextIO:
    return _locate(name).open(encoding="utf-8-sig")


gin.config.register_file_reader(_open, lambda name: _locate(name).is_file())
# gin first takes an included file's folder for a Python package, and logs an error if it is none.
logging.getLogger().addFilter(lambda record: record.pathname != gin.resource_reader.__file__)


def parse_config(files: Sequence[str], bindings: Sequence[str] = ()) -> None:
    """Replaces the gin config. Later files override earlier ones, and the bindings come last."""
    for module in _CONFIGURABLE_MODULES:
        importlib.import_module(module)
    gin.clear_config()
    for name in files:
        if not _locate(name).is_file():
            shipped = ", ".join(shipped_files())
            raise UserError(f"There is no gin file {name}. These ship with ctx_tf: {shipped}.")
    try:
        for name in files:
            with _open(name) as file:
                gin.parse_config(file)
        gin.parse_config(list(bindings))
    except (ValueError, SyntaxError, OSError, tokenize.TokenError) as error:
        raise UserError(f"Cannot read the gin config: {error}") from error
    text = gin.config_str(max_line_length=10**6)
    if not re.search(r"^train\.detector = ", text, re.MULTILINE):
        raise UserError(
            "The config has no detector. An overlay goes after a file such as gin/lsc.gin."
        )
    # gin accepts any scope, so a misspelt stage name would silently do nothing.
    scopes = set(re.findall(r"^(\w+)/[\w./]+ = ", text, re.MULTILINE))
    if unused := sorted(scopes - set(re.findall(r"@(\w+)/", text)) - _named_stages(text)):
        raise UserError(f"The gin config has bindings for {unused[0]}/, but no such stage.")


def _named_stages(text: str) -> set[str]:
    """Stages that are defined, whether or not `train.stages` lists them."""
    return set(re.findall(r"^(\w+)/Stage\.name = ", text, re.MULTILINE))
