"""The tf.data pipeline, and the plan of which image goes into which step."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases, resized_boxes
from ctx_tf.data.dataset import Example
from ctx_tf.data.images import read_image
from ctx_tf.ops.images import place
from ctx_tf.structures.detections import NO_OWNER

_FEWEST_BOXES = 16
_MOST_LOADERS = 16


class View(NamedTuple):
    """An example as a step sees it."""

    number: int
    """The example's place in its list."""
    flipped: bool = False


Batch = list[View]
Loader = Callable[[View], dict[str, Any]]


def training_batches(
    examples: Sequence[Example], canvases: Canvases, batch_size: int, flip: bool, seed: int
) -> Iterator[Batch]:
    """Endless shuffled global batches, each of one canvas.

    An image alternates between its two views from epoch to epoch. Images that do not fill a batch
    wait for the next epoch's.
    """
    canvas_of = [canvases.fit(example.height, example.width).canvas for example in examples]
    random = np.random.default_rng(seed)
    phase = random.integers(2, size=len(examples))
    waiting: dict[Any, Batch] = {}
    for epoch in itertools.count():
        for number in random.permutation(len(examples)).tolist():
            batch = waiting.setdefault(canvas_of[number], [])
            batch.append(View(number, flip and bool((epoch + phase[number]) % 2)))
            if len(batch) == batch_size:
                yield waiting.pop(canvas_of[number])


def scoring_batches(
    examples: Sequence[Example], canvases: Canvases, batch_size: int
) -> list[Batch]:
    """Every example in batches of one canvas. Short batches repeat their last image."""
    groups: dict[Any, Batch] = {}
    for number, example in enumerate(examples):
        groups.setdefault(canvases.fit(example.height, example.width).canvas, []).append(
            View(number)
        )
    return [
        [views[min(start + i, len(views) - 1)] for i in range(batch_size)]
        for views in groups.values()
        for start in range(0, len(views), batch_size)
    ]


def on_canvas(image: NDArray[np.uint8] | tf.Tensor, canvases: Canvases) -> NDArray[np.uint8]:
    canvas, size = canvases.fit(*image.shape[:2])
    return place(image, tf.constant(canvas), tf.constant(size)).numpy()


def view_pixels(example: Example, flipped: bool, canvases: Canvases) -> NDArray[np.uint8]:
    image = read_image(example.source)
    return on_canvas(tf.reverse(image, [1]) if flipped else image, canvases)


def view_labels(example: Example, flipped: bool, canvases: Canvases, rows: int) -> dict[str, Any]:
    """The image's sizes, and its ground truth on the canvas padded to `rows` objects."""
    size = canvases.fit(example.height, example.width).size
    boxes = resized_boxes(example.boxes, (example.height, example.width), size, flipped)
    owners = np.full(len(boxes), NO_OWNER) if example.owners is None else example.owners

    def padded(values: NDArray, dtype: type, fill: int = 0) -> NDArray:
        result: NDArray = np.full((rows, *values.shape[1:]), fill, dtype)
        result[: len(values)] = values
        return result

    return {
        "image_size": np.array(size, np.int32),
        "original_size": np.array([example.height, example.width], np.int32),
        "truth": {
            "boxes": padded(boxes, np.float32),
            "labels": padded(example.labels, np.int32),
            "valid": padded(~example.crowd, np.bool_),
            "crowd": padded(example.crowd, np.bool_),
            "owners": padded(owners, np.int32, NO_OWNER),
        },
    }


def element_spec(sample: dict[str, Any]) -> dict[str, Any]:
    """The specs of one view's arrays. Maps vary in height and width, and the truth in length."""

    def spec(array: NDArray, varying: int) -> tf.TensorSpec:
        return tf.TensorSpec([None] * varying + list(array.shape[varying:]), array.dtype)

    varying = {"image": 2, "features": 2, "truth": 1}
    return {
        key: tf.nest.map_structure(functools.partial(spec, varying=varying.get(key, 0)), value)
        for key, value in sample.items()
    }


def make_dataset(
    examples: Sequence[Example],
    canvases: Canvases,
    batches: Callable[[], Iterable[tuple[int, Batch]]],
    load: Loader,
    batch_size: int,
    context: tf.distribute.InputContext,
) -> tf.data.Dataset:
    """This worker's share of the batches, cut to the size of one replica's.

    Args:
        batches: Gives each global batch with the seed of its step.
        load: Gives a view's pixels or cached features. Its keys join those of `view_labels`,
            "number" and "seed".
    """
    share = batch_size // context.num_input_pipelines
    start = share * context.input_pipeline_id

    def rows() -> Iterator[NDArray[np.int64]]:
        for seed, batch in batches():
            most = max(len(examples[view.number].boxes) for view in batch)
            padding = max(_FEWEST_BOXES, 1 << (most - 1).bit_length())
            yield np.array([(*view, padding, seed) for view in batch[start : start + share]])

    def element(number: int, flipped: int, padding: int, seed: int) -> dict[str, Any]:
        return {
            **load(View(number, bool(flipped))),
            **view_labels(examples[number], bool(flipped), canvases, padding),
            "number": np.int32(number),
            "seed": np.array([seed, number], np.int32),
        }

    specs = element_spec(element(0, False, max(len(examples[0].boxes), 1), 0))
    flat_specs = tf.nest.flatten(specs)

    def read(row: tf.Tensor) -> dict[str, Any]:
        flat = tf.numpy_function(
            lambda row: tf.nest.flatten(element(*row.tolist())),
            [row],
            [s.dtype for s in flat_specs],
            stateful=False,
        )
        shaped = [tf.ensure_shape(x, s.shape) for x, s in zip(flat, flat_specs, strict=True)]
        return tf.nest.pack_sequence_as(specs, shaped)

    # A generator dataset would make glibc hand back freed memory, which slows every step.
    plan = np.concatenate([np.zeros((0, 4), np.int64), *rows()])
    loaders = min(os.cpu_count() or 1, _MOST_LOADERS)
    options = tf.data.Options()
    options.threading.private_threadpool_size = loaders + 2  # Loading may itself run TensorFlow.
    options.autotune.enabled = False
    return (
        tf.data.Dataset.from_tensor_slices(plan)
        .map(read, num_parallel_calls=loaders)
        .batch(context.get_per_replica_batch_size(batch_size), drop_remainder=True)
        .prefetch(2 * context.num_replicas_in_sync // context.num_input_pipelines)
        .with_options(options)
    )
