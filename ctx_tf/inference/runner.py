"""The traced passes of a detector over one image. N boxes, D detections."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.pipeline import on_canvas
from ctx_tf.inference.explanations import Evidence, class_scores, gather_evidence
from ctx_tf.models.detector import Detector, Outputs
from ctx_tf.models.heads.selection import Found
from ctx_tf.models.proposals.base import FileProposer, Proposals, nothing_given
from ctx_tf.models.scene import Scene
from ctx_tf.ops import boxes as box_ops


def traced(function: Callable[..., Any], specs: Sequence[Any]) -> Callable[..., Any]:
    """One trace for all canvases. A GPU compiles it for each; on a CPU that takes too long."""
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    return tf.function(function, specs, jit_compile=on_gpu, autograph=False)


class Placed(NamedTuple):
    """An image on its canvas. Sizes are (height, width)."""

    canvas: NDArray[np.uint8]
    size: tuple[int, ...]
    original: tuple[int, ...]

    @classmethod
    def of(cls, pixels: NDArray[np.uint8], canvases: Canvases) -> "Placed":
        original = pixels.shape[:2]
        return cls(on_canvas(pixels, canvases), canvases.fit(*original).size, original)


class Linking(Scene):
    """The given detections stand in for the proposer's and all come back, in their own order."""

    @cached_property
    def proposals(self) -> Proposals:
        boxes, valid, logits = FileProposer(scored=True).propose(self)
        return Proposals(box_ops.clip(boxes, self.image_size), valid, logits)

    @cached_property
    def found(self) -> Found:
        given, valid = self.inputs["given"], self.regions.valid
        places = tf.range(tf.shape(valid)[1]) + tf.zeros_like(given["labels"])
        return Found(self.regions.boxes, given["scores"], given["labels"], places, valid)


class Rescoring(Linking):
    """As `Linking`, with each score corrected by the head and the contexts."""

    @cached_property
    def found(self) -> Found:
        found = super().found
        return found._replace(scores=class_scores(self.predictions, found))


class Pass:
    """Runs one kind of scene, and on request gathers the evidence for its scores."""

    def __init__(self, detector: Detector, kind: type[Scene], explain: bool) -> None:
        def run(inputs: Mapping[str, Any], original: tf.Tensor, threshold: tf.Tensor) -> Any:
            scene = kind(detector, inputs)
            outputs = detector.outputs_of(scene, original, threshold)
            return outputs, gather_evidence(scene) if explain else None

        size = tf.TensorSpec([1, 2], tf.int32)
        inputs = {"image": tf.TensorSpec([1, None, None, 3], tf.uint8), "image_size": size}
        if kind is not Scene or detector.takes_boxes:
            count = detector.proposer.count if kind is Scene else None
            inputs["given"] = {
                name: tf.TensorSpec([1, count, *x.shape[2:]], x.dtype)
                for name, x in nothing_given(1).items()
            }
        self._run = traced(run, [inputs, size, tf.TensorSpec([])])

    def __call__(
        self, image: Placed, threshold: float, given: Mapping[str, NDArray[Any]] | None = None
    ) -> tuple[Outputs, Evidence | None]:
        """Takes and gives NumPy arrays without the batch axis."""
        size, original = np.array([[image.size], [image.original]], np.int32)
        inputs: dict[str, Any] = {"image": image.canvas[None], "image_size": size}
        if given is not None:
            inputs["given"] = {name: x[None] for name, x in given.items()}
        results = self._run(inputs, original, np.float32(threshold))
        return tf.nest.map_structure(lambda x: None if x is None else x.numpy()[0], results)
