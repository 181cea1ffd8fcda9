"""Pictures of labelled and detected objects. Images come in as uint8 RGB, [height, width, 3]."""

import colorsys
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ctx_tf.data.dataset import Category, Example
from ctx_tf.reporting.marks import Colour, Mark, draw_marks, short
from ctx_tf.structures.detections import NO_OWNER, Detections, Id, Verdict

VERDICT_MARKS = {
    Verdict.LACKS: Mark((200, 0, 20), "✘ no {item}", brief="✘", weight=2.5),
    Verdict.UNSURE: Mark((255, 215, 0), "? {item}", brief="?", weight=1, dashed=True),
    Verdict.HAS: Mark((235, 245, 255), "✓ {item}", brief="", weight=0.8),
}
"""Gravest first. Each has its own sign, line and lightness, so none is told by hue alone."""


def class_colour(category_id: Id) -> Colour:
    """A light colour that depends on the id alone. Nearby integer ids get distant hues."""
    key = zlib.crc32(category_id.encode()) if isinstance(category_id, str) else category_id
    hue = (0.35 + key * (math.sqrt(5) - 1) / 2) % 1
    lightness = (0.55, 0.65, 0.6)[key % 3]
    if 0.57 < hue < 0.8:  # Blues and violets are too dark for black text.
        lightness += 0.17
    red, green, blue = colorsys.hls_to_rgb(hue, lightness, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_example(
    image: NDArray[np.uint8], example: Example, categories: Sequence[Category]
) -> Image.Image:
    """The image with its labelled objects, each joined to its owner where that is known."""
    owners = np.full(len(example.labels), NO_OWNER) if example.owners is None else example.owners
    kinds = [categories[label] for label in example.labels]
    marks = [
        _class_mark(kind.id, kind.name, " (crowd)" * int(crowd), owner)
        for kind, crowd, owner in zip(kinds, example.crowd, owners, strict=True)
    ]
    return draw_marks(image, example.boxes, marks)


def draw_detections(
    image: NDArray[np.uint8],
    found: Detections,
    required_items: Sequence[str] = (),
    tags: Mapping[int, str] | None = None,
) -> Image.Image:
    """The image with all of `found`, each object joined to its person.

    With required items, people show their verdicts and all else recedes. A tag, by detection,
    opens its label.
    """
    marks = []
    for d, (id_, name, owner) in enumerate(
        zip(found.category_ids, found.names, found.attached_to, strict=True)
    ):
        mark = _class_mark(id_, name, f" {found.scores[d]:.2f}", owner)
        if required_items:
            verdicts = {short(item): found.verdicts[item][d] for item in required_items}
            mark = _verdict_mark(verdicts) or replace(mark, text="", weight=0.4)
        if tag := (tags or {}).get(d):
            mark = replace(
                mark, text=f"{tag} {mark.text}".strip(), brief=f"{tag} {mark.brief}".strip()
            )
        marks.append(mark)
    return draw_marks(image, found.boxes, marks, _tally(found, required_items))


def _class_mark(category_id: Id, name: str, note: str, owner: int) -> Mark:
    return Mark(class_colour(category_id), short(name) + note, owner, brief="", key=short(name))


def _verdict_mark(verdicts: Mapping[str, int]) -> Mark | None:
    """The mark of a person's gravest verdict, with the items that have it."""
    for verdict, mark in VERDICT_MARKS.items():
        if texts := [mark.text.format(item=i) for i, own in verdicts.items() if own == verdict]:
            return replace(mark, text="" if verdict == Verdict.HAS else "  ".join(texts))
    return None


def _tally(found: Detections, items: Sequence[str]) -> list[Mark]:
    """How many people have each verdict on each item."""
    return [
        replace(mark, text=f"{mark.text.format(item=short(item))}: {count}")
        for verdict, mark in VERDICT_MARKS.items()
        for item in items
        if (count := np.count_nonzero(found.verdicts[item] == verdict))
    ]


def contact_sheet(
    images: Sequence[Image.Image], columns: int | None = None, max_side: int = 800
) -> Image.Image:
    """The images in rows, about as many across as down, each shrunk to `max_side` at most."""
    gap = 6
    tiles = [
        ImageOps.contain(image, (max_side, max_side)) if max(image.size) > max_side else image
        for image in images
    ]
    columns = columns or max(1, math.ceil(math.sqrt(len(tiles))))
    width = max((tile.width for tile in tiles), default=0) + gap
    height = max((tile.height for tile in tiles), default=0) + gap
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * width + gap, rows * height + gap), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        left = column * width + (width + gap - tile.width) // 2
        sheet.paste(tile, (left, row * height + (height + gap - tile.height) // 2))
    return sheet
