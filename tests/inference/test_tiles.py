import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from detectors import CLASSES, close_look, small_detector
from PIL import Image

from ctx_tf.data.attachments import Roles
from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import overlaps
from ctx_tf.hardware import choose_hardware
from ctx_tf.inference import tiles as tiling
from ctx_tf.inference.predictor import Predictor
from ctx_tf.inference.tensorflow_backend import TensorFlowBackend
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.structures.detections import Verdict


def outline(pixels):
    """A detector of every painted rectangle, or part of one. It likes parts best."""
    boxes = []
    for value in np.unique(pixels[pixels > 0]):
        rows, columns = np.nonzero(pixels == value)
        boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores = 1 / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    labels = np.unique(pixels[pixels > 0]) % 2
    is_close = max(pixels.shape) < 100
    verdicts = np.full((len(boxes), 1), Verdict.LACKS if is_close else Verdict.UNSURE, np.int32)
    return SimpleNamespace(
        boxes=boxes,
        scores=scores * (1 if is_close else 1.1),
        labels=labels,
        valid=scores > 0,
        verdicts=verdicts,
        p_lacks=np.where(is_close, 1 - scores[:, None], 0.5),
    )


outlines = partial(map, outline)


def test_each_object_is_found_once_and_whole():
    rng, pixels, painted = np.random.default_rng(0), np.zeros((300, 700), np.uint8), []
    for box in [[0, 0, 9, 9], [690, 280, 700, 300], [100, 20, 420, 120]] + [
        [x, y, x + w, y + h]
        for x, y, w, h in rng.integers([0, 0, 4, 4], [660, 260, 40, 40], (60, 4))
    ]:
        if not (area := pixels[box[1] : box[3], box[0] : box[2]]).any():
            painted.append(box)
            area[:] = len(painted)
    found = tiling.detect_in_tiles(pixels, 96, outlines)
    assert sorted(found.boxes.tolist()) == sorted(painted)
    assert len(tiling.detect_in_tiles(pixels * 0, 96, outlines).boxes) == 0


def test_a_verdict_comes_from_a_window_that_could_judge():
    pixels = np.zeros((200, 300), np.uint8)
    pixels[10:20, 10:20], pixels[50:190, 100:250] = 1, 2
    found = tiling.detect_in_tiles(pixels, 96, outlines)
    assert found.verdicts.tolist() == [[Verdict.LACKS], [Verdict.UNSURE]]
    np.testing.assert_allclose(found.p_lacks[:, 0], [0.99, 0.5])


def test_every_object_is_clear_of_the_cuts_in_a_window_not_far_larger():
    rng = np.random.default_rng(0)
    for height, width, tile in rng.integers([50, 50, 200], [4000, 4000, 700], (30, 3)).tolist():
        windows = np.array(list(tiling.windows(height, width, tile)))
        assert windows[-1].tolist() == [0, 0, width, height]
        sides = np.minimum(np.exp(rng.uniform(1, 8, (50, 1))), [width, height])
        corners = rng.random((50, 2)) * ([width, height] - sides)
        boxes = np.hstack([corners, corners + sides])
        seen = np.zeros(50, bool)
        for window in windows:
            inside = (boxes[:, :2] >= window[:2]).all(1) & (boxes[:, 2:] <= window[2:] + 1e-6).all(
                1
            )
            large = max(window[2:] - window[:2]) <= np.maximum(tile, 20 * sides.max(1))
            seen |= inside & large & ~tiling._are_cut(boxes, tuple(window), height, width)
        assert seen.all()


def test_only_the_best_are_kept_past_the_limit(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_ROWS", 2)
    pixels = np.zeros((40, 200), np.uint8)
    for value in 1, 2, 3, 4:
        pixels[9:19, 40 * value : 40 * value + 6 - value] = value
    assert tiling.detect_in_tiles(pixels, 40, outlines).boxes[:, 0].tolist() == [160, 120]


def test_tiles_find_and_link_what_the_whole_image_cannot(predictor, predict, scenes, tmp_path):
    mosaic = np.vstack(
        [np.hstack([scenes[n] for n in row]) for row in [(1, 3, 5), (5, 1, 3), (3, 5, 1)]]
    )
    Image.fromarray(mosaic).save("mosaic.png")
    [alone], [whole] = predictor.predict([np.array(scenes[1])]), predictor.predict([mosaic])
    [found] = predictor.predict([mosaic], 0, tile=200)
    people = alone.boxes[np.isin(alone.names, ["person"])] + [256, 192] * 2

    def overlap(own):
        return overlaps(people, own.boxes[np.isin(own.names, ["person"])]).max(1, initial=0)

    assert overlap(found.above(predictor.threshold)).min() > 0.5 > overlap(whole).max()
    assert len(found) > predictor.detector.selection.max_detections
    assert (np.diff(found.scores) <= 0).all()
    held = np.flatnonzero(found.above(predictor.threshold).attached_to >= 0)
    owners = found.attached_to[held]
    assert {found.names[owner] for owner in owners} == {"person"}
    centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
    assert np.abs(centres[held] - centres[owners]).max() < 128

    assert predict("--images=mosaic.png", "--tile=200") == 0
    rows = json.loads((tmp_path / "out" / "detections.json").read_text())
    assert [row["score"] for row in rows] == found.scores.tolist()
    np.testing.assert_array_equal(predictor.predict([mosaic], tile=768)[0].boxes, whole.boxes)


@pytest.mark.slow
def test_the_close_looks_verdicts_outlast_the_final_links():
    detector = small_detector(close_look(smallest_item=0))
    detector.contexts[0].configure(other_add_ons=("dog",))
    detector.selection.configure(max_detections=60)
    categories = tuple(Category(*pair) for pair in enumerate(CLASSES))
    trained = TrainedDetector(detector, categories, Roles("person", ("helmet", "vest")))
    model = Predictor(TensorFlowBackend(trained, choose_hardware(training=False)))
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    [whole] = model.stream([pixels], 0)
    [tiled] = model.stream([pixels], 0, tile=96, required_items=["helmet", "dog"])
    same = (overlaps(tiled.boxes, whole.boxes) * np.isin(whole.names, ["person"])).argmax(axis=1)
    people = np.flatnonzero(np.isin(tiled.names, ["person"]))
    assert len(people)
    np.testing.assert_array_equal(
        tiled.p_lacks["helmet"][people], whole.p_lacks["helmet"][same[people]]
    )
    assert set(tiled.people[0]["verdicts"]) == {"helmet", "dog"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 4}, "limit is 1000"),
        ({"tile": 0}, "side in pixels"),
        ({"tile": (64, 64)}, "side in pixels"),
        ({"tile": 64, "results": [{"boxes": [], "scores": []}]}, "cannot be combined"),
    ],
)
def test_mistakes(predictor, scenes, options, message):
    with pytest.raises(UserError, match=message):
        predictor.predict([np.array(scenes[0])], **options)
