"""Other detectors' results on their way to a model, which is not needed here."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.inference.external.libraries import to_supervision
from ctx_tf.inference.external.sources import read_external_boxes

GAPS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
NAMES = {1: "person", 2: "bicycle", 3: "car"}
COCO = [Category(i, NAMES.get(i, f"class {i}")) for i in range(1, 91) if i not in GAPS]
BOXES, SCORES = np.array([[50.0, 20, 90, 40], [10, 10, 30, 70]]), np.array([0.25, 0.75])


@pytest.fixture
def read(tmp_path):
    """Results for the second of two images."""
    images = [tmp_path / "empty.png", tmp_path / "street.png"]
    for image in images:
        Image.new("RGB", (100, 80)).save(image)

    def read(results, data=None):
        if isinstance(results, list):
            (tmp_path / "results.json").write_text(json.dumps(results))
            results = tmp_path / "results.json"
        elif results != tmp_path:
            results = [{"boxes": [], "scores": []}, results]
        none, own = read_external_boxes(images, COCO, None, None, None, results, data)
        assert len(none.boxes) == 0
        return own.boxes

    return read


def assert_car_and_person(found):
    np.testing.assert_allclose(found.boxes, BOXES)
    assert (found.scores.tolist(), found.names) == (SCORES.tolist(), ["car", "person"])
    assert found.labels.tolist() == [2, 0]


def rows(ids, boxes=((50, 20, 40, 20), (10, 10, 20, 60))):
    return [
        {"image_id": "street", "category_id": id_, "bbox": list(box), "score": score}
        for id_, box, score in zip(ids, boxes, SCORES, strict=True)
    ]


def test_ultralytics_results_and_torchvision_dicts(read):
    boxes = SimpleNamespace(xyxy=BOXES, conf=SCORES, cls=np.array([1.0, 0.0]), id=np.r_[8.0, 9.0])
    found = read(SimpleNamespace(boxes=boxes, names={0: "person", 1: "car"}))
    assert_car_and_person(found)
    assert (found.category_ids, found.rows) == ([1, 0], [{"track_id": 8}, {"track_id": 9}])
    assert_car_and_person(read({"boxes": BOXES, "scores": SCORES, "labels": np.array([3, 1])}))


def test_supervision_in_and_out(read):
    sv = pytest.importorskip("supervision")
    names = {"class_name": np.array(["car", "person"])}
    found = read(sv.Detections(BOXES, None, SCORES, np.r_[2, 0], np.r_[8, 9], names))
    assert_car_and_person(found)
    judged = {"verdicts": {"hat": np.r_[-1, 1]}, "p_lacks": {"hat": np.r_[0, 0.9]}}
    back = to_supervision(replace(found, attached_to=np.r_[1, -1], **judged), found.rows)
    assert_car_and_person(read(back))
    assert (back.class_id.tolist(), back.tracker_id.tolist()) == ([2, 0], [8, 9])
    assert back.data["attached_to"].tolist() == [1, -1]
    assert back.data["hat_verdict"].tolist() == ["", "lacks"]
    assert len(to_supervision(read(sv.Detections.empty()))) == 0


def test_yolo_text_files_count_from_0_or_by_the_detectors_names(read, tmp_path):
    (tmp_path / "street.txt").write_text("2 .7 .375 .4 .25 .25\n0 .2 .5 .2 .75 .75\n")
    assert_car_and_person(read(tmp_path))
    (tmp_path / "other").mkdir()
    (tmp_path / "other/data.yaml").write_text("train: gone\nnames: [helmet, vest, person]")
    found = read(tmp_path, tmp_path / "other/data.yaml")
    assert (found.names, found.labels.tolist()) == (["person", "helmet"], [0, -1])


@pytest.mark.parametrize(("ids", "message"), [([2, 0], "lacks: 0"), ([2, 2], "bicycle or car")])
def test_bare_yolo_ids_are_refused(read, ids, message):
    assert_car_and_person(read(rows([3, 1])))
    for results in rows(ids), {"boxes": BOXES, "scores": SCORES, "category_ids": ids}:
        with pytest.raises(UserError, match=f"{message}.*YOLO counts classes from 0"):
            read(results)


def test_other_box_conventions_are_refused(read):
    with pytest.raises(UserError, match="look like corners"):
        read(rows([3, 1], BOXES))
    for results in (
        rows([3, 1], BOXES / 100),
        {"boxes": BOXES / 100, "scores": SCORES, "labels": [3, 1]},
    ):
        with pytest.raises(UserError, match="shares of the image"):
            read(results)


def test_rows_without_an_image_need_a_lone_one(read):
    with pytest.raises(UserError, match="image_id is null"):
        read([{**row, "image_id": None} for row in rows([3, 1])])
