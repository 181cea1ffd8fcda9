"""Progress bars with the time left."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_IN_A_LOG = 15


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    """A bar that redraws seldom where it goes to a file and not to a terminal."""
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_IN_A_LOG
    return tqdm(items, title, mininterval=interval, maxinterval=max(interval, 10), **options)
