"""train, predict and evaluate as users call them, on files."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from runs import train

import ctx_tf
from ctx_tf.cli.main import main
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.images import read_image
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.errors import UserError
from ctx_tf.models import storage

SCENES = generate_scenes(6, 16)
FIELD = read_image(SCENES.splits["val"][1].source)


def read(path):
    return json.loads(path.read_text())


def write_dataset(folder, examples, change=lambda coco: None):
    folder.mkdir()
    coco = to_coco(SCENES.categories, examples)
    change(coco)
    (folder / "annotations.json").write_text(json.dumps(coco))
    for example in examples:
        (folder / example.file_name).write_bytes(example.source.read_bytes())
    return folder


def with_other_ids(coco):
    coco["categories"] = [{**c, "id": f"c{c['id']}"} for c in reversed(coco["categories"])]
    for image in coco["images"]:
        image["id"] += 2**60
    for annotation in coco["annotations"]:
        annotation["image_id"] += 2**60
        annotation["category_id"] = f"c{annotation['category_id']}"


@pytest.fixture(scope="module")
def model(trained):
    return ctx_tf.load(trained)


def encoded(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, **options)
    return buffer.getvalue()


def test_the_brief_training_learns(trained):
    assert read(trained / "metrics.json")["per_class"]["person"]["AP50"] > 0.7
    assert "Rpn.count = 48" in (trained / "config.gin").read_text()
    assert list((trained / "logs" / "base").glob("events.*"))


def test_every_form_of_an_image_gives_its_detections(model, tmp_path):
    image, exif = Image.fromarray(FIELD), Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "png named.JPG").write_bytes(encoded(image, format="PNG"))
    forms = [
        str(tmp_path / "png named.JPG"),
        encoded(image.rotate(90, expand=True), format="PNG", exif=exif),
        encoded(image.convert("RGBA"), format="WEBP", lossless=True),
        encoded(image, format="BMP"),
    ]
    expected, *others = model.predict([FIELD, *forms])
    assert "person" in expected.names
    assert expected.scores.min() >= model.threshold
    for found in others:
        np.testing.assert_array_equal(found.boxes, expected.boxes)
        assert found.category_ids == expected.category_ids
    (doubled,) = model.predict([FIELD.repeat(2, 0).repeat(2, 1)])
    person = doubled.boxes[doubled.names.index("person")]
    assert np.abs(person / 2 - expected.boxes).max(1).min() < 4


def test_the_api_names_a_mistake(model):
    assert model.predict([]) == []
    for images, message in [("a.jpg", "list"), ([FIELD / 255], "uint8"), (["gone.jpg"], "gone")]:
        with pytest.raises(UserError, match=message):
            model.predict(images)


def test_predict_finishes_the_others_after_a_broken_image(trained, model, tmp_path, capsys):
    photos = shutil.copytree(trained / "scenes", tmp_path / "photos" / "é dir")
    (photos.parent / "a cut.png").write_bytes((photos / "val_0001.png").read_bytes()[:900])
    flags = [
        f"--model_dir={trained}",
        f"--images={photos.parent}",
        f"--output_dir={tmp_path / 'out'}",
    ]
    assert main(["predict", *flags, "--required_items=BAT"]) == 1
    assert "a cut.png" in capsys.readouterr().err
    assert len(list((tmp_path / "out" / "é dir").glob("*.drawn.jpg"))) == 12
    rows = read(tmp_path / "out" / "detections.json")
    own = [row for row in rows if row["file_name"] == "é dir/val_0001.png"]
    (expected,) = model.predict([FIELD], score_threshold=0)
    assert {row["image_id"] for row in own} == {3}
    np.testing.assert_allclose([row["score"] for row in own], expected.scores, atol=1e-4)
    owners = [None if owner < 0 else own[owner]["id"] for owner in expected.attached_to]
    assert [row["attached_to"] for row in own] == owners
    shown = [row for row in rows if row["score"] >= model.threshold]
    have = {row["attached_to"] for row in shown if row["category"] == "bat"}
    lacks = {
        r["id"]: [] if r["id"] in have else ["bat"] for r in shown if r["category"] == "person"
    }
    assert {p["id"]: p["lacks"] for p in read(tmp_path / "out" / "people.json")} == lacks
    assert lacks


def test_evaluate_scores_as_train_did_whatever_the_ids(trained, tmp_path):
    data = write_dataset(tmp_path / "data", SCENES.splits["val"], with_other_ids)
    flags = ["evaluate", f"--data={data}"]
    assert main([*flags, f"--model_dir={trained}", f"--output_dir={tmp_path / 'a'}"]) == 0
    results = tmp_path / "a" / "detections.json"
    assert main([*flags, f"--results={results}", f"--output_dir={tmp_path / 'b'}"]) == 0
    assert main([*flags, f"--results={results}", f"--output_dir={tmp_path / 'a'}"]) == 1
    expected, by_model, by_file = (
        read(f / "metrics.json") for f in (trained, tmp_path / "a", tmp_path / "b")
    )
    for key in "AP", "AP50", "AP50s":
        assert by_model[key] == pytest.approx(expected[key], abs=1e-4)
        assert by_file[key] == pytest.approx(expected[key], abs=1e-3)
    assert by_model["add_on_predictor"]["AP10"] == pytest.approx(
        expected["add_on_predictor"]["AP10"], abs=1e-3
    )
    row = read(results)[0]
    assert row["image_id"] > 2**60
    assert row["category_id"].startswith("c")


def test_a_broken_image_is_named_before_training(tmp_path, capsys):
    data = write_dataset(tmp_path / "data", SCENES.splits["train"])
    (data / "train_0002.png").write_bytes((data / "train_0002.png").read_bytes()[:900])
    assert train(tmp_path / "run", "gin/lsc.gin", flags=[f"--data={data}"]) == 1
    assert "train_0002.png" in capsys.readouterr().err
    assert not (tmp_path / "run" / storage.MODEL_FILE).exists()


def awkward(coco):
    """One image with no objects, one with 150, and boxes that need mending."""
    empty, crowded = (image["id"] for image in coco["images"][:2])
    coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] != empty]
    boxes = [[i, i, 9, 9] for i in range(150)] + [
        [250, 180, 50, 50],
        [30, 30, -9, -9],
        [5, 5, 0, 0],
    ]
    coco["annotations"] += [
        {"id": 1000 + i, "image_id": crowded, "category_id": 4, "bbox": box}
        for i, box in enumerate(boxes)
    ]


SMALL = ["ResNet.depth=18", "ResNet.pretrained=None", "Detector.canvases=[(64, 96)]"]
SMALL += ["Fpn.width=8", "Rpn.width=8", "Rpn.count=20", "Rpn.candidates=20", "BoxHead.width=16"]
SMALL += ["FirstPassLoss.boxes=16", "Stage.batch_size=2", "AddOnPredictor.max_people=2"]
SMALL += [
    "AddOnLoss.people=2",
    "Selection.max_detections=10",
    "AddOnPredictor.person_threshold=0.01",
]
RECIPES = {
    "full size, as on a GPU": (
        ["gin/coco_r50_fpn.gin"],
        ["choose_hardware.xla=True", "choose_hardware.mixed_precision=True"],
    ),
    "the paper's form, end to end": (
        ["gin/full.gin", "gin/paper/form.gin"],
        [
            "AddOnPredictor.crop_size=32",
            "DetectionLoss.true_boxes=True",
            "DetectionLoss.boxes=16",
            "DetectionLoss.positive_share=None",
            "context/Stage.learns=['head', 'final', 'relations']",
        ],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_train_every_stage_on_awkward_data(recipe, tmp_path):
    data = write_dataset(tmp_path / "data", SCENES.splits["train"], awkward)
    (files, params), folder = RECIPES[recipe], tmp_path / "run"
    assert train(folder, *files, params=[*SMALL, *params], flags=[f"--data={data}"]) == 0
    arrays, description = storage.read_model(folder)
    assert len(description["run"]["finished"]) == len(description["run"]["parts"]) >= 4
    assert all(np.isfinite(array).all() for array in arrays.values())
    for starts_at_zero in "final/scores/kernel", "mil/classifier/kernel", "add_ons/first/bias":
        assert arrays[starts_at_zero].any()
    assert read(folder / "metrics.json")["images"] == 1
