"""A run's model folder. Every file in it is replaced whole, and only by the chief."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.files import write_atomically
from ctx_tf.models import storage
from ctx_tf.weights_file import Arrays, read_arrays, write_arrays

CHECKPOINT_FILE = "checkpoint.safetensors"
CONFIG_FILE = "config.gin"
_LOCK_FILE = ".lock"


def stage_file(model_dir: Path, key: str) -> Path:
    """The file with the parts that a finished stage trained, as it left them."""
    return model_dir / "stages" / f"{key}.safetensors"


class RunDir:
    def __init__(self, path: Path, is_chief: bool) -> None:
        self.path, self.is_chief = path, is_chief

    @property
    def has_model(self) -> bool:
        return (self.path / storage.MODEL_FILE).exists()

    def read_progress(self) -> tuple[Arrays, dict[str, Any]] | None:
        """The saved model, unless its run ended before any training was saved."""
        if not self.has_model:
            return None
        arrays, description = storage.read_model(self.path)
        begun = description["run"]["finished"] or (self.path / CHECKPOINT_FILE).exists()
        return (arrays, description) if begun else None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this run. It must be new, empty or a model folder not in use."""
        if not self.is_chief:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.has_model and any(self.path.glob("[!.]*")):
            raise UserError(
                f"{self.path} holds other files and no model. Choose another --model_dir."
            )
        try:
            lock = filelock.FileLock(self.path / _LOCK_FILE).acquire(timeout=0)
        except filelock.Timeout as error:
            raise UserError(f"Another trainer is running in {self.path}.") from error
        with lock:
            yield

    def save_model(self, model: storage.TrainedDetector) -> None:
        if self.is_chief:
            storage.save_model(model, self.path)

    def save_config(self, text: str) -> None:
        if self.is_chief:
            write_atomically(self.path / CONFIG_FILE, text.encode())

    def finish_stage(
        self, model: storage.TrainedDetector, key: str, weights: Mapping[str, keras.Variable]
    ) -> None:
        """Saving the model is the one act that marks the stage as finished."""
        model.run["finished"].append(key)
        if self.is_chief:
            write_arrays(stage_file(self.path, key), storage.arrays_of(weights), {})
            storage.save_model(model, self.path)
            (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)

    def save_checkpoint(self, stage: str, step: int, state: Mapping[str, keras.Variable]) -> None:
        if self.is_chief:
            place = {"stage": stage, "step": step}
            write_arrays(self.path / CHECKPOINT_FILE, storage.arrays_of(state), place)

    def restore_checkpoint(self, stage: str, state: Mapping[str, keras.Variable]) -> int:
        """Returns the number of steps already taken in this stage."""
        if not (self.path / CHECKPOINT_FILE).exists():
            return 0
        arrays, place = read_arrays(self.path / CHECKPOINT_FILE)
        if place["stage"] != stage:
            return 0
        storage.assign(state, arrays)
        return int(place["step"])

    def summaries(self, stage: str) -> tf.summary.SummaryWriter:
        if not self.is_chief:
            return tf.summary.create_noop_writer()
        return tf.summary.create_file_writer(str(self.path / "logs" / stage))
