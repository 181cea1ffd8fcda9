import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from detectors import local_scene, noise_inputs, person_context, small_detector
from references import MODES, run

from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.models import storage
from ctx_tf.models.contexts.linker import Linker
from ctx_tf.models.contexts.peers import Peers
from ctx_tf.models.contexts.scene_prior import ScenePrior
from ctx_tf.models.heads.box_head import BoxCoder, Predictions
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.models.scene import Scene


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
        return detector(image, size, size * 2, threshold=0.0)

    return run(detect, inputs["image"], inputs["image_size"], xla=xla)


def test_xla_gives_the_plain_graphs_detections_whatever_the_batch_mates(detector):
    plain = outputs(detector, noise_inputs())
    assert plain.count.tolist() == [10, 10]
    assert (plain.boxes[1] <= [160, 100, 160, 100]).all()
    compiled = outputs(detector, noise_inputs(1), xla=True)
    for one, both in zip(compiled, plain, strict=True):
        np.testing.assert_allclose(one[0], both[0], atol=2e-3)


def test_the_rpn_predicts_on_patches_what_it_predicts_densely(detector):
    rpn, pyramid = detector.proposer, Scene(detector, noise_inputs()).pyramid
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
    said = Predictions(np.log(chances).astype("f"), np.zeros((1, 4, 1, 4), "f"))
    proposals = Proposals(boxes, np.array([[True, True, True, False]]))

    def select(proposals, said):
        return Selection(4).select(proposals, said, BoxCoder(), tf.constant([[40, 50]]))

    found = run(select, proposals, said, xla=xla)
    np.testing.assert_allclose(found.scores, [[0.6, 0.4, 0.199, 0]], atol=1e-6)
    assert found.labels.tolist() == [[0, 1, 0, 0]]
    np.testing.assert_allclose(
        found.boxes[0, 1:], [boxes[0, 1], [20, 20, 50, 30], [0] * 4], atol=1e-5
    )


def test_an_untrained_context_changes_nothing():
    scene = Scene(small_detector(local_scene(), person_context()), noise_inputs())
    tf.nest.map_structure(np.testing.assert_array_equal, scene.predictions, scene.first_pass)


def test_context_regions_are_the_image_and_the_surest_proposals():
    detector = small_detector(local_scene())
    context, scene = detector.contexts[0], Scene(detector, noise_inputs())
    context.mil.classifier.kernel.assign(np.random.default_rng(0).normal(size=(8, 4)))
    sureness = np.max(context.mil.classifier(scene.regions.features)[1], axis=-1)
    surest = scene.regions.boxes[1].numpy()[np.argsort(-sureness, kind="stable")[:3]]
    np.testing.assert_array_equal(
        context.context_regions(scene).boxes[1], [[0, 0, 80, 50], *surest]
    )


def test_true_boxes_added_in_training_never_become_context(detector):
    inputs = noise_inputs()
    plain = Scene(detector, inputs)
    # Slightly moved proposals would otherwise win some of the places.
    added = Proposals(
        tf.concat([plain.regions.boxes + d for d in (0.5, 1, 2)], 1), tf.ones([2, 36], bool)
    )
    with_truth = Scene(detector, inputs, added)
    assert with_truth.predictions.logits.shape[1] == 48
    for name, advice in plain.advice.items():
        for key, value in advice.named.items():
            np.testing.assert_allclose(with_truth.advice[name].named[key], value, atol=1e-4)


def test_mixed_precision_stays_near_and_keeps_boxes_in_32_bits(detector):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        mixed = small_detector(scene_context(), person_context(Linker()))
    finally:
        keras.config.set_dtype_policy("float32")
    storage.assign(storage.weights_of(mixed), storage.arrays_of(storage.weights_of(detector)))
    assert Scene(mixed, noise_inputs()).pyramid[0].dtype == tf.bfloat16
    found, expected = outputs(mixed, noise_inputs(), xla=True), outputs(detector, noise_inputs())
    assert found.boxes.dtype == found.scores.dtype == np.float32
    np.testing.assert_allclose(found.scores, expected.scores, atol=0.03)


def saved(detector, folder):
    categories = tuple(Category(f"id {name}", name) for name in detector.classes)
    storage.save_model(storage.Model(detector, categories, threshold=0.25), folder)
    return categories


def test_a_moved_model_folder_loads_whole(detector, tmp_path):
    categories = saved(detector, tmp_path / "here")
    (tmp_path / "here" / "config.gin").write_text("import this_would_fail")
    model = storage.load_model((tmp_path / "here").rename(tmp_path / "there"))
    assert (model.categories, model.threshold) == (categories, 0.25)
    assert len(storage.weights_of(model.detector)) == len(detector.weights)
    pair = outputs(model.detector, noise_inputs()), outputs(detector, noise_inputs())
    tf.nest.map_structure(np.testing.assert_array_equal, *pair)


def test_a_model_saved_by_release_0_1_detects_what_it_did():
    folder = Path(__file__).with_name("release_0_1")
    inputs = noise_inputs()
    size = inputs["image_size"]
    found = storage.load_model(folder).detector(inputs["image"], size, size * 2, threshold=0.0)
    for name, expected in json.loads((folder / "outputs.json").read_text()).items():
        np.testing.assert_allclose(getattr(found, name), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format_version": 1', '"format_version": 2', "format 2"), ('"Fpn"', '"os.system"', "lacks")],
)
def test_a_model_that_this_release_cannot_build_is_refused(detector, tmp_path, old, new, message):
    saved(detector, tmp_path)
    arrays, description = storage.read_model(tmp_path)
    changed = json.loads(json.dumps(description).replace(old, new))
    storage.write_arrays(tmp_path / storage.MODEL_FILE, arrays, changed)
    with pytest.raises(UserError, match=message):
        storage.load_model(tmp_path)


def test_a_missing_or_cut_model_is_named(tmp_path):
    with pytest.raises(UserError, match="not a model folder"):
        storage.load_model(tmp_path)
    (tmp_path / storage.MODEL_FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        storage.load_model(tmp_path)
