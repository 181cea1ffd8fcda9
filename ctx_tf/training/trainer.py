"""A whole run: from a dataset and a gin config to a scored model folder."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin

from ctx_tf.data.attachments import Roles, attach, choose_roles
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.class_pairs import mirrored_labels
from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.digests import digest
from ctx_tf.data.images import read_image, verify_images
from ctx_tf.data.scored_images import training_record
from ctx_tf.data.splits import hold_out, with_validation
from ctx_tf.data.views import Views
from ctx_tf.errors import UserError
from ctx_tf.evaluation import outputs
from ctx_tf.files import OutputFolder
from ctx_tf.hardware import Hardware, choose_hardware, explained_failures
from ctx_tf.inference.result import jpeg
from ctx_tf.layers.base import building, describe
from ctx_tf.models import Detector, Dinov2, ResNet, storage
from ctx_tf.models.proposals.files import ProposalFiles
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.precision.auto import record_precision
from ctx_tf.reporting.drawing import contact_sheet, draw_detections
from ctx_tf.settings import Natural, Share
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.calibration import calibrate
from ctx_tf.training.int8_trunks import Int8Trunks
from ctx_tf.training.limits import raise_limits
from ctx_tf.training.loop import Loop
from ctx_tf.training.plan import Planned, describe_data, describe_stage, plan_stages
from ctx_tf.training.run_dir import RunDir, stage_file
from ctx_tf.training.stages import Stage
from ctx_tf.training.time_estimate import TimeEstimate
from ctx_tf.training.transfer import start_from
from ctx_tf.training.warm_start import load_warm_start
from ctx_tf.weights_file import read_arrays

logger = logging.getLogger(__name__)

gin.register(choose_roles, denylist=["categories", "examples"])

CALIBRATION_SHARE, CALIBRATION_SEED = 0.1, 1
_MOST_WATCHED, _DRAWN = 1000, 12


@gin.configurable(denylist=["dataset", "model_dir", "init_from", "proposals", "keep_images"])
def train(
    dataset: Dataset,
    model_dir: Path,
    init_from: Path | None = None,
    proposals: ProposalFiles = ProposalFiles(),  # noqa: B008
    keep_images: bool = False,
    detector: Callable[..., Detector] = gin.REQUIRED,  # type: ignore[assignment]
    stages: Sequence[Stage] = gin.REQUIRED,  # type: ignore[assignment]
    roles: Callable[..., Roles] | None = None,
    warm_start: bool = True,
    calibration_share: Share = CALIBRATION_SHARE,
    seed: Natural = 0,
) -> dict[str, Any] | None:
    """Trains what is left to train in `model_dir`, sets the threshold and scores the model.

    Returns the scores, and None on any worker but the chief.

    Args:
        keep_images: Save a few validation images, to try `predict` on.
        detector: Builds the detector, given what depends on the data.
        roles: Chooses the person class and its add-ons. None where nothing is linked.
        warm_start: Above the default trunk, start from the shipped class-agnostic weights.
        calibration_share: The share of the training images that no stage sees. The operating
            threshold is set on them. They are the same for every `seed`.
    """
    hardware = choose_hardware()
    logger.info(
        "Running on %d %s replica(s).", hardware.replicas, "GPU" if hardware.on_gpu else "CPU"
    )
    run_dir = RunDir(model_dir, hardware.is_chief)
    splits = with_validation(dataset).splits
    categories, examples, val = dataset.categories, splits["train"], splits["val"]
    if not any((~example.crowd).any() for example in examples):
        raise UserError(f"The training images of {dataset.name} have no labelled objects.")
    with run_dir.claimed(), explained_failures("Stage.batch_size"), hardware.reproducible():
        chosen = roles and roles(categories, examples)
        raise_limits(examples)
        if any("trunk" in stage.learns for stage in stages):
            gin.bind_parameter("CloseLook.detr", None)  # DETR reads only its own trunk's maps.
        names = [category.name for category in categories]
        network = _build(detector, names, chosen or None, hardware, seed)
        both = proposals.add_to([*examples, *val], network.proposer, categories, dataset.splits)
        verify_images(both)
        examples, val = tuple(both[: len(examples)]), tuple(both[len(examples) :])
        if chosen:
            examples = tuple(attach(example, categories, chosen) for example in examples)
        fitted, calibration = hold_out(examples, calibration_share, CALIBRATION_SEED)
        logger.info(
            "%d images to train on, %d to calibrate and %d to score; %d classes.",
            *map(len, (fitted, calibration, val, categories)),
        )
        run = training_record(
            examples, storage.read_model(init_from)[1]["run"] if init_from else None
        )
        model = TrainedDetector(network, categories, chosen or None, run)
        views = Views(fitted, Canvases(network.canvases), _mirrored(names), hardware.xla)
        cache = None if hardware.on_gpu else FeatureCache()
        loop = Loop(model, run_dir, views, calibration[:_MOST_WATCHED], hardware, cache, seed)
        plan = _start(stages, loop, init_from, warm_start, val)
        _run_stages(plan, loop, scored=len(calibration) + len(val))
        return _finish(loop, calibration, val, keep_images)


def _build(
    make: Callable[..., Detector],
    classes: Sequence[str],
    roles: Roles | None,
    hardware: Hardware,
    seed: int,
) -> Detector:
    people = roles and {
        "person": roles.person,
        "add_ons": roles.add_ons,
        "absence_classes": list(roles.absence_classes.items()),
    }
    with hardware.strategy.scope():
        with building(hardware.dtype_policy, seed):
            detector = make(classes, **people or {})
        with building(hardware.dtype_policy, seed + 1):  # The base starts alike under any contexts.
            detector.build()
    return detector


def _mirrored(classes: Sequence[str]) -> list[int] | None:
    mirrored = mirrored_labels(classes)
    if mirrored is None:
        logger.info("Images are not flipped: a left or right class has no counterpart.")
    elif pairs := [f"{classes[k]} with {classes[m]}" for k, m in enumerate(mirrored) if k < m]:
        logger.info("Flipping an image swaps %s.", ", ".join(pairs))
    return mirrored


def _start(
    stages: Sequence[Stage],
    loop: Loop,
    init_from: Path | None,
    warm_start: bool,
    val: Sequence[Example],
) -> list[Planned]:
    """Plans the run, and gives the model its saved state or else its first weights."""
    model, detector, folder = loop.model, loop.model.detector, loop.run_dir
    data = describe_data(detector, loop.views)
    plan = plan_stages(detector, stages, loop.views, loop.hardware, data, loop.seed)
    model.run |= {
        "config": {
            "data": data,
            "seed": loop.seed,
            "warm_start": warm_start,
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
        model.run["warm_start"] = load_warm_start(detector, val) if warm_start else None
    loop.hardware.agree(digest([model.run["config"], model.run["finished"]]))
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


def _run_stages(plan: Sequence[Planned], loop: Loop, scored: int) -> None:
    model = loop.model
    left = [planned for planned in plan if planned.key not in model.run["finished"]]
    trained = [planned.schedule for planned in left if planned.key not in model.run["reusable"]]
    estimate = TimeEstimate(trained, scored, bool(loop.cache and not loop.cache.full))
    if trained and loop.cache and loop.hardware.int8:
        learned = {name for planned in plan for name in planned.parts}
        frozen = (part for name, part in model.detector.parts().items() if name not in learned)
        trunks = [part for part in frozen if isinstance(part, ResNet | Dinov2) and part.pretrained]
        loop.cache.int8_trunks = Int8Trunks(trunks)
    for planned in left:
        weights = storage.weights_of(model.detector, planned.parts)
        if planned.key in model.run["reusable"]:
            source = Path(model.run["init_from"])
            logger.info("Stage %r is reused from %s.", planned.schedule.stage.name, source)
            storage.assign(weights, read_arrays(stage_file(source, planned.key))[0])
        else:
            loop.run(planned.schedule, estimate)
        loop.run_dir.finish_stage(model, planned.key, weights)


def _finish(
    loop: Loop, calibration: Sequence[Example], val: Sequence[Example], keep_images: bool
) -> dict[str, Any] | None:
    """Sets the operating threshold, scores and draws the validation images, and checks int8."""
    model, validator = loop.model, loop.validator
    calibrated = calibrate(validator, calibration, loop.views.examples[:_MOST_WATCHED])
    loop.run_dir.save_model(model)
    found, metrics = validator.assess(model.categories, val)
    if not loop.hardware.is_chief:
        return None
    outputs.write_evaluation(loop.run_dir.path, model.categories, val, found, metrics)
    folder, drawn = OutputFolder(loop.run_dir.path, "evaluation"), []
    required = model.roles.required_items if model.roles and model.detector.items else ()
    for example, detections in zip(val[:_DRAWN], found, strict=False):
        pixels = read_image(example.source)
        drawn.append(draw_detections(pixels, detections.above(model.detector.threshold), required))
        if keep_images:
            folder.write(f"scenes/{example.file_name}", example.source.read_bytes())
    folder.write("samples.jpg", jpeg(contact_sheet(drawn)))
    record_precision(loop.run_dir.path, *calibrated)
    return metrics
