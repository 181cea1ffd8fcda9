import json
from dataclasses import replace

import numpy as np
import pytest
from scoring_cases import example, found

from ctx_tf.data.attachments import Roles
from ctx_tf.data.dataset import Category, Dataset
from ctx_tf.data.results import to_rows
from ctx_tf.errors import UserError
from ctx_tf.evaluation.comparison import compare
from ctx_tf.evaluation.outputs import evaluate, summary, write_evaluation
from ctx_tf.evaluation.results import evaluate_results
from ctx_tf.evaluation.runs import read_runs
from ctx_tf.reporting.report import render
from ctx_tf.structures.detections import Verdict

CATEGORIES = [Category(k, name) for k, name in enumerate(["worker", "helmet", "no-helmet"])]
ROLES = Roles("worker", ("helmet",), ("helmet",))
BODIES = [(100 * n, 0, 100 * n + 60, 200) for n in range(6)]
HEADS = [(100 * n + 20, 0, 100 * n + 40, 20) for n in range(6)]
OBJECTS = [(0, body) for body in BODIES[:5]] + list(zip([1, 2, 2, 2], HEADS, strict=False))
"""One with a helmet, three without, and one whose head is not labelled."""


def judged(*verdicts, boxes=BODIES):
    people = found([(0, box, 0.9) for box in boxes[: len(verdicts)]], categories=CATEGORIES)
    codes = np.array([Verdict[word.upper()] for word in verdicts])
    return replace(people, verdicts={"helmet": codes}, p_lacks={"helmet": codes / 2})


def counts(scores):
    return {
        k: (s["count"], s["of"]) for k, s in scores.items() if isinstance(s, dict) and "of" in s
    }


def test_the_absence_class_is_the_truth():
    said = judged("lacks", "lacks", "has", "unsure", *["lacks"] * 3, boxes=[*BODIES, BODIES[1]])
    scores = evaluate(CATEGORIES, [example(OBJECTS)], [said], roles=ROLES)["lacks"]["helmet"]
    assert counts(scores) == {
        "precision": (1, 4),  # False: the wearer, nobody, and the repeat.
        "labelled_precision": (1, 3),
        "recall": (1, 3),
        "violators_told_has": (1, 3),
        "told_unsure": (1, 4),
    }
    assert scores["f1"]["value"] == pytest.approx(2 / 7)
    plain = evaluate(CATEGORIES[:2], [example(OBJECTS[:6])], [said], roles=ROLES)
    assert counts(plain["lacks"]["helmet"])["recall"] == (2, 4)


def test_results_are_scored_with_their_links_at_their_own_threshold(tmp_path):
    scene = example(OBJECTS)
    linked = found([(*row, 0.4) for row in OBJECTS], [-1] * 5 + [0, 1, 2, 3], CATEGORIES)
    path, data = tmp_path / "results.json", Dataset("d", tuple(CATEGORIES), {"val": (scene,)})
    path.write_text(json.dumps(to_rows([1], ["1.png"], [linked])))
    assert evaluate_results(path, data)["links"]["accuracy"]["model"]["count"] == 4
    metrics = evaluate_results(path, data, required_items=["Helmet"])
    assert metrics["lacks"]["helmet"]["f1"]["value"] == 1
    assert "Threshold 0.4, from these results" in summary(metrics)
    assert (
        evaluate_results(path, data, score_threshold=0.5)["links"]["owner_detected"]["count"] == 0
    )


@pytest.fixture
def write(tmp_path):
    def write(name, said, images=12, **settings):
        scored = CATEGORIES, [example(OBJECTS, i) for i in range(images)], [said] * images
        write_evaluation(tmp_path / name, *scored, evaluate(*scored, roles=ROLES) | settings)
        return tmp_path / name

    return write


def test_compare_reports_alarms_on_the_images_that_both_have(write):
    runs = (
        write("a", judged("has", "lacks", "has", "has"), 15),
        write("b", judged("has", *["lacks"] * 3)),
    )
    report = compare(read_runs(runs), resamples=50)
    cells = {row["key"]: row["scores"][1] for row in report["alarms"]}
    assert (report["images"], report["left_out"]) == (12, 3)
    assert (cells["f1"]["gain"], cells["f1"]["beyond_noise"]) == (0.5, True)
    assert cells["violators_told_has"]["interval"] == pytest.approx((-2 / 3, -2 / 3))
    assert "Lacks helmet: recall" in render(json.loads(json.dumps(report, allow_nan=False)), {})


@pytest.mark.parametrize("setting", [{"true_boxes": True}, {"max_detections": 1}])
def test_compare_refuses_a_setting_that_fakes_a_gain(write, setting):
    with pytest.raises(UserError, match=f"--{next(iter(setting))}"):
        read_runs([write("a", judged("has")), write("b", judged("has"), **setting)])
