"""Converted models against TensorFlow's own results."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from detectors import close_look, local_scene, noise_inputs, person_context, small_detector
from references import random_boxes
from scipy.ndimage import gaussian_filter

pytest.importorskip("ai_edge_litert")

from ai_edge_litert.interpreter import Interpreter

from ctx_tf.errors import UserError
from ctx_tf.export.litert import convert, convert_detector
from ctx_tf.layers import Heatmaps, NoisyOr, RoiPool
from ctx_tf.layers.base import building
from ctx_tf.layers.frozen_norm_conv import FrozenNormConv
from ctx_tf.models import (
    AddOnPredictor,
    Context,
    ContextOutput,
    Detr,
    Dinov2,
    FileProposer,
    Linker,
    NeighbourhoodContext,
    Peers,
    PersonContext,
    ResNet,
    ScenePrior,
)
from ctx_tf.ops.nms import nms
from ctx_tf.ops.tensors import in_litert

IMAGE = {"image": tf.TensorSpec([1, None, None, 3], tf.uint8)}


def full():
    scene = local_scene(prior=ScenePrior(), peers=Peers(4), nms_iou=0.3, scores_only=True)
    return small_detector(scene, close_look(Detr(None, 8, 2, 1, 8, 5)))


def shipped():
    person = PersonContext(AddOnPredictor(width=8), Heatmaps(0.15, None, 0, 4), Linker(), ["dog"])
    person.predictor.configure(person_threshold=0.0)
    detector = small_detector(person, proposer=Detr(None, 8, 2, 1, 8, 12))
    detector.selection.configure(score_floor=0.0)
    return detector


def paper():
    person = person_context(crop_size=32, max_people=3, person_threshold=0.01)
    return small_detector(local_scene(), person, NeighbourhoodContext(), per_class=True)


def stirred(detector):
    """With no weight at zero, so that every part has a say."""
    random = np.random.default_rng(0)
    for weight in detector.weights:
        weight.assign_add(random.normal(0, 0.05, weight.shape))
    return detector


def loaded(content):
    interpreter = Interpreter(model_content=content)
    assert not [op for op in interpreter._get_ops_details() if op["op_name"].startswith("Flex")]
    return interpreter.get_signature_runner()


def assert_same(run, detector, image, size, external=None):
    inputs = {"image": image, "image_size": np.int32([size]), "threshold": np.float32([0.0])}
    inputs["original_size"], external = inputs["image_size"] * 2, external or {}
    found = run(**inputs, **{f"external_{name}": x for name, x in external.items()})
    forward = detector.forward(
        tf.nest.map_structure(tf.constant, inputs | {"external_boxes": external})
    )
    assert found["valid"].any()
    for name, expected in forward.detections._asdict().items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4, rtol=1e-4, err_msg=name)
    return found, forward


@pytest.mark.parametrize("make", [full, shipped, pytest.param(paper, marks=pytest.mark.slow)])
def test_float32_gives_tensorflows_detections_on_each_canvas(make):
    detector, image = stirred(make()), noise_inputs(1)["image"]
    run = loaded(convert_detector(detector, int8=False))
    found, _ = assert_same(run, detector, image, [64, 96])
    assert (found["verdicts"] >= 0).any()
    assert_same(run, detector, image.transpose(0, 2, 1, 3).copy(), [80, 50])


@pytest.mark.parametrize("make", [full, shipped, pytest.param(paper, marks=pytest.mark.slow)])
def test_tensorflows_graph_rewrites_change_no_detection(make):
    detector, inputs = stirred(make()), tf.nest.map_structure(tf.constant, noise_inputs(1))

    def detect(batch):
        return detector.forward(batch).detections

    for rewritten, plain in zip(
        tf.function(detect, autograph=False)(inputs), detect(inputs), strict=True
    ):
        np.testing.assert_allclose(rewritten, plain, atol=1e-4, rtol=1e-4)


def test_boxes_from_files_with_no_people_and_with_several():
    detector = stirred(small_detector(close_look(), proposer=FileProposer(8, scored=True)))
    run, random = loaded(convert_detector(detector, int8=False)), np.random.default_rng(0)
    external = {
        "boxes": random_boxes(random, 1, 8, extent=64, longest=20),
        "valid": np.arange(8)[None] < 7,
        "scores": random.uniform(0.2, 1, (1, 8)).astype("f"),
    }
    for people in 3, 0, 5:
        external["labels"] = np.int32(np.arange(8)[None] < people)
        _, forward = assert_same(run, detector, noise_inputs(1)["image"], [64, 96], external)
        assert forward["people"]["valid"].numpy().sum() == people


def test_nms_treats_ties_empty_boxes_and_its_threshold_as_tensorflow_does():
    boxes = np.tile(random_boxes(np.random.default_rng(0), 1, 10), [1, 2, 1])
    boxes[0, 4:6] = 7
    specs = {"boxes": tf.TensorSpec([1, 20, 4]), "scores": tf.TensorSpec([1, 20])}

    def kept(x):
        valid = x["scores"] > 0
        return {f"at_{i}": nms(x["boxes"], x["scores"], valid, i, 20)[0] for i in (0, 1)}

    inputs = {"boxes": boxes, "scores": np.float32([[0.5, 0.5, 0.7, 0] * 5])}
    expected = kept(tf.nest.map_structure(tf.constant, inputs))
    found = loaded(convert(kept, specs, int8=False))(**inputs)
    tf.nest.map_structure(np.testing.assert_array_equal, found, expected)


def test_noisy_or_keeps_its_precision_at_both_ends():
    layer, features = NoisyOr(5, 1), np.float32([[[-40, -15, -4, 3, 120]]])
    layer(features, tf.constant([[True]]))
    layer.classifier.set_weights([np.eye(5), np.zeros(5)])

    def presence(x):
        return layer(x["features"], tf.constant([[True]]))._asdict()

    run = loaded(convert(presence, {"features": tf.TensorSpec([1, 1, 5])}, int8=False))
    found = run(features=features)
    np.testing.assert_allclose(found["log_present"], -np.logaddexp(0, -features[0]), atol=1e-4)
    np.testing.assert_allclose(found["log_absent"], -np.logaddexp(0, features[0]), rtol=1e-4)


def test_the_stem_takes_odd_and_even_sides():
    stem, image = FrozenNormConv(4, 7, 2), noise_inputs(1)["image"]
    stem(image)
    run = loaded(convert(lambda x: {"maps": stem(x["image"])}, IMAGE, int8=False))
    for part in image, image[:, :31, :17].copy():
        np.testing.assert_allclose(run(image=part)["maps"], stem(part), atol=1e-2)


def photo(height, width):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(1, height, width, 3)), 1.5)
    return (128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_int8_convolutions_and_pooling_stay_close():
    with building():
        trunk, pool = ResNet(18, None, (4, 8)), RoiPool((4,), 3)
    boxes = random_boxes(np.random.default_rng(0), 1, 20, extent=64, longest=40)

    def features(x):
        fine, coarse = trunk(x["image"])
        return {"coarse": coarse, "pooled": pool([fine], x["boxes"])}

    features({"image": photo(64, 64), "boxes": boxes})
    content = convert(features, IMAGE | {"boxes": tf.TensorSpec(boxes.shape)}, int8=True)
    assert len(content) < 1.2 * trunk.count_params()
    interpreter = Interpreter(model_content=content)
    types = {x["index"]: x["dtype"] for x in interpreter.get_tensor_details()}
    heavy = ("CONV_2D", "MAX_POOL_2D")
    ops = [op for op in interpreter._get_ops_details() if op["op_name"] in heavy]
    assert [types[op["outputs"][0]] for op in ops] == [np.int8] * 12
    for image in photo(64, 96), photo(96, 64):
        found = interpreter.get_signature_runner()(image=image, boxes=boxes)
        for name, expected in features({"image": image, "boxes": boxes}).items():
            assert 0 < error(found[name], expected) < 0.06


def test_an_int8_transformer_stays_close():
    with building():
        trunk, crop = Dinov2(None, (1,), 128, 2), photo(56, 42).astype("f")
        [expected] = trunk(crop)
    specs = {"image": tf.TensorSpec(crop.shape)}
    content = convert(lambda x: {"maps": trunk(x["image"])[0]}, specs, int8=True)
    assert len(content) < 1.3 * trunk.count_params()
    assert 0 < error(loaded(content)(image=crop)["maps"], expected) < 0.03


@pytest.mark.parametrize(("width", "is_exact"), [(256, True), (512, False)])
def test_small_layers_before_an_output_stay_in_float32(width, is_exact):
    layers = [keras.layers.Dense(n, "relu") for n in (256, width)] + [keras.layers.Dense(4)]

    def boxes(x):
        tokens = tf.reshape(x["image"], [1, -1, 192])
        return {"boxes": functools.reduce(lambda y, layer: layer(y), layers, tokens)}

    image = photo(8, 16).astype("f")
    expected = boxes({"image": image})["boxes"]
    content = convert(boxes, {"image": tf.TensorSpec([1, None, None, 3])}, int8=True)
    assert (error(loaded(content)(image=image)["boxes"], expected) < 1e-5) == is_exact


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (tf.math.erfinv, r"use of Erfinv\."),
        (lambda x: tf.gather(x, tf.argmax(x[0], -1) + 9, axis=1), "GATHER"),
    ],
)
def test_an_op_that_litert_cannot_run_is_named(op, name):
    class Odd(Context):
        def call(self, forward):
            return ContextOutput(
                op(forward.regions.boxes / 200) if in_litert() else forward.regions.boxes
            )

    detector = small_detector(Odd(), proposer=FileProposer(2))
    with pytest.raises(UserError, match=name):
        convert_detector(detector, int8=True)
