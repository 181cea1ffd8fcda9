import numpy as np
import pytest
import references
import tensorflow as tf
from references import random_boxes

from ctx_tf.ops import boxes as box_ops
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


def test_best_marks_what_is_missing():
    indices, real = masked_top_k(tf.constant([[1.0, 9, 5]]), tf.constant([[True, False, True]]), 4)
    assert indices.numpy().tolist() == [[2, 0, 0, 0]]
    assert real.numpy().tolist() == [[True, True, False, False]]
