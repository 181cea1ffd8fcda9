"""Loading images ahead of their use."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ctx_tf import processor

LOADERS = min(processor.cores(), 16)
_PIXELS_AHEAD = 64_000_000


def read_ahead[Item, Loaded](
    load: Callable[[Item], Loaded],
    items: Iterable[Item],
    pixels_of: Callable[[Item], int],
    threads: int = LOADERS,
) -> Iterator[Loaded]:
    """`map(load, items)`, run in threads a few images ahead. Large images count as many."""
    pending = collections.deque[tuple[Future[Loaded], int]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pixels = max(pixels_of(item), _PIXELS_AHEAD // (2 * threads))
            while pending and pixels + sum(size for _, size in pending) > _PIXELS_AHEAD:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(load, item), pixels))
        while pending:
            yield pending.popleft()[0].result()
