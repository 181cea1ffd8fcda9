"""What `ctx-tf check` shows of a dataset: counts, object sizes, notes and a sheet of samples."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category, Dataset, Example
from ctx_tf.data.images import read_image
from ctx_tf.data.splits import VALIDATION_SHARE
from ctx_tf.reporting.drawing import contact_sheet, draw_example

SIDE_EDGES = (8, 32, 96)
FEW_OBJECTS = 30
_TILE = (640, 640)
_COLUMNS = 4


def resized_sides(examples: Sequence[Example], canvases: Canvases) -> NDArray[np.float64]:
    """The square root of each box's area, in pixels of its image's canvas."""
    fit = cache(canvases.fit)
    sides = [np.zeros(0)]
    for example in examples:
        height, width = fit(example.height, example.width).size
        scale = height * width / (example.height * example.width)
        sides.append(np.sqrt(scale * np.prod(example.boxes[:, 2:] - example.boxes[:, :2], axis=1)))
    return np.concatenate(sides)


def summarize(dataset: Dataset, canvases: Canvases) -> str:
    """The summary as plain text."""
    blocks = [
        f"{dataset.name}: {len(dataset.categories)} classes",
        _split_table(dataset),
        _class_tables(dataset, canvases),
        "Mended, dropped or assumed:\n"
        + "\n".join(f"- {n}" for n in dataset.notes or ["Nothing."]),
    ]
    return "\n\n".join(blocks)


def _split_table(dataset: Dataset) -> str:
    rows: list[Sequence[object]] = [
        ("Split", "Images", "Boxes", "Crowd boxes", "Empty images", "Most in an image")
    ]
    for split, examples in dataset.splits.items():
        counts = [len(example.labels) for example in examples]
        crowd = sum(int(example.crowd.sum()) for example in examples)
        rows.append((split, len(examples), sum(counts), crowd, counts.count(0), max(counts)))
    if "val" not in dataset.splits:
        return f"{_table(rows)}\nNo validation split: training holds out {VALIDATION_SHARE:.0%}."
    return _table(rows)


def _class_tables(dataset: Dataset, canvases: Canvases) -> str:
    labels = {s: np.concatenate([e.labels for e in own]) for s, own in dataset.splits.items()}
    every_label = np.concatenate(list(labels.values()))
    sides = np.concatenate([resized_sides(own, canvases) for own in dataset.splits.values()])
    bins = [*(f"{low}-{high}" for low, high in pairwise((0, *SIDE_EDGES))), f"{SIDE_EDGES[-1]}+"]

    def size_cells(own: NDArray[np.float64]) -> list[object]:
        counts = np.bincount(np.digitize(own, SIDE_EDGES), minlength=len(bins))
        return [*counts, f"{np.median(own):.0f}" if len(own) else "-"]

    rows: list[Sequence[object]] = [("Class", "Id", *labels, *bins, "Median")]
    for label, category in enumerate(dataset.categories):
        counts = [np.sum(own == label) for own in labels.values()]
        rows.append((category.name, category.id, *counts, *size_cells(sides[every_label == label])))
    rows.append(("All", "", *map(len, labels.values()), *size_cells(sides)))
    shapes = ", ".join(f"{width}x{height}" for height, width in canvases.shapes)
    lines = [
        _table(rows),
        f"Sizes are the square root of a box's area, in pixels after resizing to fit {shapes}.",
    ]
    if tiny := np.sum(sides < SIDE_EDGES[0]):
        lines.append(
            f"Boxes under {SIDE_EDGES[0]} pixels are hard to detect: {tiny} of {len(sides)}."
        )
    if "train" in labels:
        in_train = np.bincount(labels["train"], minlength=len(dataset.categories))
        if rare := [
            c.name for c, n in zip(dataset.categories, in_train, strict=True) if n < FEW_OBJECTS
        ]:
            lines.append(f"Classes with under {FEW_OBJECTS} training boxes: {', '.join(rare)}.")
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[object]]) -> str:
    """Aligns the first column left and the others right."""
    cells = [["".join(filter(str.isprintable, str(cell))) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths, strict=True)])
        for name, *rest in cells
    )


def pick_samples(examples: Sequence[Example], count: int = 12) -> list[Example]:
    """A seeded choice that shows as many classes as it can."""
    pool = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))[:2000]]
    picked: list[Example] = []
    shown: set[int] = set()
    while pool and len(picked) < count:
        best = max(pool, key=lambda e: (not shown.issuperset(e.labels.tolist()), len(e.labels) > 0))
        pool.remove(best)
        picked.append(best)
        shown.update(best.labels.tolist())
    return picked


def draw_sheet(examples: Sequence[Example], categories: Sequence[Category]) -> Image.Image:
    """The examples with their labels, in a grid."""
    drawn = (draw_example(read_image(e.source), e, categories) for e in examples)
    return contact_sheet([ImageOps.contain(image, _TILE) for image in drawn], _COLUMNS)
