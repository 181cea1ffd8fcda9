import pytest
from dataset_files import BOXES, boxes_of, sources_of, write, write_images, write_voc_labels

from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError

HELMET = "<bndbox><xmin>16</xmin><ymin>4</ymin><xmax>24</xmax><ymax>12</ymax></bndbox>"
POINT = "<pt><x>{}</x><y>{}</y></pt>".format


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
        (
            HELMET,
            "<polygon><x1>16</x1><y1>4</y1><x2>24</x2><y2>4</y2><x3>20</x3><y3>12</y3></polygon>",
        ),
        (HELMET, f"<polygon>{POINT(16, 4)}{POINT(24, 4)}{POINT(20, 12)}</polygon>"),
        (HELMET, f"{HELMET}</object><object><name>helmet</name>{HELMET}"),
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


@pytest.mark.parametrize("encoding", ["gb2312", "Shift_JIS", "Big5", "UTF-8", "UTF-16"])
def test_a_declared_encoding_is_honoured(root, encoding):
    file = root / "Annotations/a.xml"
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + file.read_text()
    write(file, text.replace("person", "人").encode(encoding))
    assert boxes_of(read_dataset(str(root)))["a.jpg"][0] == ("人", 8, 4, 40, 36)


@pytest.mark.parametrize(
    "shape",
    [
        "<bndbox><xmin>10</xmin><ymin>18</ymin><xmax>30</xmax><ymax>22</ymax></bndbox><attributes>"
        "<attribute><name>rotation</name><value>270.0</value></attribute></attributes>",
        "<robndbox><cx>20</cx><cy>20</cy><w>20</w><h>4</h><angle>1.570796327</angle></robndbox>",
    ],
)
def test_turned_boxes(root, shape):
    edit(root, HELMET, shape)
    assert boxes_of(read_dataset(str(root)))["a.jpg"][1] == ("helmet", 18, 10, 22, 30)


def test_spellings_of_a_class_are_one_class(root):
    edit(root, "person", "Helmet")
    assert [c.name for c in read_dataset(str(root)).categories] == ["helmet"]


@pytest.mark.parametrize(
    "lists",
    [
        {"train": "./JPEGImages/a.jpg ./Annotations/a.xml", "valid": "JPEGImages/b.jpg\tb.xml"},
        {"train_list": "JPEGImages\\a.jpg", "val_list": "b.jpg", "test": "Just a note."},
        {"val": "b"},
        {"ImageSets/Main/Validation": "b", "ImageSets/Main/night": "a\nb"},
        {"ImageSets/Main/train2020": "a", "ImageSets/Main/val_2": "b"},
    ],
)
def test_other_lists_give_the_splits(root, lists):
    for name, text in lists.items():
        write(root / f"{name}.txt", text)
    dataset = read_dataset(str(root))
    found = {split: list(boxes_of(dataset, split)) for split in dataset.splits}
    assert found == {"train": ["a.jpg"], "val": ["b.jpg"]}
