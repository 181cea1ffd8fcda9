"""The plan of which image goes into which step, and loading images ahead of their use."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.data.inputs import Inputs, View, Views

_LOADERS = min(os.cpu_count() or 1, 16)
_MOST_REPEATS = 4
_PIXELS_AHEAD = 64_000_000

Batch = list[View]
Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def training_batches(
    views: Views, batch_size: int, flip: bool, seed: int, repeat_rare: bool = False
) -> Iterator[Batch]:
    """Endless shuffled global batches, each of one canvas.

    An image alternates between its two views from epoch to epoch. Images that do not fill a batch
    wait for the next epoch's.
    """
    canvas_of = [views.canvases.fit(e.height, e.width).canvas for e in views.examples]
    random = np.random.default_rng(seed)
    phase = random.integers(2, size=len(canvas_of))
    numbers = np.arange(len(canvas_of))
    numbers = numbers.repeat(_repeats(views.examples)) if repeat_rare else numbers
    waiting: dict[Any, Batch] = {}
    for epoch in itertools.count():
        for number in random.permutation(numbers).tolist():
            batch = waiting.setdefault(canvas_of[number], [])
            batch.append(View(number, flip and bool((epoch + phase[number]) % 2)))
            if len(batch) == batch_size:
                yield waiting.pop(canvas_of[number])


def _repeats(examples: Sequence[Example]) -> list[int]:
    """The root of how much rarer an image's rarest class is than the commonest, as in LVIS."""
    classes = [np.unique(example.labels) for example in examples]
    images = np.bincount(np.concatenate(classes))
    ratios = [images.max() / images[own].min(initial=images.max()) for own in classes]
    return [min(round(ratio**0.5), _MOST_REPEATS) for ratio in ratios]


def make_dataset(
    views: Views,
    batches: Iterable[tuple[int, Batch]],
    load: Callable[[View, int], Inputs],
    specs: Inputs,
    batch_size: int,
    context: tf.distribute.InputContext,
) -> tf.data.Dataset:
    """This worker's share of the batches, cut to the size of one replica's.

    Args:
        batches: Each global batch, with the seed of its step.
        load: Gives a view's inputs, with its truth padded to so many rows. "seeds" joins them.
        specs: Of what `load` gives.
    """
    share = batch_size // context.num_input_pipelines
    start = share * context.input_pipeline_id
    specs = specs | {"seeds": tf.TensorSpec([2], tf.int32)}
    flat_specs = tf.nest.flatten(specs)

    def element(row: NDArray[np.int64]) -> list[NDArray[Any]]:
        number, flipped, rows, seed = row.tolist()
        inputs = load(View(number, bool(flipped)), rows)
        return tf.nest.flatten(inputs | {"seeds": np.array([seed, number], np.int32)})

    def read(row: tf.Tensor) -> Inputs:
        flat = tf.numpy_function(element, [row], [s.dtype for s in flat_specs], stateful=False)
        shaped = [tf.ensure_shape(x, s.shape) for x, s in zip(flat, flat_specs, strict=True)]
        return tf.nest.pack_sequence_as(specs, shaped)

    # A generator dataset would make glibc hand back freed memory, which slows every step.
    plan = [
        (*view, views.rows(batch), seed)
        for seed, batch in batches
        for view in batch[start : start + share]
    ]
    options = tf.data.Options()
    options.threading.private_threadpool_size = _LOADERS + 2  # Loading may itself run TensorFlow.
    options.autotune.enabled = False
    return (
        tf.data.Dataset.from_tensor_slices(np.array(plan, np.int64).reshape(-1, 4))
        .map(read, num_parallel_calls=_LOADERS)
        .padded_batch(context.get_per_replica_batch_size(batch_size), drop_remainder=True)
        .prefetch(2 * context.num_replicas_in_sync // context.num_input_pipelines)
        .with_options(options)
    )


def read_ahead(
    load: Callable[[Item], Loaded], items: Iterable[Item], pixels_of: Callable[[Item], int]
) -> Iterator[Loaded]:
    """`map(load, items)`, run in threads a few images ahead. Large images count as many."""
    pending = collections.deque[tuple[Future[Loaded], int]]()
    with ThreadPoolExecutor(_LOADERS) as pool:
        for item in items:
            pixels = max(pixels_of(item), _PIXELS_AHEAD // (2 * _LOADERS))
            while pending and pixels + sum(size for _, size in pending) > _PIXELS_AHEAD:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(load, item), pixels))
        while pending:
            yield pending.popleft()[0].result()
