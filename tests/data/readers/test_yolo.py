import json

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
        NAMES + "images: valid/images\nroboflow: {url: x/roboflow/y}\ntrain:\xa0train\nval: valid",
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
        ("train/labels/a.txt", "0" + " .5" * 13, "Keypoints need `kpt_shape`"),
        ("train/labels/a.txt", "vest .5 .5 .1 .1", "'vest' is not among person, helmet"),
        ("valid/labels/classes.txt", "dog\nperson\nhelmet", "number the classes differently"),
        ("classes.txt", "helmet\nperson", "Several files list classes"),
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


def labels_of(root):
    return sorted(root.glob("*/labels/?.txt"))


def swap_classes(folder):
    for file in folder.glob("?.txt"):
        write(file, "".join(f"{1 - int(r[0])}{r[1:]}" for r in file.read_text().splitlines(True)))


def assert_clean(dataset):
    assert boxes_of(dataset) == boxes_of(dataset, "val") == BOXES


@pytest.mark.parametrize(
    "rewrite",
    [
        *(
            lambda row, extra=extra: f"{row} {extra}"
            for extra in ("0.9", "7", "0.9 7", "0.9 1", "7 0.9", "0.9 -1", ".4 .4 2 0 0 0 .5 .5 1")
        ),
        lambda row: f"{row}\n{row}",
        lambda row: row.replace(" ", ","),
        lambda row: row.replace(" ", ", "),
        lambda row: " ".join(f"{float(value):.18e}" for value in row.split()),
        lambda row: ["Person", "helmet"][int(row[0])] + row[1:],
    ],
)
def test_rows_as_tools_write_them(root, rewrite):
    for file in labels_of(root):
        write(file, "\n".join(map(rewrite, file.read_text().splitlines())))
    assert_clean(read_dataset(str(root)))
    (root / "data.yaml").unlink()
    write(root / "classes.txt", "person\nhelmet")
    if labels_of(root)[0].read_text()[0].isdigit():
        assert_clean(read_dataset(str(root)))


@pytest.mark.parametrize("extra", ["", " 0.9", " 12", " 0.9 12"])
@pytest.mark.parametrize("more_points", ["", " .5 .5"])
def test_polygons_with_scores_and_track_ids(root, extra, more_points):
    for file in labels_of(root):
        write(file, f"1 .5 .25 .75 .25 .75 .75 .5 .75{more_points * (file.stem == 'a')}{extra}")
    helmet = [("helmet", 40, 10, 60, 30)]
    assert boxes_of(read_dataset(str(root))) == {"a.jpg": helmet, "b.jpg": helmet}


def test_dota_rows(root):
    (root / "train/labels").rename(root / "train/labelTxt")
    write(root / "train/labelTxt/b.txt", "imagesource:x\ngsd:0.1\n50 10 60 20 50 30 40 20 helmet 1")
    assert_clean(read_dataset(str(root)))


@pytest.mark.parametrize("own", ["valid/classes.txt", "valid/labels/classes.txt"])
@pytest.mark.parametrize("config", ["data.yaml", "classes.txt", "train/labels/classes.txt"])
def test_a_folder_with_its_own_class_list(root, config, own):
    (root / "data.yaml").unlink()
    write(root / config, NAMES if config == "data.yaml" else "person\nhelmet")
    write(root / own, "Helmet\nperson")
    swap_classes(root / "valid/labels")
    dataset = read_dataset(str(root))
    found = {s: json.dumps(boxes_of(dataset, s)).lower() for s in dataset.splits}
    assert found["train"] == found["val"]
    assert [name.lower() for name, *_ in boxes_of(dataset)["a.jpg"]] == ["person", "helmet"]
    assert len(dataset.categories) == 2


def test_a_class_that_only_a_folder_lists_is_added(root):
    (root / "data.yaml").unlink()
    write(root / "classes.txt", "0 person\n1 helmet")
    write(root / "valid/classes.txt", "person\nvest")
    dataset = read_dataset(str(root))
    assert [(c.id, c.name) for c in dataset.categories] == [
        (0, "person"),
        (1, "helmet"),
        (2, "vest"),
    ]
    assert boxes_of(dataset, "val")["b.jpg"] == [("vest", 40, 10, 60, 30)]


def test_a_yaml_file_may_rename_a_folders_classes(root):
    write(root / "valid/labels/classes.txt", "person\nhat")
    assert_clean(read_dataset(str(root)))


@pytest.mark.parametrize("prefix", ["", "0a1b2c3d-", "0a1b2c3d__"])
def test_label_studio(tmp_path, prefix):
    write_images(tmp_path / "photos")
    write_yolo_labels(tmp_path / "export/labels")
    for file in list((tmp_path / "export/labels").iterdir()):
        file.rename(file.with_name(prefix + file.name))
    write(tmp_path / "export/classes.txt", "helmet\nperson")
    categories = [{"id": 1, "name": "helmet"}, {"id": 0, "name": "person"}]
    write(tmp_path / "export/notes.json", {"categories": categories})
    assert boxes_of(read_dataset(str(tmp_path / "export"), str(tmp_path / "photos"))) == BOXES


def test_a_count_of_classes_without_names(root):
    write(root / "data.yaml", "nc: 2")
    assert [c.name for c in read_dataset(str(root)).categories] == ["0", "1"]
    write(root / "classes.txt", "person\nhelmet")
    assert_clean(read_dataset(str(root)))


def test_cvat_subsets_of_any_name(tmp_path):
    config = NAMES
    for subset in ("Train", "night", "val_2", "pool"):
        write_images(tmp_path / "images" / subset, ["z.jpg"] if subset == "pool" else BOXES)
        names = sorted((tmp_path / "images" / subset).iterdir())
        write(
            tmp_path / f"{subset}.txt", "".join(f"data/images/{subset}/{n.name}\n" for n in names)
        )
        config += f"{subset}: {subset}.txt\n"
        if subset != "pool":
            write_yolo_labels(tmp_path / "labels" / subset)
    dataset = read_dataset(str(write(tmp_path / "data.yaml", config)))
    assert boxes_of(dataset, "val") == BOXES
    assert boxes_of(dataset) == {
        f"{s}/{n}": b for s in ("Train", "night") for n, b in BOXES.items()
    }


def test_lists_beside_the_classes(tmp_path):
    write_images(tmp_path / "all")
    write_yolo_labels(tmp_path / "all")
    files = {
        "classes": "person\nhelmet",
        "train_list": '"./all/a.jpg"',
        "trainval": "all/a.jpg\nall/b.jpg",
        "val_list": "all/b.jpg all/b.txt",
        "training_notes": "Went well.",
    }
    for name, text in files.items():
        write(tmp_path / f"{name}.txt", text)
    dataset = read_dataset(str(tmp_path))
    assert [list(boxes_of(dataset, split)) for split in ("train", "val")] == [["a.jpg"], ["b.jpg"]]


def test_splits_that_link_to_one_folder_of_images(root):
    (root / "train/images").rename(root / "pool")
    for split in ("train", "valid"):
        (root / "images").mkdir(exist_ok=True)
        (root / "labels").mkdir(exist_ok=True)
        (root / "images" / split).symlink_to(root / "pool")
        (root / split / "labels").rename(root / "labels" / split)
        write(root / f"{split}.txt", f"images/{split}/a.jpg\nimages/{split}/b.jpg")
    write(root / "data.yaml", NAMES + "train: train.txt\nval: valid.txt")
    dataset = read_dataset(str(root))
    assert_clean(dataset)
    assert sources_of(dataset, "val") == [root / "images/valid" / name for name in BOXES]
