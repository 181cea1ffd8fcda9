"""Temperature scaling that a handful of examples cannot lead far astray."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_expit, logit

_PRIOR_SPREAD = 0.3
"""The standard deviation of the factor's logarithm, before any example is seen."""
_SUREST = 1 - 1e-7


def temperature_factor(chances: NDArray[np.floating], truth: NDArray[np.bool_]) -> float:
    """The likeliest divisor of the probabilities' logits, under a prior that it is about 1."""
    margins = logit(np.clip(chances, 1 - _SUREST, _SUREST)) * np.where(truth, 1, -1)

    def cost(log_factor: float) -> float:
        return (log_factor / _PRIOR_SPREAD) ** 2 / 2 - log_expit(margins / np.exp(log_factor)).sum()

    return float(np.exp(minimize_scalar(cost, bounds=(-2, 2), method="bounded").x))
