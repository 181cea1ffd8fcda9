"""Running a converted detector on LiteRT, in int8. This imports no TensorFlow."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ctx_tf.colours import PADDING
from ctx_tf.data.canvas import Inputs, flat_inputs
from ctx_tf.data.images import image_size, read_image
from ctx_tf.inference.litert import Interpreters
from ctx_tf.inference.outline import Outline, Task
from ctx_tf.structures.tensors import PaddedDetections
from ctx_tf.weights_file import Arrays

if TYPE_CHECKING:
    from ctx_tf.inference.runner import Runner
    from ctx_tf.inference.tensorflow_backend import TensorFlowBackend

_LEAST_OVERSAMPLING = 1.5
"""A large JPEG is decoded at no less than this many times its size on the canvas."""


class LiteRtBackend:
    """The file only detects. For any other task, the detector is loaded on TensorFlow.

    Args:
        content: The file that `convert_detector` made.
        load: Gives the float32 detector behind it, the same at each call.
    """

    precision = "int8"

    def __init__(
        self, content: bytes, outline: Outline, load: Callable[[], TensorFlowBackend]
    ) -> None:
        self.content, self.outline, self._load = content, outline, load
        self._interpreters = Interpreters(content)

    @property
    def tensorflow(self) -> TensorFlowBackend:
        return self._load()

    def read(self, source: Any) -> tuple[NDArray[np.uint8] | None, Inputs]:
        """An image's pixels, unless they were not all decoded, and the inputs of its pass.

        Pillow resizes it, to within one level of what `ops.images.place` gives.
        """
        is_array = isinstance(source, np.ndarray)
        original = np.array(source.shape[:2] if is_array else image_size(source), np.int32)
        canvas, size = self.outline.canvases.fit_with(np, original)
        shrink = max(1, int(min(original / size) / _LEAST_OVERSAMPLING))
        pixels = resized = source if is_array else read_image(source, shrink)
        if not np.array_equal(pixels.shape[:2], size):
            resized = Image.fromarray(pixels).resize(size.tolist()[::-1], Image.Resampling.BILINEAR)
        image = np.tile(np.array(PADDING, np.uint8), (1, canvas[1], 1)).repeat(canvas[0], axis=0)
        image[: size[0], : size[1]] = resized
        inputs = {"image": image, "image_size": size, "original_size": original}
        return pixels if np.array_equal(pixels.shape[:2], original) else None, inputs

    def runner(self, task: Task = "detect", explain: bool = False) -> LiteRtBackend | Runner:
        return self if task == "detect" and not explain else self.tensorflow.runner(task, explain)

    def map[Item](self, items: Iterable[tuple[Item, Inputs | None]]) -> Iterator[tuple[Item, Any]]:
        """As `Runner.map`. A result is the padded detections and the pass's by-products."""
        batches = ((item, inputs and _as_batch(inputs)) for item, inputs in items)
        for item, outputs in self._interpreters.map(batches):
            yield item, outputs and _from_batch(outputs)


def _as_batch(inputs: Inputs) -> Arrays:
    return {name: np.asarray(x)[None] for name, x in flat_inputs(inputs).items()}


def _from_batch(outputs: Arrays) -> tuple[PaddedDetections, Arrays]:
    """A file has no empty outputs, so a detector without items lacks two."""
    rows = {name: x[0] for name, x in outputs.items()}
    rows.setdefault("p_lacks", rows["scores"][:, None][:, :0])
    rows.setdefault("verdicts", rows["labels"][:, None][:, :0])
    return PaddedDetections(*map(rows.pop, PaddedDetections._fields)), rows
