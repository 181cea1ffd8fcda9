import io
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from dataset_files import BOXES, HEIGHT, NAMES, WIDTH, boxes_of, coco, write, write_images

from ctx_tf.data.images import verify_images
from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError


@pytest.fixture
def jpegs(tmp_path):
    write_images(tmp_path / "originals", ["a.jpg"])
    first = (tmp_path / "originals/a.jpg").read_bytes()
    return {"a.jpg": first, "b.jpg": first + b"trailing bytes"}


def feature(values):
    if isinstance(values[0], bytes):
        return {"bytes_list": {"value": values}}
    return {"int64_list" if isinstance(values[0], int) else "float_list": {"value": values}}


def write_records(path, jpegs, without=(), options=None):
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for id_, (name, own) in zip((b"0", b"139"), BOXES.items(), strict=True):
            names, x1, y1, x2, y2 = zip(*own, strict=True)
            columns = {
                "encoded": [jpegs[name]],
                "filename": [name.encode()],
                "source_id": [id_],
                "height": [HEIGHT],
                "width": [WIDTH],
                "object/class/label": [10 * NAMES.index(n) + 1 for n in names],
                "object/class/text": [n.encode() for n in names],
                "object/is_crowd": [int(name == "b.jpg")] * len(own),
                "object/bbox/xmin": [x / WIDTH for x in x1],
                "object/bbox/ymin": [y / HEIGHT for y in y1],
                "object/bbox/xmax": [x / WIDTH for x in x2],
                "object/bbox/ymax": [y / HEIGHT for y in y2],
            }
            features = {f"image/{k}": feature(v) for k, v in columns.items() if k not in without}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def test_model_garden_records(tmp_path, jpegs):
    for split in ("train", "val"):
        write_records(tmp_path / f"{split}-00000-of-00001.tfrecord", jpegs)
    for data in (tmp_path, tmp_path / "*.tfrecord"):
        dataset = read_dataset(str(data))
        assert boxes_of(dataset) == boxes_of(dataset, "val") == BOXES
        assert [(c.id, c.name) for c in dataset.categories] == [(1, "person"), (11, "helmet")]
        examples = dataset.splits["val"]
        assert [(e.id, e.crowd.tolist()) for e in examples] == [(0, [False, False]), (139, [True])]
        assert {e.file_name: e.source.read_bytes() for e in examples} == jpegs
        verify_images(examples)


def test_images_stay_on_disk(tmp_path, jpegs):
    write_records(tmp_path / "data.record", jpegs)
    examples = read_dataset(str(tmp_path / "data.record")).splits["train"]
    (tmp_path / "data.record").unlink()
    with pytest.raises(UserError, match=r"a.jpg in .*data.record"):
        verify_images(examples)


def test_bare_records_take_names_from_the_label_map(tmp_path, jpegs):
    without = ("object/class/text", "source_id", "height", "width")
    write_records(tmp_path / "data.tfrecord", jpegs, without)
    assert [c.name for c in read_dataset(str(tmp_path)).categories] == ["1", "11"]
    items = "item {\n  name: 'person',\n  id: 1\n}\n" + 'item { id: 11 display_name: "helmet" }'
    write(tmp_path / "label_map.pbtxt", items)
    dataset = read_dataset(str(tmp_path))
    assert boxes_of(dataset) == BOXES
    assert [e.id for e in dataset.splits["train"]] == [1, 2]


def test_class_text_without_numbers(tmp_path, jpegs):
    for split in ("train", "val"):
        write_records(tmp_path / f"{split}.record", jpegs, ["object/class/label"])
    for label_map, ids in [("", [1, 2]), ("item { id: 5 name: 'person' }", [6, 5])]:
        write(tmp_path / "label_map.pbtxt", label_map)
        dataset = read_dataset(str(tmp_path))
        assert boxes_of(dataset) == boxes_of(dataset, "val") == BOXES
        assert {c.name: c.id for c in dataset.categories} == {"helmet": ids[0], "person": ids[1]}


def test_records_without_pixels_take_them_from_images(tmp_path):
    write_images(tmp_path / "shots")
    write_records(tmp_path / "data.record", dict.fromkeys(BOXES, b""))
    dataset = read_dataset(str(tmp_path / "data.record"), str(tmp_path / "shots"))
    assert boxes_of(dataset) == BOXES
    assert [e.source for e in dataset.splits["train"]] == [tmp_path / "shots" / n for n in BOXES]


def test_faulty_records_are_named(tmp_path, jpegs):
    path = write(tmp_path / "records/data.tfrecord", "")
    for arguments, message in [
        ({"options": "GZIP"}, "compressed"),
        ({"without": ["encoded"]}, "Record 1 of .* holds no pixels.*--images"),
        ({"without": ["object/bbox/xmin"]}, "differ in length"),
    ]:
        write_records(path, jpegs, **arguments)
        with pytest.raises(UserError, match=message):
            read_dataset(str(path))
    write_records(path, jpegs)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="truncated"):
        read_dataset(str(path))


@pytest.mark.parametrize("style", ["coco", "voc"])
def test_tfds(tmp_path, monkeypatch, jpegs, style):
    """The features are those of TFDS's own `coco` and `voc`."""
    flag = "is_crowd" if style == "coco" else "is_difficult"
    objects = {
        "label": tfds.features.ClassLabel(names=NAMES),
        "bbox": tfds.features.BBoxFeature(),
        flag: tf.bool,
    }
    features = {"image": tfds.features.Image(), "image/filename": tfds.features.Text()}
    rows = []
    for place, (name, own) in enumerate(BOXES.items()):
        shapes = [
            {
                "label": label,
                "bbox": tfds.features.BBox(y1 / HEIGHT, x1 / WIDTH, y2 / HEIGHT, x2 / WIDTH),
                flag: name == "b.jpg",
            }
            for label, x1, y1, x2, y2 in own
        ]
        row = {"image": io.BytesIO(jpegs[name]), "image/filename": name, "objects": shapes}
        if style == "coco":
            features["image/id"] = objects["id"] = objects["area"] = tf.int64
            row["image/id"] = 50 + place
            row["objects"] = [
                s | {"id": 7 + 2 * place + i, "area": 9} for i, s in enumerate(shapes)
            ]
        rows.append(row)
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name=f"tiny_{style}",
        version="1.0.0",
        features=tfds.features.FeaturesDict(
            features | {"objects": tfds.features.Sequence(objects)}
        ),
        split_datasets={"train": [(0, rows[0])], "validation": [(0, rows[1])]},
        data_dir=tmp_path / "tfds",
        disable_shuffling=True,
    )
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    for data in (f"tfds:tiny_{style}", builder.data_dir):
        dataset = read_dataset(data)
        assert boxes_of(dataset) | boxes_of(dataset, "val") == BOXES
        (example,) = dataset.splits["val"]
        assert example.source.read_bytes() == jpegs["b.jpg"]
        found = example.id, example.annotation_ids, example.areas.tolist(), example.crowd.tolist()
        assert found == ((51, (9,), [9], [True]) if style == "coco" else (1, (1,), [400], [False]))
    for absent in ("tfds:voc/2007", "tfds:no such name"):
        with pytest.raises(UserError, match="not prepared"):
            read_dataset(absent)


def test_other_formats_do_not_import_tensorflow(tmp_path):
    script = (
        "import sys; from ctx_tf.data.readers import read_dataset; read_dataset(sys.argv[1]);"
        "assert 'tensorflow' not in sys.modules"
    )
    command = [sys.executable, "-c", script, write(tmp_path / "labels.json", coco())]
    assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == 0
