"""Short ways to write objects and detections by hand, and seeded random ones."""

from pathlib import Path

import numpy as np

from ctx_tf.data.dataset import Category, Example
from ctx_tf.structures.detections import Detections

CATEGORIES = (
    Category(0, "Person", "people"),
    Category(7, "helmet", "gear"),
    Category(3, "vest", "gear"),
    Category(12, "dog", "animal"),
)
PERSON, HELMET, VEST, DOG = range(4)


def example(objects, id=1, crowd=(), masks=None, owners=None, size=(400, 600), source=None):
    """`objects` lists (label, box)."""
    boxes = np.array([box for _, box in objects], float).reshape(-1, 4)
    return Example(
        id=id,
        file_name=f"{id}.png",
        source=source or Path(f"{id}.png"),
        height=size[0],
        width=size[1],
        boxes=boxes,
        labels=np.array([label for label, _ in objects], np.int32),
        crowd=np.isin(np.arange(len(boxes)), crowd),
        areas=np.prod(boxes[:, 2:] - boxes[:, :2], axis=1),
        annotation_ids=tuple(f"{id}-{g}" for g in range(len(boxes))),
        masks=tuple(masks or [None] * len(boxes)),
        owners=None if owners is None else np.array(owners, np.int32),
    )


def found(rows, owners=None, categories=CATEGORIES):
    """`rows` lists (label, box, score), best first."""
    owners = np.array([-1] * len(rows) if owners is None else owners, np.int32)
    return Detections(
        boxes=np.array([box for _, box, _ in rows], float).reshape(-1, 4),
        scores=np.array([score for *_, score in rows], float),
        category_ids=[categories[label].id for label, *_ in rows],
        names=[categories[label].name for label, *_ in rows],
        attached_to=owners,
        attachment_scores=np.where(owners >= 0, 0.75, 0.0),
    )


def random_case(seed, images=12, noise=0.12):
    """Objects of all sizes with crowds, and detections with duplicates, strays and tied scores."""
    rng = np.random.default_rng(seed)

    def box():
        corner = rng.integers(0, 200, 2)
        return np.r_[corner, corner + np.exp(rng.uniform(2, 5.2, 2)).round()]

    def near(box):
        return (box + np.tile(box[2:] - box[:2], 2) * rng.uniform(-noise, noise, 4)).round()

    examples, detections = [], []
    for id in rng.permutation(images).tolist():
        objects = [(rng.integers(3), box()) for _ in range(rng.integers(0, 8))]
        guesses = [(label, near(b)) for label, b in objects for _ in range(rng.integers(0, 3))]
        guesses += [(rng.integers(4), box()) for _ in range(rng.integers(0, 4))]
        rows = [(*guess, round(rng.uniform(), 1)) for guess in guesses]
        examples.append(example(objects, id, crowd=np.flatnonzero(rng.random(len(objects)) < 0.1)))
        detections.append(found(sorted(rows, key=lambda row: -row[2])))
    return examples, detections
