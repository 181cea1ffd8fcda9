"""Running a saved model on images."""

import collections
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import ImageSource
from ctx_tf.data.detections import Detections
from ctx_tf.data.images import read_image
from ctx_tf.data.pipeline import on_canvas
from ctx_tf.errors import UserError
from ctx_tf.models.records import to_detections
from ctx_tf.models.storage import Model, load_model

logger = logging.getLogger(__name__)

Image = str | os.PathLike[str] | bytes | ImageSource | NDArray[np.uint8]

_READ_AHEAD = 4


class Prediction(NamedTuple):
    pixels: NDArray[np.uint8]
    """The upright image."""
    detections: Detections
    """All of them, down to the score floor."""


def load_for_inference(model_dir: Path) -> Model:
    model = load_model(model_dir)
    finished, planned = len(model.run["finished"]), len(model.run["parts"])
    if not finished:
        raise UserError(f"{model_dir} has not finished a stage of training. Run `train` to resume.")
    if finished < planned:
        logger.warning("%s has finished only %d of its %d stages.", model_dir, finished, planned)
    model.detector.trunk.fold()
    return model


class Predictor:
    """A trained model. It compiles one XLA program for each canvas that it meets.

    Attributes:
        threshold: The operating score threshold that training chose.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.threshold = model, model.threshold
        self._canvases = Canvases(model.detector.canvases)
        size = tf.TensorSpec([1, 2], tf.int32)
        image, threshold = tf.TensorSpec([1, None, None, 3], tf.uint8), tf.TensorSpec([])
        self._detect = tf.function(
            model.detector, [image, size, size, threshold], jit_compile=True, autograph=False
        )

    def predict(
        self, images: Iterable[Image], score_threshold: float | None = None
    ) -> list[Detections]:
        """One record an image, with the detections that reach the threshold.

        Args:
            images: Paths, encoded images, or uint8 arrays [height, width, 3] in RGB order.
            score_threshold: By default the operating threshold. 0 gives all detections.
        """
        if isinstance(images, str | bytes | os.PathLike) or getattr(images, "ndim", 4) != 4:
            raise UserError("predict takes a list of images. For one image, pass [image].")
        threshold = self.threshold if score_threshold is None else score_threshold
        results = []
        for result in self.stream(images, max(threshold, self.threshold)):
            if isinstance(result, UserError):
                raise result
            results.append(result.detections.above(threshold))
        return results

    def stream(self, images: Iterable[Image], threshold: float) -> Iterator[Prediction | UserError]:
        """Each image's prediction, or why it could not be read. Owners reach `threshold`."""
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            pending = collections.deque[Future[Any]]()
            for image in images:
                pending.append(pool.submit(self._prepare, image))
                if len(pending) > _READ_AHEAD:
                    yield self._finish(pending.popleft(), threshold)
            for future in pending:
                yield self._finish(future, threshold)

    def _prepare(self, image: Image) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        pixels = _pixels(image)
        return pixels, on_canvas(pixels, self._canvases)

    def _finish(self, prepared: Future[Any], threshold: float) -> Prediction | UserError:
        try:
            pixels, canvas = prepared.result()
        except UserError as error:
            return error
        original = pixels.shape[:2]
        sizes = np.array([[self._canvases.fit(*original).size], [original]], np.int32)
        outputs = self._detect(canvas[None], *sizes, np.float32(threshold))
        outputs = tf.nest.map_structure(lambda x: x.numpy()[0], outputs)
        return Prediction(pixels, to_detections(outputs, self.model.categories))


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
