"""Links for another detector's results, which need no model."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import ctx_tf
from ctx_tf.cli.main import main
from ctx_tf.data.attachments import Roles
from ctx_tf.data.item_names import usual_items
from ctx_tf.data.results import to_xywh
from ctx_tf.errors import UserError
from ctx_tf.inference.external.roles import external_roles
from ctx_tf.structures.detections import Verdict

IMAGE = np.zeros((400, 900, 3), np.uint8)
SITE = [
    ("Hardhat", [120, 88, 160, 125], 0.3),
    ("worker", [100, 100, 180, 340], 0.6),
    ("worker", [150, 60, 260, 380], 0.123456789),
    ("NO-Hardhat", [185, 60, 225, 105], 0.7),
    ("worker", [500, 100, 580, 340], 0.9),
    ("Safety Vest", [505, 145, 575, 230], 0.8),
    ("Hardhat", [800, 350, 840, 385], 0.9),
    ("cone", [520, 280, 560, 340], 0.9),
]
OWNERS = [1, -1, -1, 2, -1, 4, -1, -1]


def record(rows):
    return {key: [row[n] for row in rows] for n, key in enumerate(["names", "boxes", "scores"])}


def link(rows, **options):
    return ctx_tf.link([IMAGE], [record(rows)], **options)[0]


def test_rows_stay_and_worn_items_get_owners_and_verdicts():
    found = link(SITE, required_items=["hardhat", "safety_vest"])
    assert list(zip(found.names, found.boxes.tolist(), found.scores, strict=True)) == SITE
    assert found.attached_to.tolist() == OWNERS
    assert ((found.attachment_scores > 0.5) == (found.attached_to >= 0)).all()
    hats = [person["verdicts"]["Hardhat"]["verdict"] for person in found.people]
    assert hats == ["has", "lacks", "unsure"]
    lacks = [person["lacks"] for person in found.people]
    assert lacks == [["Safety Vest"], ["Hardhat", "Safety Vest"], []]


def test_links_depend_on_neither_scale_nor_side():
    mirrored = [
        (n, [9 * (900 - c), 9 * b, 9 * (900 - a), 9 * d], s / 2) for n, (a, b, c, d), s in SITE
    ]
    np.testing.assert_allclose(
        link(mirrored).attachment_scores, link(SITE).attachment_scores, atol=1e-3
    )


def test_a_doubtful_repeat_owns_nothing_and_a_threshold_drops_rows():
    rows = [("cup", [130, 200, 150, 225], 0.9), ("person", [98, 99, 178, 335], 0.02)]
    assert link(rows).attached_to.tolist() == [1, -1]
    assert link([*rows, ("person", SITE[1][1], 0.95)]).attached_to.tolist() == [2, -1, -1]
    assert link(rows, score_threshold=0.5).attached_to.tolist() == [-1]


def test_any_class_can_own():
    cars = [("car", [0, 100, 400, 300], 0.9), ("car", [380, 120, 700, 280], 0.9)]
    plates = [("plate", [x, 255, x + 40, 275], 0.5) for x in (5, 600, 850)]
    found = link([*cars, *plates, ("car", [0, 0, 50, 30], 1)], owner="Car", required_items="plate")
    assert found.attached_to.tolist() == [-1, -1, 0, 1, -1, -1]
    assert [car["lacks"] for car in found.people] == [[], [], ["plate"]]


def test_empty_images_and_lone_classes():
    found = ctx_tf.link([IMAGE] * 3, [record(rows) for rows in ([], SITE[:1], SITE[1:2])])
    assert [own.attached_to.tolist() for own in found] == [[], [-1], [-1]]
    assert found[2].people[0]["verdicts"]["Hardhat"]["verdict"] == "lacks"
    assert link([]).people == link(SITE[-1:]).people == []


def test_a_detectors_list_of_classes_counts_though_a_frame_has_none_of_them():
    boxes = SimpleNamespace(xyxy=np.array([SITE[1][1]]), conf=np.r_[0.9], cls=np.r_[2.0])
    results = SimpleNamespace(boxes=boxes, names={0: "helmet", 1: "no-helmet", 2: "person"})
    [found] = ctx_tf.link([IMAGE], [results], required_items=["helmet"])
    assert found.verdicts["helmet"].tolist() == [Verdict.UNSURE]


def test_the_command_loads_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ctx_tf, "load", None)
    Image.fromarray(IMAGE).save("site.png")
    rows = [
        {"file_name": "site.png", "category": name, "bbox": to_xywh(box)[0].tolist(), "score": s}
        for name, box, s in SITE
    ]
    Path("results.json").write_text(json.dumps(rows))
    flags = "--results=results.json", "--items=cone,hardhat", "--required_items=cone"
    assert main(["predict", "--images=site.png", "--output_dir=out", *flags]) == 0
    found = json.loads(Path("out/detections.json").read_text())
    assert [{key: row[key] for key in rows[0]} for row in found] == rows
    assert [row["attached_to"] for row in found] == [2, None, None, 3, None, None, None, 5]
    people = json.loads(Path("out/people.json").read_text())
    assert [person["lacks"] for person in people] == [["cone"], ["cone"], []]
    assert Path("out/site.png.drawn.jpg").exists()
    with pytest.raises(UserError, match=r"gone\.png"):
        ctx_tf.link(["gone.png"], [record(SITE)])


def test_a_files_order_stays_though_it_mixes_its_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.png", "b.png":
        Image.fromarray(IMAGE).save(name)
    rows = [
        {"file_name": file, "category": name, "bbox": to_xywh(box)[0].tolist(), "score": score}
        for name, box, score in SITE[:2]
        for file in ("b.png", "a.png")
    ]
    Path("results.json").write_text(json.dumps(rows))
    assert main(["predict", "--images=.", "--results=results.json", "--output_dir=out"]) == 0
    found = json.loads(Path("out/detections.json").read_text())
    assert [{key: row[key] for key in rows[0]} for row in found] == rows
    assert [row["attached_to"] for row in found] == [found[2]["id"], found[3]["id"], None, None]
    assert len({row["id"] for row in found}) == 4


def test_items_are_known_by_their_last_words():
    items = ["Hard Hat", "safety_vests", "NO-Mask", "frisbee", "Gloves"]
    assert usual_items(["cat", "harvest", "hat stand", "dog", *items]) == items


def test_a_models_roles_fill_in():
    own = Roles("miner", ("lamp", "dark"), ("lamp",), absence_classes={"lamp": "dark"})
    known = ["miner", "lamp", "dark"]
    assert external_roles([*known, "rock"], known, own) == own
    assert external_roles(known[:2], known, own).absence_classes == {}
    assert external_roles(["person", "cup"], known, own) == Roles("person", ("cup",))


def test_a_required_item_must_be_one_that_the_detector_could_find():
    for classes in ["person", "cup"], ["person", "Hardhat", "NO-Hardhat"]:
        with pytest.raises(UserError, match="no class helmet, so everyone would lack it"):
            external_roles(classes, [], None, required_items=["helmet"])
    for classes, items in (["person"], ["helmet"]), (["person", "no-helmet"], None):
        assert external_roles(classes, [], None, None, items, ["helmet"]).required_items
    with pytest.raises(UserError, match="both the owner and an item"):
        external_roles(["person"], [], None, items=["Person"])
