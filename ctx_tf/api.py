"""The public functions. Each command is a call of one of these.

Whatever predicting does not need is imported where it is used, TensorFlow above all.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ctx_tf.data.attachments import with_required_items
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.images import MAX_PIXELS, verify_images
from ctx_tf.errors import UserError
from ctx_tf.files import PRETRAINED_DIR, PathLike, local_path
from ctx_tf.inference.litert_backend import LiteRtBackend
from ctx_tf.inference.predictor import Backend, Predictor
from ctx_tf.precision import PRECISIONS, Precision
from ctx_tf.precision.auto import fastest, warn_if_failed
from ctx_tf.precision.saved import SavedDetector, convert

if TYPE_CHECKING:
    from ctx_tf.hardware import Hardware
    from ctx_tf.models.storage import TrainedDetector

logger = logging.getLogger(__name__)

DEMO_OVERLAY = "gin/demo.gin"

Paths = PathLike | Sequence[PathLike]


class Model(Predictor):
    """A trained model, from `load` or `train`.

    Attributes:
        model_dir: Its folder. None for the shipped model.
        metrics: Its validation scores, if `train` has just made it.
    """

    def __init__(self, backend: Backend, saved: SavedDetector) -> None:
        super().__init__(backend)
        self.model_dir = None if saved.folder == PRETRAINED_DIR else saved.folder
        self.metrics: dict[str, Any] | None = None
        self._saved = saved

    @property
    def trained(self) -> TrainedDetector:
        """The detector with its classes, its roles and training's record."""
        return self.backend.tensorflow.trained

    @property
    def hardware(self) -> Hardware:
        """Where TensorFlow runs it."""
        return self.backend.tensorflow.hardware

    def evaluate(
        self,
        data: PathLike | Dataset,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        subset: int | None = None,
        proposals: Paths | None = None,
        box_order: str | None = None,
        true_boxes: bool = False,
        max_detections: int | None = None,
        score_threshold: float | None = None,
        required_items: Sequence[str] | None = None,
        output_dir: PathLike | None = None,
    ) -> dict[str, Any]:
        """Scores what `predict` finds in images not trained on, and returns metrics.json.

        Args:
            data: A dataset folder, an annotation file, a TFRecord glob or "tfds:NAME".
            images: The folder of its images, where they lie elsewhere.
            split: By default "val", or the images that training holds out of an unsplit dataset.
            subset: Score this many images, the same for every model.
            proposals: For a model trained on boxes from files, with their `box_order`.
            true_boxes: Add the labelled boxes to the proposals. An int8 model then runs in float32.
            max_detections: An image. By default the model's.
            score_threshold: For links and verdicts. By default the operating threshold.
            required_items: The add-ons whose alarms are scored. By default the model's.
            output_dir: Where to write the files that `ctx-tf compare` reads.
        """
        from ctx_tf.data.scored_images import scored_examples
        from ctx_tf.evaluation import outputs
        from ctx_tf.evaluation.results import as_dataset, dataset_files
        from ctx_tf.models.proposals.files import ProposalFiles
        from ctx_tf.training.validation import Validator, renumbered

        backend, detector, roles = self.backend, self.trained.detector, self.trained.roles
        if required_items is not None:
            roles = with_required_items(self.roles, self.categories, required_items)
        inputs = [*dataset_files(data), *_paths(proposals)]
        output = None if output_dir is None else outputs.evaluation_folder(output_dir, inputs)
        dataset = as_dataset(data, images)
        examples = scored_examples(dataset, split, subset, self.trained.run, self.model_dir)
        if not outputs.has_labels(examples):
            if true_boxes:
                raise UserError("--true_boxes needs labels, and these images have none.")
            roles = None  # Every alarm would count as false.
        classes = renumbered(self.categories, dataset.categories)
        files = ProposalFiles(_paths(proposals), box_order)
        examples = files.add_to(examples, detector.proposer, classes, dataset.splits)
        verify_images(examples)
        validator = Validator(replace(self.trained, roles=roles), self.hardware)
        threshold = self.threshold if score_threshold is None else score_threshold
        with (
            backend.tensorflow.lock,
            _changed(detector, "threshold", threshold),
            _changed(detector.selection, "max_detections", max_detections),
        ):
            converted = backend if isinstance(backend, LiteRtBackend) and not true_boxes else None
            found, metrics = validator.assess(dataset.categories, examples, true_boxes, converted)
        if output:
            outputs.write_evaluation(output, dataset.categories, examples, found, metrics)
        return metrics

    def export(
        self,
        export_dir: PathLike | None = None,
        format: Literal["saved_model", "litert"] = "saved_model",
        *,
        max_megapixels: int | None = None,
    ) -> Path:
        """Writes the model for serving or for small devices, and returns the path of what it wrote.

        Args:
            export_dir: By default `export` in the model's folder, or `runs/export`.
            format: "saved_model" adds a version to a folder that TF Serving watches. "litert"
                writes the int8 file that `predict` runs.
            max_megapixels: A SavedModel flags larger images, and does not decode them.
        """
        if format not in ("saved_model", "litert"):
            raise UserError(f'The export format is "saved_model" or "litert", not {format!r}.')
        if format == "litert" and max_megapixels:
            raise UserError("--max_megapixels is for a SavedModel. A LiteRT file decodes nothing.")
        folder = local_path(export_dir or (self.model_dir or Path("runs")) / "export")
        backend = self.backend
        if backend.precision == "bfloat16" and (format == "litert" or not self._saved.bindings):
            backend = self._saved.reference()
        trained = backend.tensorflow.trained
        with backend.tensorflow.lock, _changed(trained.detector, "threshold", self.threshold):
            if format == "saved_model":
                from ctx_tf.export import saved_model

                limit = (max_megapixels or 0) * 10**6 or MAX_PIXELS
                return saved_model.export(trained, folder, limit)
            converted = backend if isinstance(backend, LiteRtBackend) else convert(backend)
            warn_if_failed(self._saved, "int8")
            from ctx_tf.export import litert

            return litert.export(trained, folder, converted.content)


def load(
    model_dir: PathLike | None = None,
    precision: Precision = "auto",
    *,
    gin_params: Sequence[str] = (),
) -> Model:
    """Opens a folder that `train` wrote, or else the shipped COCO model.

    Import any parts of your own first: a model file never imports anything.

    Args:
        precision: "auto" is the fastest that this machine runs well and that kept this model's
            accuracy. "int8" runs on the CPU, and converts the model at its first use.
        gin_params: Bindings of `choose_hardware`, such as "choose_hardware.xla=False".
    """
    bindings = [gin_params] if isinstance(gin_params, str) else gin_params
    if others := [text for text in bindings if not text.strip().startswith("choose_hardware.")]:
        raise UserError(f"A trained model takes only choose_hardware's settings, not {others[0]}.")
    if precision not in PRECISIONS:
        raise UserError(f"The precision is one of {', '.join(PRECISIONS)}, not {precision!r}.")
    saved = SavedDetector(PRETRAINED_DIR if model_dir is None else local_path(model_dir), bindings)
    backend = fastest(saved) if precision == "auto" else saved.open(precision)
    logger.info("Running in %s.", backend.precision)
    return Model(backend, saved)


def train(
    data: PathLike | Dataset | None = None,
    gin_files: Paths = ("gin/lsc.gin",),
    gin_params: Sequence[str] = (),
    model_dir: PathLike | None = None,
    *,
    images: PathLike | None = None,
    init_from: PathLike | None = None,
    proposals: Paths | None = None,
    box_order: str | None = None,
) -> Model:
    """Trains a detector, or resumes a stopped run, and returns the model.

    Args:
        data: A dataset folder, an annotation file, a TFRecord glob or "tfds:NAME". None runs the
            demo on generated scenes.
        gin_files: Configs. Later ones override earlier ones.
        gin_params: Bindings, applied last.
        model_dir: By default `runs/<gin>-<dataset>`.
        images: The folder of the dataset's images, where they lie elsewhere.
        init_from: A model folder to start from.
        proposals: For a `FileProposer`: folders of .mat files, or COCO results files.
        box_order: Of .mat files.
    """
    from ctx_tf import training
    from ctx_tf.config import gin_config, is_bound
    from ctx_tf.data.synthetic.scenes import generate_scenes
    from ctx_tf.evaluation.results import as_dataset
    from ctx_tf.models.proposals.files import ProposalFiles

    files = _paths(gin_files)
    bindings = [gin_params] if isinstance(gin_params, str) else gin_params
    folder, source = (path and local_path(path) for path in (model_dir, init_from))
    with gin_config([*files, DEMO_OVERLAY] if data is None else files, bindings):
        if not is_bound("ctx_tf.training.trainer.train", "detector"):
            raise UserError(
                "The config has no detector. An overlay goes after a file such as gin/lsc.gin."
            )
        if data is None:
            logger.info("No --data: using generated scenes, with %s on top.", DEMO_OVERLAY)
        dataset = generate_scenes() if data is None else as_dataset(data, images)
        name = "-".join([*(file.stem for file in files), dataset.name])
        folder = Path(folder or Path("runs", re.sub(r"[^\w.-]+", "_", name)))
        boxes = ProposalFiles(_paths(proposals), box_order)
        metrics = training.train(dataset, folder, source, boxes, keep_images=data is None)
    model = load(folder)
    model.metrics, _ = metrics, model.trained  # Loaded now, it outlives a temporary folder.
    return model


def _paths(paths: Paths | None) -> list[Path]:
    return list(map(local_path, [paths] if isinstance(paths, str | os.PathLike) else paths or ()))


@contextlib.contextmanager
def _changed(part: Any, name: str, value: Any) -> Iterator[None]:
    """Gives a setting another value for a while, unless that is None."""
    usual = getattr(part, name)
    setattr(part, name, usual if value is None else value)
    try:
        yield
    finally:
        setattr(part, name, usual)
