"""The public functions. Each command is a call of one of these."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ctx_tf import training
from ctx_tf.config import gin_config, is_bound
from ctx_tf.data.attachments import with_required_items
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.images import MAX_PIXELS, verify_images
from ctx_tf.data.scored_images import scored_examples
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.errors import UserError
from ctx_tf.evaluation import outputs
from ctx_tf.evaluation.results import as_dataset, dataset_files
from ctx_tf.files import PathLike, local_path
from ctx_tf.hardware import Hardware, choose_hardware
from ctx_tf.inference.predictor import Predictor
from ctx_tf.models import storage
from ctx_tf.models.proposals.files import ProposalFiles
from ctx_tf.training.validation import Validator, renumbered

logger = logging.getLogger(__name__)

DEMO_OVERLAY = "gin/demo.gin"

Paths = PathLike | Sequence[PathLike]


class Model(Predictor):
    """A trained model, from `load` or `train`.

    Attributes:
        model_dir: Its folder. None for the shipped model.
        metrics: Its validation scores, if `train` has just made it.
    """

    def __init__(
        self, trained: storage.TrainedDetector, hardware: Hardware, model_dir: Path | None = None
    ) -> None:
        super().__init__(trained, hardware)
        self.model_dir = model_dir
        self.metrics: dict[str, Any] | None = None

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
        """Scores the model on images that it has not trained on, and returns metrics.json.

        Args:
            data: A dataset folder, an annotation file, a TFRecord glob or "tfds:NAME".
            images: The folder of its images, where they lie elsewhere.
            split: By default "val", or the images that training holds out of an unsplit dataset.
            subset: Score this many images, the same for every model.
            proposals: For a model trained on boxes from files, with their `box_order`.
            true_boxes: Add the labelled boxes to the proposals.
            max_detections: An image. By default the model's.
            score_threshold: For links and verdicts. By default the operating threshold.
            required_items: The add-ons whose alarms are scored. By default the model's.
            output_dir: Where to write the files that `ctx-tf compare` reads.
        """
        roles = self.trained.roles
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
        examples = files.add_to(examples, self.detector.proposer, classes, dataset.splits)
        verify_images(examples)
        validator = Validator(replace(self.trained, roles=roles), self.hardware)
        threshold = self.threshold if score_threshold is None else score_threshold
        with (
            _changed(self.detector, "threshold", threshold),
            _changed(self.detector.selection, "max_detections", max_detections),
        ):
            found, metrics = validator.assess(dataset.categories, examples, true_boxes)
        if output:
            outputs.write_evaluation(output, dataset.categories, examples, found, metrics)
        return metrics

    def export(
        self,
        export_dir: PathLike | None = None,
        format: Literal["saved_model"] = "saved_model",
        *,
        max_megapixels: int | None = None,
    ) -> Path:
        """Writes the next version of a folder that TF Serving watches, and returns its path.

        Args:
            export_dir: By default `export` in the model's folder, or `runs/export`.
            max_megapixels: Larger images are flagged and not decoded.
        """
        from ctx_tf.export.saved_model import export

        if format != "saved_model":
            raise UserError(f'The export format must be "saved_model", not {format!r}.')
        folder = local_path(export_dir or (self.model_dir or Path("runs")) / "export")
        with _changed(self.detector, "threshold", self.threshold):
            return export(self.trained, folder, (max_megapixels or 0) * 10**6 or MAX_PIXELS)


def load(model_dir: PathLike | None = None, *, gin_params: Sequence[str] = ()) -> Model:
    """Opens a folder that `train` wrote, or else the shipped COCO model.

    Import any parts of your own first: a model file never imports anything.

    Args:
        gin_params: Bindings of `choose_hardware`, such as "choose_hardware.xla=False".
    """
    bindings = [gin_params] if isinstance(gin_params, str) else gin_params
    if others := [text for text in bindings if not text.strip().startswith("choose_hardware.")]:
        raise UserError(f"A trained model takes only choose_hardware's settings, not {others[0]}.")
    with gin_config(bindings=bindings):
        hardware = choose_hardware(training=False)
    folder = None if model_dir is None else local_path(model_dir)
    with hardware.strategy.scope():
        trained = storage.load_model(folder or storage.PRETRAINED_DIR, hardware.dtype_policy)
    finished, planned = len(trained.run["finished"]), len(trained.run["parts"])
    if not finished:
        raise UserError(f"{folder} has not finished a stage of training. Run `train` to resume.")
    if finished < planned:
        logger.warning("%s has finished only %d of its %d stages.", folder, finished, planned)
    trained.detector.trunk.fold()
    return Model(trained, hardware, folder)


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
    model.metrics = metrics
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
