import json

import numpy as np
import pytest
from scoring_cases import CATEGORIES, HELMET, PERSON, example, found

from ctx_tf.data.dataset import Category
from ctx_tf.data.results import read_results, to_rows
from ctx_tf.errors import UserError

EXAMPLES = [example([], 4), example([], 0), example([], "x")]
PAIR = found([(HELMET, (1, 2, 4, 8), 0.9), (PERSON, (0, 0, 10, 30), 0.8)], owners=[1, -1])
ROW = {"image_id": 0, "category_id": 7, "bbox": [1, 2, 3, 6], "score": 0.9}


@pytest.fixture
def read(tmp_path):
    def read(rows, encoding="utf-8"):
        (tmp_path / "results.json").write_text(json.dumps(rows), encoding)
        return read_results(tmp_path / "results.json", CATEGORIES, EXAMPLES)

    return read


def rows_of(detections):
    return to_rows([e.id for e in EXAMPLES], [e.file_name for e in EXAMPLES], detections)


def test_rows_link_by_id_across_the_file():
    assert rows_of([PAIR, found([]), PAIR])[2] == {
        "id": 3,
        "image_id": "x",
        "file_name": "x.png",
        "category_id": 7,
        "category": "helmet",
        "bbox": [1, 2, 3, 6],
        "score": 0.9,
        "attached_to": 4,
        "attachment_score": 0.75,
    }


def test_rows_read_back_in_any_order(read):
    rows = rows_of([PAIR, found([]), PAIR])
    assert rows_of(read(rows[::-1])) == rows


def test_a_link_to_a_removed_row_is_dropped(read):
    first = read(rows_of([PAIR, found([]), found([])])[:1])[0]
    assert (first.attached_to.tolist(), first.attachment_scores.tolist()) == ([-1], [0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plain_results_as_people_save_them(read, encoding):
    row = {"image_id": "0", "category_id": 7.0, "bbox": ["1", 2, 3, 6], "score": "0.9"}
    detections = read([row], encoding)
    assert [len(d) for d in detections] == [0, 1, 0]
    np.testing.assert_array_equal(detections[1].boxes, [[1, 2, 4, 8]])
    assert detections[1].names == ["helmet"]


def test_no_rows(read):
    assert [d.boxes.shape for d in read([])] == [(0, 4)] * 3


def test_names_outrank_ids(read, caplog):
    named = {**ROW, "file_name": "photos\\4.PNG", "category": "DOG"}
    detections = read([named, {**ROW, "category": "cat"}])
    assert [d.category_ids for d in detections] == [[12], [], []]
    assert "cat" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{**ROW, "image_id": 99}], "lacks: 99"),
        ([{**ROW, "file_name": "other.png"}], "lacks: other.png"),
        ([ROW, {**ROW, "category_id": 1}], r"lacks: 1\. The data's are 0 \(Person\)"),
        ([{**ROW, "category": "cat"}], "lacks: cat"),
        ([ROW, {**ROW, "bbox": [1, 2]}], "Row 2 .* needs"),
        ([{"bbox": [1, 2, 3, 4], "score": 1}], "Row 1 .* needs"),
        ([3], "Row 1 .* needs"),
        ([{**ROW, "score": float("nan")}], "not finite"),
        ([{**ROW, "bbox": [9, 9, -2, 4]}], "negative size"),
        ({"annotations": []}, "not a COCO results file"),
    ],
)
def test_mistakes_are_named(read, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


def test_missing_and_broken_files_are_named(tmp_path):
    path = tmp_path / "results.json"
    with pytest.raises(UserError, match="No such file"):
        read_results(path, CATEGORIES, EXAMPLES)
    path.write_text("[{")
    with pytest.raises(UserError, match="not JSON"):
        read_results(path, CATEGORIES, EXAMPLES)


def test_classes_that_share_a_name_stay_apart(tmp_path):
    twins = [Category(1, "crane"), Category(2, "crane")]
    rows = [{**ROW, "category_id": id, "category": "crane"} for id in (1, 2)]
    (tmp_path / "results.json").write_text(json.dumps(rows))
    assert read_results(tmp_path / "results.json", twins, EXAMPLES)[1].category_ids == [1, 2]
