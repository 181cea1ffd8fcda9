"""The recipes in gin/paper, as gin builds them, against the figures in the paper's text."""

import functools
import itertools
import math
from types import SimpleNamespace

import gin
import numpy as np
import pytest

from ctx_tf.config import gin_config
from ctx_tf.data.canvas import CANVAS_MULTIPLE, Canvases
from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.layers.base import describe
from ctx_tf.models.trunks.classic import AlexNet, Vgg16
from ctx_tf.training.stages import Schedule

# Section 4.
ADD_ONS = (
    "backpack", "umbrella", "handbag", "tie", "suitcase", "skis", "snowboard", "sports ball",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "wine glass",
    "cell phone",
)  # fmt: skip
CLASSES = ["person", "frisbee", *ADD_ONS]
PRETRAINED = {"trunk", "head"}

both_networks = pytest.mark.parametrize("network", [(), ("paper/alexnet",)], ids=["vgg", "alexnet"])


@functools.cache
def build(*names):
    """The detector without its weights, its roles, and the stages that apply to it."""
    with gin_config([f"gin/{name}.gin" for name in names]):
        run, roles, people = gin.get_bindings("train"), None, {}
        if "roles" in run:
            roles = run["roles"](list(itertools.starmap(Category, enumerate(CLASSES))), [])
            people = {"person": roles.person, "add_ons": roles.add_ons}
        detector = run["detector"](CLASSES, **people)
    stages = [s for s in run["stages"] if any(o.applies_to(detector) for o in s.objectives)]
    return SimpleNamespace(**run | {"detector": detector, "stages": stages, "roles": roles})


def phases(*stages):
    """(iterations, rate, the pretrained parts that learn), read from the schedules themselves."""
    found = []
    for stage in stages:
        schedule = Schedule(stage, 82_783, stage.batch_size)
        rates = [round(float(schedule.rate(step)), 8) for step in range(0, schedule.steps, 20_000)]
        assert schedule.steps % 20_000 == 0
        assert stage.optimizer == "sgd"  # Section 3.
        learns = PRETRAINED & set(stage.learns)
        found += [(20_000 * len(list(run)), rate, learns) for rate, run in itertools.groupby(rates)]
    return found


def check_second_round(recipe, stage):
    """Section 3, and the supplement's "Fast R-CNN Baseline"."""
    loss = stage.objectives[0]
    assert (stage.batch_size, loss.boxes) == (1, 500)
    assert not stage.flip
    assert recipe.detector.coder.scales == (10, 10, 10, 10)
    assert (loss.positive_iou, tuple(loss.negative_iou), loss.knee) == (0.5, (0, 0.5), 1)
    for size in (480, 640), (640, 480):
        shorter = min(Canvases(recipe.detector.canvases).fit(*size).size)
        assert abs(shorter - 688) <= CANVAS_MULTIPLE / 2


@both_networks
@pytest.mark.parametrize("name", ["first_round", "baseline", "lsc", "person"])
def test_all_are_fast_rcnn_on_the_whole_training_set(name, network):
    """Section 3."""
    recipe = build(f"paper/{name}", *network)
    detector = recipe.detector
    assert isinstance(detector.trunk, AlexNet if network else Vgg16)
    assert (detector.head.width, detector.head.pool_size) == (4096, 6 if network else 7)
    assert detector.head.pretrained == detector.trunk.pretrained is not None
    assert detector.neck is None
    assert detector.takes_boxes
    assert not detector.proposer.scored
    assert detector.coder.per_class
    assert detector.selection.max_detections == 100
    assert recipe.calibration_share == 0


@both_networks
def test_the_first_round(network):
    """Section 3."""
    (stage,) = build("paper/first_round", *network).stages
    (loss,) = stage.objectives
    assert sum(steps for steps, *_ in phases(stage)) == 240_000
    assert all(learns == PRETRAINED for *_, learns in phases(stage))
    assert (stage.batch_size, loss.boxes, loss.positive_share) == (2, 64, 1 / 4)
    assert (loss.positive_iou, tuple(loss.negative_iou), loss.knee) == (0.5, (0.1, 0.5), 1)


@both_networks
@pytest.mark.parametrize("name", ["baseline", "person"])
def test_the_baseline_and_person_context_train_alike(name, network):
    """Section 3, and the supplement's "Fast R-CNN Baseline"."""
    recipe = build(f"paper/{name}", *network)
    stage = recipe.stages[-1]
    check_second_round(recipe, stage)
    assert phases(stage) == [(160_000, 0.001, {"head"}), (160_000, 0.0001, {"head"})]
    for loss in stage.objectives:
        assert (loss.positive_share, loss.positive_weight, loss.box_weight) == (1 / 4, 1, 1)


@both_networks
@pytest.mark.parametrize("overlay", [(), ("control",), ("global",), ("neighbourhood",)], ids=str)
def test_local_scene_contexts_settings(overlay, network):
    """The supplement's "Differences in training settings for Local Context Model"."""
    recipe = build("paper/lsc", *overlay, *network)
    assert len(recipe.stages) == (2 if overlay else 3)
    assert phases(*recipe.stages[-2:]) == [
        (80_000, 0.001, set()),
        (160_000, 0.001, {"head"}),
        (80_000, 0.0001, {"head"}),
    ]
    for stage in recipe.stages[-2:]:
        check_second_round(recipe, stage)
        (loss,) = stage.objectives
        assert (loss.positive_share, loss.positive_weight, loss.box_weight) == (None, 10, 5)


@both_networks
def test_local_scene_context(network):
    recipe = build("paper/lsc", *network)
    (context,) = recipe.detector.contexts
    # Section 5.1.
    assert (context.regions, context.nms_iou) == (15, None)
    assert describe(context.network.trunk) == describe(recipe.detector.trunk)
    assert context.network.trunk is not recipe.detector.trunk
    assert set(recipe.stages[0].learns) == {"mil", "mil_network"}
    # Section 5.2.
    relations = context.relations
    assert (relations.clusters, relations.overlaps) == (48, (0.5, 0.6, 0.7, 0.8, 0.9, 1))
    assert (relations.relation_width, relations.width, relations.activation) == (40, 2048, "tanh")
    assert not (relations.mean or relations.shared_term or context.scores_only)
    assert context.prior is context.peers is None
    assert [stage.fits_relations for stage in recipe.stages] == [False, True, False]


@both_networks
def test_person_context(network):
    recipe = build("paper/person", *network)
    (context,) = recipe.detector.contexts
    predictor, heatmaps = context.predictor, context.heatmaps
    # Section 4.1.
    assert sorted(recipe.roles.add_ons) == sorted(ADD_ONS)
    assert recipe.roles.max_distance is None
    assert (predictor.enlargement, predictor.crop_size) == (1.2, 227 if network else 224)
    assert (predictor.steps, predictor.zoom, predictor.max_refined) == (2, 0.6, None)
    assert describe(predictor.network.trunk) == describe(recipe.detector.trunk)
    assert recipe.stages[0].objectives[0].knee == 1
    # Sections 4.2 and 4.3. The text's sigma of 0.001 is read as its square.
    assert (heatmaps.floor, heatmaps.gain) == (-50, 100)
    np.testing.assert_allclose(heatmaps.sigma, math.sqrt(0.001))
    assert context.linker is None


def test_the_form_overlay_gives_the_default_detector_the_papers_contexts():
    def settings(context):
        own = describe(context)["settings"] | {"network": None}
        if "predictor" in own:
            own["predictor"]["settings"]["network"] = None
        return own

    papers = [*build("paper/lsc").detector.contexts, *build("paper/person").detector.contexts]
    overlaid = build("full", "paper/form").detector.contexts
    assert list(map(settings, overlaid)) == list(map(settings, papers))


@pytest.mark.parametrize("folder", ["", "paper/"])
def test_the_ablations(folder):
    def context(base, overlay):
        (only,) = build(folder + base, overlay).detector.contexts
        return only

    assert context("person", "paper/one_step").predictor.steps == 1  # Section 4.1.
    assert context("lsc", "paper/relu").relations.activation == "relu"  # Section 5.2.
    # Section 5.3.
    coarse = context("lsc", "paper/coarse").relations
    assert coarse.clusters + len(coarse.overlaps) == 4
    assert context("lsc", "paper/linear").relations.width is None
    assert context("lsc", "global").regions == 0
    assert context("lsc", "neighbourhood").factors == (2, 4)
    assert not build(folder + "lsc", "control").detector.contexts


def test_they_are_found_quietly_from_any_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert build.__wrapped__("paper/baseline").detector.coder.per_class
    assert not caplog.records
    with pytest.raises(UserError, match=r"These ship with ctx_tf: .*gin/paper/lsc\.gin"):
        build("paper/lcs")
