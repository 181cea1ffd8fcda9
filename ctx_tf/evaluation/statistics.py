"""How much of a figure is noise. B resamples, I images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 1000

Statistic = Callable[[NDArray[np.float32]], NDArray[np.floating]]
"""Takes how often each image counts, [B, I], and gives a figure for each row, [B]."""


class Share(TypedDict):
    value: float | None
    interval: list[float] | None
    count: int
    of: int


class Counts(NamedTuple):
    """A figure that is one sum over the images divided by another. Both are [I]."""

    hits: NDArray[Any]
    of: NDArray[Any]

    def weighted(self, weights: NDArray[np.float32]) -> NDArray[np.floating]:
        """The figure as a `Statistic`."""
        return ratio(weights @ self.hits.astype(float), weights @ self.of.astype(float))


@dataclass(frozen=True)
class Difference:
    """A figure less the baseline's. All fields are None where the figure is undefined."""

    value: float | None
    interval: tuple[float, float] | None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def share(count: int, of: int) -> Share:
    """A proportion with its Wilson interval."""
    count, of = int(count), int(of)
    if not of:
        return Share(value=None, interval=None, count=0, of=0)
    interval = stats.binomtest(count, of).proportion_ci(CONFIDENCE, "wilson")
    return Share(value=count / of, interval=[float(x) for x in interval], count=count, of=of)


def ratio_with_interval(counts: Counts) -> dict[str, Any]:
    """A figure that is no proportion, such as F1, with its bootstrap interval."""
    values = counts.weighted(resample(len(counts.of)))
    found = difference(np.zeros_like(values), values)
    return {"value": found.value, "interval": found.interval and list(found.interval)}


def resample(images: int, resamples: int = RESAMPLES, seed: int = 0) -> NDArray[np.float32]:
    """[1 + B, I] how often each image counts: once each in row 0, then drawn with replacement."""
    weights = np.ones((1 + resamples, images), np.float32)
    rng = np.random.default_rng(seed)
    for row in weights[1:]:
        row[:] = np.bincount(rng.choice(images, images), minlength=images)
    return weights


def difference(baseline: NDArray[np.floating], other: NDArray[np.floating]) -> Difference:
    """The percentile interval from two figures [1 + B], both taken on the rows of `resample`.

    Resamples in which the figure is undefined (NaN) are left out.
    """
    gains = other - baseline
    drawn = gains[1:][~np.isnan(gains[1:])]
    if np.isnan(gains[0]) or not len(drawn):
        return Difference(None, None)
    low, high = np.quantile(drawn, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Difference(float(gains[0]), (float(low), float(high)))


def paired_bootstrap(
    baseline: Statistic, other: Statistic, images: int, resamples: int = RESAMPLES, seed: int = 0
) -> Difference:
    """`other` less `baseline`, with an interval from resampling the same images for both."""
    weights = resample(images, resamples, seed)
    return difference(baseline(weights), other(weights))


def paired_t_test(baseline: NDArray[np.floating], other: NDArray[np.floating]) -> float | None:
    """The two-sided p-value, or None with fewer than two pairs."""
    gains = np.subtract(other, baseline)
    if len(gains) < 2:
        return None
    if np.ptp(gains) < 1e-12:  # The t statistic would divide by zero.
        return float(abs(gains[0]) < 1e-12)
    return float(stats.ttest_rel(other, baseline).pvalue)


def ratio(top: NDArray[np.number], bottom: NDArray[np.number]) -> NDArray[np.floating]:
    """NaN where `bottom` is zero."""
    return top / np.where(bottom > 0, bottom, np.nan)


def mean_defined(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """The mean over the last axis of what is not NaN."""
    return ratio(np.nansum(values, axis=-1), np.sum(~np.isnan(values), axis=-1))


def or_none(value: float | NDArray[np.floating]) -> float | None:
    """A number for JSON, which has no NaN."""
    return None if np.isnan(value) else float(value)
