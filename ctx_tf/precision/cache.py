"""A size-capped folder of converted models, and of what was found out about them."""

import contextlib
import functools
import importlib.metadata
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ctx_tf.data.digests import digest
from ctx_tf.errors import UserError
from ctx_tf.files import cache_folder
from ctx_tf.weights_file import Arrays, read_arrays, write_arrays

logger = logging.getLogger(__name__)

MAX_BYTES = 10**9

Entry = tuple[Arrays, dict[str, Any]]

_LIBRARIES = "ai-edge-litert", "keras", "numpy", "tensorflow"


def cached(subject: Any, make: Callable[[], Entry]) -> Entry:
    """What `make` gave for this subject under this code and these libraries, or else gives now.

    Processes take turns at making, so two that start together convert a model once.
    """
    path = cache_folder() / "models" / f"{digest([subject, _software()])}.safetensors"
    if entry := _read(path):
        return entry
    with _turn(path.parent) as can_write:
        if entry := _read(path):
            return entry
        arrays, description = entry = make()
        if can_write:
            with _warning_on_errors(path.parent):
                write_arrays(path, arrays, description | {"name": path.name})
                _evict(path)
        return entry


def _read(path: Path) -> Entry | None:
    """None also where it is damaged. Its time becomes that of its last use."""
    with contextlib.suppress(OSError):
        os.utime(path)
    with contextlib.suppress(OSError, UserError):
        arrays, description = read_arrays(path)
        if description.pop("name", None) == path.name:
            return arrays, description
    return None


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[bool]:
    """Gives whether the folder could be locked."""
    import filelock

    with contextlib.ExitStack() as stack:
        is_locked = False
        with _warning_on_errors(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = filelock.FileLock(folder / "lock", is_singleton=True)
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                logger.info("Waiting for another process that is converting a model.")
                stack.enter_context(lock)
            is_locked = True
        yield is_locked


@contextlib.contextmanager
def _warning_on_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning(
            "Cannot write to %s (%s), so the next run converts the model again. Set"
            " XDG_CACHE_HOME to a writable folder, or pass --precision=float32.",
            *(folder, error.strerror),
        )


def _evict(newest: Path) -> None:
    """Removes those that were used longest ago, and what a killed writer left."""
    for partial in newest.parent.glob(".*.partial"):
        partial.unlink()
    entries = newest.parent.glob("[0-9a-f]" * 24 + newest.suffix)
    total = 0
    for path in sorted(entries, key=lambda path: path.stat().st_mtime, reverse=True):
        total += path.stat().st_size
        if total > MAX_BYTES and path != newest:
            path.unlink()


@functools.cache
def _software() -> str:
    """The package's code, the weights that it holds as constants, and its libraries' versions."""
    package = Path(__file__).parents[1]
    files = sorted([*package.rglob("*.py"), package / "pretrained" / "box_linker.safetensors"])
    found = (importlib.metadata.distributions(name=name) for name in _LIBRARIES)
    versions = [[library.version for library in installed] for installed in found]
    return digest([[file.read_bytes() for file in files], versions])
