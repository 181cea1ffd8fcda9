import shutil

import pytest

from ctx_tf.errors import UserError
from ctx_tf.files import OutputFolder, fresh_folder


def test_a_command_replaces_its_own_files_also_in_a_copy(tmp_path):
    OutputFolder(tmp_path / "a", "check").write("sub/x.txt", "é")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for folder in "a", "b":
        path = OutputFolder(tmp_path / folder, "check", ["sub/x.txt"]).write("sub/x.txt", b"new")
        assert path.read_bytes() == b"new"


@pytest.mark.parametrize("whose", ["the user's", "edited", "another command's", "an input"])
def test_other_files_are_refused_before_any_work_and_at_every_write(tmp_path, whose):
    path = tmp_path / "x.json"
    if whose != "the user's":
        OutputFolder(tmp_path, "other" if "another" in whose else "check").write("x.json", "kept")
    if whose in ("the user's", "edited"):
        path.write_text("kept!")
    inputs = [None, path] if whose == "an input" else []
    with pytest.raises(UserError, match=r"would overwrite .*x\.json"):
        OutputFolder(tmp_path, "check", ["y.json", "x.json"], inputs)
    folder = OutputFolder(tmp_path, "check", inputs=inputs)
    for act in lambda: folder.write("x.json", "new"), lambda: folder.remove("x.json"):
        with pytest.raises(UserError, match="would overwrite"):
            act()
    assert path.read_text().startswith("kept")


def test_a_failed_write_keeps_the_earlier_file_as_ours(tmp_path):
    OutputFolder(tmp_path, "check").write("x", "old")
    with pytest.raises(KeyError), OutputFolder(tmp_path, "check").writing("x") as partial:
        partial.write_text("half")
        raise KeyError
    assert OutputFolder(tmp_path, "check").check("x").read_text() == "old"
    assert not list(tmp_path.glob("*.partial"))


def test_an_evaluation_without_a_manifest_stays_usable(tmp_path):
    names = ["metrics.json", "detections.json", "dataset.json", "image_paths.json"]
    for name in [*names, "samples.jpg"]:
        (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=r"detections\.json"):
        OutputFolder(tmp_path, "predictions", ["detections.json"])
    OutputFolder(tmp_path, "evaluation", names).write("metrics.json", "[]")
    with pytest.raises(UserError, match=r"samples\.jpg"):
        OutputFolder(tmp_path, "evaluation", [*names, "samples.jpg"])


def test_home_is_expanded_and_a_url_or_a_file_is_no_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert OutputFolder("~/x", "check").write("a", "") == tmp_path / "x/a"
    for path, message in ("gs://bucket/x", "is a URL"), ("~/x/a/b", "a file is in the way"):
        with pytest.raises(UserError, match=message):
            OutputFolder(path, "check")


def test_fresh_folders_are_numbered(tmp_path):
    names = [fresh_folder(tmp_path / "runs/found").name for _ in range(3)]
    assert names == ["found", "found-2", "found-3"]
