from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scoring_cases import CATEGORIES, random_case

from ctx_tf.evaluation.coco import IOUS, match, score
from ctx_tf.evaluation.precision import average_precision, weighted_average_precision
from ctx_tf.evaluation.statistics import (
    Difference,
    paired_bootstrap,
    paired_t_test,
    resample,
    share,
)


def per_class(examples, detections, key):
    scores = score(CATEGORIES, examples, detections)["per_class"]
    return np.array([scores[category.name][key] for category in CATEGORIES], float)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("size", ["", "s"])
def test_ap_from_matches_is_cocos(seed, size):
    case = random_case(seed, images=30)
    ours = average_precision(match(CATEGORIES, *case, IOUS, size, 100))
    np.testing.assert_allclose(ours.mean(axis=0), per_class(*case, f"AP{size}"), atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_weight_is_the_same_as_repeating_an_image(seed):
    examples, detections = random_case(seed, images=6)
    rng = np.random.default_rng(seed)
    untied = [replace(d, scores=np.sort(rng.random(len(d)))[::-1]) for d in detections]
    weights = resample(len(examples), 5, seed)
    ours = weighted_average_precision(match(CATEGORIES, examples, untied, IOUS), weights)
    for row, counts in zip(ours, weights.astype(int), strict=True):
        drawn = np.repeat(np.arange(len(examples)), counts)
        repeated = [examples[i] for i in drawn], [untied[i] for i in drawn]
        np.testing.assert_allclose(row.mean(axis=0), per_class(*repeated, "AP"), atol=1e-6)


def test_the_bootstrap_of_a_mean_gives_the_normal_interval():
    rng = np.random.default_rng(0)
    first = rng.normal(0, 10, 400)
    second = first + rng.normal(0.5, 1, 400)
    gain = paired_bootstrap(lambda w: w @ first / 400, lambda w: w @ second / 400, 400)
    assert gain.value == pytest.approx(np.mean(second - first))
    reference = stats.ttest_rel(second, first).confidence_interval()
    np.testing.assert_allclose(gain.interval, reference, atol=0.015)
    assert gain.is_clear


def test_a_figure_does_not_differ_from_itself():
    def first_image(weights):
        return weights[:, 0]

    same = paired_bootstrap(first_image, first_image, 5)
    assert same == Difference(0, (0, 0))
    assert not same.is_clear
    assert paired_bootstrap(first_image, lambda w: w[:, 0] * np.nan, 5) == Difference(None, None)


def test_t_test():
    # Gains of 1, 2 and 3 give t = sqrt(12) on two degrees of freedom.
    assert paired_t_test([5, 0, 2], [6, 2, 5]) == pytest.approx(1 - np.sqrt(12 / 14))
    assert paired_t_test([1, 2], [1, 2]) == 1
    assert paired_t_test([1], [2]) is None


def test_shares_have_wilson_intervals():
    np.testing.assert_allclose(share(8, 10)["interval"], [0.4902, 0.9433], atol=1e-4)
    assert share(0, 0)["value"] is None
