import numpy as np
import pytest
import references
import tensorflow as tf
from references import MODES, random_boxes, run

from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.matching import Truth, match, sample
from ctx_tf.ops.nms import nms
from ctx_tf.ops.tensors import masked_top_k

SEEDS = pytest.mark.parametrize("seed", range(5))


@SEEDS
def test_iou_equals_the_reference_and_is_symmetric(seed):
    random = np.random.default_rng(seed)
    a, b = random_boxes(random, 9), random_boxes(random, 7)
    expected = [[references.iou(x, y) for y in b] for x in a]
    np.testing.assert_allclose(box_ops.iou(a, b), expected, atol=1e-6)
    np.testing.assert_allclose(box_ops.iou(b, a), np.transpose(expected), atol=1e-6)
    np.testing.assert_allclose(np.diag(box_ops.iou(a, a)), 1, atol=1e-6)


@SEEDS
def test_decode_undoes_encode_and_deltas_ignore_shift_and_scale(seed):
    random = np.random.default_rng(seed)
    boxes, anchors = random_boxes(random, 20), random_boxes(random, 20)
    deltas = box_ops.encode(boxes, anchors)
    np.testing.assert_allclose(box_ops.decode(deltas, anchors), boxes, atol=1e-3)
    np.testing.assert_allclose(box_ops.encode(boxes * 3 + 7, anchors * 3 + 7), deltas, atol=1e-3)


def test_known_values():
    box = tf.constant([[[10.0, 20, 30, 60]]])
    np.testing.assert_allclose(box_ops.encode(box * 2, box)[0, 0], [1, 1, np.log(2), np.log(2)])
    assert box_ops.clip(box, [[50, 25]]).numpy().tolist() == [[[10, 20, 25, 50]]]
    assert box_ops.rescale(box, [[100, 50]], [[50, 100]]).numpy().tolist() == [[[20, 10, 60, 30]]]
    assert box_ops.enlarge(box, 2).numpy().tolist() == [[[0, 0, 40, 80]]]
    assert box_ops.coverage(box, box_ops.whole([[40, 100]])).numpy().item() == 0.5


def test_empty_boxes_and_wild_deltas_stay_finite():
    empty = tf.zeros([1, 4])
    assert box_ops.iou(empty, empty).numpy().item() == 0
    assert box_ops.iou(tf.zeros([0, 4]), empty).shape == (0, 1)
    assert np.isfinite(box_ops.encode(empty, empty)).all()
    assert np.isfinite(box_ops.decode(tf.fill([1, 4], 1e4), empty + 1)).all()


@MODES
@pytest.mark.parametrize("group_count", [1, 3, 1200])
def test_nms_equals_greedy_suppression(xla, group_count):
    random = np.random.default_rng(group_count)
    boxes = random_boxes(random, 20, 60, extent=70)
    scores = random.integers(30, size=(20, 60)).astype("f") - 10  # With ties, and below zero.
    valid = random.random((20, 60)) < 0.8
    valid[0] = False
    groups = random.integers(max(0, group_count - 3), group_count, (20, 60), dtype=np.int32)
    found, real = run(
        lambda b, s, v, g: nms(b, s, v, 0.4, 25, g), boxes, scores, valid, groups, xla=xla
    )
    for i in range(20):
        expected = references.greedy_nms(boxes[i], scores[i], valid[i], 0.4, groups[i])
        assert found[i][real[i]].tolist() == expected[:25]


@MODES
def test_nms_follows_a_long_chain_and_pads(xla):
    boxes = np.array([[[3 * i, 0, 3 * i + 10, 10] for i in range(21)]], "f")
    scores, valid = -np.arange(21, dtype="f")[None], np.ones((1, 21), bool)
    found, real = run(lambda b, s, v: nms(b, s, v, 0.5, 30), boxes, scores, valid, xla=xla)
    assert found.shape == (1, 30)
    assert found[real].tolist() == list(range(0, 21, 2))


def test_best_marks_what_is_missing():
    indices, real = masked_top_k(tf.constant([[1.0, 9, 5]]), tf.constant([[True, False, True]]), 4)
    assert indices.numpy().tolist() == [[2, 0, 0, 0]]
    assert real.numpy().tolist() == [[True, True, False, False]]


def truth_of(boxes, valid, crowd):
    zeros = tf.zeros([1, len(boxes)], tf.int32)
    return Truth(
        tf.constant([boxes], "float32"), zeros, *map(tf.constant, ([valid], [crowd])), zeros
    )


def test_match_ignores_crowds_and_the_band_between_thresholds():
    truth = truth_of(
        [[50, 50, 99, 99], [0, 0, 10, 10], [0] * 4], [False, True, False], [True, False, False]
    )
    boxes = tf.constant([[[0.0, 0, 10, 9], [0, 0, 10, 4], [20, 20, 30, 30], [60, 60, 70, 70]]])
    found = match(boxes, truth, 0.5, (0, 0.3))
    assert found.positive.numpy().tolist() == [[True, False, False, False]]
    assert found.negative.numpy().tolist() == [[False, False, True, False]]
    assert found.indices[0, 0] == 1
    assert not match(boxes, truth, 0.5, (0.1, 0.3)).negative.numpy().any()
    closest = match(boxes[:, 1:], truth, 0.5, (0, 0.3), keep_closest=True)
    assert closest.positive.numpy().tolist() == [[True, False, False]]


def test_with_no_objects_everything_is_background():
    boxes = random_boxes(np.random.default_rng(0), 1, 5)
    found = match(boxes, truth_of([[0] * 4], [False], [False]), 0.5, (0, 0.5), keep_closest=True)
    assert found.negative.numpy().all()
    assert not found.positive.numpy().any()


@MODES
def test_sample_keeps_the_positive_share_and_each_image_its_own_draw(xla):
    place = np.arange(50)
    positive = np.stack([place < 20, place < 1, place < 2, place < 20])
    negative = np.stack([place >= 25, place >= 25, place == 30, place >= 25])
    seeds = np.array([[1, 2], [1, 3], [1, 4], [1, 2]], np.int32)
    chosen, real = run(
        lambda p, n, s: sample(p, n, 16, 0.25, s), positive, negative, seeds, xla=xla
    )
    for i, counts in enumerate([(4, 12), (1, 15), (2, 1), (4, 12)]):
        picks = chosen[i][real[i]]
        assert (positive[i][picks].sum(), negative[i][picks].sum()) == counts
        assert len(set(picks)) == sum(counts)
    assert chosen[0].tolist() == chosen[3].tolist()
    assert chosen[0, 4:].tolist() != chosen[1, 1:13].tolist()
