import logging
from pathlib import Path

import pytest

from ctx_tf.errors import UserError
from ctx_tf.inference.external.matching import example_of, match_images


def match(rows, paths, **splits):
    """A row is an id or (id, file name). Gives each path's id."""
    keys = [(str(row[0]), row[1]) if isinstance(row, tuple) else (str(row), "") for row in rows]
    examples = [example_of((str(i), n), Path("gone"), 9, 9) for s in splits.values() for i, n in s]
    meant = {key: [e for e in examples if e.id == key[0]] for key in keys} if splits else None
    found = match_images(keys, [Path("/photos", path) for path in paths], meant, "results.json")
    return [key and key[0] for key in found]


@pytest.mark.parametrize(
    ("rows", "paths", "ids"),
    [
        (
            [785, 786],
            ["000000000786.jpg", "COCO_val2014_000000000785.jpg", "x.jpg"],
            ["786", "785", None],
        ),
        ([785, 4821], ["IMG_4821.jpg", "785.png"], ["4821", "785"]),
        (["cat", "dog.jpg"], ["dog.jpg", "cat.png"], ["dog.jpg", "cat"]),
        ([(1, "a.jpg"), (2, "sub/a.jpg")], ["sub/a.jpg", "a.jpg"], ["2", "1"]),
        ([(1, "train/a.jpg"), (2, "val/a.jpg")], ["val/a.jpg"], ["2"]),
        ([(1, "C:\\old\\val\\E\u0301.JPG")], ["val/\xe9.jpg"], ["1"]),
        ([(7, "000000000008.jpg")], ["000000000007.jpg", "000000000008.jpg"], [None, "7"]),
        ([], ["a.jpg"], [None]),
    ],
)
def test_sure_matches(rows, paths, ids):
    assert match(rows, paths) == ids


@pytest.mark.parametrize(
    ("rows", "paths", "message"),
    [
        ([1, 2, 3], ["frame_0001.jpg", "frame_0002.jpg"], "--data"),
        ([5, 700], ["IMG_5.jpg", "IMG_6.jpg"], "--data"),
        ([(1, "train/a.jpg")], ["val/a.jpg"], "folders included"),
        ([(1, "a.jpg")], ["x/a.jpg", "y/a.jpg"], "could be any of /photos/x"),
        ([(1, "a.jpg"), (2, "a.jpg")], ["a.jpg"], "could be any of these"),
        ([9], ["x/000000000009.jpg", "y/000000000009.jpg"], "could be any of /photos/x"),
    ],
)
def test_unsure_matches_are_refused(rows, paths, message):
    with pytest.raises(UserError, match=message):
        match(rows, paths)


def test_a_name_that_is_another_file_is_no_match(tmp_path):
    for camera in "ab":
        (tmp_path / camera / "images").mkdir(parents=True)
        (tmp_path / camera / "images" / "1.jpg").touch()
    with pytest.raises(UserError, match="no row"):
        match([(1, str(tmp_path / "a/images/1.jpg"))], [tmp_path / "b/images/1.jpg"])


def test_the_annotation_file_outranks_the_convention(caplog):
    val = [(1, "000000000002.jpg"), (2, "000000000001.jpg")]
    with caplog.at_level(logging.INFO):
        assert match([1, 2], ["000000000001.jpg"], val=val) == ["2"]
    assert "1 image(s) that were not asked for" in caplog.text
    for rows, train in ([1, 3], []), ([1], [(1, "other.jpg")]):
        with pytest.raises(UserError, match="one annotation file"):
            match(rows, ["000000000002.jpg"], val=val, train=train)
