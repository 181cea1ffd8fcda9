import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from scoring_cases import CATEGORIES, HELMET, PERSON, example

from ctx_tf.data.proposals import Proposed, external_boxes, with_proposals
from ctx_tf.errors import UserError

FIRST, SECOND = example([], 1), example([], 2)  # 600 wide and 400 high.
BOXES = np.array([[10, 20, 30, 60], [0, 0, 600, 400], [500, 5, 501, 6]])
WRITTEN = {
    "xyxy0": [[10, 20, 29, 59], [0, 0, 599, 399], [500, 5, 500, 5]],
    "xyxy1": [[11, 21, 30, 60], [1, 1, 600, 400], [501, 6, 501, 6]],
    "yxyx0": [[20, 10, 59, 29], [0, 0, 399, 599], [5, 500, 5, 500]],
    "yxyx1": [[21, 11, 60, 30], [1, 1, 400, 600], [6, 501, 6, 501]],
}


def mat(path, boxes, **others):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"boxes": np.array(boxes), **others})
    return path.parent


def results(path, *rows):
    path.write_text(json.dumps(rows))
    return path


def row(image_id=1, bbox=(10, 20, 20, 40), score=0.5, category_id=0, **others):
    return dict(image_id=image_id, bbox=bbox, score=score, category_id=category_id, **others)


def read(source, examples=(FIRST,), scored=False, box_order=None, **options):
    padded = with_proposals(
        examples, source, CATEGORIES, scored=scored, box_order=box_order, **options
    )
    return [e.proposals for e in padded]


@pytest.mark.parametrize("order", WRITTEN)
def test_each_order_is_read_and_refused_under_the_others(order, tmp_path):
    folder = mat(tmp_path / "nested" / "1_boxes.mat", WRITTEN[order]).parent
    (proposed,) = read(folder, box_order=order)
    np.testing.assert_array_equal(proposed.boxes, BOXES)
    assert proposed.boxes.dtype == np.uint16
    for other in WRITTEN.keys() - {order}:
        with pytest.raises(
            UserError, match=f"1_boxes.mat do not fit.*{other}. They fit as {order}"
        ):
            read(folder, box_order=other)


def test_scores_rank_the_boxes_before_they_are_cut(tmp_path):
    mat(tmp_path / "1.mat", WRITTEN["yxyx1"], scores=[[-3], [0.2], [7]])
    mat(tmp_path / "2.mat", [])
    first, second = read(tmp_path, [FIRST, SECOND], box_order="yxyx1", count=2)
    np.testing.assert_array_equal(first.boxes, BOXES[[2, 1]])
    assert second.boxes.shape == (0, 4)


def test_boxes_sorted_by_place_are_cut_without_losing_a_side(tmp_path):
    mat(tmp_path / "1.mat", [[x, x % 7, x + 9, 20] for x in range(500)])
    (once,), (again,) = (read(tmp_path, box_order="xyxy0", count=100) for _ in range(2))
    assert 30 < np.sum(once.boxes[:, 0] >= 250) < 70
    np.testing.assert_array_equal(once.boxes, again.boxes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"boxes": [[0, 0, 1200, 800]]}, "fit no order"),
        ({"boxes": [[100, 100, 20, 20]]}, "not a corner and a size"),
        ({"boxes": [[0, 0, 5, np.nan]]}, "finite numbers"),
        ({"boxes": np.ones((4, 5))}, "N x 4"),
        ({"superpixels": np.ones((4, 4))}, "needs `boxes`"),
        ({"boxes": BOXES, "scores": [1, 2]}, "each of 3 boxes"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", "v7.3.*save -v7"),
        (b"", "Cannot read"),
    ],
)
def test_a_bad_mat_file_is_named(content, message, tmp_path):
    path = tmp_path / "1.mat"
    path.write_bytes(content) if isinstance(content, bytes) else savemat(path, content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path, box_order="xyxy0")
    assert str(path) in str(error.value)


def test_mistakes_in_the_sources_are_named(tmp_path):
    folder = mat(tmp_path / "mats" / "1.mat", WRITTEN["xyxy0"])
    file, twin = (results(tmp_path / name, row()) for name in ("a.json", "b.json"))
    far = results(tmp_path / "far.json", *[row(bbox=[900, 0, 50, 50])] * 3)
    shares = results(tmp_path / "shares.json", row(bbox=[0.1, 0.1, 0.5, 0.5]))
    for source, options, message in [
        (folder, {}, "need --box_order"),
        (folder, {"box_order": "xyxy0", "scored": True}, "needs a COCO results file"),
        (folder, {"box_order": "xyxy0", "examples": [FIRST, SECOND]}, "no NAME.mat.*2.png"),
        (file, {"box_order": "xyxy0"}, "is for .mat files"),
        (file, {"examples": [SECOND]}, "no row for any of these images"),
        (file, {"examples": [FIRST, SECOND], "splits": {"val": [SECOND]}}, "of the val split"),
        ([file, twin], {}, "an earlier file"),
        ([file, folder], {}, "either"),
        (tmp_path / "gone", {}, "No such file"),
        (far, {}, "mostly off their images"),
        (shares, {}, "shares of the image"),
        (results(tmp_path / "c.json", row(score=87)), {"scored": True}, "Row 1.*from 0 to 1"),
    ]:
        with pytest.raises(UserError, match=message):
            read(source, **options)


def test_results_give_boxes_and_where_asked_classes_and_scores(tmp_path):
    rows = [row(score=0.25), row(99, category_id=7), row(score=0.5, category_id=7)]
    rows += [row(bbox=[590.5, -4, 12, 10], score=0.75), row(bbox=[5, 5, 0, 9], score=1)]
    path = results(tmp_path / "all.json", *rows)
    first, second = read(path, [FIRST, SECOND], scored=True)
    assert first.boxes.tolist() == [[590.5, 0, 600, 6], [10, 20, 30, 60], [10, 20, 30, 60]]
    assert first.labels.tolist() == [PERSON, HELMET, PERSON]
    assert first.scores.tolist() == [0.75, 0.5, 0.25]
    assert len(second.boxes) == len(second.labels) == 0
    results(path, *rows, {"image_id": 1, "bbox": [1, 1, 2, 2]}, row(category_id="any"))
    (unscored,) = read(path)
    assert unscored.boxes.tolist() == [[590.5, 0, 600, 6], [10, 20, 30, 60], [1, 1, 3, 3]]
    assert unscored.labels is unscored.scores is None


def test_splits_that_repeat_names_and_ids_get_their_own_boxes(tmp_path):
    train, val = (replace(FIRST, source=Path(split, "1.png")) for split in ("train", "val"))
    splits = {"train": [train], "val": [val]}
    files = []
    for split, side in ("train", 5), ("val", 9):
        files.append(results(tmp_path / f"{split}.json", row(bbox=[0, 0, side, side])))
        mat(tmp_path / "mats" / split / "1.mat", [[0, 0, side - 1, side - 1]])
    folders = [tmp_path / "mats" / split for split in splits]
    for source, order in (files, None), (folders, "xyxy0"), (tmp_path / "mats", "xyxy0"):
        both = read(source, [train, val], box_order=order, splits=splits)
        assert [proposed.boxes[0, 2] for proposed in both] == [5, 9]
        assert read(source, [val], box_order=order, splits=splits)[0].boxes[0, 2] == 9
    with pytest.raises(UserError, match="could belong to any"):
        read(files[0].rename(tmp_path / "boxes.json"), [train, val], splits=splits)


def test_external_boxes_are_resized_flipped_and_padded():
    proposed = Proposed(BOXES.astype(np.uint16), np.array([3, 1, 2]), np.array([0.75, 0.5, 0.25]))
    padded = external_boxes(proposed, (400, 600), (200, 300), True, 4)
    assert padded["boxes"][[0, 3]].tolist() == [[285, 10, 295, 30], [0, 0, 0, 0]]
    assert padded["valid"].tolist() == [True, True, True, False]
    assert padded["labels"].tolist() == [3, 1, 2, 0]
    cut = external_boxes(proposed, (400, 600), (200, 300), False, 1)
    assert (cut["boxes"].tolist(), cut["scores"].tolist()) == ([[5, 10, 15, 30]], [0.75])
    assert not external_boxes(Proposed(np.zeros((0, 4))), (4, 6), (4, 6), True, 2)["valid"].any()
