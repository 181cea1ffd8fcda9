"""The rows of YOLO label files: boxes and polygons, with whatever a tracker wrote after them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.readers.draft import Draft, Notes, Shape, bounds, read_lines, to_pixels
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Id

_LABEL_LINE = re.compile(rb"^\W*\d[-+\d.eE]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)
_DOTA_ROW = re.compile(r"((?:[-\d.]+\s+){8})([^\W\d].*?)(?:\s+\d)?")
_DOTA_HEADER = ("imagesource:", "gsd:")
_Values = NDArray[np.float64]


@dataclass(slots=True)
class Row:
    draft: Draft
    file: Path
    line: int
    category: Id
    values: _Values


def holds_labels(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_LABEL_LINE.search(stream.read(400).replace(b"\0", b"")))


def read_rows(file: Path, draft: Draft, category_of: Callable[[str], Id]) -> list[Row]:
    """A file's rows. DOTA's, with corners in pixels and then a name, become polygons."""
    rows = []
    for number, line in enumerate(read_lines(file), 1):
        text = line.partition("#")[0].strip()
        if not text.strip(",;") or text.startswith(_DOTA_HEADER):
            continue
        try:
            if dota := _DOTA_ROW.fullmatch(text):
                name, size = dota[2], (draft.width, draft.height)
                values = np.array(dota[1].split(), np.float64) / np.tile(size, 4)
            else:
                # Commas part the values only where nothing else does, as they may be decimal ones.
                fields = re.split(r",?\s+|\s*;\s*", text)
                name, *numbers = fields if len(fields) > 1 else text.split(",")
                values = np.array(numbers, np.float64)
            rows.append(Row(draft, file, number, category_of(name), values))
        except ValueError as error:
            raise UserError(f"{file}, line {number}: {error}.") from error
    return rows


def add_shapes(rows: Sequence[Row], has_keypoints: bool, notes: Notes) -> None:
    """Adds each row's shape to its draft. The rows are judged together, as one can be ambiguous."""
    coordinates = _layout([row.values for row in rows if len(row.values) > 5], has_keypoints)
    for row in rows:
        values = row.values[: coordinates(row.values)].tolist()
        if len(values) < len(row.values):
            notes.add("Scores, track ids or keypoints after a shape, ignored", row.draft.file_name)
        try:
            row.draft.shapes.append(_shape(row.category, values, row.draft))
        except ValueError as error:
            raise UserError(f"{row.file}, line {row.line}: {error}.") from error


def _layout(long: Sequence[_Values], has_keypoints: bool) -> Callable[[_Values], int]:
    """How many of a row's values are coordinates, given the rows with more than a box and score."""
    lengths = {len(values) for values in long}
    if len(lengths) == 1 and len(long[0]) > 6:
        flags = np.array([values[6::3] for values in long])
        has_keypoints |= bool(np.isin(flags, (0, 1, 2)).all() and (flags == 2).any())
    are_whole = all(values[-1] % 1 == 0 for values in long)
    # Nobody labels triangles only: these are boxes with two further values.
    are_boxes = lengths == {6} and all(map(_is_box, long)) and (are_whole or len(long) >= 10)
    tracked = int(are_whole and any(values[-1] >= 2 for values in long))
    # Rows of one odd length may as well be keypoints, unless they are turned boxes.
    is_odd = all((length - tracked) % 2 for length in lengths)
    scored = int(is_odd and (len(lengths) > 1 or lengths == {9 + tracked} or tracked))

    def coordinates(values: _Values) -> int:
        count = len(values)
        has_id = count in (6, 7) and any(v % 1 == 0 and not 0 <= v <= 1 for v in values[4:])
        return 4 if count <= 5 or has_keypoints or are_boxes or has_id else count - tracked - scored

    return coordinates


def _is_box(values: _Values) -> bool:
    centre, size = values[:2], values[2:4]
    return bool((size > 0).all() and (abs(centre - 0.5) + size / 2 < 0.52).all())


def _shape(category: Id, values: list[float], draft: Draft) -> Shape:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            "expected a class, then `x y width height` or a polygon's `x y` pairs. "
            "Keypoints need `kpt_shape` in data.yaml"
        )
    if sum(value > 2 for value in values) * 2 >= len(values):
        raise ValueError("the coordinates look like pixels, but YOLO needs shares from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return Shape(category, to_pixels(corners, draft.height, draft.width))
    polygon = np.array(to_pixels(values, draft.height, draft.width))
    return Shape(category, bounds([polygon]), mask=[polygon])
