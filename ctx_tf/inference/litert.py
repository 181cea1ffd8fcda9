"""Running a LiteRT file on the CPU. This imports no TensorFlow."""

import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ctx_tf import processor
from ctx_tf.data.pipeline import read_ahead
from ctx_tf.weights_file import Arrays

_MOST_INTERPRETERS, _MOST_THREADS = 4, 8


class Interpreters:
    """A file's one signature, which any number of threads may call at once.

    An interpreter serves one call at a time, and is made when it is first needed. A lone call
    gets one that uses all cores. A stream gets several with a share each, which is faster, as no
    core waits for another.
    """

    def __init__(self, content: bytes) -> None:
        cores = processor.cores()
        self._count = min(cores, _MOST_INTERPRETERS)
        self._whole = _Pool(content, 1, min(cores, _MOST_THREADS))
        share = min(cores // self._count, _MOST_THREADS)
        self._shares = _Pool(content, self._count, share) if cores > 1 else self._whole

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._whole(inputs)

    def shared(self, inputs: Arrays) -> Arrays:
        """The same on a share of the cores, for callers that keep all of them busy."""
        return self._shares(inputs)

    def map[Item](self, items: Iterable[tuple[Item, Arrays | None]]) -> Iterator[tuple[Item, Any]]:
        """Each item with the outputs for its inputs, or None if it has none, in their order."""
        items = iter(items)
        first = list(itertools.islice(items, 2))
        run = self.shared if len(first) > 1 else self

        def answer(pair: tuple[Item, Arrays | None]) -> tuple[Item, Arrays | None]:
            return pair[0], pair[1] and run(pair[1])

        yield from read_ahead(answer, itertools.chain(first, items), lambda _: 0, self._count)


class _Pool:
    def __init__(self, content: bytes, count: int, threads: int) -> None:
        self._content, self._threads = content, threads
        self._idle = queue.LifoQueue[Callable[..., Arrays] | None]()
        for _ in range(count):
            self._idle.put(None)

    def __call__(self, inputs: Arrays) -> Arrays:
        from ai_edge_litert.interpreter import Interpreter

        run = self._idle.get()
        try:
            if run is None:
                interpreter = Interpreter(model_content=self._content, num_threads=self._threads)
                run = interpreter.get_signature_runner()
            return run(**inputs)
        finally:
            self._idle.put(run)
