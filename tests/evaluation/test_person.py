import json
from dataclasses import replace

import pytest
from scoring_cases import CATEGORIES, HELMET, PERSON, VEST, example, found

from ctx_tf.data.attachments import Roles, known_roles
from ctx_tf.evaluation.links import score_links
from ctx_tf.evaluation.outputs import evaluate, summary
from ctx_tf.evaluation.person import predictor_ap

ROLES = Roles("Person", ("helmet", "vest"), ("helmet",))
TALL, SHORT, ALONE = (0, 0, 100, 300), (90, 0, 150, 60), (300, 0, 400, 300)
WORN, LOOSE = (70, 0, 98, 20), (500, 350, 520, 370)
"""WORN lies within TALL, but nearer the centre of SHORT and with a higher IoU."""
SCENE = example([(PERSON, TALL), (PERSON, SHORT), (HELMET, WORN), (HELMET, LOOSE)])
ROWS = [(PERSON, TALL, 0.9), (PERSON, SHORT, 0.8), (HELMET, WORN, 0.7), (HELMET, LOOSE, 0.6)]


def metrics(owners, rows=ROWS, scene=SCENE, roles=ROLES, **settings):
    return evaluate(CATEGORIES, [scene], [found(rows, owners)], roles=roles, **settings)


def counts(shares):
    return {name: (share["count"], share["of"]) for name, share in shares.items()}


def test_attached_ap_ignores_loose_objects():
    scores = metrics(None, ROWS[:3])
    assert scores["add_ons"]["AP50"] == pytest.approx(51 / 101)
    assert scores["attached_add_ons"]["AP50"] == pytest.approx(1)
    assert metrics(None, ROWS[3:])["attached_add_ons"]["AP50"] == 0


def test_links_beside_the_box_rules():
    links = metrics([-1, -1, 0, -1])["links"]
    assert counts(links["accuracy"]) == {
        "model": (1, 1),
        "nearest_centre": (0, 1),
        "best_iou": (0, 1),
        "most_contained": (1, 1),
        "box_distance": (1, 1),
    }
    assert counts(links["unheld"]) == {"model": (1, 1), "box_distance": (1, 1)}
    assert links["gain_over_best_rule"]["value"] == 0


@pytest.mark.parametrize("owner", [1, -1])
def test_wrong_and_missing_links_are_wrong(owner):
    links = metrics([-1, -1, owner, 0])["links"]
    assert links["accuracy"]["model"]["value"] == links["unheld"]["model"]["value"] == 0
    assert links["gain_over_best_rule"] == {"value": -1, "interval": (-1, -1)}


def test_the_truth_and_the_box_rule_keep_to_a_class_limit():
    roles = Roles("person", ("Helmet",), class_distances={"Helmet": 3})  # LOOSE is 2.3 from TALL.
    links = metrics([-1, -1, 0, 0], roles=roles)["links"]
    assert counts(links["accuracy"])["model"] == (2, 2)
    stated = score_links(
        CATEGORIES, [SCENE], [found(ROWS)], [{3: set()}], known_roles(roles, CATEGORIES), 0.5
    )
    assert counts(stated["unheld"]) == {"box_distance": (0, 1)}


def test_only_people_above_the_threshold_own():
    rows = [(PERSON, SHORT, 0.8), (HELMET, WORN, 0.45), (PERSON, TALL, 0.4)]
    scores = metrics([-1, 2, -1], rows)
    assert set(counts(scores["links"]["accuracy"]).values()) == {(0, 1)}
    assert scores["links"]["owner_detected"]["value"] == 0
    assert scores["links_above_threshold"]["accuracy"]["model"]["of"] == 0
    assert metrics([-1, 2, -1], rows, threshold=0.3)["links"]["accuracy"]["model"]["value"] == 1


def test_a_lone_person_is_no_test_of_links():
    scene = example([(PERSON, TALL), (HELMET, WORN)])
    assert metrics([-1, -1, 0, -1], scene=scene)["links"]["accuracy"]["model"]["of"] == 0


def test_partial_truth_with_several_owners():
    detections = [found(ROWS, [-1, -1, 1, 0])]
    links = score_links(CATEGORIES, [SCENE], detections, [{2: {0, 1}}], ROLES, 0.5)
    assert set(counts(links["accuracy"]).values()) == {(1, 1)}
    assert links["unheld"]["model"]["of"] == 0


def test_detections_without_links_get_only_the_box_rules():
    scores = metrics(None)
    assert "model" not in scores["links"]["accuracy"]
    assert "lacks" not in scores


def test_lacks():
    bare, missed, nobody = ALONE, (450, 0, 500, 100), (200, 0, 250, 100)
    scene = example([*((PERSON, box) for box in (TALL, SHORT, bare, missed)), (HELMET, WORN)])
    rows = [(PERSON, box, 0.9) for box in (TALL, SHORT, bare, nobody)] + [(HELMET, WORN, 0.8)]
    scores = metrics([-1, -1, -1, -1, 1], rows, scene)
    lacks = scores["lacks"]["helmet"]
    shares = {key: lacks[key] for key in ("precision", "labelled_precision", "recall")}
    assert counts(shares) == {"precision": (1, 3), "labelled_precision": (1, 2), "recall": (1, 3)}
    assert (lacks["f1"]["value"], lacks["labelled_f1"]["value"]) == pytest.approx((1 / 3, 2 / 5))
    assert "Lacks helmet: precision 33.3 (1 of 3), recall 33.3 (1 of 3)" in summary(scores)


def test_predictor_ap_forgives_rough_boxes_at_the_lower_overlap():
    rough = found([(VEST, WORN, 0.9), (HELMET, (60, 0, 110, 40), 0.5)])
    scores = predictor_ap(CATEGORIES, [SCENE], [rough], ROLES)
    assert (scores["AP10"], scores["AP50"]) == (pytest.approx(51 / 101), 0)
    assert scores["attached"]["AP10"] == 1


def test_roles_from_other_data_are_matched_by_name():
    roles = Roles("person", ("Helmet", "kite"))
    assert metrics(None, roles=roles)["roles"]["add_ons"] == ("helmet",)
    assert "links" not in metrics(None, roles=replace(roles, person="car"))


@pytest.mark.parametrize("examples", [[], [example([])], [SCENE]])
def test_nothing_to_score(examples):
    scores = evaluate(CATEGORIES, examples, [found([])] * len(examples), roles=ROLES)
    json.dumps(scores, allow_nan=False)
    assert ("AP50 0.0" if examples == [SCENE] else "AP50 -") in summary(scores)
