"""COCO 2014's layout, subsets and test-dev, scored from results files."""

import json

import pytest
from dataset_files import coco, write, write_images

from ctx_tf.cli.main import main
from ctx_tf.data.images import verify_images
from ctx_tf.data.readers import read_dataset


def images(split, ids):
    return [
        {"id": i, "file_name": f"COCO_{split}_{i:012}.jpg", "height": 40, "width": 80} for i in ids
    ]


def labelled(split, ids):
    objects = [{"id": i, "image_id": i, "category_id": 1, "bbox": [8, 4, 30, 30]} for i in ids]
    return coco() | {"images": images(split, ids), "annotations": objects}


@pytest.fixture
def root(tmp_path):
    contents = {
        ("instances_train2014", "train2014"): labelled("train2014", [90, 91]),
        ("instances_val2014", "val2014"): labelled("val2014", range(20)),
        ("image_info_test-dev2015", "test2015"): {
            "images": images("test2015", [70, 71]),
            "categories": coco()["categories"],
        },
    }
    for (name, folder), content in contents.items():
        write(tmp_path / "coco" / "annotations" / f"{name}.json", content)
        write_images(tmp_path / "coco" / folder, [i["file_name"] for i in content["images"]])
    for task in "captions", "person_keypoints":
        write(tmp_path / "coco" / "annotations" / f"{task}_val2014.json", coco())
    return tmp_path / "coco"


def evaluate(data, ids, folder, *flags):
    rows = [{"image_id": i, "category_id": 1, "bbox": [8, 4, 30, 30], "score": 0.5} for i in ids]
    results = write(folder.with_suffix(".json"), json.dumps(rows))
    flags = f"--data={data}", f"--results={results}", f"--output_dir={folder}", *flags
    return main(["evaluate", *flags]), rows


def test_the_2014_layout_is_read(root):
    splits = read_dataset(str(root)).splits
    assert {name: len(split) for name, split in splits.items()} == {"train": 2, "val": 20}
    (test,) = read_dataset(str(root / "annotations/image_info_test-dev2015.json")).splits.values()
    assert [example.source.parent.name for example in test] == ["test2015"] * 2
    verify_images([*splits["train"], *splits["val"], *test])


def test_a_subset_is_the_same_whatever_the_files_order(root, tmp_path, capsys):
    def chosen(name, count):
        assert evaluate(root, range(20), tmp_path / name, f"--subset={count}")[0] == 0
        assert json.loads((tmp_path / name / "metrics.json").read_text())["AP"] == pytest.approx(1)
        return [
            i["id"] for i in json.loads((tmp_path / name / "dataset.json").read_text())["images"]
        ]

    first = chosen("a", 6)
    write(root / "annotations/instances_val2014.json", labelled("val2014", range(19, -1, -1)))
    assert chosen("b", 6) == first == chosen("c", 9)[:6]
    assert len(first) == 6
    assert set(first) != set(range(6))
    assert evaluate(root, [], tmp_path / "d", "--subset=21")[0] == 1
    assert "the split's 20 images" in capsys.readouterr().err


def test_a_split_without_labels_gets_results_and_no_scores(root, tmp_path, capsys):
    data = root / "annotations/image_info_test-dev2015.json"
    status, rows = evaluate(data, [70, 71], tmp_path / "out")
    assert status == 0
    assert json.loads((tmp_path / "out" / "results.json").read_text()) == rows
    printed = capsys.readouterr().out
    assert "no labels" in printed
    assert "AP" not in printed.replace(str(tmp_path), "")
