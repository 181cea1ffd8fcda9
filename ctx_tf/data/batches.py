"""The plan of which view goes into which training step, and the dataset that loads it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Inputs
from ctx_tf.data.pipeline import LOADERS
from ctx_tf.data.views import View, Views

Batch = list[View]


def training_batches(views: Views, batch_size: int, flip: bool, seed: int) -> Iterator[Batch]:
    """Endless shuffled global batches, each of one canvas.

    An image goes round its flips, or its augmented views, from epoch to epoch. Images that do not
    fill a batch wait for the next epoch's.
    """
    canvas_of = list(map(views.canvas, range(len(views.examples))))
    random, augmentation = np.random.default_rng(seed), views.augmentation
    turns = random.integers(2, size=len(canvas_of))
    waiting: dict[Any, Batch] = {}
    while True:
        for number in random.permutation(views.epoch).tolist():
            turns[number] += 1
            turn, draw = int(turns[number]), 0
            if views.are_fresh:
                draw = int(random.integers(1, 2**31))
            elif augmentation:
                turn %= augmentation.views_each(len(canvas_of))
                draw = 1 + turn
            batch = waiting.setdefault(canvas_of[number], [])
            batch.append(View(number, flip and bool(turn % 2), draw))
            if len(batch) == batch_size:
                yield waiting.pop(canvas_of[number])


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
        number, flipped, draw, rows, seed = row.tolist()
        inputs = load(View(number, bool(flipped), draw), rows)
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
    options.threading.private_threadpool_size = LOADERS + 2  # Loading may itself run TensorFlow.
    options.autotune.enabled = False
    return (
        tf.data.Dataset.from_tensor_slices(np.array(plan, np.int64).reshape(-1, 5))
        .map(read, num_parallel_calls=LOADERS)
        .padded_batch(context.get_per_replica_batch_size(batch_size), drop_remainder=True)
        .prefetch(2 * context.num_replicas_in_sync // context.num_input_pipelines)
        .with_options(options)
    )
