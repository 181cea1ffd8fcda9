"""A model folder, opened in any precision."""

import dataclasses
import functools
import hashlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ctx_tf.errors import UserError
from ctx_tf.files import model_file
from ctx_tf.inference.litert_backend import LiteRtBackend
from ctx_tf.inference.outline import Outline
from ctx_tf.precision.cache import Entry, cached
from ctx_tf.progress import progress

if TYPE_CHECKING:
    from ctx_tf.hardware import Hardware
    from ctx_tf.inference.predictor import Backend
    from ctx_tf.inference.tensorflow_backend import TensorFlowBackend
    from ctx_tf.models import ForwardPass
    from ctx_tf.structures.tensors import Tensors

logger = logging.getLogger(__name__)

_LOADING = threading.RLock()
"""Loading changes gin's and Keras's global settings for a while."""


class NotCached(Exception):
    """The cache's key would not cover all that the model depends on."""


class SavedDetector:
    """Loads each form of a model once, when it is first asked for.

    Args:
        bindings: Of `choose_hardware`.
    """

    def __init__(self, folder: Path, bindings: Sequence[str] = ()) -> None:
        self.folder, self.bindings = folder, bindings
        self._file = model_file(folder).absolute()
        self._version = self._stat()
        self._hardware = functools.cache(self._choose_hardware)
        self._loaded = functools.cache(self._load)

    @functools.cached_property
    def digest(self) -> str:
        """Of the weights and settings."""
        with self._file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def open(self, precision: str) -> Backend:
        return self._converted if precision == "int8" else self.tensorflow(precision)

    def tensorflow(self, precision: str | None = "float32") -> TensorFlowBackend:
        """On the devices that `choose_hardware` picks. None leaves the precision to it too."""
        with _LOADING:
            return self._loaded(self._hardware(precision))

    def reference(self) -> TensorFlowBackend:
        """In float32 on one device, as it is converted."""
        import tensorflow as tf

        from ctx_tf.hardware import Hardware

        with _LOADING:
            return self._loaded(Hardware(tf.distribute.get_strategy()))

    def is_stock(self) -> bool:
        """Whether it has finished training, and has no part of the user's own."""
        from ctx_tf.layers.base import named_layers

        trained = self.reference().trained
        homes = {
            type(layer).__module__.split(".")[0] for _, layer in named_layers(trained.detector)
        }
        return homes <= {"ctx_tf", "keras"} and not _stages_left(trained.run)

    @functools.cached_property
    def _converted(self) -> LiteRtBackend:
        def make() -> Entry:
            if not self.is_stock():
                raise NotCached
            made = convert(self.reference())
            return {"file": np.frombuffer(made.content, np.uint8)}, dataclasses.asdict(made.outline)

        try:
            arrays, outline = cached(["int8", self.digest], make)
        except NotCached:
            return convert(self.reference())
        return LiteRtBackend(arrays["file"].tobytes(), Outline.from_json(outline), self.tensorflow)

    def _choose_hardware(self, precision: str | None) -> Hardware:
        from ctx_tf.config import gin_config
        from ctx_tf.hardware import choose_hardware

        options = {"mixed_precision": precision == "bfloat16"} if precision else {}
        with gin_config(bindings=self.bindings):
            return choose_hardware(training=False, **options)

    def _load(self, hardware: Hardware) -> TensorFlowBackend:
        from ctx_tf.inference.tensorflow_backend import TensorFlowBackend
        from ctx_tf.models.storage import load_model

        with hardware.strategy.scope():
            trained = load_model(self._file.parent, hardware.dtype_policy)
        if self._stat() != self._version:
            raise UserError(f"The model in {self.folder} has changed. Load it again.")
        finished = len(trained.run["finished"])
        if not finished:
            raise UserError(
                f"{self.folder} has not finished a stage of training. Run `train` to resume."
            )
        if left := _stages_left(trained.run):
            logger.warning(
                "%s has finished only %d of its %d stages.", self.folder, finished, finished + left
            )
        trained.detector.trunk.fold()
        return TensorFlowBackend(trained, hardware)

    def _stat(self) -> tuple[int, ...]:
        status = self._file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def has_litert() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def convert(
    backend: TensorFlowBackend,
    more: Callable[[ForwardPass], Tensors] = lambda _: {},
    truth_rows: int = 0,
) -> LiteRtBackend:
    """A float32 detector as it is now, in int8. The options are those of `convert_detector`."""
    if not has_litert():
        raise UserError("int8 needs ai-edge-litert, which is not installed on this machine.")
    from ctx_tf.export.litert import convert_detector
    from ctx_tf.inference.by_products import by_products

    detector, line = backend.trained.detector, "{desc} [{elapsed}]"
    with backend.lock, progress(None, "Converting the model to int8", bar_format=line):
        content = convert_detector(
            detector, True, lambda x: by_products(detector, x) | more(x), truth_rows
        )
    return LiteRtBackend(content, backend.outline, lambda: backend)


def _stages_left(run: dict) -> int:
    return max(len(run["parts"]) - len(run["finished"]), 0)
