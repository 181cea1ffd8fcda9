import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from detectors import local_scene, noise_inputs, person_context, small_detector
from references import MODES, run

from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.layers.base import building
from ctx_tf.models import storage
from ctx_tf.models.contexts.linker import Linker
from ctx_tf.models.contexts.peers import Peers
from ctx_tf.models.contexts.scene_prior import ScenePrior
from ctx_tf.models.heads.box_head import BoxCoder
from ctx_tf.models.heads.selection import Selection
from ctx_tf.ops.matching import Truth
from ctx_tf.structures.tensors import HeadOutputs, Proposals
from ctx_tf.weights_file import write_arrays

FOLDER = Path(__file__).parent


def scene_context():
    return local_scene(nms_iou=0.3, prior=ScenePrior(0.05), peers=Peers(3, 4))


@pytest.fixture(scope="module")
def detector():
    """With both contexts, and random weights where training would start from zero."""
    contexts = scene_context(), person_context(Linker(), person_threshold=0.01)
    detector, random = small_detector(*contexts), np.random.default_rng(0)
    for name, weight in storage.weights_of(
        detector, ["mil", "prior", "peers", "relations", "final", "links"]
    ).items():
        weight.assign(random.normal(size=weight.shape) * (0.001 if "final" in name else 0.3))
    return detector


def outputs(detector, inputs, xla=False):
    def detect(image, size):
        sizes = {"image_size": size, "original_size": size * 2}
        return detector({"image": image, **sizes, "threshold": tf.zeros(size.shape[0])})

    return run(detect, inputs["image"], inputs["image_size"], xla=xla)


def test_xla_gives_the_plain_graphs_detections_whatever_the_batch_mates(detector):
    plain = outputs(detector, noise_inputs())
    assert plain.valid.sum(1).tolist() == [10, 10]
    assert (plain.boxes[1] <= [160, 100, 160, 100]).all()
    compiled = outputs(detector, noise_inputs(1), xla=True)
    for one, both in zip(compiled, plain, strict=True):
        np.testing.assert_allclose(one[0], both[0], atol=2e-3)


def test_the_rpn_predicts_on_patches_what_it_predicts_densely(detector):
    rpn, pyramid = detector.proposer, detector.forward(noise_inputs()).pyramid
    levels = [*pyramid, pyramid[-1][:, ::2, ::2]]
    dense = [rpn.outputs(rpn.conv(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))) for x in levels]
    dense = np.concatenate([np.reshape(x, (2, -1, 5)) for x in dense], axis=1)
    anchors = np.concatenate(rpn.anchors(pyramid, (8, 16)))
    assert len(anchors) == dense.shape[1] == 6 * (8 * 12 + 4 * 6 + 2 * 3)
    assert anchors[6 * 13 + 1].tolist() == [4, 4, 20, 20]
    every = tf.tile(tf.range(len(anchors))[None], [2, 1])
    np.testing.assert_allclose(rpn.predict_at(pyramid, every), dense, atol=1e-6)


@MODES
def test_selection_suppresses_within_a_class_only(xla):
    boxes = np.array([[[0, 0, 10, 10], [0, 0, 10, 11], [20, 20, 90, 30], [5, 5, 9, 9]]], "f")
    chances = np.array(
        [[[0.1, 0.6, 0.3], [0.1, 0.5, 0.4], [0.8, 0.199, 0.001], [0.01, 0.98, 0.01]]]
    )
    said = HeadOutputs(np.log(chances).astype("f"), np.zeros((1, 4, 1, 4), "f"))
    proposals = Proposals(boxes, np.array([[True, True, True, False]]))

    def select(proposals, said):
        return Selection(4).select(proposals, said, BoxCoder(), tf.constant([[40, 50]]))

    found = run(select, proposals, said, xla=xla)
    np.testing.assert_allclose(found.scores, [[0.6, 0.4, 0.199, 0]], atol=1e-6)
    assert found.labels.tolist() == [[0, 1, 0, 0]]
    np.testing.assert_allclose(
        found.boxes[0, 1:], [boxes[0, 1], [20, 20, 50, 30], [0] * 4], atol=1e-5
    )


def test_voting_moves_boxes_and_nothing_else():
    boxes = np.float32([[[10, 10, 20, 20], [10, 10, 20, 22], [30, 30, 40, 40]]])
    said = HeadOutputs(np.zeros((1, 3, 2), "f"), np.zeros((1, 3, 1, 4), "f"))
    given = Proposals(boxes, np.ones((1, 3), bool)), said, BoxCoder(), tf.constant([[50, 50]])
    plain, voted = (Selection(3, voting=voting).select(*given) for voting in (False, True))
    weight = (10 / 12) ** 3
    expected = [[10, 10, 20, (20 + 22 * weight) / (1 + weight)], boxes[0, 2], [0] * 4]
    np.testing.assert_allclose(voted.boxes[0], expected, atol=1e-4)
    tf.nest.map_structure(np.testing.assert_array_equal, voted._replace(boxes=plain.boxes), plain)


def test_an_untrained_context_changes_nothing():
    forward = small_detector(local_scene(), person_context()).forward(noise_inputs())
    tf.nest.map_structure(np.testing.assert_array_equal, forward.head_outputs, forward.first_pass)


def test_context_regions_are_the_image_and_the_surest_proposals():
    detector = small_detector(local_scene())
    context, forward = detector.contexts[0], detector.forward(noise_inputs())
    context.mil.classifier.kernel.assign(np.random.default_rng(0).normal(size=(8, 4)))
    sureness = np.max(context.mil.classifier(forward.regions.features)[1], axis=-1)
    surest = forward.regions.boxes[1].numpy()[np.argsort(-sureness, kind="stable")[:3]]
    np.testing.assert_array_equal(
        context.context_regions(forward).boxes[1], [[0, 0, 80, 50], *surest]
    )


def test_true_boxes_added_in_training_never_become_context(detector):
    inputs = noise_inputs()
    plain = detector.forward(inputs)
    # Slightly moved proposals would otherwise win some of the places.
    boxes, real = (
        tf.concat([plain.regions.boxes + d for d in (0.5, 1, 2)], 1),
        tf.ones([2, 36], bool),
    )
    with_truth = detector.forward(inputs | {"truth": Truth(boxes, None, real, *[None] * 3)}, True)
    assert with_truth.head_outputs.logits.shape[1] == 48
    for name, output in plain.context_outputs.items():
        for key, value in output.intermediates.items():
            np.testing.assert_allclose(
                with_truth.context_outputs[name].intermediates[key], value, atol=1e-4
            )


@pytest.mark.slow
def test_mixed_precision_stays_near_and_keeps_boxes_in_32_bits(detector):
    with building("mixed_bfloat16"):
        mixed = small_detector(scene_context(), person_context(Linker()), policy="mixed_bfloat16")
    storage.assign(storage.weights_of(mixed), storage.arrays_of(storage.weights_of(detector)))
    assert mixed.forward(noise_inputs()).pyramid[0].dtype == tf.bfloat16
    found, expected = outputs(mixed, noise_inputs(), xla=True), outputs(detector, noise_inputs())
    assert found.boxes.dtype == found.scores.dtype == np.float32
    np.testing.assert_allclose(found.scores, expected.scores, atol=0.03)


def saved(detector, folder):
    categories = tuple(Category(f"id {name}", name) for name in detector.classes)
    detector.configure(threshold=0.25)
    storage.save_model(storage.TrainedDetector(detector, categories), folder)
    return categories


def test_a_moved_model_folder_loads_whole(detector, tmp_path):
    categories = saved(detector, tmp_path / "here")
    (tmp_path / "here" / "config.gin").write_text("import this_would_fail")
    model = storage.load_model((tmp_path / "here").rename(tmp_path / "there"))
    assert (model.categories, model.detector.threshold) == (categories, 0.25)
    assert len(storage.weights_of(model.detector)) == len(detector.weights)
    pair = outputs(model.detector, noise_inputs()), outputs(detector, noise_inputs())
    tf.nest.map_structure(np.testing.assert_array_equal, *pair)


@pytest.mark.parametrize("release", ["release_0_1", "release_0_3"])
def test_a_model_of_format_1_detects_and_links_what_it_did(release, tmp_path):
    model = storage.load_model(FOLDER / release)
    storage.save_model(model, tmp_path)
    for detector in model.detector, storage.load_model(tmp_path).detector:
        found = outputs(detector, noise_inputs())
        found = found._asdict() | {"count": found.valid.sum(1)}
        for name, expected in json.loads((FOLDER / release / "outputs.json").read_text()).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-3)


@pytest.mark.parametrize("release", [None, "release_0_3"])
def test_weights_overwritten_with_zeros_are_refused(detector, tmp_path, release):
    saved(detector, tmp_path)
    content = ((FOLDER / release if release else tmp_path) / storage.MODEL_FILE).read_bytes()
    kept = len(content) * 3 // 4
    (tmp_path / storage.MODEL_FILE).write_bytes(content[:kept].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="damaged"):
        storage.load_model(tmp_path)


def test_a_thousand_copies_of_one_box_hide_no_weaker_object():
    boxes = np.float32([[0, 0, 9, 9]] * 1000 + [[10 * i, 20, 10 * i + 9, 29] for i in range(50)])
    chances = np.float32([[0.1, 0.9]] * 1000 + [[0.4, 0.6]] * 50)
    outputs = HeadOutputs(tf.math.log(chances[None]), tf.zeros([1, 1050, 1, 4]))
    proposals = Proposals(boxes[None], tf.ones([1, 1050], bool))
    found = Selection().select(proposals, outputs, BoxCoder(), tf.constant([[40, 500]]))
    assert found.valid.numpy().sum() == 51


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 3', "format 3"),
        ('"ctx_tf>Fpn"', '"os.system"', "lacks"),
    ],
)
def test_a_model_that_this_release_cannot_build_is_refused(detector, tmp_path, old, new, message):
    saved(detector, tmp_path)
    arrays, description = storage.read_model(tmp_path)
    changed = json.loads(json.dumps(description).replace(old, new))
    write_arrays(tmp_path / storage.MODEL_FILE, arrays, changed)
    with pytest.raises(UserError, match=message):
        storage.load_model(tmp_path)


def test_a_missing_or_cut_model_is_named(tmp_path):
    with pytest.raises(UserError, match="not a model folder"):
        storage.load_model(tmp_path)
    (tmp_path / storage.MODEL_FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        storage.load_model(tmp_path)
