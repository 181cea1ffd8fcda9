"""The user's paths, and writing a file so that it is either whole or as it was."""

import os
import re
from pathlib import Path

from ctx_tf.errors import UserError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    """The path with `~` as the home folder. A URL is refused."""
    # pathlib makes "gs:/bucket" of "gs://bucket". One letter before the colon is a Windows drive.
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]", os.fspath(path)):
        raise UserError(f"{path} is a URL. Pass a local path, such as that of a mounted bucket.")
    return Path(os.path.expanduser(path))  # noqa: PTH111, it leaves an unknown "~name" as it is


def write_atomically(path: Path, content: bytes) -> None:
    """Neither a kill nor a full disk harms an earlier version. Takes one writer at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
