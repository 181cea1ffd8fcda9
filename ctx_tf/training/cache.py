"""A size-capped folder of tensors that frozen parts computed. Losing any of it is harmless."""

import contextlib
import logging
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gin

from ctx_tf.errors import UserError
from ctx_tf.files import cache_folder, local_path
from ctx_tf.settings import NonNegative
from ctx_tf.training.int8_trunks import Int8Trunks
from ctx_tf.weights_file import Arrays, encode_arrays, read_arrays

logger = logging.getLogger(__name__)

_GB = 1e9
_WORTH_SAYING = 0.05 * _GB
_SHELF_PREFIX = "features-"


@gin.configurable
class FeatureCache:
    """Entries lie on shelves, one for each frozen computation. Unused shelves go first.

    Args:
        directory: By default `ctx_tf` in the user's cache folder.
        max_gb: The most that all runs together keep there. 0 turns the cache off.
        spare_gb: Disk space that it leaves free.
    """

    def __init__(
        self, directory: str | None = None, max_gb: NonNegative = 9, spare_gb: NonNegative = 10
    ) -> None:
        self.directory = local_path(directory or cache_folder())
        self._limit, self._spare = max_gb * _GB, spare_gb * _GB
        self._in_use: set[str] = set()
        self._lock = threading.Lock()
        self._size = 0
        self.full = not max_gb
        self.functions: dict[Any, Callable[..., Any]] = {}
        """The traced functions that compute entries, which stages share."""
        self.int8_trunks = Int8Trunks()
        """The trunks that those functions run in int8."""

    def open(self, key: str) -> None:
        """Marks a shelf as in use, which keeps this run from evicting it."""
        shelf = self._shelf(key)
        self._in_use.add(shelf.name)
        self.full = not self._limit
        if self._limit:
            with self._giving_up_on_errors():
                shelf.mkdir(mode=0o700, parents=True, exist_ok=True)
                shelf.touch()
                self._size = sum(map(_size_of, self._shelves()))

    def release(self) -> None:
        """Lets a new stage evict what earlier ones used."""
        self._in_use.clear()

    def make_way(self, needed: float, optional: Mapping[str, float]) -> set[str]:
        """Says how many bytes will be added. Returns the optional ones that fit in half."""
        room, taken = min(self._limit / 2, self._limit - needed), dict[str, float]()
        for name, size in sorted(optional.items(), key=lambda pair: pair[1]):
            if sum(taken.values()) + size <= room:
                taken[name] = size
        if (total := needed + sum(taken.values())) >= _WORTH_SAYING:
            logger.info(
                "Caching %.1f GB of features in %s, which keeps at most %g GB of them.",
                *(min(total, self._limit) / _GB, self.directory, self._limit / _GB),
            )
        return set(taken)

    def has(self, key: str, name: str) -> bool:
        return bool(self._limit) and (self._shelf(key) / name).is_file()

    def get(self, key: str, name: str) -> Arrays | None:
        if not self.has(key, name):
            return None
        try:
            return read_arrays(self._shelf(key) / name)[0]
        except OSError, UserError:  # Damaged, so it is computed again.
            return None

    def put(self, key: str, name: str, arrays: Arrays) -> None:
        """Keeps an entry if there is room."""
        size = sum(array.nbytes for array in arrays.values())
        with self._lock, self._giving_up_on_errors():
            if self.full or not self._make_room(size):
                return
            partial = self._shelf(key) / f".{uuid.uuid4().hex}"
            try:
                partial.write_bytes(encode_arrays(arrays, {}))
                self._size += partial.stat().st_size
                partial.replace(self._shelf(key) / name)
            finally:
                partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        while (
            self._size + size > self._limit or shutil.disk_usage(self.directory).free < self._spare
        ):
            unused = [shelf for shelf in self._shelves() if shelf.name not in self._in_use]
            if not unused:
                self._give_up("it is full")
                return False
            oldest = min(unused, key=lambda shelf: shelf.stat().st_mtime)
            self._size -= _size_of(oldest)
            shutil.rmtree(oldest)
        return True

    @contextlib.contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._give_up(str(error))

    def _give_up(self, reason: str) -> None:
        self.full = True
        logger.info(
            "Not adding to the feature cache %s: %s. The rest is computed afresh.",
            self.directory,
            reason,
        )

    def _shelf(self, key: str) -> Path:
        return self.directory / f"{_SHELF_PREFIX}{key}"

    def _shelves(self) -> list[Path]:
        """Only folders of the cache's own making, whatever else the directory holds."""
        return list(self.directory.glob(_SHELF_PREFIX + "[0-9a-f]" * 24))


def _size_of(shelf: Path) -> int:
    return sum(entry.stat().st_size for entry in shelf.iterdir())
