import pytest
from scoring_cases import CATEGORIES, DOG, HELMET, VEST, example, found

from ctx_tf.evaluation.coco import match
from ctx_tf.evaluation.diagnosis import diagnose

A, B, C, D = ((x, 0, x + 20, 20) for x in (0, 100, 200, 300))
BESIDE_B, NOWHERE = (110, 0, 130, 20), (0, 100, 20, 120)
SCENE = example([(HELMET, A), (HELMET, B), (VEST, C), (DOG, D)])
ONE_MISS_FIRST = 2 / 3
"""The AP of one false positive followed by both helmets."""


def helmet_diagnosis(*boxes, scene=SCENE):
    """The counts, and the gains in the helmets' AP, which is a third of the mean."""
    detections = [found([(HELMET, box, 1 - rank / 10) for rank, box in enumerate(boxes)])]
    result = diagnose(CATEGORIES, [scene], detections, match(CATEGORIES, [scene], detections))
    gains = {kind: 3 * gain for kind, gain in result["gains"].items() if gain}
    return {kind: n for kind, n in result["false_positives"].items() if n}, gains


@pytest.mark.parametrize(
    ("box", "kind", "remedies"),
    [
        (BESIDE_B, "mislocalised", ["mislocalisation_removed", "mislocalisation_corrected"]),
        (C, "similar", ["similar_removed"]),
        (D, "background", ["background_removed"]),
        (NOWHERE, "background", ["background_removed"]),
    ],
)
def test_each_error_is_charged_to_its_kind(box, kind, remedies):
    counts, gains = helmet_diagnosis(box, A, B)
    assert counts == {kind: 1}
    assert gains == pytest.approx(dict.fromkeys(remedies, 1 - ONE_MISS_FIRST))


def test_a_duplicate_is_mislocalised():
    counts, gains = helmet_diagnosis(A, A, B)
    assert counts == {"mislocalised": 1}
    assert list(gains.values()) == pytest.approx([50 / 101 / 3] * 2)


def test_only_correcting_recovers_a_missed_object_and_only_once():
    counts, gains = helmet_diagnosis(A, BESIDE_B, BESIDE_B)
    assert counts == {"mislocalised": 2}
    assert gains == pytest.approx({"mislocalisation_corrected": 50 / 101})


def test_no_errors():
    assert helmet_diagnosis(A, B) == helmet_diagnosis() == ({}, {})
    assert diagnose(CATEGORIES, [], [], match(CATEGORIES, [], []))["AP50"] is None
