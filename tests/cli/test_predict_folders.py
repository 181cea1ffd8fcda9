"""Where predict writes, with a stand-in for the model."""

import json
from types import SimpleNamespace

import pytest
from made_up_results import site
from PIL import Image
from scoring_cases import CATEGORIES

from ctx_tf.cli import _flags
from ctx_tf.cli.main import main
from ctx_tf.errors import UserError


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    def stream(images, required_items, **_):
        if required_items:
            raise UserError("no such item")
        return (site() for _ in images)

    model = SimpleNamespace(stream=stream, categories=CATEGORIES)
    monkeypatch.setattr(_flags, "load_model", lambda *_: model)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save("a.png")
    second.save("b.png")
    first.save("c.gif", save_all=True, append_images=[second], duration=500)


def test_each_run_gets_its_own_default_folder_and_a_refused_one_none(tmp_path):
    for refused in "--images=a.png", "--images=c.gif":
        assert main(["predict", refused, "--required_items=x"]) == 1
    for name, folder in ("a.png", "predictions"), ("b.png", "predictions-2"):
        assert main(["predict", f"--images={name}"]) == 0
        rows = json.loads((tmp_path / "runs" / folder / "people.json").read_text())
        assert {row["file_name"] for row in rows} == {name}
    assert len(list(tmp_path.glob("runs/*/*.drawn.jpg"))) == 2


def test_a_tilde_is_the_home_folder(tmp_path):
    assert main(["predict", "--images=a.png", "--output_dir=~/x"]) == 0
    assert (tmp_path / "home/x/people.csv").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--output_dir=gs://bucket/x", "is a URL"),
        ("--output_dir=.", "would overwrite people.csv"),
        ("--classes=helmet,cat", "no class cat"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, capsys, flag, message):
    (tmp_path / "people.csv").write_text("mine")
    before = set(tmp_path.iterdir())
    assert main(["predict", "--images=a.png", flag]) == 1
    assert message in capsys.readouterr().err
    assert (set(tmp_path.iterdir()), (tmp_path / "people.csv").read_text()) == (before, "mine")
