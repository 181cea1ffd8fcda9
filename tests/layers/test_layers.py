import keras
import numpy as np
import pytest
import references
import tensorflow as tf
from references import MODES, assert_gradients, random_boxes, run

from ctx_tf.layers import Heatmaps, NoisyOr, RelationContext, RoiPool
from ctx_tf.layers.base import describe, named_weights
from ctx_tf.layers.frozen_norm_conv import FrozenNormConv
from ctx_tf.layers.heatmaps import Bumps


@pytest.fixture
def random():
    return np.random.default_rng(0)


def normal(random, *shape):
    return random.normal(size=shape).astype("f")


def randomised(layer, random, *inputs):
    """Builds the layer, and returns the random weights that it is given."""
    layer(*inputs)
    values = {name: normal(random, *w.shape) / 2 for name, w in named_weights(layer).items()}
    for name, weight in named_weights(layer).items():
        weight.assign(values[name])
    return values


def pool_inputs(random):
    levels = [normal(random, 2, 256 // s, 320 // s, 3) for s in (8, 16)]
    edge_cases = [[0, 0, 320, 256], [-20, 200, 40, 300], [9, 9, 9, 9], [3, 3, 227, 227]]
    boxes = np.concatenate([random_boxes(random, 2, 4, extent=250), [edge_cases] * 2], 1)
    return levels, boxes.astype("f")


def pooled(levels, boxes):
    def one(image, box):
        level = int(np.prod(box[2:] - box[:2]) >= 224**2)
        return references.pool(levels[level][image], 8 << level, box.astype(float), 3, 2)

    return np.array([[one(image, box) for box in row] for image, row in enumerate(boxes)])


@MODES
def test_roi_pool(random, xla):
    (levels, boxes), layer = pool_inputs(random), RoiPool((8, 16), size=3)
    np.testing.assert_allclose(run(layer, levels, boxes, xla=xla), pooled(levels, boxes), atol=1e-4)
    assert_gradients(lambda *x: layer(list(x), boxes), lambda *x: pooled(x, boxes), levels, xla)
    assert run(layer, levels, boxes[:, :0], xla=xla).shape == (2, 0, 3, 3, 3)


def test_roi_pool_of_one_images_many_boxes_keeps_their_order(random):
    (levels, boxes), layer = pool_inputs(random), RoiPool((8, 16), size=3)
    levels, boxes = [x[:1] for x in levels], boxes[:1]
    order = random.integers(boxes.shape[1], size=101)
    found = run(layer, levels, boxes[:, order], xla=False)
    np.testing.assert_allclose(found, np.array(pooled(levels, boxes))[:, order], atol=1e-4)


def noisy_or(features, valid, kernel, bias):
    p = 1 / (1 + np.exp(-(features.astype(float) @ kernel + bias)))
    return 1 - np.prod(1 - p * valid[..., None], axis=1)


@MODES
def test_noisy_or(random, xla):
    layer, features = NoisyOr(3, regions=6), normal(random, 2, 6, 5)
    valid = np.arange(6) < np.array([[6], [2]])
    weights = randomised(layer, random, features, valid)
    kernel, bias = weights["classifier/kernel"], weights["classifier/bias"]
    found, expected = run(layer, features, valid, xla=xla), noisy_or(features, valid, kernel, bias)
    np.testing.assert_allclose(np.exp(found.log_present), expected, rtol=1e-5)
    np.testing.assert_allclose(np.exp(found.log_absent), 1 - expected, rtol=1e-4)
    assert_gradients(
        lambda x: layer(x, valid).log_present,
        lambda x, k: np.log(noisy_or(x, valid, k, bias)),
        [features, kernel],
        xla,
        watched=[layer.classifier.kernel.value],
    )


@MODES
@pytest.mark.parametrize("regions", [0, 4])
def test_noisy_or_without_regions_finds_nothing(xla, regions):
    inputs = np.ones((1, regions, 5), "f"), np.zeros((1, regions), bool)
    found = run(NoisyOr(3, regions=4), *inputs, xla=xla)
    assert (found.log_absent == 0).all()
    assert np.isfinite(found.log_present).all()
    assert (found.log_present < -40).all()


def test_noisy_or_does_not_saturate_over_2000_regions():
    layer, inputs = NoisyOr(2, regions=2000), (tf.ones([1, 2000, 4]), tf.ones([1, 2000], tf.bool))
    np.testing.assert_allclose(np.exp(layer(*inputs).log_present), 0.127, atol=0.001)
    layer.classifier.bias.assign([0.0, -40.0])
    found = layer(*inputs)
    assert found.log_absent[0, 0].numpy() == pytest.approx(-2000 * np.log(2), rel=1e-4)
    assert found.log_present[0, 1].numpy() == pytest.approx(np.log(2000) - 40, rel=1e-4)


FORMS = {
    "paper": {},
    "small data": {"mean": True, "shared_term": True},
    "linear": {"width": None},
    "coarse": {"clusters": 4, "overlaps": ()},
    "relu": {"activation": "relu"},
}


def relation_inputs(random):
    regions = random_boxes(random, 3, 4)
    near = regions + random.uniform(-2, 2, regions.shape[:2])[..., None].astype("f")
    boxes = np.concatenate([random_boxes(random, 3, 3), regions[:, :1], near], axis=1)
    return boxes, regions, normal(random, 3, 4, 6) / 2, np.arange(4) < np.array([[4], [2], [0]])


@MODES
@pytest.mark.parametrize("form", FORMS)
def test_relation_context(random, xla, form):
    layer = RelationContext(**{"relation_width": 5, "width": 7, **FORMS[form]})
    boxes, regions, features, valid = inputs = relation_inputs(random)
    weights = randomised(layer, random, *inputs)
    learnt = [name for name in weights if name != "centres"]

    def reference(features, *values):
        given = weights | dict(zip(learnt, values, strict=True))
        images = zip(boxes.astype(float), regions.astype(float), features, valid, strict=True)
        return np.array([references.relation_context(layer, given, *image) for image in images])

    values = [features, *(weights[name] for name in learnt)]
    np.testing.assert_allclose(run(layer, *inputs, xla=xla), reference(*values), atol=2e-5)
    watched = [named_weights(layer)[name].value for name in learnt]
    assert_gradients(lambda f: layer(boxes, regions, f, valid), reference, values, xla, watched)


@MODES
def test_relation_context_with_no_boxes_or_no_regions(random, xla):
    layer = RelationContext(relation_width=5, width=7)
    boxes, *context = relation_inputs(random)
    assert run(layer, boxes[:, :0], *context, xla=xla).shape == (3, 0, 7)
    alone = run(layer, boxes, *(x[:, :0] for x in context), xla=xla)
    np.testing.assert_array_equal(alone, np.zeros((3, 8, 7)))


def test_relation_context_has_the_papers_sizes_by_default(random):
    weights = randomised(RelationContext(), random, *relation_inputs(random))
    shapes = {name: value.shape for name, value in weights.items()}
    assert shapes == {"centres": (48, 4), "kernels": (6, 54 * 40), "projection": (40, 2048)}


def heatmap_inputs(random):
    boxes = np.array([[[0, 0, 60, 48], [12, 6, 30, 42], [50, 40, 56, 46]]], "f")
    centres = random.uniform(5, 45, (1, 3, 2, 2)).astype("f")
    confidences = np.array([[[0.9, 0.05], [0.4, 0.7], [0, 0]]], "f")
    return boxes, centres, confidences, np.array([[200, 120, 0.01]], "f")


def pooled_heatmap(layer, boxes, centres, confidences, heights):
    """Renders each cell of each box finely, and takes its largest value."""

    def cell(box, row, column):
        x, y = (
            box[i] + (box[i + 2] - box[i]) * np.linspace(n, n + 1, 201) / layer.size
            for i, n in enumerate((column, row))
        )
        return references.heatmap(layer, centres[0], confidences[0], heights[0], x, y).max((0, 1))

    cells = range(layer.size)
    return np.array([[[[cell(box, r, c) for c in cells] for r in cells] for box in boxes[0]]])


@MODES
@pytest.mark.parametrize("options", [{}, {"threshold": None, "sigma": 0.1, "floor": 0, "gain": 4}])
def test_heatmaps(random, xla, options):
    layer, (boxes, *bumps) = Heatmaps(**options), heatmap_inputs(random)
    rendered = run(lambda *b: layer.render(Bumps(*b), 48, 60), *bumps, xla=xla)
    points = np.arange(60) + 0.5, np.arange(48) + 0.5
    expected = references.heatmap(layer, *(x[0] for x in bumps), *points)
    assert np.ptp(expected) > 0.8 * layer.gain
    np.testing.assert_allclose(rendered[0], expected, atol=layer.gain * 1e-5)
    expected = pooled_heatmap(layer, boxes, *bumps)
    np.testing.assert_allclose(run(layer, boxes, *bumps, xla=xla), expected, atol=layer.gain * 2e-4)
    assert_gradients(
        lambda c: layer.render(Bumps(c, *map(tf.constant, bumps[1:])), 48, 60)[0],
        lambda c: references.heatmap(layer, c[0], bumps[1][0], bumps[2][0], *points),
        bumps[:1],
        xla,
    )


@MODES
def test_heatmaps_are_flat_without_people(random, xla):
    boxes, centres, confidences, heights = heatmap_inputs(random)
    for bumps in (
        (centres, confidences * 0, heights),
        (centres[:, :0], confidences[:, :0], heights[:, :0]),
    ):
        assert (run(Heatmaps(), boxes, *bumps, xla=xla) == np.full((1, 3, 3, 3, 2), -50)).all()
    assert run(Heatmaps(), boxes[:, :0], centres, confidences, heights, xla=xla).shape[1] == 0


def convolved(x, kernel, scale, bias, stride):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    return np.einsum("byxcij,ijcf->byxf", windows[:, ::stride, ::stride], kernel) * scale + bias


@MODES
@pytest.mark.parametrize("stride", [1, 2])
def test_frozen_norm_conv(random, xla, stride):
    layer, x = FrozenNormConv(4, 3, stride), normal(random, 2, 6, 8, 3)
    kernel, scale, bias = randomised(layer, random, x).values()
    assert layer.trainable_weights == [layer.kernel]
    reference = lambda x, kernel: convolved(x, kernel, scale, bias, stride)  # noqa: E731
    assert_gradients(layer, reference, [x, kernel], xla, [layer.kernel.value])
    for _ in range(3):
        np.testing.assert_allclose(
            run(lambda x: layer(x), x, xla=xla), reference(x, kernel), atol=1e-5
        )
        layer.fold()


LAYERS = {
    "roi_pool": (lambda: RoiPool((8, 16), size=3), pool_inputs),
    "noisy_or": (
        lambda: NoisyOr(3, regions=6),
        lambda r: (normal(r, 2, 6, 5), np.ones((2, 6), bool)),
    ),
    "relations": (lambda: RelationContext(8, (0.5,), 5, 7, mean=True), relation_inputs),
    "heatmaps": (lambda: Heatmaps(sigma=0.2, threshold=None, size=2), heatmap_inputs),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_survive_keras_saving(random, name, tmp_path):
    make, make_inputs = LAYERS[name]
    inputs, layer = list(make_inputs(random)), make()
    randomised(layer, random, *inputs)
    symbols = keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype.name), inputs
    )
    flat = keras.tree.flatten
    keras.Model(flat(symbols), flat(layer(*symbols))).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert describe(loaded.layers[-1]) == describe(layer)
    for found, expected in zip(flat(loaded(flat(inputs))), flat(layer(*inputs)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", LAYERS)
def test_mixed_precision_leaves_boxes_and_results_exact(random, name):
    make, make_inputs = LAYERS[name]
    inputs, layer = make_inputs(random), make()
    randomised(layer, random, *inputs)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        mixed = make()
        mixed(*inputs)
    finally:
        keras.config.set_dtype_policy("float32")
    mixed.set_weights(layer.get_weights())
    tf.nest.map_structure(np.testing.assert_allclose, mixed(*inputs), layer(*inputs))
