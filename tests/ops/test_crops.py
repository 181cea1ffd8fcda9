import numpy as np
import pytest
import tensorflow as tf
from references import MODES, run
from scipy.ndimage import map_coordinates

from ctx_tf.ops import losses
from ctx_tf.ops.crops import crop, map_in_chunks, on_valid
from ctx_tf.ops.images import MEAN

VALID = np.array([[False, True, True], [True, False, True]])


@MODES
def test_a_crop_is_bilinear_inside_its_frame_and_the_mean_outside(xla):
    images = np.random.default_rng(0).integers(256, size=(2, 20, 30, 3), dtype=np.uint8)
    window, frame = np.float32([[-4, 3, 20, 15]]), np.float32([[0, 5, 30, 20]])
    found = run(lambda x: crop(x, tf.constant([1]), window, frame, (6, 8)), images, xla=xla)
    y, x = np.meshgrid(np.arange(4, 15, 2), np.arange(-2.5, 20, 3), indexing="ij")
    channels = images[1].transpose(2, 0, 1).astype(float)
    expected = np.dstack([map_coordinates(c, [y - 0.5, x - 0.5], order=1) for c in channels])
    expected[(y < 5) | (x < -1)] = MEAN
    expected[:, 1] = MEAN + (expected[:, 1] - MEAN) * 2 / 3  # It spans x from -1 to 2.
    np.testing.assert_allclose(found[0], expected, atol=1e-3)


def test_a_rounding_error_in_a_window_changes_no_line_of_its_crop():
    images, frame = np.full((1, 8, 8, 3), 255, np.uint8), np.float32([[0, 0, 8, 8]])
    window = np.float32([[-1, -1, 9, 9]])  # The outer pixels' centres lie on the frame.
    left, right = (crop(images, tf.constant([0]), window + e, frame, (5, 5)) for e in (-1e-5, 1e-5))
    np.testing.assert_allclose(left, right, atol=0.01)


@MODES
@pytest.mark.parametrize("valid", [VALID, VALID & False])
def test_chunks_cover_the_real_rows_alone(xla, valid):
    def mapped(valid):
        return map_in_chunks(lambda at: at + 1, valid, tf.TensorSpec([2], tf.int32), chunk=3)

    expected = np.stack(np.indices(valid.shape), -1) + 1
    np.testing.assert_array_equal(run(mapped, valid, xla=xla), expected * valid[..., None])


@MODES
def test_real_rows_keep_their_places(xla):
    values = np.arange(12, dtype="f").reshape(2, 3, 2)
    found = run(lambda v, x: on_valid(lambda rows: rows * 2, v, x), VALID, values, xla=xla)
    np.testing.assert_array_equal(found[VALID], values[VALID] * 2)


def test_giou_loss():
    boxes = tf.constant([[0.0, 0, 2, 2], [1, 0, 3, 2], [4, 0, 6, 2]])
    np.testing.assert_allclose(losses.giou(boxes, boxes[:1]), [0, 2 / 3, 4 / 3], atol=1e-6)
