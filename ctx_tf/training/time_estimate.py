"""How long a run will take, from the pace of its first steps.

Costs are rough, and in units of one fresh view in a step that trains the base detector.
"""

import logging
import time
from collections.abc import Sequence

from ctx_tf.models.forward_pass import BASE_PARTS
from ctx_tf.training.stages import Schedule

logger = logging.getLogger(__name__)

_UNTIMED_STEPS, _TIMED_STEPS = 8, 16
"""The first steps trace, compile and fill the loader's queue."""
_FORWARD, _FROM_CACHE, _CACHING, _SCORING = 0.7, 0.02, 0.3, 1.5
_BASE_FROM_CACHE, _ADD_ONS_FROM_CACHE = 0.45, 0.08
_SECONDS_A_STAGE = 8
"""For tracing."""


class TimeEstimate:
    """Logs once how long the `schedules` that are still to run, and `scored` images, will take."""

    def __init__(self, schedules: Sequence[Schedule], scored: int, cached: bool) -> None:
        self._schedules, self._scored, self._cached = schedules, scored, cached
        self._marks: list[tuple[float, float]] = []

    def step_done(self, schedule: Schedule, step: int, postponed: int) -> None:
        """`postponed` views are still to be cached as the stage goes."""
        if schedule is not self._schedules[0] or len(self._marks) > _UNTIMED_STEPS + _TIMED_STEPS:
            return
        self._marks.append((time.monotonic(), self._cost_left(step, postponed)))
        if len(self._marks) > _UNTIMED_STEPS + _TIMED_STEPS:
            (start, before), (end, left) = self._marks[_UNTIMED_STEPS], self._marks[-1]
            tracing = _SECONDS_A_STAGE * (len(self._schedules) - 1)
            minutes = max(round((left * (end - start) / (before - left) + tracing) / 60), 1)
            length = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"
            logger.info("At this pace the run takes roughly %s more.", length)

    def _cost_left(self, step: int, postponed: int) -> float:
        """After `step` of the first schedule."""
        first, *later = self._schedules
        cost = (first.steps - step) * self._step_cost(first) + self._scored * _SCORING
        for schedule in later:
            cost += schedule.steps * self._step_cost(schedule)
            cost += _CACHING * self._cached_views(schedule)
        return cost + postponed * (1 - _BASE_FROM_CACHE)

    def _step_cost(self, schedule: Schedule) -> float:
        learns, is_cached = schedule.stage.learns, self._cached_views(schedule) > 0
        if {*BASE_PARTS} & {*learns}:
            cost = _BASE_FROM_CACHE if is_cached and "trunk" not in learns else 1
        elif is_cached:
            cost = _ADD_ONS_FROM_CACHE if "add_ons" in learns else _FROM_CACHE
        else:
            cost = _FORWARD
        return schedule.batch_size * cost

    def _cached_views(self, schedule: Schedule) -> int:
        stage, images = schedule.stage, schedule.images
        each = stage.augmentation.views_each(images) if stage.augmentation else 1 + stage.flip
        return self._cached * min(images * each, schedule.steps * schedule.batch_size)
