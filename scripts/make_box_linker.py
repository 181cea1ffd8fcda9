"""Trains the class-agnostic linker that ships in the package. See docs/other_detectors.md.

N objects, K possible owners of each, F features.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from pycocotools import mask as rle_api
from scipy.ndimage import distance_transform_edt

from ctx_tf.data.attachments import (
    MAX_DISTANCE,
    PLAYED_AT_A_DISTANCE,
    attach,
    choose_roles,
    objects_named,
)
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.item_names import OTHER_HELD
from ctx_tf.data.nearest import Boxes, box_distances, sizes
from ctx_tf.data.readers import read_dataset
from ctx_tf.models.contexts.box_linker import LAYERS, WEIGHTS_FILE, correction, pair_features
from ctx_tf.models.contexts.linker import with_no_owner
from ctx_tf.weights_file import Arrays, write_arrays

WIDTH, STEPS, BATCH, CANDIDATES = 48, 7000, 256, 8
NOISY_COPIES = 1
STRIDE = 4
"""Of the masks from which items are made up, in pixels."""
SCATTERED = 80
"""Made-up loose items in an image of several people."""
WORN_SHARE = 0.25
"""The chance that a person is given each made-up worn item."""
OWNER_BIAS = 1.25
"""Added to every owner's logit. Chosen by cross-validation on the training images."""

Mask = NDArray[np.bool_]
MadeUp = Iterator[tuple[Boxes, int]]


class Scene(NamedTuple):
    objects: Boxes
    is_far: NDArray[np.bool_]
    owners: NDArray[np.integer]
    """Indices into `people`, or -1."""
    people: Boxes
    scores: NDArray[np.floating]


def scene_of(example: Example, categories: Sequence[Category], rng: np.random.Generator) -> Scene:
    """Its objects that are smaller than the largest person, less the classes kept for testing."""
    people = objects_named(example, categories, ["person"])
    names = [c.name for c in categories if c.name not in ("person", *OTHER_HELD)]
    items = objects_named(example, categories, names)
    items = items[sizes(example.boxes[items]) < sizes(example.boxes[people]).max()]
    places = {person: p for p, person in enumerate(people.tolist())}
    assert example.owners is not None
    rows = [
        (
            example.boxes[item],
            categories[example.labels[item]].name in PLAYED_AT_A_DISTANCE,
            places.get(example.owners[item], -1),
        )
        for item in items
    ]
    if all(example.masks[person] for person in people):
        masks, bodies = [small_mask(example, person) for person in people], example.boxes[people]
        rows += [(box, False, p) for box, p in worn_items(bodies, masks, rng)]
        rows += [(box, False, p) for box, p in scattered_items(bodies, masks, rng)]
    boxes, is_far, owners = ([row[n] for row in rows] for n in range(3))
    return Scene(
        np.reshape(boxes, (-1, 4)),
        np.array(is_far, bool),
        np.array(owners, int),
        example.boxes[people],
        np.ones(len(people)),
    )


def small_mask(example: Example, index: int) -> Mask:
    polygons = [(np.array(polygon) / STRIDE).tolist() for polygon in example.masks[index]]
    size = example.height // STRIDE + 1, example.width // STRIDE + 1
    return rle_api.decode(rle_api.merge(rle_api.frPyObjects(polygons, *size))) > 0


def worn_items(people: Boxes, masks: list[Mask], rng: np.random.Generator) -> MadeUp:
    """COCO labels no hats or vests, so these are cut from the top and the middle of the masks."""
    for owner, (x1, y1, x2, y2) in enumerate(people):
        head = min(0.4 * (x2 - x1), 0.3 * (y2 - y1)) * rng.uniform(0.4, 1)
        vest = y1 + (y2 - y1) * rng.uniform([0.12, 0.5], [0.35, 0.95])
        for top, bottom, lift in (y1, y1 + head, head * rng.uniform(-0.2, 0.6)), (*vest, 0):
            band = masks[owner][int(top / STRIDE) : int(bottom / STRIDE) + 1]
            xs = np.flatnonzero(band.any(axis=0)) * STRIDE
            if len(xs) and bottom - top > STRIDE and rng.random() < WORN_SHARE:
                yield np.array([xs[0], top - lift, xs[-1] + STRIDE, bottom - lift]), owner


def scattered_items(people: Boxes, masks: list[Mask], rng: np.random.Generator) -> MadeUp:
    """Small boxes on and around people, with their owners by eq. 1."""
    if len(people) < 2:
        return
    distances = np.stack([distance_transform_edt(~mask) * STRIDE for mask in masks])
    last, chances = np.array(masks[0].shape[::-1]) * STRIDE - 1, sizes(people) / sizes(people).sum()
    for near in rng.choice(people, SCATTERED, p=chances):
        centre = near[:2] + (near[2:] - near[:2]) * rng.uniform([-0.2, 0.1], [1.2, 1.1])
        half = sizes(near[None]) * np.exp(rng.normal(-2.6, 0.5) + rng.normal(0, 0.3, 2))
        if (centre > 0).all() and (centre < last).all():
            box = np.clip([centre - half, centre + half], 0, last).ravel()
            x1, y1, x2, y2 = (box / STRIDE).astype(int)
            own = distances[:, y1 : y2 + 1, x1 : x2 + 1]
            reached = own.min(axis=(1, 2)) <= MAX_DISTANCE * sizes(people)
            farthest = np.where(reached, own.max(axis=(1, 2)), np.inf)
            yield box, int(farthest.argmin()) if reached.any() else -1


def as_detected(scene: Scene, rng: np.random.Generator) -> Scene:
    """With loose boxes, uneven scores, and a detector's doubtful repeats and fragments."""

    def shaken(boxes: Boxes, spread: Any) -> Boxes:
        sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        moved = boxes + sides * spread * rng.normal(size=boxes.shape)
        return np.sort(moved.reshape(-1, 2, 2), axis=1).reshape(-1, 4)

    count = len(scene.people)
    scores = rng.uniform(np.where(rng.random(count) < 0.7, 0.85, 0.15), 1)
    copied = rng.integers(count, size=rng.integers(2 * count + 1))
    extra = shaken(scene.people[copied], rng.uniform(0.03, 0.6, (len(copied), 1)))
    extra_scores = scores[copied] * np.exp(rng.uniform(-5, -0.2, len(copied)))
    return scene._replace(
        objects=shaken(scene.objects, 0.06),
        people=np.vstack([shaken(scene.people, 0.03), extra]),
        scores=np.r_[scores, extra_scores],
    )


def tensors_of(scenes: Sequence[Scene]) -> list[tf.Tensor]:
    """Features [N, 1, K, F], the rule's logits, the allowed pairs, and the right choices [N, 1]."""
    columns = []
    for scene in scenes:
        nearest = np.argsort(box_distances(scene.objects, scene.people), axis=1)[:, :CANDIDATES]
        nearest = np.pad(nearest, [(0, 0), (0, CANDIDATES - nearest.shape[1])], constant_values=-1)
        right = (nearest == scene.owners[:, None]) & (nearest >= 0)
        choices = np.where(right.any(axis=1), right.argmax(axis=1), CANDIDATES)
        people = scene.people[nearest], scene.scores[nearest], nearest >= 0
        columns.append((scene.objects, scene.is_far, *people, choices))
    arrays = (np.concatenate(column)[:, None] for column in zip(*columns, strict=True))
    *inputs, targets = (tf.constant(x, "float32" if x.dtype == float else None) for x in arrays)
    return [*pair_features(*inputs), inputs[-1], targets]


def fit(data: list[tf.Tensor], rng: np.random.Generator) -> Arrays:
    """Minimises the negative log likelihood of the right choices."""
    widths, weights = [data[0].shape[-1], WIDTH, WIDTH, 1], {}
    for name, rows, columns in zip(LAYERS, widths, widths[1:], strict=False):
        kernel = rng.normal(size=(rows, columns)) / np.sqrt(rows) * (name != LAYERS[-1])
        weights[f"{name}/kernel"] = keras.Variable(kernel, dtype="float32")
        weights[f"{name}/bias"] = keras.Variable(np.zeros(columns), dtype="float32")
    rate = keras.optimizers.schedules.CosineDecay(5e-3, STEPS)
    optimizer, variables = keras.optimizers.AdamW(rate, weight_decay=0.1), [*weights.values()]

    @tf.function
    def step(batch: tf.Tensor) -> None:
        features, rule, allowed, targets = (tf.gather(x, batch) for x in data)
        with tf.GradientTape() as tape:
            logits = with_no_owner(rule + correction(features, weights), allowed)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits))
        optimizer.apply(tape.gradient(loss, variables), variables)

    for batch in rng.integers(len(data[0]), size=(STEPS, BATCH)):
        step(batch)
    weights["owner/bias"].assign_add([OWNER_BIAS])
    return {name: weight.numpy() for name, weight in weights.items()}


def train(examples: Sequence[Example], categories: Sequence[Category]) -> Arrays:
    """Takes examples that `attach` has labelled."""
    rng = np.random.default_rng(0)
    peopled = [e for e in examples if len(objects_named(e, categories, ["person"]))]
    scenes = [scene_of(example, categories, rng) for example in peopled]
    scenes += [as_detected(scene, rng) for scene in scenes * NOISY_COPIES]
    return fit(tensors_of(scenes), rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder in COCO's layout, with masks")
    parser.add_argument("--output", type=Path, default=WEIGHTS_FILE)
    args = parser.parse_args()
    dataset = read_dataset(args.data)
    categories = dataset.categories
    roles = choose_roles(categories, (), add_ons=[c.name for c in categories if c.name != "person"])
    examples = [attach(example, categories, roles) for example in dataset.splits["train"]]
    write_arrays(args.output, train(examples, categories), {"left_out_classes": OTHER_HELD})


if __name__ == "__main__":
    main()
