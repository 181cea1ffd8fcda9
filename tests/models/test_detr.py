import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from detectors import noise_inputs, small_detector
from references import MODES, run
from scipy.special import expit, softmax

from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.models import storage
from ctx_tf.models.proposals.detr import Detr

WIDTH, HEADS, HIDDEN, QUERIES, CHANNELS = 8, 2, 12, 5, 6
CLASSES = ("Dog", "person", "toothbrush")
COCO_IDS = [18, 1, 90]


def checkpoint():
    """Random tensors under `transformers`' names."""
    shapes = {"class_labels_classifier": (92, WIDTH), "model.decoder.layernorm": (WIDTH,)}
    shapes["model.input_projection"] = (WIDTH, CHANNELS, 1, 1)
    shapes |= {f"bbox_predictor.layers.{i}": (n, WIDTH) for i, n in enumerate([WIDTH, WIDTH, 4])}
    for side, attentions in ("encoder", ["self"]), ("decoder", ["self", "encoder"]):
        layer = f"model.{side}.layers.0"
        shapes |= {f"{layer}.fc1": (HIDDEN, WIDTH), f"{layer}.fc2": (WIDTH, HIDDEN)}
        shapes[f"{layer}.final_layer_norm"] = (WIDTH,)
        for name in attentions:
            shapes[f"{layer}.{name}_attn_layer_norm"] = (WIDTH,)
            shapes |= {
                f"{layer}.{name}_attn.{p}_proj": (WIDTH,) * 2 for p in ("q", "k", "v", "out")
            }
    random = np.random.default_rng(0)
    tensors = {"model.query_position_embeddings.weight": random.normal(size=(QUERIES, WIDTH))}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(size=shape) / 2
        tensors[f"{name}.bias"] = random.normal(size=shape[0]) / 2
    return {name: value.astype(np.float32) for name, value in tensors.items()}


def reference(tensors, maps):
    """Class probabilities and (cx, cy, w, h) boxes for one unpadded map [H, W, C]."""

    def linear(x, name):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def attend(x, places, source, source_places, name):
        inputs = {"q": x + places, "k": source + source_places, "v": source}
        heads = (np.split(linear(y, f"{name}.{p}_proj"), HEADS, -1) for p, y in inputs.items())
        mixed = [
            softmax(q @ k.T / q.shape[1] ** 0.5, -1) @ v for q, k, v in zip(*heads, strict=True)
        ]
        return norm(x + linear(np.hstack(mixed), f"{name}.out_proj"), f"{name}_layer_norm")

    def feed_forward(x, name):
        change = linear(np.maximum(linear(x, f"{name}.fc1"), 0), f"{name}.fc2")
        return norm(x + change, f"{name}.final_layer_norm")

    def waves(share):
        angles = [2 * np.pi * share / 10_000 ** (2 * (i // 2) / (WIDTH / 2)) for i in range(4)]
        return [np.cos(a) if i % 2 else np.sin(a) for i, a in enumerate(angles)]

    rows, columns, _ = maps.shape
    grid = np.array(
        [waves((y + 1) / rows) + waves((x + 1) / columns) for y, x in np.ndindex(rows, columns)]
    )
    memory = linear(maps.reshape(-1, CHANNELS), "model.input_projection")
    layer = "model.encoder.layers.0"
    memory = feed_forward(attend(memory, grid, memory, grid, f"{layer}.self_attn"), layer)
    layer, queries = "model.decoder.layers.0", tensors["model.query_position_embeddings.weight"]
    x = attend(0 * queries, queries, 0 * queries, queries, f"{layer}.self_attn")
    x = feed_forward(attend(x, queries, memory, grid, f"{layer}.encoder_attn"), layer)
    boxes = x = norm(x, "model.decoder.layernorm")
    for i in range(3):
        boxes = linear(np.maximum(boxes, 0) if i else boxes, f"bbox_predictor.layers.{i}")
    return softmax(linear(x, "class_labels_classifier"), -1), expit(boxes)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    path = tmp_path_factory.mktemp("detr") / "detr.safetensors"
    safetensors.numpy.save_file(checkpoint(), path)
    detector = small_detector(
        classes=CLASSES, proposer=Detr(str(path), WIDTH, HEADS, 1, HIDDEN, QUERIES)
    )
    detector.load_pretrained()
    return detector


@MODES
def test_a_padded_canvas_gives_the_unpadded_references_boxes_and_scores(detector, xla):
    maps = np.random.default_rng(1).normal(size=(1, 4, 6, CHANNELS)).astype(np.float32)

    def propose(maps, size):
        return tuple(detector.forward({"features": [maps], "image_size": size}).proposals)

    boxes, _, logits = run(propose, maps, np.array([[40, 50]], np.int32), xla=xla)
    chances, expected = reference(checkpoint(), maps[0, :3, :4])
    corners = np.hstack([expected[:, :2] + sign * expected[:, 2:] / 2 for sign in (-1, 1)])
    np.testing.assert_allclose(boxes[0], corners.clip(0, 1) * [50, 40, 50, 40], atol=1e-3)
    np.testing.assert_allclose(softmax(logits[0], -1)[:, 1:], chances[:, COCO_IDS], atol=1e-5)


def test_the_untrained_detector_keeps_detrs_scores_and_boxes(detector):
    forward = detector.forward(noise_inputs())
    np.testing.assert_array_equal(forward.head_outputs.logits, forward.proposals.logits)
    assert not forward.head_outputs.deltas.numpy().any()
    assert not detector.proposer.trainable_weights


def test_a_part_that_is_left_out_of_the_file_is_fetched(detector, tmp_path):
    categories = tuple(Category(*pair) for pair in zip(COCO_IDS, CLASSES, strict=True))
    storage.save_model(storage.TrainedDetector(detector, categories), tmp_path, ["proposer"])
    assert not [name for name in storage.read_model(tmp_path)[0] if name.startswith("proposer")]
    pair = storage.load_model(tmp_path).detector, detector
    tf.nest.map_structure(
        np.testing.assert_array_equal, *(storage.arrays_of(storage.weights_of(d)) for d in pair)
    )


def test_classes_that_detr_does_not_know_are_refused():
    with pytest.raises(UserError, match="and not: helmet, vest"):
        small_detector(proposer=Detr())
