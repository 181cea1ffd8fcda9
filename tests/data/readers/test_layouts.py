import unicodedata

import pytest
from dataset_files import (
    BOXES,
    boxes_of,
    coco,
    sources_of,
    write,
    write_images,
    write_voc_labels,
)

from ctx_tf.data.images import verify_images
from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError

LAYOUTS = {
    "coco": ("annotations/instances_{}2017.json", "{}2017"),
    "ultralytics": ("annotations/instances_{}2017.json", "images/{}2017"),
    "roboflow": ("{}/_annotations.coco.json", "{}"),
    "cvat": ("annotations/instances_{}.json", "images/{}"),
    "flat": ("{}.json", "{}_images"),
}


def write_layout(root, layout, words=("train", "val")):
    for word in words:
        file, folder = (root / pattern.format(word) for pattern in LAYOUTS[layout])
        write(file, coco())
        write_images(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("words", [("train", "val"), ("Train", "Validation"), ("train", "valid")])
def test_each_split_gets_its_own_images_though_names_repeat(tmp_path, layout, words):
    write_layout(tmp_path, layout, words)
    write(tmp_path / "annotations/captions_val2017.json", {"images": [], "annotations": []})
    write(tmp_path / "runs/dataset.json", coco())
    dataset = read_dataset(str(tmp_path))
    for split, word in zip(("train", "val"), words, strict=True):
        file, folder = (tmp_path / pattern.format(word) for pattern in LAYOUTS[layout])
        assert boxes_of(dataset, split) == BOXES
        assert sources_of(dataset, split) == [folder / name for name in BOXES]
        assert sources_of(read_dataset(str(file))) == [folder / name for name in BOXES]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_image_is_not_replaced_by_its_namesake_in_train(tmp_path, layout):
    write_layout(tmp_path, layout)
    (tmp_path / LAYOUTS[layout][1].format("val") / "b.jpg").unlink()
    with pytest.raises(UserError, match=r"1 image\(s\) not found.*\n.*b.jpg"):
        verify_images(read_dataset(str(tmp_path)).splits["val"])


@pytest.mark.parametrize(
    ("stated", "on_disk"),
    [
        ("images\\a.jpg", "images/a.jpg"),
        ("C:\\Users\\me\\old\\a.jpg", "images/a.jpg"),
        ("../../label-studio/media/upload/1/a.jpg", "images/a.jpg"),
        ("/data/local-files/?d=site/caf%C3%A9%201.jpg", "images/café 1.jpg"),
        ("a.jpg", "images/A.JPG"),
        ("images/1/3fa85c1e-a.jpg", "images/a.jpg"),
        ("100% café.jpg", unicodedata.normalize("NFD", "100% café.jpg")),
        ("day2/b.jpg", "images/day2/b.jpg"),
    ],
)
def test_stale_file_names_are_found(tmp_path, stated, on_disk):
    content = coco()
    content["images"][0]["file_name"] = stated
    write(tmp_path / "result.json", content)
    write_images(tmp_path, [on_disk, "images/b.jpg"])
    found = sources_of(read_dataset(str(tmp_path)))
    assert found == [tmp_path / on_disk, tmp_path / "images/b.jpg"]


def test_names_that_differ_only_in_their_folder_never_share_a_file(tmp_path):
    content = coco()
    for image, name in zip(content["images"], ["day1/a.jpg", "day2/a.jpg"], strict=True):
        image["file_name"] = name
    write(tmp_path / "labels.json", content)
    write_images(tmp_path, ["day1/a.jpg"])
    assert [path.exists() for path in sources_of(read_dataset(str(tmp_path)))] == [True, False]


def test_an_ambiguous_image_is_refused_until_images_is_given(tmp_path):
    write(tmp_path / "labels.json", coco())
    write_images(tmp_path / "left")
    write_images(tmp_path / "right")
    with pytest.raises(UserError, match=r"a.jpg, which could be any of .*left.*right.*--images"):
        read_dataset(str(tmp_path))
    dataset = read_dataset(str(tmp_path), str(tmp_path / "right"))
    assert sources_of(dataset) == [tmp_path / "right" / name for name in BOXES]


def test_images_are_found_nearby(tmp_path):
    write(tmp_path / "labels/coco/instances_val.json", coco())
    write_images(tmp_path / "images")
    dataset = read_dataset(str(tmp_path / "labels/coco/instances_val.json"))
    assert sources_of(dataset) == [tmp_path / "images" / name for name in BOXES]


def test_two_files_for_one_split_are_refused(tmp_path):
    write(tmp_path / "v1.json", coco())
    write(tmp_path / "v2.json", coco())
    with pytest.raises(UserError, match=r"could be the train split: .*v1.json, .*v2.json"):
        read_dataset(str(tmp_path))


@pytest.mark.parametrize("content", ["", '{"images": [{"id"'])
def test_a_damaged_validation_file_is_not_passed_over(tmp_path, content):
    write_layout(tmp_path, "flat")
    write(tmp_path / "val.json", content)
    with pytest.raises(UserError, match=r"val\.json is not valid JSON"):
        read_dataset(str(tmp_path))


def test_several_formats_are_refused_with_arguments_that_work(tmp_path):
    write(tmp_path / "labels.json", coco())
    write_voc_labels(tmp_path / "voc")
    with pytest.raises(UserError, match="several formats") as error:
        read_dataset(str(tmp_path))
    arguments = [line.split(": ")[1].strip("'") for line in str(error.value).splitlines()[1:]]
    assert [boxes_of(read_dataset(argument)) for argument in arguments] == [BOXES, BOXES]


def test_nothing_to_read(tmp_path):
    with pytest.raises(UserError, match="Found no labels"):
        read_dataset(str(tmp_path))
    with pytest.raises(UserError, match="matches no file or folder"):
        read_dataset(str(tmp_path / "absent"))
    with pytest.raises(UserError, match="--images must be a folder"):
        read_dataset(str(tmp_path), str(tmp_path / "absent"))


def test_a_neighbouring_project_is_not_searched(tmp_path):
    write_images(tmp_path / "other_images")
    dataset = read_dataset(str(write(tmp_path / "labels/labels.json", coco())))
    assert not any(path.exists() for path in sources_of(dataset))


def test_a_split_without_images_does_not_borrow_those_of_train(tmp_path):
    write_layout(tmp_path, "coco", ["train"])
    write(tmp_path / "annotations/instances_val2017.json", coco() | {"annotations": []})
    with pytest.raises(UserError, match=r"train and val both lead to .*train2017/a.jpg"):
        read_dataset(str(tmp_path))


def test_images_named_only_by_a_url(tmp_path):
    content = coco()
    for image, folder in zip(content["images"], ["train2017", "val2017"], strict=True):
        image["coco_url"] = f"http://example.invalid/{folder}/{image.pop('file_name')}?size=1"
        write_images(tmp_path / folder)
    dataset = read_dataset(str(write(tmp_path / "lvis_v1_val.json", content)))
    assert sources_of(dataset) == [tmp_path / "train2017/a.jpg", tmp_path / "val2017/b.jpg"]


@pytest.mark.parametrize("start", ["labels", "person_keypoints", "stuff"])
def test_files_with_boxes_are_read_whatever_their_names(tmp_path, start):
    for split in ("train", "val"):
        write(tmp_path / f"{start}_{split}.json", coco())
        write(tmp_path / f"captions_{split}.json", coco() | {"annotations": [{"caption": "Hi"}]})
    write(tmp_path / "notes.json", {"categories": []})
    dataset = read_dataset(str(tmp_path))
    assert boxes_of(dataset) == boxes_of(dataset, "val") == BOXES


@pytest.mark.parametrize("first", ["Train", "day"])
def test_cvat_subsets_of_other_names_join_train(tmp_path, first):
    write_layout(tmp_path, "cvat", [first, "night", "Validation"])
    dataset = read_dataset(str(tmp_path))
    folders = [tmp_path / "images" / subset for subset in (first, "night")]
    assert sources_of(dataset) == [folder / name for folder in folders for name in BOXES]
    assert list(boxes_of(dataset).values()) == 2 * list(BOXES.values())
    assert [e.id for e in dataset.splits["train"]] == [1, 2, 3, 4]
