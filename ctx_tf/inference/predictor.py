"""Running a saved model on images."""

import collections
import functools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import ImageSource, Proposed
from ctx_tf.data.images import read_image
from ctx_tf.data.proposals import given_boxes
from ctx_tf.data.results import Row
from ctx_tf.errors import UserError
from ctx_tf.inference.explanations import to_explanation
from ctx_tf.inference.external.detections import Theirs
from ctx_tf.inference.external.sources import Given, read_given, within
from ctx_tf.inference.runner import Linking, Pass, Placed, Rescoring
from ctx_tf.inference.tiles import detect_in_tiles
from ctx_tf.models import storage
from ctx_tf.models.detector import Outputs
from ctx_tf.models.records import to_detections
from ctx_tf.models.scene import Scene
from ctx_tf.reporting.explanation import Explanation
from ctx_tf.structures.detections import Detections

logger = logging.getLogger(__name__)

Image = str | os.PathLike[str] | bytes | ImageSource | NDArray[np.uint8]

_READ_AHEAD = 4
_ROWS_A_STEP = 100
"""Given detections are padded to a multiple of this, so that a GPU compiles few shapes."""


class Prediction(NamedTuple):
    pixels: NDArray[np.uint8]
    """The upright image."""
    detections: Detections
    """All of them, down to the score floor."""
    explanation: Explanation | None = None
    rows: Sequence[Row] = ()
    """For each detection, the row of a results file that it came from."""


def load_for_inference(model_dir: Path | None) -> storage.Model:
    """None opens the pretrained model."""
    model_dir = model_dir or storage.PRETRAINED_DIR
    model = storage.load_model(model_dir)
    finished, planned = len(model.run["finished"]), len(model.run["parts"])
    if not finished:
        raise UserError(f"{model_dir} has not finished a stage of training. Run `train` to resume.")
    if finished < planned:
        logger.warning("%s has finished only %d of its %d stages.", model_dir, finished, planned)
    model.detector.trunk.fold()
    return model


class Predictor:
    """A trained model.

    Attributes:
        threshold: The operating score threshold that training chose.
    """

    def __init__(self, model: storage.Model) -> None:
        self.model, self.threshold = model, model.threshold
        self._canvases = Canvases(model.detector.canvases)
        self._pass = functools.cache(functools.partial(Pass, model.detector))

    def predict(
        self,
        images: Iterable[Image],
        score_threshold: float | None = None,
        *,
        tile: int | None = None,
        results: Any = None,
        proposals: Any = None,
        box_order: str | None = None,
        data: str | os.PathLike[str] | None = None,
    ) -> list[Detections]:
        """One record an image, with the detections that reach the threshold.

        Args:
            images: Paths, encoded images, or uint8 arrays [height, width, 3] in RGB order.
            score_threshold: By default the operating threshold. 0 gives all detections.
            tile: Also look at overlapping squares of this many pixels a side.
            results: Another detector's, to rescore and link: a COCO results file, or for each
                image a record or dict of `boxes`, `scores`, and `names` or `category_ids`.
            proposals: For a model trained on boxes from files: such files, or for each image its
                boxes [N, 4], best first. A scored model takes records, as in `results`.
            box_order: Of .mat files.
            data: The annotation file that says what a results file's ids stand for.
        """
        if isinstance(images, str | bytes | os.PathLike) or getattr(images, "ndim", 4) != 4:
            raise UserError("predict takes a list of images. For one image, pass [image].")
        threshold = self.threshold if score_threshold is None else score_threshold
        given = None
        if self.model.detector.takes_boxes or any(
            option is not None for option in (results, proposals, box_order, data)
        ):
            images = list(images)
            given = read_given(self.model, images, proposals, box_order, results, data)
        found = []
        for result in self.stream(images, max(threshold, self.threshold), given, tile):
            if isinstance(result, UserError):
                raise result
            found.append(result.detections.above(threshold))
        return found

    def stream(
        self,
        images: Iterable[Image],
        threshold: float,
        given: Sequence[Given] | None = None,
        tile: int | None = None,
        explain: bool = False,
    ) -> Iterator[Prediction | UserError]:
        """Each image's prediction, or why it has none. Owners reach `threshold`."""
        if tile is not None and not (isinstance(tile, Integral) and tile > 0):
            raise UserError(f"tile is a side in pixels, such as 640, and not {tile!r}.")
        if tile and (explain or any(entry.boxes is not None for entry in given or ())):
            raise UserError("--tile cannot be combined with --explain, --results or --proposals.")
        for place, prepared in enumerate(self._read_ahead(images)):
            try:
                pixels, placed = prepared.result()
                if tile and tile < max(placed.original):
                    yield Prediction(pixels, self._tiled(pixels, placed, tile, threshold))
                else:
                    boxes = given[place].boxes if given else None
                    yield self._whole(pixels, placed, boxes, threshold, explain)
            except UserError as error:
                yield error

    def _read_ahead(self, images: Iterable[Image]) -> Iterator[Future[tuple[Any, Placed]]]:
        def prepare(image: Image) -> tuple[NDArray[np.uint8], Placed]:
            pixels = _pixels(image)
            return pixels, Placed.of(pixels, self._canvases)

        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            pending = collections.deque[Future[Any]]()
            for image in images:
                pending.append(pool.submit(prepare, image))
                if len(pending) > _READ_AHEAD:
                    yield pending.popleft()
            yield from pending

    def _whole(
        self,
        pixels: NDArray[np.uint8],
        placed: Placed,
        boxes: Proposed | Theirs | None,
        threshold: float,
        explain: bool,
    ) -> Prediction:
        detector, rows = self.model.detector, list[Row]()
        if isinstance(boxes, Theirs):
            given = _all_given(Proposed(boxes.boxes, boxes.labels, boxes.scores), placed)  # type: ignore[arg-type]
            outputs, evidence = self._pass(Rescoring, explain)(placed, threshold, given)
            found, rows = boxes.revised(outputs.scores, outputs.owners, outputs.owner_scores)
        else:
            best = None
            if boxes is not None:
                inside, count = within(boxes, *placed.original), detector.proposer.count
                best = given_boxes(inside, placed.original, placed.size, False, count)
            outputs, evidence = self._pass(Scene, explain)(placed, threshold, best)
            found = to_detections(outputs, self.model.categories)
        why = evidence and to_explanation(evidence, placed.canvas, placed.size, detector, threshold)
        return Prediction(pixels, found, why, rows)

    def _tiled(
        self, pixels: NDArray[np.uint8], placed: Placed, tile: int, threshold: float
    ) -> Detections:
        def detect(window: NDArray[np.uint8]) -> Outputs:
            return self._pass(Scene, False)(Placed.of(window, self._canvases), threshold)[0]

        merged = _all_given(detect_in_tiles(pixels, tile, detect), placed)
        outputs, _ = self._pass(Linking, False)(placed, threshold, merged)
        return to_detections(outputs, self.model.categories)


def _all_given(found: Proposed, placed: Placed) -> dict[str, NDArray[Any]]:
    """The scene input "given" with every detection in its place. A label of -1 is passed over."""
    count = _ROWS_A_STEP * math.ceil(max(len(found.boxes), 1) / _ROWS_A_STEP)
    given = given_boxes(found, placed.original, placed.size, False, count)
    known = given["valid"] & (given["labels"] >= 0)
    return {**given, "valid": known, "labels": np.where(known, given["labels"], 0)}


def _pixels(image: Image) -> NDArray[np.uint8]:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, bytes) or hasattr(image, "read_bytes"):
        return read_image(image)  # type: ignore[arg-type]
    array = np.asarray(image)
    array = array[..., None] if array.ndim == 2 else array
    if array.dtype != np.uint8 or array.shape[2:] not in ((1,), (3,), (4,)) or not array.size:
        raise UserError(
            f"An image must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}."
        )
    return np.repeat(array, 3, axis=2) if array.shape[2] == 1 else array[..., :3]
