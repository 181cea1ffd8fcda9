import keras
import numpy as np
import pytest
import tensorflow as tf
from detectors import close_look, noise_inputs, small_detector
from references import run

from ctx_tf.models import Detr
from ctx_tf.models.contexts.close_look_head import HIDDEN, MARKED, UNLABELLED, WORN
from ctx_tf.models.contexts.crop_views import true_views, windows_of
from ctx_tf.models.contexts.joining import join
from ctx_tf.models.contexts.people import distinct_people
from ctx_tf.ops.matching import Truth
from ctx_tf.structures.detections import Verdict
from ctx_tf.structures.tensors import PaddedDetections, Proposals
from ctx_tf.training import CloseLookLoss

HELMET, PERSON, DOG, VEST = range(4)


@pytest.fixture(scope="module")
def detector():
    """Its `dog` marks the absence of a helmet, and nothing marks that of a vest."""
    context = close_look(Detr(None, 8, 2, 1, 8, 5), temperature=1.0)
    options = {"add_ons": ("helmet", "dog", "vest"), "absence_classes": [("helmet", "dog")]}
    return small_detector(context, **options)


def found_of(*things, rows=None):
    things = [*things, *[(0, [0] * 4, 0.0)] * ((rows or len(things)) - len(things))]
    labels, boxes, scores = (tf.constant([list(values)]) for values in zip(*things, strict=True))
    return PaddedDetections.unlinked(tf.cast(boxes, tf.float32), scores, labels, labels, scores > 0)


def truth_of(things, owners):
    found = found_of(*((*thing, 1.0) for thing in things))
    never = ~found.valid
    return Truth(found.boxes, found.labels, found.valid, never, tf.constant([owners]), never)


def test_each_person_gets_one_box_and_the_first_pass_adds_only_whom_detr_missed():
    detr = [[0, 0, 20, 60], [1, 0, 21, 60], [2, 0, 18, 20], [40, 0, 60, 60], [80, 0, 99, 60]]
    chances = np.float32([[0.9, 0.8, 0.85, 0.6, 0.2]])
    logits = np.log(np.stack([1 - chances, chances], -1))
    own = found_of((1, [0, 0, 25, 90], 0.99), (1, [80, 0, 99, 61], 0.95), rows=4)
    people = distinct_people(own, Proposals(np.float32([detr]), None, logits), 0.5)
    assert people["boxes"][0].numpy().tolist() == [detr[0], detr[3], [80, 0, 99, 61], [0] * 4]
    np.testing.assert_allclose(people["scores"], [[0.9, 0.6, 0.95, 0]], atol=1e-6)


def test_joining_averages_the_two_opinions_of_an_object():
    found = found_of(
        (HELMET, [0, 0, 10, 10], 0.9),
        (DOG, [0, 0, 10, 10], 0.8),
        (HELMET, [4, 0, 14, 10], 0.2),
        rows=5,
    )
    looked = found_of(
        (HELMET, [2, 0, 12, 10], 0.3), (VEST, [50, 0, 60, 10], 0.7), (DOG, [9] * 4, 0.9)
    )
    joined = join(found, *looked[:3], tf.constant([[0.5, 0.7, 0, 0.5]]))
    assert joined.labels[0].numpy().tolist() == [DOG, HELMET, VEST, HELMET, 0]
    np.testing.assert_allclose(joined.scores, [[0.8, 0.6, 0.35, 0.1, 0]], atol=1e-6)
    np.testing.assert_allclose(joined.boxes[0, 1], [0.5, 0, 10.5, 10], atol=1e-6)


@pytest.mark.parametrize(("looked_at", "score"), [(5, 0.27), (6, 0.9)])
def test_people_beyond_the_limit_keep_their_scores(detector, looked_at, score):
    expected = {
        "person_scores": tf.ones([1, looked_at]),
        "person_boxes": tf.constant([[[0.0, 0, 9, 30]] * looked_at]),
        "final": tf.zeros([1, looked_at, 3, 4]),
        "confidences": tf.zeros([1, looked_at, 3]),
    }
    found = found_of((PERSON, [50, 0, 70, 60], 0.9), rows=3)
    joined = detector.parts()["add_ons"].refine(detector.forward(noise_inputs(1)), expected, found)
    assert float(joined.scores[joined.boxes[..., 0] == 50][0]) == pytest.approx(score)


@pytest.mark.parametrize(
    ("chances", "item_side", "original", "verdicts", "p_lacks"),
    [
        ([0.9, 0.05, 0.05, 0], 10, 64, ["HAS", "HAS"], [1 / 10, 1 / 28]),
        ([0.2, 0.7, 0.1, 0], 10, 64, ["LACKS", "UNSURE"], [7 / 8, 0.5]),
        ([0.1, 0.0, 0.9, 0], 10, 64, ["UNSURE", "LACKS"], [0.5, 6 / 7]),
        ([0.6, 0.2, 0.2, 0], 10, 64, ["UNSURE", "UNSURE"], [2 / 5, 2 / 11]),
        ([0.0, 0.2, 0.2, 0.6], 10, 64, ["UNSURE", "UNSURE"], [0.5, 0.5]),  # Out of the frame.
        ([0.0, 0.5, 0.5, 0], 4, 64, ["UNSURE", "UNSURE"], [0.5, 0.5]),  # Too small,
        ([0.0, 0.5, 0.5, 0], 10, 32, ["UNSURE", "UNSURE"], [0.5, 0.5]),  # or was before enlarging.
    ],
)
def test_verdicts(detector, chances, item_side, original, verdicts, p_lacks):
    box, sizes = [0, 0, 20, 60], {"image_size": 64, "original_size": original}
    forward = detector.forward({k: tf.constant([[v, v]]) for k, v in sizes.items()})
    expected = {
        "outcomes": tf.math.log(tf.constant([[[chances] * 2]]) + 1e-9),
        "final": tf.constant([[[[0.0, 0, item_side, item_side]] * 3]]),
        "person_boxes": tf.constant([[box]], tf.float32),
        "person_scores": tf.constant([[0.9]]),
    }
    found = found_of((PERSON, box, 0.9), (PERSON, [40, 0, 60, 60], 0.2), (HELMET, box, 0.1))
    judged = detector.parts()["add_ons"].judge(forward, expected, found)
    names = [[Verdict(v).name for v in row] for row in judged.verdicts[0].numpy()]
    assert names == [verdicts, ["UNSURE"] * 2, ["NONE"] * 2]
    np.testing.assert_allclose(judged.p_lacks[0], [p_lacks, [0.5] * 2, [0] * 2], atol=1e-5)


@pytest.mark.parametrize("run", [windows_of, tf.function(windows_of)])
def test_a_window_is_never_wider_than_high(run):
    windows = run(tf.constant([[0.0, 0, 10, 100], [0, 0, 100, 10], [0, 0, 70, 100]]))
    np.testing.assert_allclose(
        windows[:, 2:] - windows[:, :2], [[12, 120], [120, 120], [84, 120]], 1e-6
    )


def test_some_true_views_end_just_short_of_an_item(detector):
    frames = []
    for shift in range(30):
        things = [(PERSON, [shift, 10, shift + 20, 60]), (HELMET, [shift + 3, 10, shift + 17, 20])]
        inputs = noise_inputs(1) | {"truth": truth_of(things, [-1, 0])}
        views = true_views(detector.forward(inputs), 2)
        frames.append(views["frames"][0, 0].numpy())
        assert views["boxes"][0, 0, 1] >= frames[-1][1]
    tops = np.array(frames)[:, 1]
    assert 3 < np.count_nonzero(tops) < 18
    assert ((tops == 0) | ((tops >= 20) & (tops <= 32))).all()
    assert (np.array(frames)[:, [0, 2, 3]] == [0, 96, 64]).all()


@pytest.mark.parametrize(
    ("shown", "is_cut", "outcomes"),
    [
        ([1, -1, -1], False, [WORN, UNLABELLED]),
        ([-1, 1, 0.9], False, [MARKED, WORN]),
        ([0.1, -1, -1], True, [HIDDEN, None]),
        ([1, 1, 0.3], False, [None, None]),
    ],
)
def test_outcomes_follow_the_labels_and_the_frame(detector, shown, is_cut, outcomes):
    inputs = tf.constant([[shown]], tf.float32), tf.constant([[[is_cut]]])
    found, known = (
        x.numpy().ravel() for x in CloseLookLoss._outcomes(detector.forward({}), *inputs)
    )
    assert [
        own if is_known else None for own, is_known in zip(found, known, strict=True)
    ] == outcomes


def test_the_head_learns_where_a_persons_item_is():
    detector = small_detector(close_look(dropout=0.0))
    things = [(PERSON, [10, 4, 40, 60]), (HELMET, [18, 4, 32, 16]), (PERSON, [50, 4, 80, 60])]
    inputs = noise_inputs(1) | {"truth": truth_of(things, [-1, 0, -1])}
    people = {"boxes": inputs["truth"].boxes[:, ::2], "scores": tf.ones([1, 2])}
    inputs["people"] = people | {"valid": tf.ones([1, 2], bool)}
    inputs |= {name: detector.forward(inputs)[name] for name in ("people_crops", "true_crops")}
    weights, optimizer = detector.parts()["add_ons"].trainable_weights, keras.optimizers.Adam(0.02)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = sum(CloseLookLoss()(detector, detector.forward(inputs)).values())
        optimizer.apply(tape.gradient(loss, weights), weights)

    for _ in range(150):
        step()
    expected = detector.forward(inputs)["person"]
    np.testing.assert_allclose(expected["confidences"][0], [[1, 0], [0, 0]], atol=0.1)
    np.testing.assert_allclose(expected["final"][0, 0, 0], things[1][1], atol=3)


@pytest.mark.slow
def test_xla_and_a_keras_file_give_the_same_verdicts_whatever_the_batch(detector, tmp_path):
    detector.first_pass.scores.bias.assign([0, 0, 2, 0, 0])  # People, among the best boxes.
    detector.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    plain = run(detector, noise_inputs(), xla=False)
    compiled = run(loaded, noise_inputs(1), xla=True)
    assert (plain.verdicts[0] >= 0).any()
    for one, both in zip(compiled, plain, strict=True):
        np.testing.assert_allclose(one[0], both[0], atol=2e-3)


def test_inference_keeps_no_maps_and_expects_what_training_does(detector):
    inference = detector.forward(noise_inputs())
    crops = detector.forward(noise_inputs())["people_crops"]
    training = detector.forward(noise_inputs() | {"people_crops": crops})
    found, valid = inference["person"], crops["valid"].numpy()
    assert "people_crops" not in inference
    assert valid.sum() > 1
    for name, expected in training["person"].items():
        np.testing.assert_allclose(found[name][valid], expected[valid], atol=1e-4, err_msg=name)
