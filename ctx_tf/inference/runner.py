"""How TensorFlow runs a detector outside a training step: in batches of one shape."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ctx_tf.data.canvas import Inputs
from ctx_tf.hardware import Hardware, explained_failures

_BATCHES_AT_ONCE = 3
"""How far ahead it looks for images of the same canvas."""


def trace(
    function: Callable[[Inputs], Any], specs: Inputs, batch_size: int, xla: bool = False
) -> Callable[[Inputs], Any]:
    """One graph of a batch for all canvases. XLA compiles it for each."""
    batch = tf.nest.map_structure(lambda s: tf.TensorSpec([batch_size, *s.shape], s.dtype), specs)
    return tf.function(function, [batch], jit_compile=xla, autograph=False)


class Runner:
    """Runs a function of a batch on all replicas, and gives each image's part of its result.

    Images that fill no batch go one to a replica, so a single photo costs no more than itself.

    Args:
        specs: Of one image's inputs.
    """

    def __init__(
        self, function: Callable[[Inputs], Any], specs: Inputs, hardware: Hardware
    ) -> None:
        self._function, self._specs, self._hardware = function, specs, hardware
        self._graph = functools.cache(self._distributed)

    def __call__(self, inputs: Iterable[Inputs]) -> Iterator[Any]:
        return (result for _, result in self.map((None, one) for one in inputs))

    def map[Item](self, items: Iterable[tuple[Item, Inputs | None]]) -> Iterator[tuple[Item, Any]]:
        """Each item with the result for its inputs, or None if it has none, in their order."""
        items, full = iter(items), self._hardware.batch_size * self._hardware.replicas
        while window := list(itertools.islice(items, 1 if full == 1 else full * _BATCHES_AT_ONCE)):
            by_shape: dict[Any, list[int]] = {}
            for place, (_, inputs) in enumerate(window):
                if inputs is not None:
                    by_shape.setdefault(tuple(map(np.shape, tf.nest.flatten(inputs))), []).append(
                        place
                    )
            results: dict[int, Any] = {}
            for places in by_shape.values():
                while places:
                    count = full if len(places) >= full else self._hardware.replicas
                    batch, places = places[:count], places[count:]
                    outputs = self._run([window[place][1] for place in batch], count)
                    results.update(zip(batch, outputs, strict=False))
            yield from ((item, results.get(place)) for place, (item, _) in enumerate(window))

    def _run(self, inputs: list[Any], count: int) -> list[Any]:
        inputs += inputs[-1:] * (count - len(inputs))
        with explained_failures("choose_hardware.batch_size"):
            batch = tf.nest.map_structure(lambda *arrays: tf.constant(np.stack(arrays)), *inputs)
            outputs = self._graph(count // self._hardware.replicas)(batch)
            flat = [None if x is None else x.numpy() for x in tf.nest.flatten(outputs)]
        rows = ([None if x is None else x[row] for x in flat] for row in range(count))
        return [tf.nest.pack_sequence_as(outputs, row) for row in rows]

    def _distributed(self, share: int) -> Callable[[Inputs], Any]:
        strategy, replicas = self._hardware.strategy, self._hardware.replicas
        local = trace(self._function, self._specs, share, self._hardware.xla)
        if replicas == 1:
            return local

        def run(batch: Inputs) -> Any:
            def own(context: Any) -> Inputs:
                start = context.replica_id_in_sync_group * share
                return tf.nest.map_structure(lambda x: x[start : start + share], batch)

            # Given a tf.function itself, `run` would hold the whole batch to its signature.
            parts = strategy.experimental_distribute_values_from_function(own)
            results = strategy.run(lambda part: local(part), [parts])
            return tf.nest.map_structure(gather, results)

        def gather(value: Any) -> tf.Tensor | None:
            """Workers can exchange neither booleans nor empty tensors."""
            first = strategy.experimental_local_results(value)[0]
            if first is None or 0 in first.shape.as_list():
                return first if first is None else tf.concat([first] * replicas, axis=0)
            if first.dtype == tf.bool:
                return strategy.gather(strategy.run(tf.cast, [value, tf.int32]), axis=0) > 0
            return strategy.gather(value, axis=0)

        return trace(run, self._specs, share * replicas)
