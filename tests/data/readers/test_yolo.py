import pytest
from dataset_files import BOXES, boxes_of, sources_of, write, write_images, write_yolo_labels

from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError

NAMES = "names: [person, helmet]\n"


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "site"
    for split in ("train", "valid"):
        write_images(root / split / "images")
        write_yolo_labels(root / split / "labels")
    write(root / "data.yaml", NAMES + "train: train/images\nval: valid/images\n")
    return root


@pytest.mark.parametrize(
    "config",
    [
        NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n",
        NAMES + "train: old-2/train/images\nval: /home/me/old-2/valid/images/\ntest:\n",
        NAMES + 'train: "C:\\Users\\me\\train\\images"\nval: "D:\\valid\\images"\n',
        NAMES + "path: ../datasets/gone\ntrain: [Train/Images]\nval: val/images\n",
        "\ufeffNames:\r\n\t1: helmet\r\n\t0: person\r\n\r\nnc: 2\r\n",
    ],
)
def test_stale_and_resaved_configs(root, config):
    write(root / "data.yaml", config)
    for data in (root, root / "data.yaml"):
        dataset = read_dataset(str(data))
        assert {split: boxes_of(dataset, split) for split in dataset.splits} == {
            "train": BOXES,
            "val": BOXES,
        }
        assert sources_of(dataset, "val") == [root / "valid/images" / name for name in BOXES]
        assert [(c.id, c.name) for c in dataset.categories] == [(0, "person"), (1, "helmet")]
        assert [e.id for e in dataset.splits["val"]] == [1, 2]


def test_class_names_stay_text(root):
    write(root / "data.yaml", 'names: [no, 007, "caf\\xE9"]')
    assert [c.name for c in read_dataset(str(root)).categories] == ["no", "007", "café"]


def test_images_then_split_folders(tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path / "data/images" / split)
        write_yolo_labels(tmp_path / "data/labels" / split)
    config = NAMES + "path: ../data\ntrain: images/train\nval: images/val\n"
    dataset = read_dataset(str(write(tmp_path / "configs/site.yaml", config)))
    assert boxes_of(dataset) == boxes_of(dataset, "val") == BOXES


def test_darknet_lists(tmp_path):
    write_images(tmp_path / "obj_train_data")
    write_yolo_labels(tmp_path / "obj_train_data")
    write(tmp_path / "obj.names", "person\r\nhelmet\r\n\r\n")
    write(tmp_path / "obj.data", "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\n")
    write(tmp_path / "train.txt", "data\\obj_train_data\\a.jpg\r\n\r\n")
    write(tmp_path / "test.txt", "data/obj_train_data/b.jpg")
    dataset = read_dataset(str(tmp_path))
    assert boxes_of(dataset) == {"a.jpg": BOXES["a.jpg"]}
    assert boxes_of(dataset, "val") == {"b.jpg": BOXES["b.jpg"]}


def test_classes_txt_with_images_elsewhere(tmp_path):
    write_images(tmp_path / "pictures")
    write_yolo_labels(tmp_path / "export/labels")
    with pytest.raises(UserError, match="no class names"):
        read_dataset(str(tmp_path / "export"))
    write(tmp_path / "export/classes.txt", "person\nhelmet")
    with pytest.raises(UserError, match="--images"):
        read_dataset(str(tmp_path / "export"))
    assert boxes_of(read_dataset(str(tmp_path / "export"), str(tmp_path / "pictures"))) == BOXES


def test_an_image_without_labels_is_background_despite_a_namesake(root):
    write(root / "train/labels/a.txt", "")
    (root / "valid/labels/b.txt").unlink()
    dataset = read_dataset(str(root))
    assert boxes_of(dataset) == BOXES | {"a.jpg": []}
    assert boxes_of(dataset, "val") == BOXES | {"b.jpg": []}


def test_polygons_among_boxes_in_a_resaved_file(root):
    write_images(root / "train/images", ["é 1.JPG"])
    write(
        root / "train/labels/é 1.txt", "\ufeff\r\n1.0\t.5 .5  .25 .5 \r\n\r\n0 0 0 .5 0 .25 1\r\n"
    )
    dataset = read_dataset(str(root))
    assert boxes_of(dataset)["é 1.JPG"] == [("helmet", 30, 10, 50, 30), ("person", 0, 0, 40, 40)]
    box_mask, (polygon,) = dataset.splits["train"][-1].masks
    assert (box_mask, polygon.tolist()) == (None, [0, 0, 40, 0, 20, 40])


def test_keypoints_are_not_taken_for_a_polygon(root):
    write(root / "data.yaml", NAMES + "kpt_shape: [1, 2]")
    write(root / "train/labels/b.txt", "1 0.625 0.5 0.25 0.5 0.1 0.1")
    assert boxes_of(read_dataset(str(root))) == BOXES


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train/labels/a.txt", "\n2 .5 .5 .1 .1", "a.txt, line 2: class 2 is unknown"),
        ("train/labels/a.txt", "0 0,5 0,5 0,1 0,1", "a.txt, line 1: .*'0,5'"),
        ("train/labels/a.txt", "0 .5 .5 .1", "a.txt, line 1: expected a class"),
        ("train/labels/a.txt", "0 40 20 10 10", "look like pixels"),
        ("train/labels/a.txt", "0 .5 .5 .1 .1".encode("utf-16"), "a.txt is not UTF-8"),
        ("train/labels/c.txt", "0 .5 .5 .1 .1", "images of 1 label file.* missing: .*c.txt"),
        ("train/images/a.jpg", "", "a.jpg is not an image"),
        ("data.yaml", NAMES + "nc: 3", "states 3 classes, but has 2 names"),
        ("data.yaml", "names:\n  0: person\n  0: helmet", "repeats `0`"),
        ("data.yaml", "train: train/images", "must list the class names"),
        ("data.yaml", "names: [person", "not valid YAML"),
        ("data.yaml", NAMES + "train: [train/images, more]", "`train: more`"),
    ],
)
def test_mistakes_are_named(root, file, content, message):
    write(root / file, content)
    with pytest.raises(UserError, match=message):
        read_dataset(str(root))


def test_a_split_without_its_labels_is_refused(root):
    for file in (root / "valid/labels").iterdir():
        file.unlink()
    with pytest.raises(UserError, match="no label files for the val images"):
        read_dataset(str(root))


def test_saved_predictions_are_not_taken_for_labels(root):
    write_images(root / "train/images", ["c.jpg"])
    write(root / "runs/predict/labels/c.txt", "0 .5 .5 .1 .1 .9")
    assert boxes_of(read_dataset(str(root))) == BOXES | {"c.jpg": []}


def test_images_moved_elsewhere_keep_their_splits(root, tmp_path):
    for split in ("train", "valid"):
        (tmp_path / "disk").mkdir(exist_ok=True)
        (root / split / "images").rename(tmp_path / "disk" / split)
    write(root / "valid/labels/a.txt", "")
    dataset = read_dataset(str(root), str(tmp_path / "disk"))
    assert (boxes_of(dataset), boxes_of(dataset, "val")) == (BOXES, BOXES | {"a.jpg": []})
