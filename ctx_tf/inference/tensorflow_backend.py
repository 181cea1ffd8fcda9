"""Running a detector on TensorFlow, in float32 or bfloat16."""

import functools
import threading
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases, Inputs
from ctx_tf.data.digests import digest
from ctx_tf.data.images import ImageLike, read_image
from ctx_tf.data.inputs import image_inputs, input_specs
from ctx_tf.hardware import Hardware
from ctx_tf.inference.explanations import gather_evidence
from ctx_tf.inference.external.forward import use_external_detections
from ctx_tf.inference.outline import FileBoxes, Outline, Task
from ctx_tf.inference.runner import Runner
from ctx_tf.layers.base import describe
from ctx_tf.models import CloseLook, FileProposer, PersonContext
from ctx_tf.models.storage import TrainedDetector

_SAMPLED_VALUES = 16


class TensorFlowBackend:
    """A trained detector on its devices.

    Attributes:
        lock: Held while a graph is traced. Hold it to change a setting for a while.
    """

    def __init__(self, trained: TrainedDetector, hardware: Hardware) -> None:
        self.trained, self.hardware, self.outline = trained, hardware, _outline(trained)
        self.precision: str = trained.detector.compute_dtype
        self.lock = threading.RLock()
        self._runners = functools.cache(self._make_runner)

    @property
    def tensorflow(self) -> Self:
        return self

    def read(self, source: ImageLike) -> tuple[NDArray[np.uint8], Inputs]:
        """An image's pixels, and the inputs of its pass."""
        pixels = source if isinstance(source, np.ndarray) else read_image(source)
        return pixels, image_inputs(pixels, self.outline.canvases)

    def runner(self, task: Task = "detect", explain: bool = False) -> Runner:
        """Gives each image's padded detections, and its evidence if it is to `explain`."""
        with self.lock:
            return self._runners(task, explain)

    def fingerprint(self) -> str:
        """A quick digest of the detector's settings, and of a sample of each weight."""
        detector = self.trained.detector
        flat = (np.asarray(tf.convert_to_tensor(w.value)).reshape(-1) for w in detector.weights)
        samples = b"".join(x[:: x.size // _SAMPLED_VALUES + 1].tobytes() for x in flat)
        return digest([describe(detector), samples])

    def _make_runner(self, task: Task, explain: bool) -> Runner:
        detector = self.trained.detector

        def run(inputs: Inputs) -> Any:
            with self.lock:
                forward = detector.forward(inputs)
                if task != "detect":
                    use_external_detections(forward, rescore=task == "rescore")
                return forward.detections, gather_evidence(detector, forward) if explain else None

        specs = input_specs(detector.proposer.count if task == "detect" else None)
        del specs["truth"]
        if task == "detect" and not detector.takes_boxes:
            del specs["external_boxes"]
        return Runner(run, specs, self.hardware)


def _outline(trained: TrainedDetector) -> Outline:
    detector, proposer = trained.detector, trained.detector.proposer
    linking = (context for context in detector.contexts if isinstance(context, PersonContext))
    is_scored = isinstance(proposer, FileProposer) and proposer.scored
    return Outline(
        trained.categories,
        trained.roles,
        Canvases(detector.canvases),
        FileBoxes(proposer.count, is_scored) if detector.takes_boxes else None,
        float(detector.threshold),
        detector.items,
        tuple(name for context in linking for name in context.other_classes(detector.base)),
        isinstance(detector.parts().get("add_ons"), CloseLook),
        detector.selection.max_detections,
    )
