"""Training and scoring on boxes from files."""

import json
from dataclasses import replace

import numpy as np
import pytest
from detectors import small_detector
from runs import train
from scipy.io import savemat

from ctx_tf.cli.main import main
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.proposals import Proposed
from ctx_tf.data.results import to_xywh
from ctx_tf.data.synthetic.scenes import CLASSES, generate_scenes
from ctx_tf.data.views import View, Views
from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import overlaps
from ctx_tf.hardware import choose_hardware
from ctx_tf.models.detector import Detector
from ctx_tf.models.proposals.files import FileProposer
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.frozen_steps import FrozenSteps
from ctx_tf.training.plan import describe_data
from ctx_tf.training.validation import Validator

SCENES = generate_scenes(6, 2)
TRAIN, VAL = SCENES.splits.values()


def jittered(example):
    """Every true box but the first, moved by whole pixels, as another detector's results."""
    shifts = np.random.default_rng(example.id).integers(-1, 2, example.boxes.shape)
    boxes = np.clip(example.boxes.round() + shifts, 0, [256, 192, 256, 192])[1:]
    return Proposed(boxes, example.labels[1:], np.linspace(0.9, 0.1, len(boxes), dtype=np.float32))


def file_detector(scored=False):
    small = small_detector(classes=CLASSES)
    parts = small.trunk, small.neck, FileProposer(12, scored), small.head, small.coder
    detector = Detector(CLASSES, *parts, small.selection, canvases=[(96, 128)])
    detector.build()
    return detector


def views_of(detector, examples, digest=None):
    views = Views(examples, Canvases(detector.canvases))
    if digest:
        vars(views)["digests"] = [digest]
    return views


def read(path):
    return json.loads(path.read_text())


def test_cache_entries_and_keys_follow_the_proposals(tmp_path):
    detector, cache = file_detector(), FeatureCache(tmp_path, spare_gb=0)
    frozen = FrozenSteps(detector, lambda x: x.regions, cache, ["final"])
    first = replace(TRAIN[0], proposals=Proposed(np.array([[10, 20, 50, 80]])))
    moved = replace(first, proposals=Proposed(np.array([[12, 20, 50, 80]])))

    def box(example, flipped=False):
        return frozen.load(views_of(detector, [example], "same"), View(0, flipped), 16)["regions"][
            "boxes"
        ][0].tolist()

    assert box(first) == [5, 10, 25, 40]
    assert box(first, flipped=True) == [103, 10, 123, 40]
    assert box(moved) == [6, 10, 25, 40]
    assert box(replace(moved, source=tmp_path / "unreadable")) == [6, 10, 25, 40]
    learning = FrozenSteps(detector, lambda x: x.regions, cache, ["head"])
    assert learning.specs.keys() & {"image", "features", "external_boxes", "regions"} == {
        "features",
        "external_boxes",
    }
    with pytest.raises(UserError, match=r"train_0000\.png has none"):
        box(TRAIN[0])
    views = [views_of(detector, [e]) for e in (first, replace(moved, source=first.source))]
    assert describe_data(detector, views[0]) != describe_data(detector, views[1])


def test_before_training_another_detectors_results_come_back_unchanged():
    detector = file_detector(scored=True)
    examples = [replace(e, proposals=jittered(e)) for e in VAL]
    examples.append(replace(TRAIN[0], proposals=Proposed(np.zeros((0, 4)))))
    assess = Validator(TrainedDetector(detector, SCENES.categories), choose_hardware()).assess
    (*detections, nothing), _ = assess(SCENES.categories, examples)
    assert not len(nothing)
    for found, theirs in zip(detections, map(jittered, VAL), strict=True):
        np.testing.assert_allclose(found.boxes, theirs.boxes, atol=1e-3)
        np.testing.assert_allclose(found.scores, theirs.scores, atol=1e-5)
        assert found.names == [CLASSES[label] for label in theirs.labels]
    with pytest.raises(UserError, match="True boxes cannot be added"):
        assess(SCENES.categories, examples, true_boxes=True)


def run(folder, *flags, params=("Detector.proposer=@FileProposer()",), stages=("base", "mil")):
    listed = ", ".join(f"@{name}/Stage()" for name in stages)
    params = [*params, "FileProposer.count=12", f"train.stages=[{listed}]", "Stage.batch_size=2"]
    params += ["FeatureCache.spare_gb=1"]
    return train(folder, "gin/lsc.gin", scenes=(6, 2), params=params, flags=flags)


@pytest.mark.slow
def test_train_and_evaluate_on_mat_files(tmp_path, capsys):
    mats, model, out = tmp_path / "mats", tmp_path / "run", tmp_path / "out"
    mats.mkdir()
    for example in *TRAIN, *VAL:
        boxes = jittered(example).boxes[:, [1, 0, 3, 2]] + [1, 1, 0, 0]
        savemat(mats / example.file_name.replace(".png", ".mat"), {"boxes": boxes})
        (tmp_path / example.file_name).write_bytes(example.source.read_bytes())
    flags = f"--proposals={mats}", "--box_order=yxyx1"
    assert run(model) == 1
    assert "takes its boxes from files" in capsys.readouterr().err
    assert run(model, *flags, params=()) == 1
    assert "makes its own proposals" in capsys.readouterr().err
    assert run(model, *flags) == 0
    assert "Proposal recall: R50" in capsys.readouterr().out
    best = np.concatenate([overlaps(e.boxes, jittered(e).boxes).max(axis=1) for e in VAL])
    metrics = read(model / "metrics.json")
    assert 0 < metrics["proposals"]["R50"] == np.mean(best >= 0.5) < 1
    assert 0.5 <= metrics["classification"]["per_class"]["person"] <= 1

    (tmp_path / "val.json").write_text(json.dumps(to_coco(SCENES.categories, VAL)))
    data = f"--data={tmp_path / 'val.json'}"
    evaluate = ["evaluate", f"--model_dir={model}", data, f"--output_dir={out}"]
    assert main([*evaluate, *flags, "--true_boxes", "--max_detections=200"]) == 0
    added = read(out / "metrics.json")
    assert added["proposals"] == metrics["proposals"]
    assert added["classification"] == metrics["classification"]
    rows = [row for row in read(out / "detections.json") if row["image_id"] == VAL[1].id]
    boxes = np.array([[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in rows)])
    unproposed = VAL[1].boxes[:1]
    assert overlaps(unproposed, jittered(VAL[1]).boxes).max() < 0.5
    assert overlaps(unproposed, boxes).max() > 0.8


@pytest.mark.slow
def test_training_on_scored_results_changes_their_scores_alone(tmp_path):
    rows = [
        {"image_id": e.id, "category_id": int(label) + 1, "bbox": box, "score": 0.5}
        for e in (*TRAIN, *VAL)
        for box, label in zip(to_xywh(jittered(e).boxes).tolist(), e.labels[1:], strict=True)
    ]
    files = {"a.json": rows[: -len(VAL[1].labels) + 1], "b.json": rows[-len(VAL[1].labels) + 1 :]}
    for name, own in files.items():
        (tmp_path / name).write_text(json.dumps(own))
    flags = [f"--proposals={tmp_path / name}" for name in files]
    params = "Detector.proposer=@FileProposer()", "FileProposer.scored=True", "Detector.contexts=[]"
    params += ("context/Stage.objectives=[@RescoringLoss()]", "RescoringLoss.sure_iou=0.5")
    assert run(tmp_path / "run", *flags, params=params, stages=["context"]) == 0

    def kept(rows):
        return sorted((r["image_id"], r["category_id"], *np.round(r["bbox"], 2)) for r in rows)

    found = read(tmp_path / "run" / "detections.json")
    assert kept(found) == kept(row for row in rows if row["image_id"] > len(TRAIN))
    assert all(row["score"] > 0.5 for row in found)  # Every box is right.
