import numpy as np
import references
import tensorflow as tf
from references import MODES, random_boxes, run

from ctx_tf.ops.matching import Truth, match, sample


def truth_of(boxes, valid, crowd):
    zeros = tf.zeros([1, len(boxes)], tf.int32)
    return Truth(
        tf.constant([boxes], "float32"), zeros, *map(tf.constant, ([valid], [crowd])), zeros, None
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


@MODES
def test_many_objects_match_as_in_one_table_of_overlaps(xla):
    random = np.random.default_rng(0)
    objects, boxes = random_boxes(random, 2, 70, extent=300), random_boxes(random, 90, extent=300)
    objects[:, 3] = objects[:, 40] = boxes[0]  # A tie goes to the first.
    real = np.arange(70) < [[53], [20]]
    crowd = real & (np.arange(70) % 9 == 7)
    zeros = np.zeros((2, 70), np.int32)
    truth = Truth(objects, zeros, real & ~crowd, crowd, zeros, None)
    found = run(lambda b, t: match(b[None], t, 0.5, (0, 0.2), True), boxes, truth, xla=xla)

    overlaps = np.array([[[references.iou(x, y) for y in boxes] for x in row] for row in objects])
    overlaps *= truth.valid[..., None]
    closest = (overlaps == overlaps.max(2, keepdims=True)) & (overlaps > 0)
    positive = (overlaps.max(1) >= 0.5) | closest.any(1)
    pairs = objects[:, :, None]
    sides = np.minimum(pairs[..., 2:], boxes[:, 2:]) - np.maximum(pairs[..., :2], boxes[:, :2])
    inside = sides.clip(0).prod(-1) > 0.5 * (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    in_crowd = (inside & crowd[..., None]).any(1)
    np.testing.assert_array_equal(found.indices, overlaps.argmax(1))
    np.testing.assert_array_equal(found.positive, positive)
    np.testing.assert_array_equal(found.negative, (overlaps.max(1) < 0.2) & ~positive & ~in_crowd)


def test_no_tensor_pairs_every_object_with_every_box():
    truth = truth_of([[0, 0, 9, 9]] * 2000, [True] * 2000, [False] * 2000)
    matching = tf.function(lambda b, t: match(b, t, 0.5, (0, 0.3), True), jit_compile=True)
    ir = matching.experimental_get_compiler_ir(tf.zeros([1, 3000, 4]), truth)()
    assert ",3000]" in ir
    assert "2000,3000]" not in ir
