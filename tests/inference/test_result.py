import io
from dataclasses import replace

import numpy as np
import pytest
from made_up_results import HAS, LACKS, ROLES, UNSURE, result, site
from PIL import Image
from scoring_cases import PERSON

from ctx_tf.errors import UserError


def test_people_have_their_confident_items_and_the_required_verdicts():
    first, second = replace(site(), file_name="a.jpg", image_id=7).people
    helmet = {"id": 2, "category": "helmet", "bbox": [110, 100, 30, 30], "score": 0.7}
    assert first == {
        **{"image_id": 7, "file_name": "a.jpg", "id": 3, "category": "Person"},
        **{"bbox": [100, 100, 60, 200], "score": 0.9, "lacks": []},
        "items": [{**helmet, "attachment_score": 0.75}],
        "verdicts": {"helmet": {"verdict": "has", "p_lacks": 0.05}},
    }
    assert (second["id"], second["items"], second["lacks"]) == (5, [], ["helmet"])


def test_with_nothing_required_all_verdicts_show_and_nobody_lacks():
    people = site(roles=replace(ROLES, required_items=())).people
    assert [[v["verdict"] for v in p["verdicts"].values()] for p in people] == [
        ["has", "lacks"],
        ["lacks", "unsure"],
    ]
    assert [p["lacks"] for p in people] == [[], []]
    assert site(roles=None).people == result([], helmet=[]).people == []


def test_external_rows_follow_their_detections():
    rows = [{"bbox": [n, 0, 1, 1], "own": n} for n in range(5)]
    kept = replace(site(), external_rows=rows).above(0.5).detection_rows(11)
    assert [(r["id"], r["own"], r["bbox"][0], r["attached_to"]) for r in kept] == [
        (11, 1, 1, 12),
        (12, 2, 2, None),
        (13, 4, 4, None),
    ]


def changed(picture, box):
    return (np.asarray(picture.crop(box)) != 90).any(axis=2).sum()


def test_only_confident_detections_of_the_asked_classes_are_drawn():
    faint, bare, helmet = (490, 90, 570, 310), (290, 90, 370, 310), (105, 105, 145, 135)
    for classes, expected in (None, [0, 1, 1]), (["HELMET"], [0, 0, 1]), ("person", [0, 1, 0]):
        picture = site().draw(classes)
        assert [changed(picture, box) > 0 for box in (faint, bare, helmet)] == expected


def test_verdicts_differ_in_grey_and_a_lack_stands_out_most():
    def grey(verdict):
        return result([(PERSON, (300, 200, 360, 400), 0.9)], helmet=[verdict]).draw().convert("L")

    sides = [np.asarray(grey(verdict))[220:380, 280:310] for verdict in (HAS, UNSURE, LACKS)]
    has, _, lacks = ((side != 90).sum() for side in sides)
    assert lacks >= 2 * has > 0
    assert [len(np.unique(side, axis=0)) > 1 for side in sides] == [False, True, False]


def test_a_file_is_read_only_to_be_drawn_and_notebooks_get_a_picture(tmp_path):
    found = site(image=tmp_path / "late.png")
    assert len(found.people) == 2
    with pytest.raises(UserError, match="missing"):
        found.draw()
    Image.new("RGB", (640, 400)).save(found.image)
    assert Image.open(io.BytesIO(found._repr_jpeg_())).size == (640, 400)


def test_a_large_jpeg_is_drawn_as_its_pixels_are(tmp_path):
    pixels = np.full((2400, 3200, 3), 90, np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    assert site(image=tmp_path / "a.jpg").draw() == site(image=pixels).draw()


@pytest.mark.parametrize("shape", [(480, 640), (480, 640, 1), (480, 640, 4)])
def test_any_image_in_memory_is_drawn_in_colour(shape):
    assert site(image=np.full(shape, 90, np.uint8)).draw() == site().draw()
