import pytest
from dataset_files import BOXES, boxes_of, sources_of, write, write_images, write_voc_labels

from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    write_images(root / "JPEGImages")
    write_images(root / "SegmentationClass", ["a.png", "b.png"])
    write_voc_labels(root / "Annotations")
    return root


def edit(root, old, new):
    file = root / "Annotations/a.xml"
    assert old in file.read_text()
    write(file, file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<annotation>", '\ufeff<?xml version="1.0"?>\r\n<annotation xmlns="urn:voc">'),
        ("xmin>", "XMin>"),
        ("<name>person", "<name>\n  person "),
        ("<xmin>8", "<xmin> 8.0 "),
        ("a.jpg", "C:\\old\\a.PNG"),
        ("a.jpg", "b.jpg"),
        ("<filename>a.jpg</filename>", ""),
        ("<width>80", "<width>0"),
        ("<bndbox>", "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"),
        ("<bndbox>", "<difficult>1</difficult><bndbox>"),
    ],
)
def test_resaved_files(root, old, new):
    edit(root, old, new)
    dataset = read_dataset(str(root))
    assert boxes_of(dataset) == BOXES
    assert sources_of(dataset) == [root / "JPEGImages" / name for name in BOXES]
    assert [(c.id, c.name) for c in dataset.categories] == [(0, "helmet"), (1, "person")]
    assert not dataset.splits["train"][0].crowd.any()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<annotation>", '<!DOCTYPE a [<!ENTITY x "y">]><annotation>', "defines XML entities"),
        ("</annotation>", "", "a.xml is not valid XML"),
        ("<xmin>8", "<xmin>8,5", "a.xml: <bndbox/xmin> must be a number .*'8,5'"),
        ("<name>person</name>", "", "without a <name>"),
        ("annotation>", "annotations>", "not a Pascal VOC file"),
    ],
)
def test_mistakes_are_named(root, old, new, message):
    edit(root, old, new)
    with pytest.raises(UserError, match=message):
        read_dataset(str(root))


def test_image_sets_give_the_splits(root):
    write_images(root / "JPEGImages", ["empty.jpg", "unlisted.jpg"])
    lists = {"train": "a\r\nempty\r\n", "val": "b\n", "trainval": "a\nb\n", "train_val": "a -1\n"}
    for name, text in lists.items():
        write(root / f"ImageSets/Main/{name}.txt", text)
    for data in (root.parent, root, root / "Annotations"):
        dataset = read_dataset(str(data))
        assert boxes_of(dataset) == {"a.jpg": BOXES["a.jpg"], "empty.jpg": []}
        assert boxes_of(dataset, "val") == {"b.jpg": BOXES["b.jpg"]}


def test_folders_give_the_splits_and_unlabelled_images_are_background(tmp_path):
    for split in ("train", "valid"):
        write_images(tmp_path / split)
        write_voc_labels(tmp_path / split)
    (tmp_path / "valid/a.xml").unlink()
    dataset = read_dataset(str(tmp_path))
    assert boxes_of(dataset) == BOXES
    assert boxes_of(dataset, "val") == BOXES | {"a.jpg": []}
    assert sources_of(dataset, "val") == [tmp_path / "valid" / name for name in BOXES]


def test_a_pool_of_other_images_is_not_taken_for_background(root):
    write_images(root / "JPEGImages", ["c.jpg", "d.jpg", "e.jpg"])
    dataset = read_dataset(str(root / "Annotations"))
    assert boxes_of(dataset) == BOXES
    assert "left out: 3 (c.jpg, d.jpg, e.jpg)" in dataset.notes[0]


def test_image_sets_with_subfolders(tmp_path):
    for day in ("day1", "day2"):
        write_images(tmp_path / "JPEGImages" / day)
        write_voc_labels(tmp_path / "Annotations" / day)
    write(tmp_path / "ImageSets/Main/train.txt", "day1/a\nday2/a\n")
    found = sources_of(read_dataset(str(tmp_path)))
    assert found == [tmp_path / "JPEGImages" / day / "a.jpg" for day in ("day1", "day2")]
