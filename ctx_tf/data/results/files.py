"""Another detector's rows, from a COCO results file or a folder of YOLO text files. N rows."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.data.images import walk
from ctx_tf.data.readers.draft import clean_name, read_lines
from ctx_tf.data.readers.yolo_config import is_names_file, read_names
from ctx_tf.errors import UserError

Row = dict[str, Any]
ImageKey = tuple[str, str]
"""A row's image id and file name. Either may be empty."""
Kind = tuple[Any, str]
"""A row's category id, or None, and its class name, which may be empty."""

_FIELDS = "image_id, category_id, bbox as [x, y, width, height] and score"
_COLUMNS = "class, x and y of the centre, width and height as shares, [confidence], [track id]"


@dataclass(frozen=True, eq=False)
class ResultRows:
    path: Path
    rows: list[Row]
    """As the file has them."""
    numbers: NDArray[np.float64]
    """[N, 6] x, y, width, height, score and attachment score."""
    kinds: list[Kind]
    by_image: dict[ImageKey, list[int]]
    is_yolo: bool
    """Boxes are then shares of the image, and classes count from 0."""

    @property
    def scores(self) -> NDArray[np.float64]:
        return self.numbers[:, 4]

    def corners(self, places: list[int], image: Example) -> NDArray[np.float64]:
        """One image's boxes as (x1, y1, x2, y2) in its pixels."""
        scale = [image.width, image.height] * 2 if self.is_yolo else 1
        return to_corners(self.numbers[places, :4] * scale)


def to_corners(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """[N, 4] boxes as COCO writes them, as (x1, y1, x2, y2)."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def id_key(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", and "" for None."""
    is_whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else str(int(value) if is_whole else value)


def load_rows(path: Path, *, scored: bool = True) -> ResultRows:
    """The rows of a file or folder. They need a class and a score only if `scored`."""
    is_yolo = path.is_dir() or path.suffix.lower() == ".txt"
    try:
        rows = _yolo_rows(path) if is_yolo else _json_rows(path)
    except OSError as error:
        raise UserError(f"Cannot read the results {path}: {error.strerror}.") from None
    numbers, kinds, by_image = np.zeros((len(rows), 6)), [], defaultdict(list)
    for r, row in enumerate(rows):
        try:
            x, y, width, height = row.pop("bbox") if is_yolo else row["bbox"]
            score = row["score"] if scored else row.get("score", 0)
            numbers[r] = x, y, width, height, score, row.get("attachment_score") or 0
            kind = row.get("category_id"), row.get("category") or row.get("category_name") or ""
            is_whole = row.keys() & {"image_id", "file_name"} and (kind != (None, "") or not scored)
        except AttributeError, KeyError, TypeError, ValueError:
            is_whole = False
        if not is_whole:
            raise UserError(f"Row {r + 1} of {path} needs {_FIELDS}, but is {row!r:.200}.")
        kinds.append((kind[0], kind[1] and clean_name(kind[1])))
        by_image[id_key(row.get("image_id")), str(row.get("file_name") or "")].append(r)
    for r in np.flatnonzero(~np.isfinite(numbers).all(1) | (numbers[:, 2:4] < 0).any(1)).tolist():
        raise UserError(
            f"Row {r + 1} of {path} has a negative size or a number that is not finite: "
            f"{rows[r]!r:.200}."
        )
    return ResultRows(path, rows, numbers, kinds, dict(by_image), is_yolo)


def _json_rows(path: Path) -> list[Any]:
    """A list of rows, or a whole COCO file, whose own lists then name its images and classes."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"The results file {path} is not JSON: {error}.") from None
    if isinstance(content, list):
        return content
    try:
        files = {id_key(i["id"]): i.get("file_name") for i in content.get("images", ())}
        names = {id_key(c["id"]): c["name"] for c in content.get("categories", ())}
        return [
            {
                "file_name": files.get(id_key(row.get("image_id"))),
                "category_name": names.get(id_key(row.get("category_id"))),
                **row,
            }
            for row in content["annotations"]
        ]
    except AttributeError, KeyError, TypeError:
        raise UserError(
            f"{path} is not a COCO results file: a list of rows with {_FIELDS}."
        ) from None


def _yolo_rows(path: Path) -> list[Row]:
    """The files of Ultralytics' `save_txt`, one an image. A classes.txt names their classes."""
    files = sorted(walk(path)) if path.is_dir() else [path]
    names = next((read_names(file) for file in files if is_names_file(file)), {})
    texts = [file for file in files if file.suffix.lower() == ".txt" and not is_names_file(file)]
    if not texts and any(file.suffix.lower() == ".json" for file in files):
        raise UserError(f"{path} is a folder without .txt files. Pass the results file in it.")
    rows = []
    for file in texts:
        parts = file.relative_to(path).parts or (file.name,)
        name = "/".join(part for part in parts if part != "labels")
        for number, line in enumerate(read_lines(file), 1):
            if line.strip():
                row = _yolo_row(line, f"Line {number} of {file}")
                named = (
                    {"category": names[row["category_id"]]} if row["category_id"] in names else {}
                )
                rows.append({"file_name": name, **row, **named})
    return rows


def _yolo_row(line: str, where: str) -> Row:
    """Confidence and track id are each optional. A whole number from 1 up is no confidence."""
    try:
        label, x, y, width, height, *rest = map(float, re.split(r"[\s,]+", line.strip()))
        is_tracked = bool(rest) and rest[-1].is_integer() and (len(rest) == 2 or rest[-1] > 1)
        track = {"track_id": int(rest.pop())} if is_tracked else {}
        [score] = rest or [1.0]
        if not label.is_integer() or max(x, y, width, height) > 2 or score > 1:
            raise ValueError
    except ValueError:
        raise UserError(f"{where} must be: {_COLUMNS}. It is: {line:.200}") from None
    box = x - width / 2, y - height / 2, width, height
    return {"category_id": int(label), "bbox": box, "score": score, **track}
