import json
import logging
from dataclasses import asdict, replace

import numpy as np
import pytest
from pycocotools import mask as rle_api
from scipy.ndimage import distance_transform_edt
from scoring_cases import CATEGORIES, DOG, HELMET, PERSON, VEST, example

from ctx_tf.data.attachments import PAPER_ADD_ONS, Roles, attach, choose_roles, with_required_items
from ctx_tf.data.dataset import Category
from ctx_tf.data.nearest import box_distances, nearest_within_reach
from ctx_tf.errors import UserError

ROLES = Roles("Person", ("helmet", "vest"))
PAPER = replace(ROLES, max_distance=None)
LEFT, RIGHT = (PERSON, (0, 0, 50, 200)), (PERSON, (300, 0, 350, 200))


def owners(*args, roles=ROLES, **kwargs):
    return attach(example(*args, **kwargs), CATEGORIES, roles).owners.tolist()


def polygon(x1, y1, x2, y2):
    return [[x1, y1, x2, y1, x2, y2, x1, y2]]


def blobs(rng):
    y, x = np.mgrid[:60, :80]
    centre = rng.uniform(10, 50, 2)
    discs = [(*(centre + rng.normal(0, 5, 2)).clip(0, 59), rng.uniform(2, 10)) for _ in range(3)]
    return np.any([np.hypot(x - a, y - b) < r for a, b, r in discs], axis=0)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("limit", [None, 0.2])
def test_masks_follow_equation_1(seed, limit):
    rng = np.random.default_rng(seed)
    masks = [blobs(rng) for _ in range(7)]
    rles = [rle_api.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
    boxes = [(x, y, x + w, y + h) for x, y, w, h in rle_api.toBbox(rles)]
    objects = list(zip([PERSON] * 4 + [HELMET] * 3, boxes, strict=True))
    roles = replace(ROLES, max_distance=limit)
    ours = owners(objects, masks=rles, size=(60, 80), roles=roles)
    fields = [distance_transform_edt(~mask) for mask in masks[:4]]
    reach = (limit or np.inf) * np.sqrt(rle_api.toBbox(rles[:4])[:, 2:].prod(1)) + np.sqrt(2)
    for item in range(4, 7):
        near = {
            p: f[masks[item]].max()
            for p, f in enumerate(fields)
            if f[masks[item]].min() <= reach[p]
        }
        assert near.get(ours[item]) == min(near.values(), default=None)
        assert (ours[item] == -1) == (not near)


def test_masks_outrank_boxes_in_every_encoding():
    objects = [(PERSON, (0, 0, 100, 100)), (PERSON, (60, 0, 200, 100)), (VEST, (70, 40, 80, 50))]
    thin, wide = polygon(0, 0, 10, 100), polygon(60, 0, 200, 100)
    runs = {"size": [400, 600], "counts": [70 * 400 + 40, 10, 600 * 400 - 70 * 400 - 50]}
    packed = rle_api.frPyObjects(runs, 400, 600)
    assert owners(objects)[2] == 0
    for vest in polygon(70, 40, 80, 50), runs, {**packed, "counts": packed["counts"].decode()}:
        assert owners(objects, masks=[thin, wide, vest])[2] == 1
    for useless in None, [[70, 40, 80, 50]], {**runs, "size": [4, 6]}:
        assert owners(objects, masks=[thin, wide, useless])[2] == 0


def test_a_person_without_a_mask_can_own():
    objects = [LEFT, RIGHT, (VEST, (310, 50, 340, 90))]
    masks = [polygon(*LEFT[1]), None, polygon(310, 50, 340, 90)]
    assert owners(objects, masks=masks)[2] == owners(objects, masks=masks, roles=PAPER)[2] == 1


def test_box_distance_is_that_of_the_farthest_corner():
    items = np.array([[1.0, 1, 2, 2], [8, 8, 13, 14], [-5, 0, 11, 1]])
    assert box_distances(items, np.array([[0.0, 0, 10, 10]])).tolist() == [[0], [5], [5]]


@pytest.mark.parametrize("masked", [False, True])
def test_the_limit_is_on_the_gap_not_the_length(masked):
    objects = [LEFT, (VEST, (55, 50, 290, 55)), (VEST, (100, 50, 110, 55)), (DOG, (0, 0, 9, 9))]
    masks = [polygon(*box) for _, box in objects] if masked else None
    assert owners(objects, masks=masks) == [-1, 0, -1, -1]
    assert owners(objects, masks=masks, roles=PAPER) == [-1, 0, 0, -1]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("roles", [ROLES, PAPER])
def test_a_class_may_have_a_limit_of_its_own(masked, roles):
    near, middling, far = ((x, 50, x + 10, 60) for x in (55, 120, 160))  # LEFT's size is 100.
    objects = [LEFT, *((kind, box) for kind in (HELMET, VEST) for box in (near, middling, far))]
    masks = [polygon(*box) for _, box in objects] if masked else None
    found = owners(objects, masks=masks, roles=replace(roles, class_distances={"helmet": 1.0}))
    assert found[1:4] == [0, 0, -1]
    assert found[4:] == ([0, 0, 0] if roles is PAPER else [0, -1, -1])


def test_without_a_limit_even_an_empty_box_is_in_reach():
    items, people = np.array([[50.0, 50, 60, 60]]), np.zeros((1, 4))
    assert nearest_within_reach(np.zeros((1, 1)), items, people, np.inf).tolist() == [0]


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({}, [1, 0.15]),
        ({"max_distance": 0}, [1, 0]),
        ({"max_distance": 2}, [2, 2]),
        ({"max_distance": None}, [np.inf, np.inf]),
        ({"class_distances": {}}, [0.15, 0.15]),
        ({"class_distances": {"TIE": 0}}, [0.15, 0]),
    ],
)
def test_a_ball_is_played_from_further_off(settings, limits):
    categories = [Category(k, name) for k, name in enumerate(["person", "Sports_Ball", "tie"])]
    roles = choose_roles(categories, [], **settings)
    assert [roles.limit(name) for name in roles.add_ons] == limits


def test_crowds_and_empty_images():
    objects = [LEFT, RIGHT, (VEST, (10, 50, 40, 90))]
    assert owners(objects, crowd=[0], roles=PAPER) == [-1, -1, 1]
    assert owners(objects, crowd=[2]) == [-1, -1, -1]
    assert owners(objects[2:], roles=PAPER) == [-1]
    assert owners([]) == []


def test_stated_links_win():
    objects = [LEFT, RIGHT, *[(VEST, (10, 50, 40, 90))] * 3]
    assert owners(objects, owners=[-1, -1, 1, -1, 2]) == [-1, -1, 1, -1, -1]


def test_add_ons_are_chosen_from_the_data(caplog):
    caplog.set_level(logging.INFO)
    scene = example(
        [LEFT, (HELMET, (10, 0, 40, 20)), (VEST, (400, 0, 420, 20)), (DOG, (0, 0, 400, 400))]
    )
    assert choose_roles(CATEGORIES, [scene]) == Roles("Person", ("helmet",))
    assert "helmet" in caplog.text
    assert choose_roles(CATEGORIES, [scene], "DOG").add_ons == ("Person", "helmet", "vest")
    stated = replace(scene, owners=np.array([-1, -1, 0, -1], np.int32))
    assert choose_roles(CATEGORIES, [stated]).add_ons == ("vest",)


def test_coco_gets_the_papers_add_ons():
    names = ["person", "frisbee", *(name.replace(" ", "-") for name in PAPER_ADD_ONS)]
    categories = [Category(k, name) for k, name in enumerate(names)]
    scene = example([LEFT, (1, (10, 0, 40, 20))])
    assert choose_roles(categories, [scene]).add_ons == tuple(names[2:])


def test_names_match_regardless_of_case():
    roles = choose_roles(CATEGORIES, [], "PERSON", ["Vest"], "HELMET", None)
    assert roles == Roles("Person", ("vest", "helmet"), ("helmet",), None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"person": "worker"}, 'person class "worker" .* Person, helmet'),
        ({"add_ons": ["hat"]}, 'add-on "hat"'),
        ({"required_items": ["hat"]}, 'required item "hat"'),
        ({"add_ons": ["person"]}, "cannot be both"),
        ({}, "Found no class"),
        ({"add_ons": ["vest"], "max_distance": -1}, "at least 0"),
        ({"add_ons": ["vest"], "class_distances": {"hat": 1}}, 'add-on "hat"'),
        ({"add_ons": ["vest"], "class_distances": {"helmet": 1}}, "the add-ons are: vest"),
        ({"add_ons": ["vest"], "class_distances": {"vest": -1}}, "from 0 up"),
        ({"add_ons": ["vest"], "class_distances": {"vest": None}}, "from 0 up"),
        ({"add_ons": ["vest"], "class_distances": ["vest"]}, "must be like"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        choose_roles(CATEGORIES, [], **settings)


def test_absence_classes_are_paired_by_name_unless_given():
    names = "person", "Helmet", "NO-Helmet", "head", "parking", "no parking"
    categories = [Category(k, name) for k, name in enumerate(names)]
    roles = choose_roles(categories, (), add_ons=["helmet"])
    assert roles.absence_classes == {"Helmet": "NO-Helmet"}
    assert roles.add_ons == ("Helmet", "NO-Helmet")
    assert Roles.from_json(json.loads(json.dumps(asdict(roles)))) == roles
    assert Roles.from_json({"person": "a", "add_ons": ["b"]}) == Roles("a", ("b",))
    for asked, add_ons in ({}, ("Helmet",)), ({"helmet": "Head"}, ("Helmet", "head")):
        assert (
            choose_roles(categories, (), add_ons=["helmet"], absence_classes=asked).add_ons
            == add_ons
        )
    assert with_required_items(roles, categories, ["helmet"]).required_items == ("Helmet",)
    with pytest.raises(UserError, match="does not link head"):
        with_required_items(roles, categories, ["head"])
