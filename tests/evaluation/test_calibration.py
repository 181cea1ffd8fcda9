import numpy as np
import pytest
from scipy.special import expit

from ctx_tf.evaluation.calibration import temperature_factor


def test_many_examples_undo_overconfidence():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, 20_000)
    truth = random.random(len(logits)) < expit(logits)
    assert temperature_factor(expit(2 * logits), truth) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("count", [0, 2])
def test_a_few_right_answers_change_little(count):
    assert 0.9 < temperature_factor(np.full(count, 0.9), np.ones(count, bool)) < 1.001
