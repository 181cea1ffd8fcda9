"""MATLAB files of candidate boxes, one an image, as MCG and Selective Search write them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.data.images import walk
from ctx_tf.data.names import FileIndex, folded
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.readers.files import absolute
from ctx_tf.errors import UserError

BOX_ORDERS = ("xyxy0", "xyxy1", "yxyx0", "yxyx1")
"""The columns, then the number of the first pixel. Both corners are pixels of the box."""
_SLACK = 1.0


def find_mats(folder: Path, examples: Sequence[Example]) -> dict[Path, list[Example]]:
    """Each NAME.mat or NAME_boxes.mat under a folder, with the images of that name.

    Of several files, an image takes the one whose folders are named most like its own.
    """
    mats = [
        (file, absolute(file).parent / name)
        for file in (walk(folder) if folder.is_dir() else [folder])
        if file.suffix.lower() == ".mat"
        for name in {file.stem, re.sub("(?i)_boxes$", "", file.stem)}
    ]
    index, found = FileIndex(name for _, name in mats), defaultdict(list)
    for example in examples:
        if files := [mats[p][0] for p in index.find(example.file_name, any_suffix=True)[1]]:
            found[files[0] if len(files) == 1 else _nearest(files, example)].append(example)
    return found


def _nearest(files: list[Path], example: Example) -> Path:
    own = {*folded(example.source if isinstance(example.source, Path) else example.file_name)}
    fits = [len(own.intersection(folded(absolute(file).parent))) for file in files]
    if fits.count(max(fits)) > 1:
        raise UserError(
            f"The boxes of {example.file_name} could be any of {listing(files)}. "
            "Pass the right folder as --proposals."
        )
    return files[fits.index(max(fits))]


def read_mat(path: Path, box_order: str, height: int, width: int) -> NDArray[np.float64]:
    """[N, 4] as (x1, y1, x2, y2), best first."""
    raw, scores = _load(path)
    if scores is not None:
        raw = raw[np.argsort(-scores, kind="stable")]
    elif (np.diff(raw[:, :2], axis=0) >= 0).all(axis=0).any():
        # Sorted by place, as Selective Search's are: the first N would cover one side alone.
        raw = np.random.default_rng(0).permutation(raw)

    def fits(order: str, slack: float = 0) -> bool:
        boxes = _corners(raw, order)
        inside = (boxes >= -slack) & (boxes <= np.tile([width, height], 2) + slack)
        return bool(inside.all() and (boxes[:, 2:] >= boxes[:, :2]).all())

    if not fits(box_order):
        others = [order for order in BOX_ORDERS if fits(order)]
        if others or not fits(box_order, _SLACK):
            fix = f"They fit as {' or '.join(others)}." if others else _no_order_fits(raw)
            raise UserError(
                f"The boxes in {path} do not fit the image, {width} wide and {height} high, "
                f"under --box_order={box_order}. {fix}"
            )
    return _corners(raw, box_order)


def _no_order_fits(raw: NDArray[np.float64]) -> str:
    if (raw[:, 2:] < raw[:, :2]).any():
        return "Some end before they begin. They must be two corners, not a corner and a size."
    return (
        f"They run from {raw.min():g} to {raw.max():g} and fit no order. "
        "Were they made for another image, or another size of it?"
    )


def _corners(raw: NDArray[np.float64], box_order: str) -> NDArray[np.float64]:
    boxes = raw if box_order.startswith("xy") else raw[:, [1, 0, 3, 2]]
    return boxes - int(box_order[-1]) + [0, 0, 1, 1]


def _load(path: Path) -> tuple[NDArray[np.float64], NDArray[np.float64] | None]:
    from scipy.io import loadmat  # Slow to import, and seldom needed.

    try:
        with path.open("rb") as stream:
            content = loadmat(stream, variable_names=["boxes", "scores"])
    except NotImplementedError:
        raise UserError(
            f"{path} is in MATLAB's v7.3 format, which is not read. Save it with `save -v7`."
        ) from None
    except Exception as error:  # SciPy raises half a dozen kinds for a damaged file.
        raise UserError(f"Cannot read {path} as a MATLAB file: {error}.") from None
    boxes, scores = content.get("boxes"), content.get("scores")
    if not _is_numbers(boxes) or (boxes.size and boxes.shape[1:] != (4,)):
        raise UserError(f"{path} needs `boxes`: one image's N x 4 matrix of finite numbers.")
    boxes = boxes.reshape(-1, 4).astype(np.float64)
    if scores is not None and not (_is_numbers(scores) and scores.size == len(boxes)):
        raise UserError(f"`scores` in {path} needs a finite number for each of {len(boxes)} boxes.")
    return boxes, None if scores is None else scores.ravel().astype(np.float64)


def _is_numbers(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
    return is_numeric and bool(np.isfinite(value).all())
