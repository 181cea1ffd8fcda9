"""A whole run: from a dataset and a gin config to a scored model folder."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
import keras

from ctx_tf.data.attachments import Roles, attach, choose_roles
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.digests import digest, labels_digest
from ctx_tf.data.images import verify_images
from ctx_tf.data.splits import hold_out, with_validation
from ctx_tf.errors import UserError
from ctx_tf.evaluation import outputs
from ctx_tf.evaluation.threshold import operating_threshold
from ctx_tf.hardware import Hardware, choose_hardware, explained_failures
from ctx_tf.layers.base import describe
from ctx_tf.models import storage
from ctx_tf.models.detector import Detector
from ctx_tf.models.storage import Model
from ctx_tf.structures.detections import Detections
from ctx_tf.training.batches import Feed
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.loop import Loop
from ctx_tf.training.plan import Planned, describe_data, describe_stage, plan_stages
from ctx_tf.training.run_dir import RunFolder, stage_file
from ctx_tf.training.stages import Stage
from ctx_tf.training.transfer import start_from
from ctx_tf.training.validation import assess, detect

logger = logging.getLogger(__name__)

gin.register(choose_roles, denylist=["categories", "examples"])

CALIBRATION_SHARE, CALIBRATION_SEED = 0.1, 1
_MOST_WATCHED = 1000


class Result(NamedTuple):
    model: Model
    examples: Sequence[Example]
    """The validation images."""
    detections: list[Detections]
    metrics: dict[str, Any]
    is_chief: bool


@gin.configurable(denylist=["dataset", "model_dir", "init_from"])
def train(
    dataset: Dataset,
    model_dir: Path,
    init_from: Path | None = None,
    detector: Callable[..., Detector] = gin.REQUIRED,  # type: ignore[assignment]
    stages: Sequence[Stage] = gin.REQUIRED,  # type: ignore[assignment]
    roles: Callable[..., Roles] | None = None,
    calibration_share: float = CALIBRATION_SHARE,
    seed: int = 0,
) -> Result:
    """Trains what is left to train in `model_dir`, sets the threshold and scores the model.

    Args:
        detector: Builds the detector, given what depends on the data.
        roles: Chooses the person class and its add-ons. None where nothing is linked.
        calibration_share: The share of the training images that no stage sees. The operating
            threshold is set on them. They are the same for every `seed`.
    """
    hardware = choose_hardware()
    folder = RunFolder(model_dir, hardware.is_chief)
    train_split = labels_digest(dataset.splits.get("train", ()))
    dataset = with_validation(dataset)
    categories, examples, val = dataset.categories, dataset.splits["train"], dataset.splits["val"]
    if not any((~example.crowd).any() for example in examples):
        raise UserError(f"The training images of {dataset.name} have no labelled objects.")
    with folder.claimed(), explained_failures():
        verify_images([*examples, *val])
        chosen = roles and roles(categories, examples)
        if chosen:
            examples = tuple(attach(example, categories, chosen) for example in examples)
        fitted, calibration = hold_out(examples, calibration_share, CALIBRATION_SEED)
        logger.info(
            "%d images to train on, %d to calibrate and %d to score; %d classes.",
            *map(len, (fitted, calibration, val, categories)),
        )
        keras.utils.set_random_seed(seed)
        with hardware.strategy.scope():
            people = {"person": chosen.person, "add_ons": chosen.add_ons} if chosen else {}
            network = detector([category.name for category in categories], **people)
            keras.utils.set_random_seed(seed + 1)  # The base starts alike under any contexts.
            network.make_weights()
        model = Model(network, categories, chosen or None, run={"train_split": train_split})

        def feed(examples: Sequence[Example]) -> Feed:
            return Feed(examples, Canvases(network.canvases), hardware)

        cache = None if hardware.on_gpu else FeatureCache()
        loop = Loop(model, folder, feed(fitted), feed(calibration[:_MOST_WATCHED]), cache, seed)
        plan = _start(model, stages, loop, init_from)
        for planned in plan:
            _run_stage(planned, loop)
        return _finish(loop, feed(calibration), feed(val), hardware)


def _start(
    model: Model, stages: Sequence[Stage], loop: Loop, init_from: Path | None
) -> list[Planned]:
    """Plans the run, and gives the model its saved state or else its first weights."""
    detector, folder = model.detector, loop.folder
    data = describe_data(detector, loop.train)
    plan = plan_stages(detector, stages, loop.train, data, loop.seed)
    model.run |= {
        "config": {
            "data": data,
            "seed": loop.seed,
            "roles": describe(model.roles and dataclasses.asdict(model.roles)),
            "detector": describe(detector),
            "stages": {p.schedule.stage.name: describe_stage(p.schedule) for p in plan},
        },
        "parts": {planned.key: list(planned.parts) for planned in plan},
        "finished": [],
        "init_from": init_from and str(init_from.resolve()),
        "reusable": [],
    }
    if progress := folder.read_progress():
        arrays, saved = progress
        changed = _differences(saved["run"]["config"], model.run["config"])
        if not changed and saved["run"]["parts"] != model.run["parts"]:
            changed = ["the data's links from objects to people"]
        if changed:
            raise UserError(
                f"{folder.path} holds a run that differs in: {', '.join(changed)}. Choose another"
                f" --model_dir; --init_from={folder.path} reuses the stages that still apply."
            )
        if init_from and model.run["init_from"] != saved["run"]["init_from"]:
            raise UserError(
                f"{folder.path} holds a run that did not start from {init_from}. Leave out"
                " --init_from to resume it, or choose another --model_dir."
            )
        storage.assign(storage.weights_of(detector), arrays)
        model.run |= saved["run"]
    elif init_from:
        model.run["reusable"] = start_from(detector, plan, init_from)
    else:
        detector.load_pretrained()
    loop.train.hardware.agree(digest([model.run["config"], model.run["finished"]]))
    if not any("trunk" in planned.parts for planned in plan):
        detector.trunk.fold()
    folder.save_model(model)
    folder.save_config(gin.operative_config_str())
    return plan


def _differences(old: Any, new: Any, path: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            found
            for key in sorted(old.keys() | new.keys())
            for found in _differences(old.get(key), new.get(key), f"{path}.{key}")
        ]
    if old == new or (old is None and new == {}):  # A saved run may predate an empty setting.
        return []
    return [path.replace(".settings", "").lstrip(".")]


def _run_stage(planned: Planned, loop: Loop) -> None:
    model, name = loop.model, planned.schedule.stage.name
    if planned.key in model.run["finished"]:
        return
    weights = storage.weights_of(model.detector, planned.parts)
    if planned.key in model.run["reusable"]:
        source = Path(model.run["init_from"])
        logger.info("Stage %r is reused from %s.", name, source)
        storage.assign(weights, storage.read_arrays(stage_file(source, planned.key))[0])
    else:
        loop.run(planned.schedule)
    loop.folder.finish_stage(model, planned.key, weights)


def _finish(loop: Loop, calibration: Feed, val: Feed, hardware: Hardware) -> Result:
    """Sets the operating threshold, then scores the validation images."""
    model, detector = loop.model, loop.model.detector
    found = detect(model, calibration, loop.pieces(detector.detection_reads()), "Calibrating")
    model.threshold = operating_threshold(model.categories, calibration.examples, found)
    loop.folder.save_model(model)
    found, metrics = assess(model, model.categories, val, loop.cache)
    if hardware.is_chief:
        outputs.write_evaluation(loop.folder.path, model.categories, val.examples, found, metrics)
    return Result(model, val.examples, found, metrics, hardware.is_chief)
