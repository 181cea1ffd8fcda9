"""The pieces of training, each on its own."""

import dataclasses
import errno
import itertools
import logging
from collections import Counter

import gin
import numpy as np
import pytest
import tensorflow as tf
from detectors import close_look, local_scene, noise_inputs, person_context, small_detector

from ctx_tf import hardware
from ctx_tf.config import gin_config, shipped_folder
from ctx_tf.data.batches import make_dataset, training_batches
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category
from ctx_tf.data.inputs import input_specs
from ctx_tf.data.pipeline import read_ahead
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.data.views import View, Views
from ctx_tf.files import write_atomically
from ctx_tf.layers import RelationContext
from ctx_tf.models import Linker, storage
from ctx_tf.ops.matching import Truth
from ctx_tf.structures.tensors import HeadOutputs, Regions
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.clusters import sample_pairs
from ctx_tf.training.frozen_steps import FrozenSteps
from ctx_tf.training.limits import raise_limits
from ctx_tf.training.objectives import DetectionLoss, PresenceLoss
from ctx_tf.training.stages import Schedule, Stage
from ctx_tf.training.transfer import copy_weights, start_from

EXAMPLES = generate_scenes(7, 1).splits["train"]
TALL = dataclasses.replace(EXAMPLES[0], height=300, width=100)
KEYS = [letter * 24 for letter in "abc"]


def test_an_image_goes_to_the_canvas_where_it_is_largest():
    assert Canvases().fit(375, 500) == ((480, 640), (480, 640))
    assert Canvases().fit(4000, 2000) == ((640, 480), (640, 320))
    assert Canvases().fit(100, 100) == ((576, 576), (576, 576))
    assert Canvases().fit(1, 5000) == ((480, 640), (1, 640))


def test_batches_have_one_canvas_and_show_every_view_equally():
    examples = [*EXAMPLES[:5], TALL]
    batches = list(itertools.islice(training_batches(Views(examples, Canvases()), 4, True, 0), 60))
    assert all(len({view.number == 5 for view in batch}) == 1 for batch in batches)
    counts = Counter(view for batch in batches for view in batch)
    assert len(counts) == 12
    assert set(counts.values()) == {20}


def test_the_pipeline_shards_flips_and_keeps_all_of_many_objects():
    many = dataclasses.replace(
        EXAMPLES[1],
        boxes=np.tile([10.0, 20, 50, 60], (150, 1)),
        labels=np.zeros(150, np.int32),
        crowd=np.arange(150) == 0,
        owners=None,
    )
    views = Views([EXAMPLES[0], many], Canvases(((96, 160),)), mirrored=[1, 0, *range(2, 9)])
    plan = [(7, [View(0), View(1, flipped=True)])]

    def load(view, rows):
        return {"image": views.image(view), "truth": views.truth(view, rows)}

    def shard(worker):
        specs = {name: input_specs()[name] for name in ("image", "truth")}
        context = tf.distribute.InputContext(2, worker, 2)
        (batch,) = make_dataset(views, plan, load, specs, 2, context).as_numpy_iterator()
        return batch

    first, second = shard(0), shard(1)
    assert (first["seeds"].tolist(), second["seeds"].tolist()) == ([[7, 0]], [[7, 1]])
    assert first["truth"].boxes.shape == second["truth"].boxes.shape
    assert (second["truth"].valid.sum(), second["truth"].crowd.sum()) == (149, 1)
    assert second["truth"].boxes[0, 149].tolist() == [103, 10, 123, 30]
    assert (second["truth"].labels[0, 149], views.truth(View(1), 160).labels[149]) == (1, 0)
    upright = views.image(View(1)).astype(int)
    assert np.abs(second["image"][0, :, :128] - upright[:, 127::-1]).max() <= 1
    assert (second["image"][0, :, 128:] == [124, 116, 104]).all()


def test_huge_images_are_read_one_at_a_time():
    for pixels, most_ahead in (10**8, 1), (10**5, 8):
        taken = []
        items = (taken.append(n) or n for n in range(100))
        results = read_ahead(str, items, lambda _, pixels=pixels: pixels)
        assert next(results) == "0"
        assert len(taken) == 2 if most_ahead == 1 else 2 < len(taken) < 40
        assert list(results) == list(map(str, range(1, 100)))


@pytest.mark.parametrize(("objects", "limits"), [(100, {}), (150, {"max_detections": 200})])
def test_limits_follow_the_data_unless_they_are_set(objects, limits):
    crowded = dataclasses.replace(EXAMPLES[0], crowd=np.zeros(objects, bool))
    with gin_config(bindings=["Rpn.count = 7"]):
        raise_limits([EXAMPLES[1], crowded])
        assert gin.get_bindings("Selection") == limits
        assert gin.get_bindings("Rpn") == {"count": 7} | ({"candidates": 650} if limits else {})


def test_schedules_follow_the_dataset_and_the_global_batch():
    stage = Stage("s", [], [], epochs=6, min_steps=800, batch_size=4, learning_rate=1.0)
    assert [Schedule(stage, *given).steps for given in [(100, 4), (100, 16), (2000, 4)]] == [
        800,
        200,
        3000,
    ]
    rates = [float(Schedule(stage, 100, 4).rate(step)) for step in (0, 400, 800)]
    assert rates == pytest.approx([0.01, 0.5, 0], abs=1e-6)
    assert float(Schedule(stage, 100, 16).rate(100)) == pytest.approx(1)
    sgd = Schedule(dataclasses.replace(stage, optimizer="sgd", drops=[400]), 100, 16)
    assert [float(sgd.rate(step)) for step in (99, 100)] == pytest.approx([4, 0.4])


def test_the_detection_and_presence_losses_on_known_scores():
    detector = small_detector(local_scene())
    boxes = tf.constant([[[0.0, 0, 10, 10], [30, 30, 40, 40], [62, 0, 70, 9], [0, 0, 0, 0]]])
    valid, features = tf.constant([[True, True, True, False]]), tf.zeros([1, 4, 8])
    regions = Regions(boxes, valid, valid, features, features[:, :1])
    logits = tf.math.log(tf.constant([[[0.5, 0.1, 0.2, 0.1, 0.1]] * 4]))
    masks = tf.constant([[True, False]]), tf.constant([[False, True]])
    objects = tf.constant([[[2.0, 0, 12, 10], [60, 0, 90, 30]]])
    truth = Truth(objects, tf.constant([[1, 2]]), *masks, None, None)
    outputs = HeadOutputs(logits, tf.zeros([1, 4, 1, 4]))
    forward = detector.forward({"regions": regions, "head_outputs": outputs, "truth": truth})
    terms = DetectionLoss(knee=1, positive_weight=10, box_weight=5)(detector, forward)
    assert float(terms["class"][0]) == pytest.approx((-10 * np.log(0.2) - np.log(0.5)) / 2)
    assert float(terms["box"][0]) == pytest.approx(5 * (10 * 0.2 - 0.5) / 2)
    absent = (1 - 1 / (1 + 12 * np.e**2)) ** 3
    loss = PresenceLoss()(detector, forward)["presence"]
    assert float(loss[0]) == pytest.approx(-2 * np.log(absent) - 2 * np.log(1 - absent), rel=1e-5)


def test_clusters_lie_where_the_training_pairs_do():
    boxes = np.array([[100.0, 50, 110, 60]])
    example = dataclasses.replace(EXAMPLES[0], boxes=boxes, height=100, width=120)
    layer = RelationContext(clusters=2)
    layer.adapt(*sample_pairs([example], flip=False, seed=0))
    centres = layer.centres.numpy()
    to_image = [np.log1p(45 / 120), np.log1p(5 / 100), np.log(10 / 120), np.log(10 / 100)]
    np.testing.assert_allclose(centres[np.argsort(centres[:, 2])], [to_image, [0] * 4], atol=0.02)


def test_the_cache_evicts_only_its_own_unused_shelves_and_keeps_under_its_cap(tmp_path):
    (tmp_path / "features-of-mine").mkdir()
    entry = {"x": np.arange(1000, dtype="f")}
    for key in KEYS[:2]:
        cache = FeatureCache(tmp_path, max_gb=1e-5, spare_gb=0)
        cache.open(key)
        for name in "123":
            cache.put(key, name, entry)
        assert [cache.has(key, name) for name in "123"] == [True, True, False]
    assert not cache.has(KEYS[0], "1")
    assert (tmp_path / "features-of-mine").exists()
    np.testing.assert_array_equal(cache.get(KEYS[1], "1")["x"], entry["x"])
    file = tmp_path / f"features-{KEYS[1]}" / "1"
    for damaged in file.read_bytes()[:-400] + bytes(400), b"cut":
        file.write_bytes(damaged)
        assert cache.get(KEYS[1], "1") is None


def test_an_unwritable_cache_is_passed_over(tmp_path):
    (tmp_path / "file").touch()
    cache = FeatureCache(tmp_path / "file" / "cache")
    cache.open(KEYS[2])
    cache.put(KEYS[2], "1", {"x": np.zeros(1)})
    assert cache.get(KEYS[2], "1") is None


def test_cached_steps_follow_the_weights_and_the_image(tmp_path):
    detector, cache = small_detector(), FeatureCache(tmp_path, spare_gb=0)

    def load(example=EXAMPLES[0], name="first", flipped=False):
        views = Views([example], Canvases(detector.canvases))
        vars(views)["digests"] = [name]
        frozen = FrozenSteps(detector, lambda x: x.regions, cache, ["final"])
        return frozen.load(views, View(0, flipped), 16)["regions"]["features"]

    first = load()
    unreadable = dataclasses.replace(EXAMPLES[0], source=tmp_path / "gone.png")
    np.testing.assert_array_equal(load(unreadable), first)
    assert not np.array_equal(load(flipped=True), first)
    assert not np.array_equal(load(EXAMPLES[1], "second"), first)
    detector.head.fc7.bias.assign(detector.head.fc7.bias + 100)
    assert load().min() > 50
    for part, supplied in ("head", "features"), ("trunk", "image"):
        specs = FrozenSteps(detector, lambda x: x.regions, cache, [part]).specs
        assert specs.keys() == {supplied, "image_size", "original_size", "truth"}


def test_another_models_classes_are_matched_by_name(tmp_path, caplog):
    source = small_detector(local_scene(), classes=("dog", "person", "helmet"), per_class=True)
    categories = tuple(Category(i, name) for i, name in enumerate(source.classes))
    storage.save_model(storage.TrainedDetector(source, categories, run={"finished": []}), tmp_path)
    ours = small_detector(local_scene(), classes=("person", "vest", "Dog"), per_class=True, seed=1)
    fresh = ours.first_pass.scores.kernel.numpy()
    with caplog.at_level(logging.INFO):
        assert start_from(ours, [], tmp_path) == []
    assert "matched by name: person, Dog." in caplog.text
    assert "started anew: vest." in caplog.text
    theirs, mine = (detector.forward(noise_inputs()).first_pass for detector in (source, ours))
    np.testing.assert_allclose(
        mine.logits.numpy()[..., [0, 1, 3]], theirs.logits.numpy()[..., [0, 2, 1]], atol=1e-6
    )
    np.testing.assert_allclose(mine.deltas[:, :, 2], theirs.deltas[:, :, 0], atol=1e-7)
    np.testing.assert_array_equal(ours.first_pass.scores.kernel[:, 2], fresh[:, 2])


def test_another_models_add_ons_are_matched_by_name():
    source, ours = (
        small_detector(person_context(Linker(), person_threshold=0.0), add_ons=add_ons, seed=seed)
        for seed, add_ons in enumerate([("helmet", "vest"), ("vest", "helmet")])
    )
    random = np.random.default_rng(0)
    for weight in storage.weights_of(source, ["add_ons", "final", "links"]).values():
        weight.assign(random.normal(size=weight.shape) / 300)
    assert copy_weights(source, ours, ours.parts()) == []
    inputs = noise_inputs() | {"threshold": tf.zeros(2)}
    before, after = source.forward(inputs), ours.forward(inputs)
    for name in "confidences", "final":
        np.testing.assert_allclose(after["person"][name][:, :, ::-1], before["person"][name], 1e-5)
    np.testing.assert_allclose(after.head_outputs.logits, before.head_outputs.logits, atol=1e-4)
    kinds = (d.parts()["links"].hidden[0].kernel.numpy()[-2:] for d in (source, ours))
    np.testing.assert_array_equal(next(kinds), next(kinds)[::-1])


@pytest.mark.parametrize("has_another", [False, True])
def test_only_the_pretrained_parts_that_the_other_model_lacks_are_fetched(
    tmp_path, monkeypatch, has_another
):
    source = small_detector(close_look()) if has_another else small_detector()
    ours, fetched = small_detector(close_look()), []
    storage.save_model(storage.TrainedDetector(source, (), run={"finished": []}), tmp_path)
    for name in "trunk", "person_trunk":
        part = ours.parts()[name]
        part.pretrained = name
        monkeypatch.setattr(
            type(part), "load_pretrained", lambda own: fetched.append(own.pretrained)
        )
    start_from(ours, [], tmp_path)
    assert fetched == ["person_trunk"]


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "model", b"good")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model"):
        write_atomically(tmp_path / "model", b"newer")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model", b"good")]


def test_a_card_that_cannot_be_used_is_reported(tmp_path, monkeypatch, caplog):
    assert not hardware.has_card(tmp_path)
    for system, name in ("linux", "dev/nvidia0"), ("wsl", "usr/lib/wsl/lib/libcuda.so.1"):
        (tmp_path / system / name).mkdir(parents=True)
        assert hardware.has_card(tmp_path / system)
    monkeypatch.setattr(hardware, "has_card", lambda: True)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    hardware.choose_hardware()
    assert "NVIDIA card that TensorFlow cannot use" in caplog.text


def test_shipped_gin_files_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not (shipped_folder() / "__init__.py").exists()
    (tmp_path / "mine.gin").write_bytes(b"\xef\xbb\xbfinclude 'gin/lsc.gin'\r\nRpn.count = 7\r\n")
    with gin_config(["mine.gin", "gin/control.gin"], ["Rpn.count = 9"]):
        assert (gin.query_parameter("Rpn.count"), gin.query_parameter("Detector.contexts")) == (
            9,
            [],
        )
