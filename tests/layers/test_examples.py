"""The models of examples/layers.py do what they say."""

import keras
import numpy as np
import pytest

from examples import layers

BY_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture
def random():
    keras.utils.set_random_seed(0)
    return np.random.default_rng(0)


def fitted(model, inputs, labels, loss=BY_LOGITS):
    model.compile(keras.optimizers.Adam(0.05), loss)
    for _ in range(60):
        model.train_on_batch(inputs, labels)
    return model.predict_on_batch(inputs)


def test_roi_pool_tells_the_bright_half_from_the_dark(random):
    image = np.zeros((1, 64, 64, 3), "f")
    image[:, :, 32:] = 1
    boxes = np.float32([[[0, 0, 20, 20], [40, 8, 60, 50], [4, 30, 28, 60]]])
    logits = fitted(layers.box_classifier(2), [image, boxes], np.array([[0, 1, 0]]))
    assert logits.argmax(-1).tolist() == [[0, 1, 0]]


def test_noisy_or_learns_from_labels_of_whole_images(random):
    features, labels = random.normal(size=(32, 10, 8)).astype("f"), np.arange(32)[:, None] % 2
    features[1::2, 3, 0] += 6
    inputs = [features, np.ones((32, 10), bool)]
    chances = fitted(layers.image_classifier(1), inputs, labels, "binary_crossentropy")
    np.testing.assert_array_equal(chances > 0.5, labels)


def test_relations_tell_left_of_a_region_from_right(random):
    labels = np.arange(40)[None] % 2
    boxes = np.float32([40, 40, 50, 50] + (labels[..., None] - 0.5) * [60, 0, 60, 0])
    boxes += random.normal(size=boxes.shape).astype("f")
    regions = np.float32([[[35, 30, 55, 60], [0, 0, 90, 90]]])
    inputs = [boxes, regions, random.normal(size=(1, 2, 8)).astype("f"), np.ones((1, 2), bool)]
    logits = fitted(layers.relation_classifier(2, boxes, regions), inputs, labels)
    np.testing.assert_array_equal(logits.argmax(-1), labels)


def test_relations_that_were_never_adapted_still_tell_layouts_apart(random):
    corners = random.uniform(0, 80, (1, 50, 2))
    boxes, region = np.float32(np.dstack([corners, corners + 9])), np.float32([[[30, 30, 60, 60]]])
    outputs = layers.RelationContext(width=8)(
        boxes, region, np.ones((1, 1, 8), "f"), np.ones((1, 1), bool)
    )
    assert len(np.unique(outputs[0], axis=0)) > 4


def test_heatmaps_peak_where_the_item_is_expected():
    boxes = np.float32([[[10, 10, 30, 30], [30, 10, 50, 30]]])
    inputs = [boxes, np.float32([[[[20, 20]]]]), np.float32([[[0.8]]]), np.float32([[100]])]
    heat = layers.expected_places(1).predict_on_batch(inputs)
    np.testing.assert_allclose(heat[0, :, 0], [0.8, 0.8 * np.exp(-0.5)], rtol=1e-5)
