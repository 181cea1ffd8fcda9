import json

import numpy as np
import pytest
from dataset_files import BOXES, HEIGHT, WIDTH, boxes_of, coco, write, write_images
from pycocotools import mask as rle

from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError


@pytest.fixture
def read(tmp_path):
    return lambda content: read_dataset(str(write(tmp_path / "set" / "labels.json", content)))


def as_coco(dataset):
    return to_coco(dataset.categories, dataset.splits["train"])


def test_a_clean_file_needs_no_images_and_no_notes(read):
    dataset = read(coco())
    assert boxes_of(dataset) == BOXES
    assert dataset.notes == ()
    assert [e.owners for e in dataset.splits["train"]] == [None, None]
    assert as_coco(dataset)["annotations"] == coco()["annotations"]


@pytest.mark.parametrize(
    "new_id", [lambda i: i - 1, lambda i: 7 * i, lambda i: f"id-{i}", lambda i: 2**70 + i, str]
)
def test_ids_stay_as_written(read, new_id):
    content = coco()
    for row in content["images"] + content["categories"] + content["annotations"]:
        row.update({key: new_id(value) for key, value in row.items() if key.endswith("id")})
    dataset = read(content)
    assert boxes_of(dataset) == BOXES
    assert as_coco(dataset)["annotations"] == content["annotations"]


def test_repeated_and_missing_annotation_ids_get_unused_ones(read):
    content = coco()
    content["annotations"][1]["id"] = 1
    del content["annotations"][2]["id"]
    dataset = read(content)
    assert [e.annotation_ids for e in dataset.splits["train"]] == [(1, 2), (3,)]
    assert dataset.notes == ("Repeated annotation ids, renumbered: 1 (1).",)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("images", {"id": 1}, r"repeats image ids: 1 \(a.jpg\), 1 \(b.jpg\)"),
        ("annotations", {"image_id": 99}, "unknown images, with ids: 99"),
        ("annotations", {"category_id": 42}, "unknown categories: 42"),
        ("categories", {"name": None}, "no name to category ids: 2"),
        ("categories", {"id": 1}, "several names to category ids: 1"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotation number 3 .*\[x, y, width, height\]"),
        ("annotations", {"bbox": ["1,5", 2, 3, 4]}, "annotation number 3 .*'1,5'"),
        ("annotations", {"image_id": None}, "annotation number 3 .*null"),
        ("annotations", {"attached_to": 1}, "Annotation 3 of b.jpg has attached_to 1"),
        ("annotations", {"attached_to": 3}, "Annotation 3 of b.jpg has attached_to 3"),
    ],
)
def test_mistakes_are_named(read, table, change, message):
    content = coco()
    content[table][-1].update(change)
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not valid JSON"), ('{"images": [', "not valid JSON"), ("[]", 'no "images" list')],
)
def test_other_files_are_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_optional_fields_may_be_left_out(read):
    content = coco()
    del content["info"]
    for row in content["annotations"]:
        del row["area"], row["iscrowd"], row["segmentation"]
    assert as_coco(read(content)) == as_coco(read(coco()))


def test_numbers_may_be_strings(read):
    content = coco()
    for image in content["images"]:
        image.update(height=str(HEIGHT), width=f"{WIDTH}.0")
    for row in content["annotations"]:
        row.update({key: str(row[key]) for key in ("image_id", "category_id", "area", "iscrowd")})
        row["bbox"] = [str(value) for value in row["bbox"]]
    assert as_coco(read(content)) == as_coco(read(coco()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks(read, encoding):
    assert boxes_of(read(json.dumps(coco()).encode(encoding))) == BOXES


def test_a_missing_size_is_read_from_the_image(read, tmp_path):
    write_images(tmp_path / "set")
    content = coco()
    content["images"][0].update(height=None, width=None)
    assert as_coco(read(content)) == as_coco(read(coco()))


@pytest.mark.parametrize(
    ("bbox", "kept", "note"),
    [
        ([70, -5, 20, 15], [(70, 0, 80, 10)], "clipped: 1 (b.jpg)"),
        ([30, 20, -10, -5], [(20, 15, 30, 20)], "righted: 1 (b.jpg)"),
        ([30, 20, 0, 5], [], "outside their image, dropped: 1 (b.jpg)"),
        ([90, 20, 5, 5], [], "outside their image, dropped: 1 (b.jpg)"),
        ([float("nan"), 20, 5, 5], [], "infinite coordinates, dropped: 1 (b.jpg)"),
        ([], [], "infinite coordinates, dropped: 1 (b.jpg)"),
    ],
)
def test_faulty_boxes_are_mended_and_counted(read, bbox, kept, note):
    content = coco()
    content["annotations"][2].update(bbox=bbox, area=bbox[2] * bbox[3] if bbox else 0)
    dataset = read(content)
    assert boxes_of(dataset)["b.jpg"] == [("helmet", *box) for box in kept]
    example = dataset.splits["train"][1]
    assert example.areas.tolist() == [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in kept]
    assert example.boxes.shape == (len(kept), 4)
    assert note in dataset.notes[0]


@pytest.mark.parametrize(
    ("bbox", "message"), [([0.1, 0.2, 0.3, 0.4], "shares"), ([50, 20, 70, 35], "corners")]
)
def test_other_box_conventions_are_refused(read, bbox, message):
    content = coco()
    content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": bbox}] * 10
    with pytest.raises(UserError, match=f"look like {message}"):
        read(content)


def test_a_repeated_annotation_is_one_object(read):
    content = coco()
    content["annotations"] *= 2
    assert boxes_of(read(content)) == BOXES


def test_no_object_of_a_crowded_image_is_lost(read):
    content = coco()
    content["annotations"] = [content["annotations"][0] | {"id": i} for i in range(350)]
    assert [len(e.boxes) for e in read(content).splits["train"]] == [350, 0]


def test_only_unused_parents_and_placeholders_are_left_out(read):
    content = coco()
    content["categories"] = [
        {"id": 0, "name": "helmet", "supercategory": "none"},
        {"id": 1, "name": "person", "supercategory": "workers"},
        {"id": 2, "name": "helmet", "supercategory": "helmet"},
        {"id": 3, "name": "_background_"},
        {"id": 4, "name": "workers"},
        {"id": 5, "name": "vest", "supercategory": "vest"},
    ]
    dataset = read(content)
    assert [(c.id, c.name) for c in dataset.categories] == [
        (1, "person"),
        (2, "helmet"),
        (5, "vest"),
    ]
    assert boxes_of(dataset) == BOXES
    assert "left out: 3 (helmet, _background_, workers)" in dataset.notes[0]


def test_validation_categories_are_matched_by_name(tmp_path):
    val = coco()
    val["categories"] = [
        {"id": 1, "name": "Helmet"},
        {"id": 2, "name": "vest"},
        {"id": 9, "name": "person"},
    ]
    for row in val["annotations"]:
        row["category_id"] = {1: 9, 2: 1}[row["category_id"]]
    write(tmp_path / "train.json", coco())
    write(tmp_path / "val.json", val)
    dataset = read_dataset(str(tmp_path))
    assert boxes_of(dataset, "val") == BOXES
    assert [(c.id, c.name) for c in dataset.categories] == [
        (1, "person"),
        (2, "helmet"),
        (3, "vest"),
    ]


@pytest.mark.parametrize(
    "segmentation",
    [
        [[40, 10, 60, 10, 60, 30]],
        [40, 10, 60, 10, 60, 30],
        [[40, 10], [60, 10], [60, 30]],
        [["40", "10", "60", "10", "60", "30"], [1, 2]],
    ],
)
def test_a_polygon_in_any_nesting_gives_the_missing_box(read, segmentation):
    content = coco()
    content["annotations"][2]["segmentation"] = segmentation
    del content["annotations"][2]["bbox"]
    dataset = read(content)
    assert boxes_of(dataset) == BOXES
    assert as_coco(dataset)["annotations"][2]["segmentation"] == [[40, 10, 60, 10, 60, 30]]


def test_masks_and_links_survive_a_round_trip(read):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    pixels[10:30, 40:60] = 1
    packed = {"size": [HEIGHT, WIDTH], "counts": rle.encode(pixels)["counts"].decode()}
    content = coco()
    person, helmet, crowd = content["annotations"]
    person.update(id=0, attached_to=None, segmentation=[[8.25, 4, 40, 4, 40, 36.1]])
    helmet.update(attached_to=0, bbox=[16.1, 4.7, 8.2, 8.3])
    crowd.update(attached_to=None, iscrowd=1, segmentation=packed)
    dataset = read(content)
    assert [e.owners.tolist() for e in dataset.splits["train"]] == [[-1, 0], [-1]]
    assert as_coco(dataset)["annotations"] == content["annotations"]
    assert as_coco(read(as_coco(dataset))) == as_coco(dataset)
    del crowd["bbox"]
    assert boxes_of(read(content))["b.jpg"] == BOXES["b.jpg"]


def test_a_link_to_a_dropped_box_is_removed(read):
    content = coco()
    content["annotations"][0]["bbox"] = [8, 4, 0, 0]
    content["annotations"][1]["attached_to"] = 1
    assert read(content).splits["train"][0].owners.tolist() == [-1]


@pytest.mark.parametrize(
    ("degrees", "box"),
    [(0, (30, 16, 50, 24)), (90, (36, 10, 44, 30)), (-30, (29.34, 11.536, 50.66, 28.464))],
)
def test_cvat_rotation(read, degrees, box):
    content = coco()
    content["annotations"][2].update(bbox=[30, 16, 20, 8], attributes={"rotation": degrees})
    np.testing.assert_allclose(read(content).splits["train"][1].boxes, [box], atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "crowd"),
    [
        ([{"ignore": 1}, {"ignore": "0"}, {"ignore": True}], [True, False, True]),
        ([{"iscrowd": 1}] * 3, [False] * 3),
        ([{"iscrowd": 1, "attributes": {"occluded": False}}, {"iscrowd": 1}], [False, True, False]),
    ],
)
def test_what_is_a_crowd(read, changes, crowd):
    content = coco()
    for row, change in zip(content["annotations"], changes, strict=False):
        row.update(change, segmentation={"size": [HEIGHT, WIDTH], "counts": [0, HEIGHT * WIDTH]})
    assert [flag for e in read(content).splits["train"] for flag in e.crowd] == crowd
