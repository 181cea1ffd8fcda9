from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scoring_cases import CATEGORIES, DOG, HELMET, PERSON, example, found, random_case

from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.results import to_rows
from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import ignoring, match, score
from ctx_tf.evaluation.threshold import operating_threshold

TWELVE = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
A, B, C = (0, 0, 20, 20), (100, 0, 120, 20), (200, 0, 220, 20)


def pycocotools_scorer(examples, detections):
    truth = COCO()
    truth.dataset = to_coco(CATEGORIES, examples)
    for id, annotation in enumerate(truth.dataset["annotations"], 1):
        annotation["id"] = id
    truth.createIndex()
    rows = to_rows([e.id for e in examples], [e.file_name for e in examples], detections)
    scorer = COCOeval(truth, truth.loadRes(rows), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer


@pytest.mark.parametrize("seed", range(8))
def test_scores_equal_pycocotools(seed):
    examples, detections = random_case(seed)
    scores, reference = (
        score(CATEGORIES, examples, detections),
        pycocotools_scorer(examples, detections),
    )
    ours = [-1 if scores[key] is None else scores[key] for key in TWELVE]
    np.testing.assert_allclose(ours, reference.stats, atol=1e-12)
    precision = reference.eval["precision"][0, :, :, :, -1]
    small = precision[:, :, 1]
    assert scores["AP50s"] == pytest.approx(small[small >= 0].mean())
    helmet = sorted(c.id for c in CATEGORIES).index(CATEGORIES[HELMET].id)
    assert scores["per_class"]["helmet"]["AP50"] == pytest.approx(precision[:, helmet, 0].mean())


def test_any_ids_give_the_same_scores():
    examples, detections = [example([(PERSON, A)], 0)], [found([(PERSON, A, 0.9)])]
    for id in (0, "a", 2**80):
        categories = [replace(CATEGORIES[PERSON], id=id)]
        renamed = [replace(examples[0], id=id, annotation_ids=(0,))]
        assert score(categories, renamed, [replace(detections[0], category_ids=[id])])[
            "AP"
        ] == pytest.approx(1)


def test_no_detections_score_zero_and_no_objects_score_none(capfd):
    scores = score(CATEGORIES, [example([(PERSON, A)])], [found([])])
    assert (scores["AP"], scores["APs"], scores["AR100"], scores["APl"]) == (0, 0, 0, None)
    assert scores["per_class"]["dog"]["AP"] is None
    assert score(CATEGORIES, [example([])], [found([(DOG, A, 0.5)])])["AP"] is None
    assert score(CATEGORIES, [], [])["AP"] is None
    assert capfd.readouterr() == ("", "")


def test_detection_limit_is_honoured(capfd):
    boxes = [
        (30 * (i % 20), 30 * (i // 20), 30 * (i % 20) + 20, 30 * (i // 20) + 20) for i in range(200)
    ]
    case = [example([(DOG, box) for box in boxes])], [found([(DOG, box, 0.5) for box in boxes])]
    assert score(CATEGORIES, *case)["AR100"] == 0.5
    assert score(CATEGORIES, *case, max_detections=300)["AP"] == pytest.approx(1)
    assert score(CATEGORIES, *case, max_detections=4)["AR4"] == pytest.approx(0.02)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UserError, match="at least 1"):
        score(CATEGORIES, *case, max_detections=0)


def test_matches_name_the_detection_and_its_object():
    examples = [example([], 5), example([(DOG, C), (PERSON, B), (DOG, A)], 2, crowd=[0])]
    rows = [(DOG, A, 0.9), (DOG, A, 0.8), (HELMET, A, 0.7), (DOG, C, 0.6)]
    matches = match(CATEGORIES, examples, [found([(DOG, A, 0.85)]), found(rows)])
    assert matches.image.tolist() == [1, 0, 1, 1, 1]
    assert matches.index.tolist() == [0, 0, 1, 2, 3]
    assert matches.found.tolist() == [[2, -1, -1, -1, 0]]
    assert matches.wrong.tolist() == [[False, True, True, True, False]]
    assert matches.objects.tolist() == [[0, 0, 0, 0], [1, 0, 0, 1]]


def test_an_ignored_object_is_neither_hit_nor_miss():
    truth = ignoring(example([(DOG, A), (DOG, B), (DOG, C)]), np.array([True, False, True]))
    assert score(CATEGORIES, [truth], [found([(DOG, A, 0.9), (DOG, B, 0.5)])])[
        "AP"
    ] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(4))
def test_operating_threshold_has_the_best_f1(seed):
    examples, detections = random_case(seed)

    def f1(threshold):
        matches = match(CATEGORIES, examples, [d.above(threshold) for d in detections])
        right = matches.right.sum()
        return 2 * right / (right + matches.wrong.sum() + matches.objects.sum())

    best = max(f1(threshold) for threshold in np.arange(-0.05, 1.1, 0.1))
    assert f1(operating_threshold(CATEGORIES, examples, detections)) == best


def test_operating_threshold_lies_in_the_gap_or_falls_back():
    examples = [example([(DOG, A)])]
    assert operating_threshold(CATEGORIES, examples, [found([(DOG, A, 0.5), (DOG, B, 0.1)])]) == 0.3
    assert operating_threshold(CATEGORIES, examples, [found([(DOG, B, 0.9)])]) == 0.9
    wrong = found([(DOG, B, score) for score in (0.25, 0.125, 0.01)])
    assert operating_threshold(CATEGORIES, examples, [wrong]) == 0.1875
    assert operating_threshold(CATEGORIES, [], []) == 0.5


def test_classes_that_share_a_name_are_scored_apart():
    twins = [replace(category, name="crane") for category in CATEGORIES[:2]]
    scores = score(twins, [example([(0, A), (1, B)])], [found([(1, B, 0.9)])])["per_class"]
    assert {name: s["AP"] for name, s in scores.items()} == {
        "crane (0)": 0,
        "crane (7)": pytest.approx(1),
    }
