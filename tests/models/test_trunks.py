import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from ctx_tf import models
from ctx_tf.errors import UserError
from ctx_tf.models import hub
from ctx_tf.models.trunks.resnet import ResNet
from ctx_tf.settings import settings_of

windows = np.lib.stride_tricks.sliding_window_view


class Checkpoint(dict):
    """A ResNet in NumPy that makes up torchvision-named weights as it goes. Maps are [C, H, W]."""

    random = np.random.default_rng(0)

    def conv(self, x, conv, norm, filters, size, stride=1):
        shape = filters, len(x), size, size
        kernel = self.random.normal(size=shape).astype("f") * np.float32(np.prod(shape[1:]) ** -0.5)
        gain, shift, mean, variance = self.random.uniform(0.5, 1, (4, filters, 1, 1)).astype("f")
        self[f"{conv}.weight"] = kernel
        fields = {"weight": gain, "bias": shift, "running_mean": mean, "running_var": variance}
        self.update({f"{norm}.{field}": value.ravel() for field, value in fields.items()})
        edge = (size // 2,) * 2
        patches = windows(np.pad(x, [(0, 0), edge, edge]), (size, size), (1, 2))[
            :, ::stride, ::stride
        ]
        x = np.tensordot(kernel, patches, [(1, 2, 3), (0, 3, 4)])
        return (x - mean) / np.sqrt(variance + np.float32(1e-5)) * gain + shift

    def block(self, x, name, width, stride, bottleneck):
        plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for i, spec in enumerate(plan if bottleneck else [(width, 3, stride), (width, 3, 1)], 1):
            y = self.conv(y.clip(0), f"{name}.conv{i}", f"{name}.bn{i}", *spec)
        if y.shape != x.shape:
            x = self.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", len(y), 1, stride)
        return (x + y).clip(0)

    def run(self, image, blocks, bottleneck):
        x = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        x = self.conv(x.transpose(2, 0, 1).astype("f"), "conv1", "bn1", 64, 7, 2).clip(0)
        x = windows(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))[:, ::2, ::2].max((3, 4))
        for stage, count in enumerate(blocks):
            for i in range(count):
                stride = 2 if stage and not i else 1
                x = self.block(x, f"layer{stage + 1}.{i}", 64 << stage, stride, bottleneck)
            yield x.transpose(1, 2, 0)


IMAGE = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)


def loaded(depth, source, strides=(4, 8)):
    trunk = ResNet(depth, str(source), strides)
    trunk(IMAGE[None])
    trunk.load_pretrained()
    return trunk


@pytest.mark.parametrize(("depth", "blocks"), [(18, (2, 2, 2, 2)), (50, (3, 4))])
def test_a_loaded_resnet_gives_its_checkpoints_features(depth, blocks, tmp_path):
    checkpoint, path = Checkpoint(), tmp_path / "weights.safetensors"
    expected = list(checkpoint.run(IMAGE, blocks, bottleneck=depth == 50))
    safetensors.numpy.save_file({f"some.prefix.{k}": v for k, v in checkpoint.items()}, path)
    trunk = loaded(depth, path, (4, 8, 16, 32)[: len(blocks)])
    for found, wanted in zip(trunk(IMAGE[None]), expected, strict=True):
        np.testing.assert_allclose(found[0], wanted, atol=1e-4 * wanted.max())
    with pytest.raises(UserError, match="does not hold a ResNet-34"):
        loaded(34, path)


def test_an_unreachable_hub_or_a_missing_file_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(
        UserError, match=r"Cannot download .*'nobody/nothing' from the Hugging Face"
    ):
        loaded(18, "nobody/nothing")
    with pytest.raises(UserError, match=r"gone\.safetensors"):
        loaded(18, tmp_path / "gone.safetensors")


def test_weights_in_the_cache_are_read_without_the_hub(tmp_path, monkeypatch):
    name = "facebook/dinov2-small"
    folder = tmp_path / "models--facebook--dinov2-small" / "snapshots" / hub.REVISIONS[name]
    folder.mkdir(parents=True)
    safetensors.numpy.save_file({"weight": np.arange(3.0)}, folder / hub.WEIGHTS_FILE)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("asked"))
    assert hub.read_weights(name)["weight"].tolist() == [0, 1, 2]


def test_every_default_download_is_pinned(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **k: asked.append(k["revision"])
    )
    for part in map(vars(models).get, models.__all__):
        if getattr(settings_of(part).get("pretrained"), "default", None):
            hub._download(settings_of(part)["pretrained"].default)
    assert len(asked) >= 4
    assert {len(revision) for revision in asked} == {40}
