"""What `predict` gives for one image."""

from __future__ import annotations  # pdoc reads them, and some name what is not imported.

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ctx_tf.data.attachments import Roles
from ctx_tf.data.images import image_size, read_image
from ctx_tf.data.names import class_key
from ctx_tf.data.results import to_rows
from ctx_tf.errors import UserError
from ctx_tf.inference.external.libraries import to_supervision
from ctx_tf.reporting.people import Row, people_rows
from ctx_tf.structures.detections import Detections, Id

if TYPE_CHECKING:
    from ctx_tf.reporting.explanation import Explanation


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Detections):
    """An image's detections, with what it takes to list its people and to draw it."""

    image: Any = field(repr=False)
    """The upright uint8 RGB pixels, or what `read_image` takes, which is read only to be drawn."""
    threshold: float
    """The score that a detection needs to be in `people` and in drawings."""
    roles: Roles | None = None
    """With the required items. None where nothing is linked to people."""
    file_name: str | None = None
    image_id: Id | None = None
    explanation: Explanation | None = field(default=None, repr=False)
    external_rows: Sequence[Row] = field(default=(), repr=False)
    """For each detection, the row of a results file that it came from."""
    external_places: Sequence[int] = field(default=(), repr=False)
    """And that row's place in the file."""

    @property
    def people(self) -> list[Row]:
        """The rows of people.json. An `id` is a detection's place here, counted from 1."""
        return self.people_rows(1)

    def people_rows(self, first_id: int) -> list[Row]:
        rows = people_rows(self, self.roles, self.threshold, first_id) if self.roles else []
        return [{"image_id": self.image_id, "file_name": self.file_name, **row} for row in rows]

    def detection_rows(self, first_id: int) -> list[Row]:
        """The rows of detections.json. Those of a results file keep their box and other fields."""
        rows = to_rows([self.image_id], [self.file_name], [self])  # type: ignore[list-item]
        for row in rows:
            row["id"] += first_id - 1
            row["attached_to"] = row["attached_to"] and row["attached_to"] + first_id - 1
        if not self.external_rows:
            return rows
        pairs = zip(self.external_rows, rows, strict=True)
        return [{**old, **new, "bbox": old.get("bbox", new["bbox"])} for old, new in pairs]

    def draw(self, classes: Collection[str] | None = None) -> Image.Image:
        """The detections that reach the threshold, with each person's verdict on required items.

        Args:
            classes: Draws only these, however they are spelt. Verdicts are drawn with the people.
        """
        from ctx_tf.reporting.drawing import draw_detections
        from ctx_tf.reporting.marks import shrinkage

        kept = self.scores >= self.threshold
        if classes is not None:
            wanted = {
                class_key(name) for name in ([classes] if isinstance(classes, str) else classes)
            }
            kept &= np.array([class_key(name) in wanted for name in self.names], bool)
        shown = self.select(np.flatnonzero(kept))
        pixels = self.image
        if isinstance(pixels, str | bytes | os.PathLike):
            size = image_size(pixels)
            pixels = read_image(pixels, shrinkage(*size))
            shown = replace(shown, boxes=shown.boxes * max(pixels.shape[:2]) / max(size))
        elif not isinstance(pixels, np.ndarray) or pixels.shape[2:] != (3,):
            pixels = read_image(pixels)
        required = self.roles.required_items if self.roles else ()
        return draw_detections(pixels, shown, required, shown._tags())

    def to_supervision(self) -> Any:
        """As supervision's `Detections`, with the links and verdicts in `data`."""
        return to_supervision(self, self.external_rows)

    def select(self, indices: NDArray[Any]) -> Self:
        rows: Any
        places: Any
        rows, places = (
            [values[index] for index in indices] if values else []
            for values in (self.external_rows, self.external_places)
        )
        return replace(super().select(indices), external_rows=rows, external_places=places)

    def _tags(self) -> Mapping[int, str]:
        return {}

    def _repr_jpeg_(self) -> bytes:
        """How notebooks show it."""
        return jpeg(self.draw())


Stream = Callable[[Iterable[Any]], Iterator[Result | UserError]]
"""A model's `stream`, with its options bound."""


def jpeg(picture: Image.Image) -> bytes:
    picture.save(encoded := io.BytesIO(), "JPEG", quality=90, subsampling="4:4:4")
    return encoded.getvalue()
