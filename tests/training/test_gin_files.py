"""Every shipped gin file trains each of its stages, at reduced size.

The steps run eagerly, since tracing them would take many times as long as running them. As on a
GPU, nothing is cached.
"""

import dataclasses
import functools

import gin
import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.config import gin_config, is_bound, shipped_files
from ctx_tf.data.dataset import Proposed
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.errors import UserError
from ctx_tf.models import storage
from ctx_tf.training import trainer
from ctx_tf.training.step import Stepper

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Even though the `tf.config")]

FIRST_ROUND, ALEXNET = "gin/paper/first_round.gin", "gin/paper/alexnet.gin"
LSC, PERSON = "gin/paper/lsc.gin", "gin/paper/person.gin"
BENEATH = {
    **{f"gin/{name}.gin": ["gin/lsc.gin", LSC] for name in ("control", "global", "neighbourhood")},
    **{f"gin/paper/{name}.gin": [LSC] for name in ("coarse", "linear", "relu")},
    "gin/paper/one_step.gin": [PERSON],
    ALEXNET: [FIRST_ROUND, LSC, PERSON],
}
"""What each overlay is laid on, where that is not gin/full.gin."""
TRAINED_ELSEWHERE = ["gin/coco_r50_fpn.gin"]
"""By tests/cli/test_commands.py."""

SMALL = """
Detector.canvases = [(64, 96)]
WEIGHTS = None
Vgg16.thinning = 16
AlexNet.thinning = 16
ClassicHead.width = 32
PlainTrunk.widths = (8, 8, 8, 8, 8)
Fpn.width = 8
BoxHead.width = 32
Rpn.width = 8
Rpn.candidates = 20
Rpn.count = 20
FileProposer.count = 20
Detr.pretrained = None
Detr.width = 16
Detr.heads = 2
Detr.layers = 1
Detr.hidden = 16
Detr.count = 20
FirstPassLoss.boxes = 16
AddOnPredictor.max_people = 2
AddOnPredictor.person_threshold = 0.01
AddOnLoss.people = 2
Dinov2.pretrained = None
Dinov2.layers = (1,)
Dinov2.width = 12
CloseLook.grid = (4, 3)
CloseLook.width = 8
CloseLook.max_people = 2
CloseLook.person_threshold = 0.01
Selection.max_detections = 10
Loop.validations = 0
""".strip().splitlines()
STEPS = 2
"""The final classifier starts at zero, so the contexts' layers first move in the second step."""


def scenes(with_boxes):
    """Three images with people to train and calibrate on, and one to score."""
    dataset, random = generate_scenes(6, 1), np.random.default_rng(0)
    splits = {**dataset.splits, "train": dataset.splits["train"][1::2]}
    dataset = dataclasses.replace(dataset, splits=splits)

    def proposed(example):
        boxes = np.tile(example.boxes, (2, 1)) + random.uniform(-1, 1, (2 * len(example.boxes), 4))
        boxes[len(example.boxes) :, 2:] *= 1.25
        labels, scores = np.tile(example.labels, 2).astype("i"), np.full(len(boxes), 0.5, "f")
        return dataclasses.replace(example, proposals=Proposed(boxes.astype("f"), labels, scores))

    splits = {name: tuple(map(proposed, split)) for name, split in dataset.splits.items()}
    return dataclasses.replace(dataset, splits=splits) if with_boxes else dataset


def train(files, folder, init_from=None, params=(), **changes):
    """`changes` apply to every stage. Without weight decay, only a gradient moves a weight."""
    with gin_config(files, [*SMALL, *params]):
        if "@ResNet" in repr(gin.query_parameter("Detector.trunk")):
            strides = gin.get_configurable("ResNet")(18).strides
            gin.parse_config(["Detector.trunk = @PlainTrunk()", f"PlainTrunk.strides = {strides}"])
        if gin.get_bindings("AddOnPredictor", resolve_references=False).get("crop_size"):
            gin.bind_parameter("AddOnPredictor.crop_size", 35)
        brief = {"epochs": 0, "min_steps": STEPS, "batch_size": 1, "weight_decay": 0} | changes
        stages = [dataclasses.replace(s, **brief) for s in gin.get_bindings("train")["stages"]]
        dataset = scenes("@FileProposer" in repr(gin.query_parameter("Detector.proposer")))
        trainer.train(dataset, folder, init_from, stages=stages)
    return storage.load_model(folder)


@pytest.fixture(scope="module", autouse=True)
def eagerly():
    tf.config.run_functions_eagerly(True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "FeatureCache", lambda: None)
        yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture(scope="module")
def start_of(tmp_path_factory):
    """Gives the folder of a model that other runs start from."""

    @functools.cache
    def start_of(*files):
        folder = tmp_path_factory.mktemp("start")
        train(files, folder)
        return folder

    return start_of


@pytest.fixture
def moved(monkeypatch):
    """For each stage that runs, whether its steps changed each part that it should train."""
    stages, step = {}, Stepper.step

    def watched_step(stepper, *args):
        weights = {k: v for k, v in stepper.state.items() if not k.startswith("optimizer")}
        before, result = storage.arrays_of(weights), step(stepper, *args)
        parts = stages.setdefault(stepper, {})
        for name, after in storage.arrays_of(weights).items():
            part = name.partition("/")[0]
            parts[part] = parts.get(part, False) or bool((after != before[name]).any())
        return result

    monkeypatch.setattr(Stepper, "step", watched_step)
    return stages


def configs_with(name):
    with gin_config([name]):
        if is_bound("train", "detector"):
            return [(name,)]
    return [(beneath, name) for beneath in BENEATH.get(name, ["gin/full.gin"])]


@pytest.mark.parametrize("name", sorted(set(shipped_files()) - set(TRAINED_ELSEWHERE)))
def test_every_stage_trains(name, start_of, moved, tmp_path):
    for number, files in enumerate(configs_with(name)):
        init_from = None
        if files[0].startswith("gin/paper/") and files[0] != FIRST_ROUND:
            init_from = start_of(FIRST_ROUND, *{ALEXNET} & {name})
        elif files[0] in ("gin/lsc.gin", "gin/person.gin") or files == ("gin/full.gin",):
            init_from = start_of("gin/base.gin")
        moved.clear()
        model = train(files, tmp_path / str(number), init_from)
        plan = model.run["parts"]
        assert model.run["finished"] == list(plan)
        new = [set(parts) for key, parts in plan.items() if key not in model.run["reusable"]]
        assert [set(parts) for parts in moved.values()] == new
        still = {part for parts in moved.values() for part in parts if not parts[part]}
        assert still <= {"links"}, files  # Links learn from correct detections, and there are none.
        weights = storage.arrays_of(storage.weights_of(model.detector))
        assert all(np.isfinite(array).all() for array in weights.values())


@pytest.mark.parametrize("recipe", [LSC, PERSON])
def test_the_second_round_starts_as_the_first_ended(recipe, start_of, tmp_path):
    """Its box scales differ, so what must agree is the boxes and not the weights."""
    source, standstill = start_of(FIRST_ROUND), {"learning_rate": 0.0, "min_steps": 1}
    first = storage.load_model(source).detector
    second = train([recipe], tmp_path / "second", source, **standstill).detector
    assert first.coder.scales != second.coder.scales
    boxes = np.float32([[[5, 5, 60, 40], [30, 10, 90, 60]]])
    inputs = {
        "image": np.random.default_rng(0).integers(256, size=(1, 64, 96, 3), dtype=np.uint8),
        "image_size": np.int32([[64, 96]]),
        "external_boxes": {"boxes": boxes, "valid": np.ones((1, 2), bool)},
    }
    before, after = (detector.forward(inputs).head_outputs for detector in (first, second))
    np.testing.assert_allclose(after.logits, before.logits, atol=1e-6)
    np.testing.assert_allclose(
        after.deltas / second.coder.scales, before.deltas / first.coder.scales, rtol=1e-3, atol=1e-8
    )
    theirs, ours = (storage.arrays_of(storage.weights_of(d)) for d in (first, second))
    copies = {n: n.partition("mil_network/")[2] for n in ours if "mil_network/" in n}
    assert copies
    for name, original in copies.items():
        np.testing.assert_array_equal(ours[name], theirs[original])

    # The first stage could be reused from that run, but the first round's fc layers are gone.
    params = ["DetectionLoss.box_weight = 2"]
    with pytest.raises(UserError, match=f"--init_from={source}"):
        train([recipe], tmp_path / "third", tmp_path / "second", params, **standstill)
