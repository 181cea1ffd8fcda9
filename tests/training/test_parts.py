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
from detectors import local_scene, noise_inputs, small_detector

from ctx_tf import hardware
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category
from ctx_tf.data.pipeline import View, make_dataset, scoring_batches, training_batches, view_pixels
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.files import write_atomically
from ctx_tf.models import storage
from ctx_tf.models.heads.box_head import Predictions
from ctx_tf.models.scene import Regions, Scene
from ctx_tf.ops.matching import Truth
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.clusters import fit_clusters
from ctx_tf.training.config import parse_config, shipped_folder
from ctx_tf.training.frozen_steps import FrozenPieces
from ctx_tf.training.objectives import DetectionLoss, PresenceLoss
from ctx_tf.training.stages import Schedule, Stage
from ctx_tf.training.transfer import start_from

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
    batches = list(itertools.islice(training_batches(examples, Canvases(), 4, True, 0), 60))
    assert all(len({view.number == 5 for view in batch}) == 1 for batch in batches)
    counts = Counter(view for batch in batches for view in batch)
    assert len(counts) == 12
    assert set(counts.values()) == {20}
    scored = scoring_batches(examples, Canvases(), 4)
    assert [[view.number for view in batch] for batch in scored] == [[0, 1, 2, 3], [4] * 4, [5] * 4]


def test_the_pipeline_shards_flips_and_keeps_all_of_many_objects():
    many = dataclasses.replace(
        EXAMPLES[1],
        boxes=np.tile([10.0, 20, 50, 60], (150, 1)),
        labels=np.zeros(150, np.int32),
        crowd=np.arange(150) == 0,
        owners=None,
    )
    examples, canvases = [EXAMPLES[0], many], Canvases(((96, 160),))
    plan = [(7, [View(0), View(1, flipped=True)])]

    def shard(worker):
        dataset = make_dataset(
            examples,
            canvases,
            lambda: plan,
            lambda view: {"image": view_pixels(examples[view.number], view.flipped, canvases)},
            2,
            tf.distribute.InputContext(2, worker, 2),
        )
        (batch,) = dataset.as_numpy_iterator()
        return batch

    first, second = shard(0), shard(1)
    assert (first["seed"].tolist(), second["seed"].tolist()) == ([[7, 0]], [[7, 1]])
    assert first["truth"]["boxes"].shape == second["truth"]["boxes"].shape
    assert (second["truth"]["valid"].sum(), second["truth"]["crowd"].sum()) == (149, 1)
    assert second["truth"]["boxes"][0, 149].tolist() == [103, 10, 123, 30]
    upright = view_pixels(many, False, canvases).astype(int)
    assert np.abs(second["image"][0, :, :128] - upright[:, 127::-1]).max() <= 1
    assert (second["image"][0, :, 128:] == [124, 116, 104]).all()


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
    regions = Regions(boxes, valid, valid, features, features[:, :1])._asdict()
    scene = Scene(detector, {"image_size": [[64, 96]], "regions": regions})
    logits = tf.math.log(tf.constant([[[0.5, 0.1, 0.2, 0.1, 0.1]] * 4]))
    scene.predictions = Predictions(logits, tf.zeros([1, 4, 1, 4]))
    masks = tf.constant([[True, False]]), tf.constant([[False, True]])
    truth = Truth(
        tf.constant([[[2.0, 0, 12, 10], [60, 0, 90, 30]]]), tf.constant([[1, 2]]), *masks, None
    )
    terms = DetectionLoss(knee=1, positive_weight=10, box_weight=5)(scene, truth, None)
    assert float(terms["class"][0]) == pytest.approx((-10 * np.log(0.2) - np.log(0.5)) / 2)
    assert float(terms["box"][0]) == pytest.approx(5 * (10 * 0.2 - 0.5) / 2)
    absent = (1 - 1 / (1 + 12 * np.e**2)) ** 3
    loss = PresenceLoss()(scene, truth, None)["presence"]
    assert float(loss[0]) == pytest.approx(-2 * np.log(absent) - 2 * np.log(1 - absent), rel=1e-5)


def test_clusters_lie_where_the_training_pairs_do():
    boxes = np.array([[100.0, 50, 110, 60]])
    example = dataclasses.replace(EXAMPLES[0], boxes=boxes, height=100, width=120)
    centres = fit_clusters([example], 2, flip=False, seed=0)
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
    (tmp_path / f"features-{KEYS[1]}" / "1").write_bytes(b"cut")
    assert cache.get(KEYS[1], "1") is None


def test_an_unwritable_cache_is_passed_over(tmp_path):
    (tmp_path / "file").touch()
    cache = FeatureCache(tmp_path / "file" / "cache")
    cache.open(KEYS[2])
    cache.put(KEYS[2], "1", {"x": np.zeros(1)})
    assert cache.get(KEYS[2], "1") is None


def test_cached_pieces_follow_the_weights_and_the_image(tmp_path):
    detector, cache = small_detector(), FeatureCache(tmp_path, spare_gb=0)

    def load(example=EXAMPLES[0], name="first", flipped=False):
        pieces = FrozenPieces(detector, ["regions"], ["final"], cache)
        return pieces.load(example, name, flipped)["regions"]["features"]

    first = load()
    unreadable = dataclasses.replace(EXAMPLES[0], source=tmp_path / "gone.png")
    np.testing.assert_array_equal(load(unreadable), first)
    assert not np.array_equal(load(flipped=True), first)
    assert not np.array_equal(load(EXAMPLES[1], "second"), first)
    detector.head.fc7.bias.assign(detector.head.fc7.bias + 100)
    assert load(unreadable).min() > 50  # From the trunk's cached maps, which still hold.
    supplied = {"head": ["features"], "trunk": ["image"]}
    for part, expected in supplied.items():
        assert FrozenPieces(detector, ["regions"], [part], cache).supplied == expected


def test_another_models_classes_are_matched_by_name(tmp_path, caplog):
    source = small_detector(local_scene(), classes=("dog", "person", "helmet"), per_class=True)
    categories = tuple(Category(i, name) for i, name in enumerate(source.classes))
    storage.save_model(storage.Model(source, categories, run={"finished": []}), tmp_path)
    ours = small_detector(local_scene(), classes=("person", "vest", "Dog"), per_class=True, seed=1)
    fresh = ours.first_pass.scores.kernel.numpy()
    with caplog.at_level(logging.INFO):
        assert start_from(ours, [], tmp_path) == []
    assert "matched by name: person, Dog." in caplog.text
    assert "started anew: vest." in caplog.text
    theirs, mine = (Scene(detector, noise_inputs()).first_pass for detector in (source, ours))
    np.testing.assert_allclose(
        mine.logits.numpy()[..., [0, 1, 3]], theirs.logits.numpy()[..., [0, 2, 1]], atol=1e-6
    )
    np.testing.assert_allclose(mine.deltas[:, :, 2], theirs.deltas[:, :, 0], atol=1e-7)
    np.testing.assert_array_equal(ours.first_pass.scores.kernel[:, 2], fresh[:, 2])


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "model", b"good")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model"):
        write_atomically(tmp_path / "model", b"newer")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model", b"good")]


def test_a_card_that_cannot_be_used_is_reported(tmp_path, monkeypatch, caplog):
    assert not hardware.has_unused_card(tmp_path)
    (tmp_path / "nvidia0").touch()
    assert hardware.has_unused_card(tmp_path)
    monkeypatch.setattr(hardware, "has_unused_card", lambda: True)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [])
    hardware.choose_hardware()
    assert "NVIDIA card that TensorFlow cannot use" in caplog.text


def test_shipped_gin_files_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not (shipped_folder() / "__init__.py").exists()
    (tmp_path / "mine.gin").write_bytes(b"\xef\xbb\xbfinclude 'gin/lsc.gin'\r\nRpn.count = 7\r\n")
    try:
        parse_config(["mine.gin", "gin/control.gin"], ["Rpn.count = 9"])
        assert (gin.query_parameter("Rpn.count"), gin.query_parameter("Detector.contexts")) == (
            9,
            [],
        )
    finally:
        gin.clear_config()
