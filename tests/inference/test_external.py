"""Another detector's results."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.images import read_image
from ctx_tf.data.results import to_xywh
from ctx_tf.data.synthetic.scenes import CLASSES, generate_scenes
from ctx_tf.errors import UserError
from ctx_tf.structures.tensors import Proposals

SCENES = generate_scenes(train=1, val=6)
EXAMPLES = SCENES.splits["val"]
FIELD = next(e for e in EXAMPLES if (e.owners >= 0).any() and CLASSES.index("bat") in e.labels)


def true_rows(example, **fields):
    return [
        {"image_id": example.id, "category_id": int(label) + 1, "bbox": box, "score": 0.9, **fields}
        for label, box in zip(example.labels, to_xywh(example.boxes).round(2).tolist(), strict=True)
    ]


@pytest.fixture
def run(predict, trained):
    """From their rows to ours, or to None after an error."""
    Path("photos").mkdir()
    for example in EXAMPLES:
        Path("photos", example.file_name).write_bytes(example.source.read_bytes())

    def run(rows, *flags):
        Path("results.json").write_text(json.dumps(rows))
        flags = f"--model_dir={trained}", f"--images=photos/{FIELD.file_name}", *flags
        failed = predict("--results=results.json", *flags)
        return None if failed else json.loads(Path("out/detections.json").read_text())

    return run


def test_every_row_comes_back_with_its_own_box_and_ids(run, predictor, capsys):
    rows = true_rows(FIELD) + [true_rows(FIELD)[0]] * 120
    for box, score in ([5.1, 7.3, 0, 0], 0.5), ([-9.7, 150.1, 40.2, 60.7], 0), ([1, 1, 9, 9], 1):
        rows.append({**rows[0], "bbox": box, "score": score})
    rows.append({**rows[0], "category_id": 99, "category": "cloud", "score": 0.123})
    rows = [{**row, "file_name": FIELD.file_name, "mine": n} for n, row in enumerate(rows)]
    ours = run([*rows, *true_rows(EXAMPLES[0], file_name="other.png")])
    assert "1 image(s) that were not asked for" in capsys.readouterr().err
    scores = [row["score"] for row in ours]
    assert scores == [row["score"] for row in rows]
    [found] = predictor.predict([f"photos/{FIELD.file_name}"], 0, results="results.json")
    assert found.scores.tolist() == scores

    for old, new in zip(rows, ours, strict=True):
        assert {**new, **old} == new
    assert (ours[-1]["score"], ours[-1]["attached_to"]) == (0.123, None)
    bat = FIELD.labels.tolist().index(CLASSES.index("bat"))
    [owner] = [row for row in ours if row["id"] == ours[bat]["attached_to"]]
    assert owner["bbox"] == rows[FIELD.owners[bat]]["bbox"]


def test_scores_are_the_models_correction(predictor):
    pixels, scores = read_image(FIELD.source), np.linspace(0.2, 0.9, len(FIELD.labels))
    record = {"boxes": FIELD.boxes, "scores": scores, "names": [CLASSES[k] for k in FIELD.labels]}
    found, none = predictor.predict(
        [pixels] * 2, 0, results=[record, {"boxes": [], "scores": []}], rescore=True
    )
    logits = np.full((len(scores), 1 + len(CLASSES)), -1e4, np.float32)
    logits[:, 0], logits[range(len(scores)), FIELD.labels + 1] = np.log1p(-scores), np.log(scores)
    external = {"boxes": FIELD.boxes.astype("f4"), "valid": scores > 0, "logits": logits}
    inputs = {
        "image": pixels,
        "image_size": np.int32([192, 256]),
        "proposals": Proposals(**external),
    }
    inputs = tf.nest.map_structure(lambda x: tf.constant(x[None]), inputs)
    expected = 1 - tf.nn.softmax(predictor.detector.forward(inputs).head_outputs.logits)[0, :, 0]
    np.testing.assert_allclose(found.scores, expected, atol=1e-5)
    np.testing.assert_array_equal(found.boxes, FIELD.boxes)
    assert found.category_ids == (FIELD.labels + 1).tolist()
    assert np.abs(expected - scores).max() > 1e-3
    assert len(none) == 0
    assert found.to_supervision().data["attached_to"].tolist() == found.attached_to.tolist()
    assert len(predictor.predict([pixels], 0, results=[found])[0]) == len(found)


def test_rescoring_links_the_classes_that_the_model_lacks_too(predictor):
    boxes = [[20, 20, 60, 140], [30, 70, 40, 82], [30, 15, 50, 35]]
    record = {"boxes": boxes, "scores": [0.99, 0.9, 0.9], "names": ["person", "cup", "widget"]}
    options = {"results": [record], "rescore": True, "required_items": ["widget"]}
    [found] = predictor.stream([read_image(FIELD.source)], 0, **options)
    assert (found.attached_to.tolist(), found.scores[1:].tolist()) == ([-1, 0, 0], [0.9, 0.9])
    assert found.people[0]["verdicts"]["widget"]["verdict"] == "has"


def test_their_annotation_file_explains_their_ids(run, capsys):
    coco, rows = to_coco(SCENES.categories, EXAMPLES), [r for e in EXAMPLES for r in true_rows(e)]
    expected = run(true_rows(FIELD, file_name=FIELD.file_name))
    assert run(rows) is None
    assert "--data" in capsys.readouterr().err
    for entry in *coco["annotations"], *rows:
        entry["category_id"] = 8 - entry["category_id"]
    for category in coco["categories"]:
        category["id"] = 8 - category["id"]
    Path("labels.json").write_text(json.dumps(coco))
    found = run(rows, "--data=labels.json", "--explain")
    for new, old in zip(found, expected, strict=True):
        assert new == {**old, "category_id": 8 - old["category_id"], "score": new["score"]}
        assert new["score"] == pytest.approx(old["score"], abs=1e-6)


@pytest.mark.parametrize(
    ("change", "count", "message"),
    [
        ({"category_id": 0}, 1, "category ids that the model lacks: 0"),
        ({"score": 87}, 1, "from 0 to 1"),
        ({"bbox": [900, 900, 50, 50]}, 5, "off their images"),
        ({}, 1001, "limit is 1000"),
    ],
)
def test_rows_that_cannot_be_used_are_refused(run, capsys, change, count, message):
    assert run([true_rows(FIELD, file_name=FIELD.file_name, **change)[0]] * count) is None
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out/*"))


def test_their_file_is_never_overwritten(run, capsys):
    run(true_rows(FIELD, file_name=FIELD.file_name))
    assert run([], "--results=out/detections.json") is None
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"results": "results.json"}, "pass their paths"),
        ({"results": []}, "1 images, but boxes for 0"),
        ({"results": [{"boxes": [[0, 0, 9, 9]], "scores": [0.5]}]}, "N names"),
        ({"results": [{"boxes": [[9, 9, 5, 5]], "scores": [1], "names": ["bat"]}]}, "x1, y1"),
        ({"proposals": [[[0, 0, 9, 9]]]}, "finds its own boxes"),
        ({"items": ["bat"]}, "go with --results"),
        ({"data": "labels.json"}, "goes with"),
    ],
)
def test_the_api_names_a_mistake(predictor, options, message):
    with pytest.raises(UserError, match=message):
        predictor.predict([read_image(FIELD.source)], **options)
