import numpy as np
import pytest
from scoring_cases import CATEGORIES, DOG, HELMET, PERSON, example

from ctx_tf.evaluation.steps import classification_ap, proposal_recall

SMALL, LARGE = [0, 0, 10, 10], [0, 0, 200, 200]


def test_recall_counts_objects_by_size_without_crowds_or_padding():
    objects = [(PERSON, SMALL), (HELMET, SMALL), (DOG, LARGE), (DOG, LARGE)]
    examples = [example(objects, crowd=[3]), example([])]
    recall = proposal_recall(examples, [np.float32([0.7, 0.49, 1, 0, 0]), np.zeros(5)])
    assert (recall["R50m"], recall["ARm"]) == (None, None)
    expected = {"R50": 2 / 3, "AR": 0.5, "R50s": 0.5, "ARs": 0.25, "R50l": 1, "ARl": 1}
    assert {key: recall[key] for key in expected} == pytest.approx(expected)
    assert set(proposal_recall([example([])], [np.zeros(5)]).values()) == {None}


def test_classification_ap_by_hand_with_ties_and_other_class_orders():
    shown = [[PERSON, DOG], [HELMET], [PERSON], []]
    examples = [example([(label, SMALL) for label in labels]) for labels in shown]
    scores = np.array([[5, 9], [5, 8], [5, 7], [5, 6]])
    scored = CATEGORIES[HELMET], CATEGORIES[PERSON]
    ap = classification_ap(CATEGORIES, examples, scores, scored, ["helmet"])
    expected = {"Person": (1 + 2 / 3) / 2, "helmet": 1 / 4, "vest": None, "dog": None}
    assert ap["per_class"] == pytest.approx(expected)
    assert (ap["AP"], ap["AP_add_ons"]) == pytest.approx((13 / 24, 1 / 4))
    assert classification_ap(CATEGORIES, examples[3:], scores[3:], scored, [])["AP"] is None
