import numpy as np
import pytest
import references
import tensorflow as tf
from references import MODES, random_boxes, run

from ctx_tf.ops.nms import nms, vote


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


def gpu_kernel(boxes, scores, max_output_size, iou_threshold, score_threshold, **_):
    """As on a GPU: the lowest threshold filters nothing, and no boxes give a scalar."""

    def kernel(boxes, scores):
        valid = (scores > score_threshold) | (score_threshold == tf.float32.min)
        kept = references.greedy_nms(boxes, scores, valid, iou_threshold, 0 * scores)
        padded = (kept + [0] * max_output_size)[:max_output_size] if len(boxes) else 0
        return np.int32(padded), np.int32(min(len(kept), max_output_size))

    return tf.numpy_function(kernel, [boxes, scores], [tf.int32, tf.int32])


@pytest.mark.parametrize(
    ("valid", "expected"), [([0, 1, 0, 1], [3, 1]), ([0, 0, 0, 0], []), ([], [])]
)
def test_masked_boxes_are_dropped_under_the_gpu_kernel(monkeypatch, valid, expected):
    monkeypatch.setattr(tf.raw_ops, "NonMaxSuppressionV4", gpu_kernel)
    boxes = np.array([[[x, 0, x + 10, 10] for x in (0, 1, 20, 40)]], "f")[:, : len(valid)]
    scores = np.array([[9, 1, 8, 2]], "f")[:, : len(valid)]
    found, real = run(lambda *x: nms(*x, 0.5, 4), boxes, scores, np.array([valid], bool), xla=False)
    assert found[real].tolist() == expected
    assert not found[~real].any()


@MODES
def test_voting_gives_the_weighted_mean_of_a_boxs_duplicates(xla):
    random = np.random.default_rng(0)
    boxes, scores = random_boxes(random, 3, 80, extent=70), random.random((3, 80), "f")
    valid, groups = random.random((3, 80)) < 0.8, random.integers(2, size=(3, 80), dtype=np.int32)
    valid[0], scores[1] = False, 0  # Without votes a box stays.
    kept = np.int32([[0, 5, 9, 70]] * 3)
    found = run(lambda *x: vote(*x, 0.4), boxes, scores, valid, groups, kept, xla=xla)
    np.testing.assert_array_equal(found[:2], boxes[:2, kept[0]])
    for place, index in enumerate(kept[2]):
        overlaps = np.array([references.iou(boxes[2, index], box) for box in boxes[2]])
        voters = valid[2] & (groups[2] == groups[2, index]) & (overlaps > 0.4)
        weights = (scores[2] * overlaps) ** 3 * voters
        expected = np.average(boxes[2], 0, weights) if voters.any() else boxes[2, index]
        np.testing.assert_allclose(found[2, place], expected, atol=1e-4)
    assert np.abs(found[2] - boxes[2, kept[2]]).max() > 1
