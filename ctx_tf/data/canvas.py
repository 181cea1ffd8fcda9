"""The few fixed canvases that images are resized and padded to, so that shapes stay static."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctx_tf.errors import UserError

CANVAS_MULTIPLE = 32

Inputs = dict[str, Any]


class Fit(NamedTuple):
    """An image's canvas and its resized size, both as (height, width)."""

    canvas: Any
    size: Any


@dataclass(frozen=True)
class Canvases:
    """An image goes to the canvas where it comes out largest; of equals, to the first."""

    shapes: tuple[tuple[int, int], ...] = ((480, 640), (640, 480), (576, 576))

    def __post_init__(self) -> None:
        shapes = np.asarray(self.shapes)
        if shapes.shape[1:] != (2,) or np.any(shapes <= 0) or np.any(shapes % CANVAS_MULTIPLE):
            raise UserError(
                f"Canvases must be (height, width) pairs in multiples of {CANVAS_MULTIPLE},"
                f" not {self.shapes}."
            )
        object.__setattr__(self, "shapes", tuple(map(tuple, shapes.tolist())))

    def fit(self, height: int, width: int) -> Fit:
        canvas, size = self.fit_with(np, np.array([height, width]))
        return Fit(tuple(canvas.tolist()), tuple(size.tolist()))

    def fit_with(self, xp: Any, size: Any) -> Fit:
        """`fit` for a (height, width) array, in any library `xp` that has NumPy's functions."""
        shapes, size = xp.asarray(self.shapes, "float64"), xp.asarray(size, "float64")
        scales = xp.amin(shapes / size, axis=1)
        resized = xp.maximum(xp.floor(size * xp.amax(scales) + 0.5), xp.ones_like(size))
        canvas = xp.take(shapes, xp.argmax(scales), axis=0)
        return Fit(xp.asarray(canvas, "int32"), xp.asarray(resized, "int32"))


def resized_boxes(
    boxes: NDArray[Any], original: Sequence[int], size: Sequence[int], flipped: bool = False
) -> NDArray[np.float64]:
    """Boxes [N, 4] after their image is resized from one (height, width) to another."""
    boxes = boxes * np.tile([size[1] / original[1], size[0] / original[0]], 2)
    if flipped:
        boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [size[1], 0, size[1], 0]
    return boxes


def flat_inputs(inputs: Inputs) -> Inputs:
    """Under the names of a LiteRT file's signature, which has no nesting."""
    flat = dict(inputs)
    flat |= {f"external_{name}": x for name, x in flat.pop("external_boxes", {}).items()}
    if truth := flat.pop("truth", None):
        flat |= {f"truth_{name}": x for name, x in truth._asdict().items()}
    return flat
