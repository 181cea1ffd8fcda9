"""Writing a file so that it is either whole or as it was."""

import os
from pathlib import Path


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
