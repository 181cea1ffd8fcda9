import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scoring_cases import CATEGORIES, HELMET, PERSON, example, found

from ctx_tf.data.dataset import Category
from ctx_tf.data.results import read_results, to_rows, to_xywh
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
        ({"images": []}, "not a COCO results file"),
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


BODY, HEAD = (200, 100, 300, 380), (230, 100, 270, 130)
YOLO_CLASSES = [Category(k, name) for k, name in enumerate(["person", "helmet", "vest"])]


def scenes(*names):
    """Each has its objects in another place."""
    return [
        replace(
            example(
                [(0, np.add(BODY, [90 * n, 0] * 2)), (1, np.add(HEAD, [90 * n, 0] * 2))], n + 1
            ),
            file_name=name,
            source=Path("/data", name),
        )
        for n, name in enumerate(names)
    ]


def perfect(examples, fields, box=lambda corners: to_xywh(corners)[0]):
    return [
        {"image_id": e.id, "category_id": k, "bbox": box(b).tolist(), "score": 0.9} | fields(e, k)
        for e in examples
        for k, b in zip(e.labels.tolist(), e.boxes, strict=True)
    ]


@pytest.fixture
def check(tmp_path):
    def check(content, examples, splits=None, path=None):
        if path is None:
            (path := tmp_path / "results.json").write_text(json.dumps(content))
        detections = read_results(path, YOLO_CLASSES, examples, splits)
        for own, e in zip(detections, examples, strict=True):
            np.testing.assert_allclose(own.boxes, e.boxes, atol=1e-3)
            assert own.names == ["person", "helmet"]
        return detections

    return check


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        (
            ["set/a/x.png", "set/b/x.png"],
            lambda e, k: {"image_id": 3 - e.id, "file_name": e.file_name[4:]},
        ),
        (
            ["x.png", "a/x.png"],
            lambda e, k: {"image_id": 0, "file_name": f"C:\\old\\{e.file_name}"},
        ),
        (["gate.png", "yard.v2.png"], lambda e, k: {"image_id": e.file_name[:-4]}),
        (["002.png", "001.png"], lambda e, k: {"image_id": 3 - e.id}),
        (["002.png", "001.png"], lambda e, k: {}),
        (["a.png"], lambda e, k: {"image_id": None}),
        (["a.png"], lambda e, k: {"category_id": k + 1}),
        (["a.png"], lambda e, k: {"category_id": 9, "category_name": ["Person", "helmet"][k]}),
    ],
)
def test_rows_as_other_tools_write_them(check, names, fields):
    check(perfect(scenes(*names), fields), scenes(*names))


def test_a_whole_coco_file_names_its_own_ids(check):
    examples = scenes("a.png", "b.png")
    content = {
        "images": [{"id": 3 - e.id, "file_name": e.file_name} for e in examples],
        "categories": [{"id": 1, "name": "person"}, {"id": 0, "name": "helmet"}],
        "annotations": perfect(examples, lambda e, k: {"image_id": 3 - e.id, "category_id": 1 - k}),
    }
    check(content, examples)


def test_rows_of_other_splits_are_passed_over(check):
    train, val = scenes("train/a.png", "val/a.png")
    splits, named = {"train": [train], "val": [val]}, lambda e, k: {"file_name": e.file_name}
    check(perfect([train, val], named), [val], splits)
    check(perfect([val], lambda e, k: {"image_id": train.id, "file_name": "a.png"}), [val], splits)
    with pytest.raises(UserError, match="another split"):
        check(perfect([train], named), [val], splits)
    with pytest.raises(UserError, match="image_id null could be for any"):
        check(perfect([val], lambda e, k: {"image_id": None}), [train, val])


@pytest.mark.parametrize(
    ("box", "convention"),
    [
        (lambda b: b, r"corners \(x1"),
        (lambda b: b[[1, 0, 3, 2]], r"corners \(y1"),
        (lambda b: np.r_[(b[:2] + b[2:]) / 2, b[2:] - b[:2]], "a centre and a size"),
        (lambda b: b / [600, 400, 600, 400], "shares of the image"),
        (lambda b: 4 * to_xywh(b)[0], "off their images"),
    ],
)
def test_other_box_conventions_are_named(check, box, convention):
    examples = scenes("a.png", "b.png")
    with pytest.raises(UserError, match=convention):
        check(perfect(examples, lambda e, k: {}, box), examples)


@pytest.mark.parametrize(
    ("rest", "score"), [("", 1), (" 0.25", 0.25), (" 7", 1), (" 0.25 1", 0.25)]
)
def test_yolo_text_files(check, tmp_path, rest, score):
    examples = scenes("a.png", "b.v2.jpg")
    (tmp_path / "labels").mkdir()
    for e in examples:
        shares = e.boxes / [600, 400, 600, 400]
        boxes = np.hstack([(shares[:, :2] + shares[:, 2:]) / 2, shares[:, 2:] - shares[:, :2]])
        lines = [f"{k} {' '.join(map(str, box))}{rest}\r\n" for k, box in enumerate(boxes)]
        (tmp_path / "labels" / f"{e.source.stem}.txt").write_text("".join(lines))
    assert check(None, examples, path=tmp_path)[1].scores.tolist() == [score] * 2
    (tmp_path / "labels/a.txt").write_text("0 0.1 0.1 0.2 0.1 0.2 0.2")
    with pytest.raises(UserError, match=r"Line 1 of .*a\.txt must be"):
        check(None, examples, path=tmp_path)


def test_verdicts_read_back(read):
    judged = replace(PAIR, p_lacks={"vest": np.r_[0, 0.93]}, verdicts={"vest": np.r_[-1, 1]})
    rows = rows_of([judged, found([]), PAIR])
    assert "verdicts" not in rows[0]
    assert rows[1]["verdicts"] == {"vest": {"verdict": "lacks", "p_lacks": 0.93}}
    assert rows_of(read(rows[::-1])) == rows
    with pytest.raises(UserError, match="has, lacks or unsure"):
        read([{**ROW, "verdicts": {"vest": {"verdict": "maybe"}}}])
