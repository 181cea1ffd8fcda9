import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.data.canvas import Canvases, image_inputs
from ctx_tf.data.inputs import image_inputs_in_graph

CANVASES = Canvases(((64, 96), (96, 64)))


@pytest.mark.parametrize("shape", [(64, 96), (50, 96), (17, 31), (333, 207), (128, 192), (1, 500)])
def test_a_graph_places_an_image_as_pillow_does(shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    outside = image_inputs(pixels, CANVASES)
    inside = image_inputs_in_graph(tf.constant(pixels[None]), CANVASES)
    for name in "image_size", "original_size":
        np.testing.assert_array_equal(outside[name], inside[name][0])
    gaps = np.abs(outside["image"].astype(int) - inside["image"][0].numpy())
    assert gaps.max() <= 1
    assert gaps.mean() < 0.02


def test_a_flipped_image_stays_at_the_left():
    pixels = np.random.default_rng(0).integers(256, size=(64, 70, 3), dtype=np.uint8)
    image = image_inputs(pixels, CANVASES, flipped=True)["image"]
    np.testing.assert_array_equal(image[:, :70], pixels[:, ::-1])
    assert (image[:, 70:] == (124, 116, 104)).all()
