"""The user's paths, files that are whole or as they were, and folders that lose nobody's work."""

import hashlib
import itertools
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctx_tf.errors import UserError

PathLike = str | os.PathLike[str]

MODEL_FILE = "model.safetensors"
PRETRAINED_DIR = Path(__file__).parent / "pretrained"
"""The model that ships in the package."""

_UNLISTED_EVALUATION = ("metrics.json", "detections.json", "dataset.json", "image_paths.json")
"""Version 0.3.0 kept no manifest. Its evaluations are known by having all of these."""


def local_path(path: PathLike) -> Path:
    """The path with `~` as the home folder. A URL is refused."""
    # pathlib makes "gs:/bucket" of "gs://bucket". One letter before the colon is a Windows drive.
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]", os.fspath(path)):
        raise UserError(f"{path} is a URL. Pass a local path, such as that of a mounted bucket.")
    return Path(os.path.expanduser(path))  # noqa: PTH111, it leaves an unknown "~name" as it is


def model_file(model_dir: Path) -> Path:
    if not (model_dir / MODEL_FILE).is_file():
        raise UserError(f"{model_dir} is not a model folder: it has no {MODEL_FILE}.")
    return model_dir / MODEL_FILE


def cache_folder() -> Path:
    """Ours among the user's caches. Losing any of it is harmless."""
    return local_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ctx_tf"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which replaces `path` if the block ends well. One writer at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not named after `path`, whose name may be as long as names can be.
    partial = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.strerror and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Neither a kill nor a full disk harms an earlier version."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def fresh_folder(path: PathLike) -> Path:
    """Makes the first of `path`, `path`-2, `path`-3, ... that does not exist."""
    first = local_path(path)
    first.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = first, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = first.with_name(f"{first.name}-{next(numbers)}")


class OutputFolder:
    """A folder in which a command replaces only the files that it wrote, as it left them.

    A hidden manifest lists their digests. Nothing is made on disk before the first write.

    Args:
        path: As the user gave it.
        kind: Whose files may be replaced: "evaluation" (train's too), "predictions", "check", ...
        names: The files to be written, so that a clash is refused now, before any work.
        inputs: Files that the command reads. They are not replaced even if it wrote them.
    """

    def __init__(
        self,
        path: PathLike,
        kind: str,
        names: Iterable[str] = (),
        inputs: Iterable[PathLike | None] = (),
    ) -> None:
        self.path = local_path(path)
        self._manifest = self.path / f".ctx_tf-{kind}"
        self._inputs = {local_path(file).resolve() for file in inputs if file}
        self._lock = threading.Lock()
        if not next(p for p in (self.path, *self.path.parents) if p.exists()).is_dir():
            raise UserError(f"{self.path} cannot be a folder: a file is in the way.")
        listed = self._manifest.exists()
        self._unsaved = self._unlisted() if kind == "evaluation" and not listed else []
        self._ours = set(self._manifest.read_text().splitlines() if listed else self._unsaved)
        for name in names:
            self.check(name)

    def check(self, name: str) -> Path:
        """The path of `name`, if writing there loses nothing."""
        path = self.path / name
        if os.path.lexists(path):
            if path.resolve() in self._inputs:
                why = "is an input"
            elif not path.is_file() or _entry(name, path) not in self._ours:
                why = "this command did not write, or which was changed since"
            else:
                return path
            raise UserError(f"This would overwrite {path}, which {why}. Choose another folder.")
        return path

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """As `replacing`, for a file that is written bit by bit. It has no telling suffix."""
        with replacing(self.check(name)) as partial:
            yield partial
            self.check(name)
            # Listed before it takes its place, so that no kill leaves a file of ours unlisted.
            entry = _entry(name, partial)
            with self._lock, self._manifest.open("a") as manifest:
                if entry not in self._ours:
                    self._unsaved.append(entry)
                    self._ours.add(entry)
                manifest.writelines(f"{line}\n" for line in self._unsaved)
                self._unsaved.clear()

    def write(self, name: str, content: bytes | str) -> Path:
        """Writes `name`, which may lie in a subfolder. Text is written as UTF-8."""
        encoded = content.encode(errors="replace") if isinstance(content, str) else content
        with self.writing(name) as partial:
            partial.write_bytes(encoded)
        return self.path / name

    def remove(self, name: str) -> None:
        self.check(name).unlink(missing_ok=True)

    def _unlisted(self) -> list[str]:
        files = [self.path / name for name in _UNLISTED_EVALUATION]
        if not all(file.is_file() for file in files):
            return []
        if (self.path / MODEL_FILE).exists():
            files += [*self.path.glob("samples.jpg"), *self.path.glob("scenes/val_*.png")]
        return [_entry(file.relative_to(self.path).as_posix(), file) for file in files]


def _entry(name: str, content: Path) -> str:
    """A line of a manifest."""
    with content.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:24]} {json.dumps(name)}"
