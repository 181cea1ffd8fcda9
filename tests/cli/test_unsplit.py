"""Training on a dataset without splits, changing it, and scoring again."""

import json
from pathlib import Path

import pytest
from runs import train

from ctx_tf.cli.main import main
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.synthetic.scenes import generate_scenes


def scored(folder):
    return {i["file_name"] for i in json.loads(Path(folder, "dataset.json").read_text())["images"]}


@pytest.mark.slow
def test_a_model_and_results_are_scored_on_the_same_unseen_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scenes = generate_scenes(train=20, val=1)
    examples = scenes.splits["train"]
    Path("site").mkdir()
    for example in examples:
        Path("site", example.file_name).write_bytes(example.source.read_bytes())
    Path("site/dataset.json").write_text(json.dumps(to_coco(scenes.categories, examples[:12])))
    assert train("model", "gin/base.gin", "gin/demo.gin", flags=["--data=site"]) == 0
    assert "training and calibration image(s)" in capsys.readouterr().err

    labels = to_coco(scenes.categories, examples)
    labels["annotations"][0]["bbox"][2] -= 1
    Path("site/dataset.json").write_text(json.dumps(labels))
    Path("all.json").write_text(json.dumps([{**a, "score": 1} for a in labels["annotations"]]))
    for source, folder in ("--model_dir=model", "a"), ("--results=all.json", "b"):
        assert main(["evaluate", source, "--data=site", "--output_dir=site"]) == 1
        assert main(["evaluate", source, "--data=site", f"--output_dir={folder}"]) == 0
    assert json.loads(Path("site/dataset.json").read_text()) == labels
    assert scored("a") == scored("b")
    assert scored("a") & {example.file_name for example in examples[:12]} == scored("model")
    assert main(["compare", "--runs", "a", "b"]) == 0
