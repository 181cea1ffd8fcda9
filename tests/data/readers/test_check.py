import json

import pytest
from dataset_files import boxes_of, coco, sources_of, write, write_images
from PIL import Image

from ctx_tf.cli.main import main
from ctx_tf.data.readers import read_dataset


@pytest.fixture
def check(tmp_path):
    content = coco()
    content["annotations"][1]["attached_to"] = 1
    content["annotations"][2]["bbox"] = [77, 10, 20, 3]
    for split in ("train", "valid"):
        write(tmp_path / "data" / split / "_annotations.coco.json", content)
        write_images(tmp_path / "data" / split)
    return lambda data="data": main(
        ["check", f"--data={tmp_path / data}", f"--output_dir={tmp_path / 'out'}"]
    )


def test_summary_and_sheet(check, tmp_path, capsys):
    assert check() == 0
    text = capsys.readouterr().out
    rows = [line.split() for line in text.splitlines()]
    assert ["val", "2", "3", "0", "0", "2"] in rows
    # Images grow eightfold, so the helmets' sides of 3 and 8 become 24 and 64.
    assert ["helmet", "2", "2", "2", "0", "2", "2", "0", "44"] in rows
    assert "Boxes past the border, clipped: 2 (b.jpg)." in text
    assert (tmp_path / "out/summary.txt").read_text() in text
    assert Image.open(tmp_path / "out/samples.jpg").width > 4 * 640


def test_dataset_json_holds_every_split_under_unique_ids(check, tmp_path):
    assert check() == check() == 0
    written = json.loads((tmp_path / "out/dataset.json").read_text())
    images = [(i["id"], i.get("source_id"), i["split"]) for i in written["images"]]
    assert images == [(1, None, "train"), (2, None, "train"), (3, 1, "val"), (4, 2, "val")]
    original = read_dataset(str(tmp_path / "data"))
    again = read_dataset(str(tmp_path / "out/dataset.json"), str(tmp_path / "data"))
    for split in ("train", "val"):
        assert boxes_of(again, split) == boxes_of(original, split)
        assert sources_of(again, split) == sources_of(original, split)
        assert again.splits[split][0].owners.tolist() == [-1, 0]


def test_a_bad_image_fails_after_the_summary(check, tmp_path, capsys):
    write(tmp_path / "data/train/b.jpg", "")
    assert check() == 1
    captured = capsys.readouterr()
    assert "helmet" in captured.out
    assert "b.jpg is not an image" in captured.err


def test_no_input_or_foreign_file_is_overwritten(check, tmp_path, capsys):
    assert check() == 0
    assert check("out/dataset.json") == 1
    theirs = write(tmp_path / "out/dataset.json", coco())
    assert check() == 1
    assert json.loads(theirs.read_text()) == coco()
    assert capsys.readouterr().err.count("would overwrite") == 2


def test_a_dataset_without_objects(check, tmp_path, capsys):
    write(tmp_path / "data/train/_annotations.coco.json", coco() | {"annotations": []})
    assert check("data/train") == 0
    assert "kept as background: 2" in capsys.readouterr().out


def test_home_is_expanded_and_urls_are_refused(check, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "data")
    flags = {"data": "~/data", "images": "~/data", "output_dir": "~/out"}
    for flag in flags:
        assert (
            main(["check", *(f"--{k}={v}" for k, v in (flags | {flag: "gs://b/x"}).items())]) == 1
        )
        assert "is a URL" in capsys.readouterr().err
    assert main(["check", *(f"--{k}={v}" for k, v in flags.items())]) == 0
    assert (tmp_path / "out/samples.jpg").exists()
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == ["train", "valid"]
