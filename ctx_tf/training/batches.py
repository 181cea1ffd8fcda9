"""A list of examples, fed to the replicas as batches of what a stage reads."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Example
from ctx_tf.data.digests import image_digests
from ctx_tf.data.pipeline import Batch, View, make_dataset, scoring_batches
from ctx_tf.hardware import Hardware
from ctx_tf.progress import progress
from ctx_tf.training.frozen_steps import FrozenPieces, widen


class Feed:
    def __init__(self, examples: Sequence[Example], canvases: Canvases, hardware: Hardware) -> None:
        self.examples, self.canvases, self.hardware = examples, canvases, hardware

    @cached_property
    def digests(self) -> list[str]:
        return image_digests(self.examples)

    def iterate(
        self,
        pieces: FrozenPieces,
        batches: Callable[[], Iterable[tuple[int, Batch]]],
        batch_size: int,
    ) -> Iterator[Any]:
        """A distributed iterator over `batches`, which gives each with the seed of its step."""
        pieces.fill(self.examples, self.digests, (v for _, batch in batches() for v in batch))

        def load(view: View) -> dict[str, Any]:
            return pieces.load(self.examples[view.number], self.digests[view.number], view.flipped)

        def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            return make_dataset(self.examples, self.canvases, batches, load, batch_size, context)

        return iter(self.hardware.strategy.distribute_datasets_from_function(dataset))

    def map(
        self, pieces: FrozenPieces, function: Callable[[dict[str, Any]], Any], title: str
    ) -> list[Any]:
        """Runs a function of a batch on the replicas, and gives one result for each example.

        A result is the function's nested outputs as NumPy arrays, without the batch axis.
        """
        strategy, batch_size = self.hardware.strategy, self.hardware.replicas
        batches = scoring_batches(self.examples, self.canvases, batch_size)
        if not batches:
            return []
        iterator = self.iterate(pieces, lambda: enumerate(batches), batch_size)

        @tf.function(jit_compile=self.hardware.xla, autograph=False)
        def on_replica(batch: dict[str, Any]) -> Any:
            return function(widen(batch))

        @tf.function(autograph=False)
        def step(iterator: Iterator[Any]) -> Any:
            results = strategy.run(on_replica, [next(iterator)])
            return tf.nest.map_structure(lambda x: strategy.gather(x, axis=0), results)

        results = [None] * len(self.examples)
        for batch in progress(batches, title, unit="batch", leave=False):
            arrays = tf.nest.map_structure(lambda x: x.numpy(), step(iterator))
            for row, view in enumerate(batch):
                results[view.number] = tf.nest.map_structure(operator.itemgetter(row), arrays)
        return results
