"""What predicting needs to know of a detector, short of its network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from ctx_tf.data.attachments import Roles
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category

Task = Literal["detect", "link", "rescore"]


class FileBoxes(NamedTuple):
    """The settings of a `FileProposer`."""

    most: int
    scored: bool


@dataclass(frozen=True)
class Outline:
    categories: tuple[Category, ...]
    roles: Roles | None
    canvases: Canvases
    file_boxes: FileBoxes | None
    """None where the detector finds its own boxes."""
    threshold: float
    items: tuple[str, ...]
    other_items: tuple[str, ...]
    """The classes that only the class-agnostic linker links."""
    has_close_look: bool
    max_detections: int

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Reads what `dataclasses.asdict` gave."""
        return cls(
            tuple(Category(**fields) for fields in saved["categories"]),
            saved["roles"] and Roles.from_json(saved["roles"]),
            Canvases(**saved["canvases"]),
            saved["file_boxes"] and FileBoxes(*saved["file_boxes"]),
            saved["threshold"],
            tuple(saved["items"]),
            tuple(saved["other_items"]),
            saved["has_close_look"],
            saved["max_detections"],
        )
