"""VGG-16 and AlexNet against NumPy readings of made-up checkpoints. Maps are [C, H, W]."""

import numpy as np
import pytest
import safetensors.numpy

from ctx_tf.errors import UserError
from ctx_tf.models.heads.classic import ClassicHead
from ctx_tf.models.trunks.classic import AlexNet, Vgg16

THINNING = 16


def windows(x, size, stride):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]


class Checkpoint(dict):
    """Makes up weights as it goes, and numbers its layers as a torch `Sequential` does."""

    def __init__(self):
        self.random, self.layers = np.random.default_rng(0), 0

    def invent(self, name, *shape):
        weight = self.random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype("f")
        bias = self.random.normal(0, 0.1, shape[0]).astype("f")
        self.update({f"{name}.weight": weight, f"{name}.bias": bias})
        return weight, bias

    def conv(self, x, filters, size=3, stride=1, padding=1):
        name, self.layers = f"features.{self.layers}", self.layers + 2
        weight, bias = self.invent(name, filters // THINNING, len(x), size, size)
        x = windows(np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2]), size, stride)
        return (np.tensordot(weight, x, [(1, 2, 3), (0, 3, 4)]) + bias[:, None, None]).clip(0)

    def pool(self, x, size):
        self.layers += 1
        return windows(x, size, 2).max((3, 4))

    def saved(self, folder):
        safetensors.numpy.save_file(self, folder / "weights.safetensors")
        return str(folder / "weights.safetensors")


def noise(*shape):
    return np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)


def normalised(image):
    return ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)


def loaded(part, inputs):
    part(inputs)
    part.load_pretrained()
    return part


def learning(trunk):
    return [conv.trainable for conv in trunk.convs]


def test_vgg_gives_its_checkpoints_conv5(tmp_path):
    net, images = Checkpoint(), noise(1, 32, 64, 3)
    x = normalised(images[0])
    for block, filters in enumerate([[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3]):
        x = net.pool(x, 2) if block else x
        for count in filters:
            x = net.conv(x, count)
    trunk = loaded(Vgg16(net.saved(tmp_path), THINNING), images)
    (found,) = trunk(images)
    assert found.shape[1:3] == (32 // 16, 64 // 16)
    np.testing.assert_allclose(found[0], x.transpose(1, 2, 0), atol=1e-4 * x.max())
    assert learning(trunk) == [False] * 4 + [True] * 9
    with pytest.raises(UserError, match="does not hold the convolutions of AlexNet"):
        loaded(AlexNet(net.saved(tmp_path), THINNING), images)


def test_alexnet_gives_its_checkpoints_conv5_centred_on_the_cells(tmp_path):
    """torchvision's cell k is centred on pixel 16 k + 15, and ours should be on 16 k + 7."""
    net, images = Checkpoint(), noise(1, 224, 256, 3)
    x = net.pool(net.conv(normalised(images[0, 8:, 8:]), 64, 11, 4, 2), 3)
    x = net.pool(net.conv(x, 192, 5, 1, 2), 3)
    x = net.conv(net.conv(net.conv(x, 384), 256), 256).transpose(1, 2, 0)
    trunk = loaded(AlexNet(net.saved(tmp_path), THINNING), images)
    (found,) = trunk(images)
    assert found.shape[1:3] == (224 // 16, 256 // 16)
    np.testing.assert_allclose(found[0, 6:8, 6:10], x[5:7, 5:9], atol=1e-4 * x.max())
    assert learning(trunk) == [False] + [True] * 4


def test_alexnet_asks_for_its_weights():
    with pytest.raises(UserError, match=r"WEIGHTS='alexnet\.safetensors'"):
        AlexNet().load_pretrained()


@pytest.mark.parametrize(
    ("fc6", "fc7", "shapes"),
    [
        ("pre_logits.fc1", "pre_logits.fc2", [(4, 3, 3), (5, 1, 1)]),
        ("classifier.0", "classifier.3", [(36,), (5,)]),
        ("classifier.1", "classifier.4", [(36,), (5,)]),
    ],
)
def test_the_head_gives_its_checkpoints_fc7(fc6, fc7, shapes, tmp_path):
    net, pooled = Checkpoint(), noise(2, 7, 3, 3, 4).astype("f")
    x = pooled.transpose(0, 1, 4, 2, 3).reshape(2, 7, 36)
    for name, shape in zip((fc6, fc7), shapes, strict=True):
        weight, bias = net.invent(name, 5, *shape)
        x = (x @ weight.reshape(5, -1).T + bias).clip(0)
    head = loaded(ClassicHead(5, 3, net.saved(tmp_path)), pooled)
    assert x.any()
    np.testing.assert_allclose(head(pooled), x, atol=1e-5 * x.max())
    assert head(pooled[:, :0], np.int32([[0, 0], [0, 1]])).shape == (2, 0, 5)
    with pytest.raises(UserError, match=r"no fc6 and fc7 .* 2 x 2"):
        loaded(ClassicHead(5, 2, net.saved(tmp_path)), pooled[:, :, :2, :2])


def test_dropout_keeps_the_mean_and_follows_each_images_seed():
    pooled, seeds = np.ones((2, 50, 1, 1, 200), "f"), np.int32([[7, 0], [7, 1]])
    head = loaded(ClassicHead(200, 1, None, dropout=0.2), pooled)
    for layer in head.fc6, head.fc7:
        layer.kernel.assign(np.eye(200))
    np.testing.assert_array_equal(head(pooled), 1)
    dropped = head(pooled, seeds).numpy()
    np.testing.assert_allclose(np.unique(dropped), [0, 1 / 0.8**2], rtol=1e-6)
    assert dropped.mean() == pytest.approx(1, abs=0.02)  # 1.25 if both layers shared a mask.
    np.testing.assert_array_equal(head(pooled[1:], seeds[1:])[0], dropped[1])
    assert (dropped[0] != dropped[1]).any()
    with pytest.raises(UserError, match="dropout"):
        ClassicHead(dropout=1)
