"""Slow, obvious NumPy readings of the equations, and seeded inputs to try them on."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

MODES = pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])


def run(function, *inputs, xla):
    outputs = tf.function(function, jit_compile=xla, autograph=False)(*inputs)
    return tf.nest.map_structure(lambda x: x.numpy(), outputs)


def random_boxes(random, *shape, extent=100.0, longest=60.0):
    corner = random.uniform(0, extent - longest, (*shape, 2))
    return np.concatenate([corner, corner + random.uniform(1, longest, (*shape, 2))], -1).astype(
        "f"
    )


def iou(a, b):
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union if union else 0.0


def greedy_nms(boxes, scores, valid, threshold, groups):
    kept = []
    for i in np.argsort(-scores, kind="stable"):
        rivals = (j for j in kept if groups[i] == groups[j])
        if valid[i] and all(iou(boxes[i], boxes[j]) <= threshold for j in rivals):
            kept.append(i)
    return kept


def pool(maps, stride, box, size, samples):
    """Crop-and-resize-max of one box from one map [H, W, C], which is zero outside."""
    height, width, channels = maps.shape
    x1, y1, x2, y2 = np.clip(box / stride, 0, [width, height] * 2)
    points = (np.arange(size * samples) + 0.5) / (size * samples)
    down = np.maximum(0, 1 - abs((y1 + points * (y2 - y1))[:, None] - 0.5 - np.arange(height)))
    across = np.maximum(0, 1 - abs((x1 + points * (x2 - x1))[:, None] - 0.5 - np.arange(width)))
    crop = np.einsum("yh,xw,hwc->yxc", down, across, maps)
    return crop.reshape(size, samples, size, samples, channels).max(axis=(1, 3))


def layout(box, region):
    def size(b):
        return b[2:] - b[:2]

    shift = ((box[:2] + box[2:]) - (region[:2] + region[2:])) / 2 / size(region)
    return np.r_[np.sign(shift) * np.log(1 + abs(shift)), np.log(size(box) / size(region))]


def relation_context(layer, weights, boxes, regions, features, valid):
    """Eq. 6-9 for one image, pair by pair."""
    h = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}[layer.activation]
    kernels = np.split(weights["kernels"], layer.clusters + len(layer.overlaps), axis=1)
    results = []
    for box in boxes:
        total = np.zeros(layer.width or layer.relation_width)
        for region, f in zip(regions[valid], features[valid], strict=True):
            nearest = np.argmin(((weights["centres"] - layout(box, region)) ** 2).sum(1))
            holds = [k == nearest for k in range(layer.clusters)]
            holds += [iou(box, region) >= threshold - 1e-6 for threshold in layer.overlaps]
            phi = sum(r * (f @ w) for r, w in zip(holds, kernels, strict=True))
            if layer.shared_term:
                phi = phi + f @ weights["shared"]
            total += h(phi @ weights["projection"]) if layer.width else phi
        if layer.mean:
            total /= max(valid.sum(), 1)
        results.append(h(total) if layer.width else total)
    return np.reshape(results, (len(boxes), layer.width or layer.relation_width))


def heatmap(layer, centres, confidences, heights, x, y):
    """Eq. 3-4 for one image at the points (x, y): [Y, X, A]."""
    result = np.full((len(y), len(x), confidences.shape[1]), float(layer.floor))
    for d, i in itertools.product(*map(range, confidences.shape)):
        p = confidences[d, i]
        squared = (x[None] - centres[d, i, 0]) ** 2 + (y[:, None] - centres[d, i, 1]) ** 2
        bump = np.exp(-squared / (2 * layer.sigma**2 * heights[d] ** 2))
        strength = p if layer.threshold is None else p > layer.threshold
        result[..., i] = np.maximum(result[..., i], layer.floor + strength * layer.gain * bump)
    return result


def assert_gradients(function, reference, values, xla, watched=None):
    """Holds the gradient of `function` to central differences of `reference`, in float64.

    Both map `values` to an array. `watched` gives variables that stand in for the values.
    """
    random = np.random.default_rng(0)
    values = [np.asarray(value, np.float64) for value in values]
    mix = random.normal(size=reference(*values).shape)

    def gradients(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            total = tf.reduce_sum(function(*tensors) * mix)
        found = tape.gradient(total, [*tensors, *(watched or [])])
        return [tf.convert_to_tensor(gradient) for gradient in found]

    given = [value.astype("f") for value in values[: len(values) - len(watched or [])]]
    for index, gradient in enumerate(run(gradients, *given, xla=xla)):
        step = random.normal(size=gradient.shape) * 1e-6
        ahead, behind = (
            (reference(*values[:index], values[index] + s, *values[index + 1 :]) * mix).sum()
            for s in (step, -step)
        )
        assert abs(ahead - behind) > 1e-9
        assert (gradient * step).sum() == pytest.approx((ahead - behind) / 2, rel=5e-3)
