"""The detector as a Keras model, and parts that are defined outside the package."""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from detectors import CLASSES, local_scene, noise_inputs, person_context, small_detector

from ctx_tf import models, training  # noqa: F401, it registers what gin/lsc.gin names
from ctx_tf.config import gin_config
from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.layers.base import describe
from ctx_tf.models import storage

IMAGES = np.random.default_rng(0).integers(256, size=(3, 128, 160, 3), dtype=np.uint8)


@models.configurable
class Fpn(models.Part):
    """Named like one of ours, with private and unnamed layers and a setting that it converts."""

    def __init__(self, activation="relu", **k):
        super().__init__(**k)
        self.activation = keras.activations.get(activation)
        self._convs = [keras.layers.Conv2D(4, 1), keras.layers.Conv2D(4, 1)]

    def call(self, maps):
        return [self.activation(conv(x)) for conv, x in zip(self._convs, maps, strict=True)]


class Trunk(models.PlainTrunk):
    def __init__(self, **k):
        super().__init__(widths=(4, 4, 6, 6), **k)


class MeanHead(models.Head):
    pool_size = 2

    def __init__(self, **k):
        super().__init__(**k)
        self.mix = keras.Sequential([keras.layers.Dense(6), keras.layers.Dense(5)])

    def call(self, pooled, seeds=None):
        return self.mix(tf.reduce_mean(pooled, [2, 3]))


@pytest.fixture(scope="module")
def detector():
    contexts = local_scene(), person_context(models.Linker(), person_threshold=0.01)
    detector = small_detector(*contexts)
    detector.configure(threshold=0.01)
    detector.selection.configure(max_detections=40)
    return detector


def assert_same(first, second):
    tf.nest.map_structure(np.testing.assert_array_equal, first, second)


def test_a_keras_file_keeps_the_weights_and_the_threshold(detector, tmp_path):
    detector.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (detector(IMAGES).owners.numpy() >= 0).any()
    assert_same(loaded(IMAGES), detector(IMAGES))
    assert describe(models.Detector.from_config(detector.get_config())) == describe(detector)


def test_predict_takes_images_of_any_size_and_answers_in_their_pixels(detector):
    found = detector.predict(IMAGES, batch_size=2, verbose=0)
    np.testing.assert_allclose(found.scores[2:], detector(IMAGES[2:].astype("f")).scores, atol=1e-5)
    assert 96 < found.boxes[..., 2].max() <= 160


def test_summary_counts_the_weights_and_fit_points_the_way(detector, capsys):
    detector.summary()
    assert f"{sum(np.prod(w.shape) for w in detector.weights):,}" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"ctx_tf\.train"):
        detector.fit(IMAGES)


def test_training_switches_dropout_on():
    head = models.ClassicHead(8, 3, pretrained=None)
    detector = models.Detector(**small_detector().settings() | {"head": head})
    assert_same(detector(IMAGES), detector(IMAGES, training=False))
    assert not np.allclose(detector(IMAGES).scores, detector(IMAGES, training=True).scores)


def test_a_users_parts_reload_as_their_own(tmp_path):
    parts = Trunk(strides=(8, 16)), Fpn("tanh"), models.Rpn(((16,), (32,)), width=4), MeanHead()
    detector = models.Detector(CLASSES, *parts, models.BoxCoder(), models.Selection())
    detector.build()
    categories = tuple(map(Category, range(4), CLASSES, strict=False))
    storage.save_model(storage.TrainedDetector(detector, categories), tmp_path)
    loaded = storage.load_model(tmp_path).detector
    assert type(loaded.neck) is Fpn
    assert len(storage.weights_of(loaded)) == len(loaded.weights) == len(detector.weights)
    assert_same(*(d.forward(noise_inputs()).detections for d in (loaded, detector)))


def test_gin_tells_a_users_class_from_ours():
    with gin_config(["gin/lsc.gin"]):
        assert type(gin.get_bindings("Detector")["neck"]) is models.Fpn
    bindings = ["Detector.neck = @test_keras.Fpn()", "test_keras.Fpn.activation = 'elu'"]
    with gin_config(["gin/lsc.gin"], bindings):
        assert gin.get_bindings("Detector")["neck"].activation is keras.activations.elu
