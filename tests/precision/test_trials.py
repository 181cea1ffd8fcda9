import numpy as np
import pytest
import scoring_cases as cases

from ctx_tf import processor
from ctx_tf.evaluation.coco import match
from ctx_tf.precision.trials import agreement, ap50_by_objects, is_small
from ctx_tf.structures.detections import Detections


def found(*rows):
    """From (name, left edge, score)."""
    names, scores = [row[0] for row in rows], np.array([row[2] for row in rows])
    boxes = np.reshape([(x, 0.0, x + 10, 10) for _, x, _ in rows], (-1, 4))
    return Detections(boxes, scores, names, names, np.full(len(rows), -1), 0 * scores)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (found(("hat", 1, 0.8)), 1),
        (found(("hat", 1, 0.4)), (0.8 * 0.4 + 0.4**2) / (0.8**2 + 0.4**2)),
        (found(("hat", 0, 0.8), ("hat", 50, 0.8)), 2 / 3),
        (found(("vest", 0, 0.8)), 0),
        (found(("hat", 5, 0.8)), 0),
        (found(), 0),
    ],
)
def test_agreement_needs_the_same_class_place_and_score(other, expected):
    assert agreement([(found(("hat", 0, 0.8)), other)]) == pytest.approx(expected)


def test_a_rare_class_counts_by_its_objects():
    people = [(cases.PERSON, [20 * n, 0, 20 * n + 10, 10]) for n in range(9)]
    examples = [
        cases.example(people),
        cases.example([(cases.DOG, [0, 0, 9, 9])]),
        cases.example([]),
    ]
    detections = [cases.found([(*row, 0.9) for row in people]), cases.found([]), cases.found([])]
    statistic = ap50_by_objects(match(cases.CATEGORIES, examples, detections))
    weights = np.float32([[1, 1, 1], [1, 3, 0], [0, 0, 3]])
    np.testing.assert_allclose(statistic(weights), [9 / 10, 9 / 12, np.nan])


def test_finding_nothing_is_no_evidence():
    assert agreement([(found(), found())]) == agreement([]) == 0


@pytest.mark.parametrize(
    ("loss", "interval", "expected"),
    [
        (-0.05, (-0.1, 0), True),
        (0.004, (0.003, 0.005), True),
        (0.01, (0.006, 0.014), False),
        (0.01, (-0.01, 0.03), True),
        (0.1, (-0.01, 0.3), False),
        (None, None, False),
    ],
)
def test_a_loss_is_small_or_else_modest_and_within_chance(loss, interval, expected):
    assert is_small(loss, interval) is expected


def test_a_containers_quota_limits_the_cores(tmp_path):
    quota, every = tmp_path / "cpu.max", processor.cores(tmp_path / "none")
    for text, expected in ("max 100000", every), ("50000 100000", 1), ("99900000 100000", every):
        quota.write_text(text)
        assert processor.cores(quota) == expected
