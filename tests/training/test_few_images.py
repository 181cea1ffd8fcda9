import dataclasses
import itertools
import logging
import re
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from detectors import local_scene, noise_inputs, small_detector
from runs import train

from ctx_tf.data.augmentation import Augmentation
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.scored_images import training_record, unseen
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.data.views import View, Views
from ctx_tf.hardware import choose_hardware
from ctx_tf.layers.base import describe
from ctx_tf.models import ResNet, Rpn, storage
from ctx_tf.structures.detections import Detections
from ctx_tf.training import warm_start
from ctx_tf.training.best_weights import BestWeights
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.frozen_steps import FrozenSteps
from ctx_tf.training.int8_trunks import Int8Trunks
from ctx_tf.training.objectives import DetectionLoss, FirstPassLoss
from ctx_tf.training.packing import pack, unpack
from ctx_tf.training.plan import plan_stages
from ctx_tf.training.stages import Schedule, Stage
from ctx_tf.training.time_estimate import TimeEstimate
from ctx_tf.weights_file import read_arrays

SCENES = generate_scenes(20, 1)
EXAMPLES = SCENES.splits["train"]
FROM_COCO = [dataclasses.replace(EXAMPLES[0], file_name="000000000139.jpg")]


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    detector = small_detector(seed=1, classes=("cat", "person"))
    monkeypatch.setattr(warm_start, "WARM_START_FILE", tmp_path / "warm")
    warm_start.save_warm_start(detector, FROM_COCO, tmp_path / "warm")
    return detector


def taken_from(teacher, detector):
    theirs, ours = (storage.arrays_of(storage.weights_of(d)) for d in (teacher, detector))
    return {
        name.rpartition("/")[0].removesuffix("/conv").split("/fc")[0].split("/lateral")[0]
        for name, x in theirs.items()
        if name.endswith("kernel") and x.any() and np.array_equal(np.float16(x), ours[name])
    }


def test_the_warm_start_gives_other_classes_all_but_the_scores(teacher):
    detector = small_detector()
    record = warm_start.load_warm_start(detector, EXAMPLES)
    taken = taken_from(teacher, detector)
    assert taken >= {"neck", "proposer", "proposer/outputs", "head", "first_pass/boxes"}
    assert not {name for name in taken if name.startswith(("trunk", "first_pass/scores"))}
    inherited = training_record(EXAMPLES[1:2], {"warm_start": record})
    assert unseen([*FROM_COCO, *EXAMPLES[1:3]], inherited) == (EXAMPLES[2],)


def test_the_warm_start_leaves_a_part_of_another_shape(teacher):
    detector = small_detector(proposer=Rpn(((16,), (32,), (64,)), width=5), per_class=True)
    warm_start.load_warm_start(detector, [])
    assert {name.split("/")[0] for name in taken_from(teacher, detector)} == {"neck", "head"}


def test_no_warm_start_where_it_has_seen_a_validation_image(teacher):
    detector = small_detector()
    assert warm_start.load_warm_start(detector, FROM_COCO) is None
    assert not taken_from(teacher, detector)


def test_the_shipped_warm_start_is_for_the_default_trunk_and_no_other():
    _, description = read_arrays(warm_start.WARM_START_FILE)
    assert description["trunk"] == describe(ResNet())
    assert warm_start.WARM_START_FILE.stat().st_size <= 25e6
    assert warm_start.load_warm_start(small_detector(), []) is None


@pytest.mark.parametrize(
    ("images", "found_at_each_check", "kept"),
    [
        (20, (20, 5), 0),
        (20, (20, 19), 1),
        (20, (5, 20, 8), 1),
        (20, (0, 0), 1),
        (4, (4, 0), 0),
        (1, (1, 0), 1),
    ],
)
def test_a_stage_goes_back_only_to_clearly_better_weights(images, found_at_each_check, kept):
    weight, examples = keras.Variable(0.0), EXAMPLES[:images]

    def detect():
        def perfect(example):
            classes, count = [SCENES.categories[k] for k in example.labels], len(example.labels)
            names = [c.id for c in classes], [c.name for c in classes]
            unlinked = np.full(count, -1), np.zeros(count)
            return Detections(example.boxes, np.ones(count), *names, *unlinked)

        found = found_at_each_check[int(weight)]
        return [perfect(e).above(0 if i < found else 2) for i, e in enumerate(examples)]

    saved = {}
    for step, found in enumerate(found_at_each_check):
        best = BestWeights({"weight": weight}, SCENES.categories, examples, detect)
        storage.assign(best.state if saved else {}, saved)  # As after a restart.
        weight.assign(step)
        ap50, _ = best.check(step, is_last=step + 1 == len(found_at_each_check))
        assert ap50 == pytest.approx(found / images, abs=0.2)
        saved = storage.arrays_of(best.state)
    assert int(weight) == kept


@pytest.mark.parametrize(("max_gb", "shelves"), [(1, 2), (4e-5, 1)])
def test_steps_in_between_are_cached_only_where_they_take_little_room(
    tmp_path, caplog, monkeypatch, max_gb, shelves
):
    monkeypatch.setattr("ctx_tf.training.cache._WORTH_SAYING", 0)
    caplog.set_level(logging.INFO, "ctx_tf")
    detector, cache = small_detector(), FeatureCache(tmp_path, max_gb, spare_gb=0)
    frozen = FrozenSteps(detector, lambda x: x.regions, cache, ["final"])
    frozen.fill(Views(EXAMPLES, Canvases(detector.canvases)), map(View, range(20)))
    assert [len(list(shelf.iterdir())) for shelf in tmp_path.iterdir()] == [20] * shelves
    assert "GB of features" in caplog.text


def test_fresh_views_are_never_cached(tmp_path):
    detector, cache = small_detector(), FeatureCache(tmp_path, spare_gb=0)
    frozen = FrozenSteps(detector, lambda x: x.regions, cache, ["final"])
    views = Views(EXAMPLES, Canvases(detector.canvases), augmentation=Augmentation(views=None))
    frozen.fill(views, [View(0, draw=1)])
    assert frozen.load(views, View(0, draw=1), 64)["regions"]["valid"].any()
    assert not list(tmp_path.glob("*/*"))


def test_views_of_few_images_are_announced_and_then_cached_as_they_come(tmp_path, monkeypatch):
    detector, cache = small_detector(), FeatureCache(tmp_path, spare_gb=0)
    announced = []
    monkeypatch.setattr(cache, "make_way", lambda needed, _: announced.append(needed) or set())
    frozen = FrozenSteps(detector, lambda x: x.features, cache)
    views = Views(EXAMPLES, Canvases(detector.canvases), augmentation=Augmentation())
    wanted = [View(0, draw=1), View(0, draw=2)]
    frozen.fill(views, wanted)
    assert not list(tmp_path.glob("*/*"))
    first = frozen.load(views, wanted[0], 64)["features"]
    assert announced == [2 * sum(x.nbytes for x in first.values())]
    assert frozen.postponed == {wanted[1]}
    monkeypatch.delattr(Views, "image")
    np.testing.assert_equal(frozen.load(views, wanted[0], 64)["features"], first)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.004), (16, 0.0005), (32, 0)])
def test_packed_maps_keep_each_channel_to_a_share_of_its_own_range(bits, error):
    ranges = np.float32([[0, 0.01, 1, 3000], [5, 1, 0, 0.1]])[:, None, None]
    maps = np.random.default_rng(0).uniform(-1, 1, (2, 5, 6, 4)).astype(np.float32) * ranges
    value = [tf.constant(maps)]
    packed = pack("features", value, bits)
    assert packed["0"].dtype.size == bits // 8
    assert (np.abs(unpack(packed, value)[0] - maps) <= error * ranges).all()


def test_the_prior_and_the_stage_after_it_share_one_pass_through_the_trunk(tmp_path, monkeypatch):
    detector, cache = small_detector(), FeatureCache(tmp_path, spare_gb=0)
    make_way = cache.make_way
    monkeypatch.setattr(cache, "make_way", lambda needed, _: make_way(needed, {}))  # As if large.
    views = Views(EXAMPLES, Canvases(detector.canvases))
    FrozenSteps(detector, lambda x: x.last_features, cache).fill(views, map(View, range(3)))
    uncached = FeatureCache(tmp_path, max_gb=0)
    expected = FrozenSteps(detector, lambda x: x.regions, uncached).load(views, View(2), 16)
    monkeypatch.delattr(Views, "image")
    found = FrozenSteps(detector, lambda x: x.regions, cache).load(views, View(2), 16)
    np.testing.assert_equal(found["regions"], expected["regions"])


@pytest.mark.parametrize("refit", [False, True])
def test_the_final_classifier_reads_fc7_only_to_refit_and_always_reads_contexts(refit):
    detector = small_detector(local_scene())
    detector.refit, kernel = refit, detector.final.scores.kernel

    def moves_scores(rows):
        values = np.zeros(kernel.shape)
        values[rows] = 1
        kernel.assign(values)
        forward = detector.forward(noise_inputs())
        return bool(np.any(forward.head_outputs.logits != forward.first_pass.logits))

    assert moves_scores(slice(detector.head.width)) == refit
    assert moves_scores(slice(detector.head.width, None))


def test_a_run_that_refits_shares_only_the_earlier_stages():
    detector, views = small_detector(), Views(EXAMPLES, Canvases())
    stages = [
        Stage("base", ["first_pass"], [FirstPassLoss()], 1),
        Stage("context", ["final"], [DetectionLoss()], 1),
    ]
    keys = []
    for detector.refit in False, True:
        keys.append([p.key for p in plan_stages(detector, stages, views, choose_hardware(), "", 0)])
    assert [first == second for first, second in zip(*keys, strict=True)] == [True, False]


@pytest.fixture
def estimated_minutes(caplog, monkeypatch):
    """What the log says after 25 steps of 6 s, in each of which 4 postponed views are cached."""
    caplog.set_level(logging.INFO, "ctx_tf")

    def estimate(*stages, cached=True, postponed=0):
        schedules = [Schedule(stage, 50, 4) for stage in stages]
        clock = SimpleNamespace(monotonic=itertools.count(0, 6).__next__)
        monkeypatch.setattr("ctx_tf.training.time_estimate.time", clock)
        caplog.clear()
        estimate = TimeEstimate(schedules, 0, cached)
        for step in range(1, 40):
            estimate.step_done(schedules[0], step, max(postponed - 4 * step, 0))
        (minutes,) = re.findall(r"roughly (\d+) min", caplog.text)
        return int(minutes)

    return estimate


def test_the_time_estimate_counts_the_steps_left_and_later_stages(estimated_minutes):
    base = Stage("base", ["trunk"], [], min_steps=425)
    later = Stage("context", ["final"], [], min_steps=400)
    assert estimated_minutes(base) == 40
    assert 40 < estimated_minutes(base, later) < estimated_minutes(base, later, cached=False) < 80


def test_the_time_estimate_expects_faster_steps_once_the_views_are_cached(estimated_minutes):
    base = Stage("base", ["head"], [], min_steps=425, augmentation=Augmentation())
    assert estimated_minutes(base) == estimated_minutes(base, postponed=4 * 425) == 40
    assert 20 < estimated_minutes(base, postponed=4 * 225) < 35


def test_an_augmented_run_is_the_same_without_a_cache_and_says_how_long_it_takes(tmp_path, capsys):
    params = ["base/Stage.augmentation=@Augmentation()", "train.stages=[@base/Stage()]"]
    models = []
    for size in 0, 1:
        sized = [*params, f"FeatureCache.max_gb={size}"]
        assert train(tmp_path / str(size), "gin/base.gin", steps=26, params=sized) == 0
        models.append(storage.read_model(tmp_path / str(size))[0])
    np.testing.assert_equal(*models)
    assert "the run takes roughly" in capsys.readouterr().err


@pytest.mark.slow
def test_an_int8_trunk_stands_in_closely_and_only_while_in_use():
    trunk = ResNet(18, None, strides=(4, 8))
    images = np.stack([Views(EXAMPLES, Canvases([(64, 96)])).image(View(n)) for n in range(2)])
    expected = trunk(images)
    with Int8Trunks([trunk]).in_use():
        found = trunk(images)
    for ours, exact, again in zip(found, expected, trunk(images), strict=True):
        assert 0 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.1
        np.testing.assert_array_equal(again, exact)


@pytest.mark.slow
def test_an_int8_trunk_has_its_maps_cached_in_8_bits(tmp_path):
    detector, cache = small_detector(), FeatureCache(tmp_path, spare_gb=0)
    views, found = Views(EXAMPLES, Canvases(detector.canvases)), {}
    for cache.int8_trunks in Int8Trunks(), Int8Trunks([detector.trunk]):
        cache.functions.clear()
        frozen = FrozenSteps(detector, lambda x: x.features, cache)
        frozen.fill(views, [View(0)])
        packed = frozen.load(views, View(0), 16)["features"]
        batch = {"features": {key: x[None] for key, x in packed.items()}}
        found[packed["0"].itemsize] = frozen.forward(batch).features[0]
    assert np.linalg.norm(found[1] - found[2]) / np.linalg.norm(found[2]) < 0.1
