import numpy as np
import pytest
import tensorflow as tf
from detectors import noise_inputs, person_context, small_detector
from references import MODES, run

from ctx_tf.models.contexts.linker import Linker
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.matching import Truth
from ctx_tf.structures.tensors import PaddedDetections
from ctx_tf.training.person_objectives import AddOnLoss, LinkLoss

HELMET, PERSON, DOG, VEST = range(4)


def pass_with(detector, things, expected=None, threshold=0.5, **inputs):
    """A pass with these (label, box, score) detections, and (person, centre, p) helmet guesses."""
    labels, boxes, scores = (tf.constant([list(values)]) for values in zip(*things, strict=True))
    people, centres, chances = map(
        np.float32, zip(*expected or [([0] * 4, [0, 0], 0)], strict=True)
    )
    seen = {
        "people": people[None],
        "final": np.tile(centres[None, :, None], (1, 1, 2, 2)),
        "confidences": np.stack([chances, 0 * chances], -1)[None],
    }
    found = PaddedDetections.unlinked(
        tf.cast(boxes, tf.float32), scores, labels, labels * 0, scores > 0
    )
    inputs |= {"person": tf.nest.map_structure(tf.constant, seen), "selected": found}
    return detector.forward(inputs | {"threshold": tf.constant([threshold])})


@pytest.fixture(scope="module")
def by_linker():
    return small_detector(person_context(Linker()))


def test_the_papers_rule_takes_the_highest_heatmap_even_far_from_every_bump():
    left, right, unsure = [0, 0, 40, 100], [300, 0, 340, 100], [200, 0, 240, 100]
    things = [(PERSON, box, 0.9) for box in (left, right, unsure)]
    things += [(HELMET, [10, 0, 30, 20], 0.8), (HELMET, [210, 0, 230, 20], 0.8), (VEST, left, 0.8)]
    # The person on the right is expected to have the helmet that lies on the person on the left.
    expected = [(left, [900, 10], 0.9), (right, [20, 10], 0.9), (unsure, [220, 10], 0.05)]
    links = pass_with(small_detector(person_context()), things, expected).linked
    assert links.owners.numpy().tolist() == [[-1, -1, -1, 1, 1, -1]]
    assert links.owner_scores[0, 3] == 1


@MODES
def test_each_of_fifty_people_gets_their_own_items(by_linker, xla):
    people = [(PERSON, [30 * i, 0, 30 * i + 25, 80], 0.9) for i in range(50)]
    helmets = [(HELMET, [30 * i + 8, 0, 30 * i + 18, 10], 0.7) for i in range(50)]
    others = [(VEST, [2, 20, 20, 40], 0.6), (VEST, [4, 30, 22, 50], 0.6), (DOG, [5, 5, 9, 9], 0.6)]
    stray = (HELMET, [0, 600, 10, 610], 0.5)
    links = run(lambda: pass_with(by_linker, [*people, *helmets, *others, stray]).linked, xla=xla)
    assert links.owners.tolist() == [[-1] * 50 + list(range(50)) + [0, 0, -1, -1]]
    assert ((links.owner_scores > 0) == (links.owners >= 0)).all()


def test_nothing_is_linked_without_a_person_above_the_threshold(by_linker):
    things = [(HELMET, [5, 0, 15, 9], 0.9), (PERSON, [0, 0, 20, 60], 0.4)]
    assert pass_with(by_linker, things).linked.owners.numpy().tolist() == [[-1, -1]]
    assert pass_with(by_linker, things, threshold=0.3).linked.owners.numpy().tolist() == [[1, -1]]


@MODES
def test_other_add_ons_get_owners_and_change_nothing_else(xla):
    detector = small_detector(person_context(Linker()))
    things = [(PERSON, [0, 0, 40, 100], 0.9), (HELMET, [10, 0, 30, 15], 0.9)]
    things += [(DOG, [x, 40, x + 12, 55], 0.9) for x in (14, 300)]
    before = pass_with(detector, things).linked
    detector.contexts[0].configure(other_add_ons=("Dog", "helmet"))
    after = run(lambda: pass_with(detector, things).linked, xla=xla)
    assert before.owners.numpy().tolist() == [[-1, 0, -1, -1]]
    assert after.owners.tolist() == [[-1, 0, 0, -1]]
    np.testing.assert_allclose(after.owner_scores[0, :2], before.owner_scores[0, :2], rtol=1e-5)
    np.testing.assert_allclose(after.p_lacks, before.p_lacks)
    assert detector.contexts[0].settings()["other_add_ons"] == ("Dog", "helmet")


def test_a_link_below_the_least_score_is_dropped():
    things = [
        (PERSON, [0, 0, 30, 80], 0.9),
        (PERSON, [0, 0, 30, 80], 0.9),
        (HELMET, [9, 0, 19, 9], 0.9),
    ]
    for least, owner in (0.4, 0), (0.6, -1):
        linked = pass_with(small_detector(person_context(Linker(min_score=least))), things).linked
        assert linked.owners[0, 2] == owner


@pytest.mark.parametrize(
    ("absence", "verdicts", "p_lacks"),
    [((), [0, 1, 1], [0.2, 1, 0.7]), ([("helmet", "vest")], [0, 1, 2], [0.1, 0.85, 0.35])],
)
def test_verdicts_follow_what_each_person_owns(absence, verdicts, p_lacks):
    things = [(PERSON, [100 * i, 0, 100 * i + 25, 80], 0.9) for i in range(3)]
    things += [
        (HELMET, [8, 0, 18, 9], 0.8),
        (VEST, [108, 0, 118, 9], 0.7),
        (HELMET, [208, 0, 218, 9], 0.3),
    ]
    linked = pass_with(
        small_detector(person_context(Linker()), absence_classes=absence), things
    ).linked
    assert linked.verdicts[0, :, 0].numpy().tolist() == [*verdicts, -1, -1, -1]
    np.testing.assert_allclose(linked.p_lacks[0, :, 0], [*p_lacks, 0, 0, 0], atol=1e-6)


def truth_of(things, owners):
    labels, boxes = (tf.constant([list(values)]) for values in list(zip(*things, strict=True))[:2])
    fields = tf.cast(boxes, tf.float32), labels, labels >= 0, labels < 0, tf.constant([owners])
    return Truth(*fields, labels < 0)


@pytest.mark.parametrize(("owner", "column"), [(0, 0), (1, 1), (-1, -1)])
def test_the_link_loss_is_the_owners_negative_log_likelihood(by_linker, owner, column):
    things = [
        (PERSON, [0, 0, 30, 80], 0.9),
        (PERSON, [25, 0, 55, 80], 0.9),
        (HELMET, [18, 0, 28, 9], 0.9),
    ]
    forward = pass_with(by_linker, things, truth=truth_of(things, [-1, -1, owner]))
    pairs = by_linker.contexts[0].pairs(forward, forward.selected, 0.3)
    logs = tf.nn.log_softmax(by_linker.contexts[0].linker.logits(pairs))
    assert pairs.people[0, 2, :2].numpy().tolist() == [0, 1]
    np.testing.assert_allclose(
        LinkLoss()(by_linker, forward)["link"], -logs[:, 2, column], rtol=1e-5
    )


@pytest.mark.parametrize("steps", [1, 2])
def test_the_add_on_loss_is_equation_2(steps):
    detector = small_detector(person_context(steps=steps))
    predictor, inputs = (
        detector.contexts[0].predictor,
        noise_inputs(1) | {"seeds": tf.constant([[0, 0]])},
    )
    for layer in filter(None, (predictor.presence, predictor.first, predictor.second)):
        layer.kernel.assign(tf.zeros_like(layer.kernel))
    things = [(PERSON, [10, 10, 30, 50]), (HELMET, [0, 0, 2, 2]), (HELMET, [20, 10, 30, 14])]
    things += [(VEST, [70, 10, 80, 20])]
    terms = AddOnLoss(knee=1)(
        detector, detector.forward(inputs | {"truth": truth_of(things, [-1, 0, 0, -1])})
    )

    def huber(*deltas):
        return sum(d * d / 2 if abs(d) < 1 else abs(d) - 0.5 for d in deltas)

    p = 1 / (1 + np.exp(3))
    expected = {
        "add_on_presence": -np.log(p) - np.log(1 - p),
        "add_on_box": huber(0.25, -0.45, np.log(0.5 / 0.6), np.log(0.1 / 0.6)),
    } | ({"add_on_first_box": huber(0.25, -0.45)} if steps == 2 else {})
    assert {name: float(value[0]) for name, value in terms.items()} == pytest.approx(expected)
    nobody = AddOnLoss()(
        detector, detector.forward(inputs | {"truth": truth_of(things[1:], [-1] * 3)})
    )
    assert [float(value[0]) for value in nobody.values()] == [0] * len(terms)


@MODES
@pytest.mark.parametrize("crop_size", [None, 32])
def test_step_two_moves_step_ones_box_also_for_people_cut_by_the_border(xla, crop_size):
    detector = small_detector(person_context(crop_size=crop_size, crop_width=3))
    context = detector.contexts[0]
    context.predictor.second.kernel.assign(tf.zeros_like(context.predictor.second.kernel))
    context.predictor.second.bias.assign([0.5, 0, 0, 0, 0, 0, 0, np.log(2)])
    people = np.array([[[0, 0, 20, 64], [80, 40, 96, 64], [0, 0, 0, 0]]], "f")

    def expect(inputs):
        return context.predictor.expect_of(
            detector.forward(inputs), tf.constant(people), tf.constant([[True, True, False]])
        )

    seen = run(expect, noise_inputs(1), xla=xla)
    assert all(np.isfinite(value).all() for value in seen.values())
    assert (seen["confidences"] > 0).tolist() == [[[True] * 2, [True] * 2, [False] * 2]]
    first = box_ops.encode(seen["first"], people[:, :, None])[0, :2]
    np.testing.assert_allclose(first, [[[0, 0, *np.log([0.6, 0.6])]] * 2] * 2, atol=0.03)
    second = box_ops.encode(seen["final"], seen["first"])[0, :2]
    np.testing.assert_allclose(second, [[[0.5, 0, 0, 0], [0, 0, 0, np.log(2)]]] * 2, atol=1e-4)
