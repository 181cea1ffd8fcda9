"""How long a run will take, from the pace of its first steps.

Costs are rough, and in units of one image in a step that trains the base detector.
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
_ADD_ONS_FROM_CACHE = 0.08
_SECONDS_A_STAGE = 8
"""For tracing."""


class TimeEstimate:
    """Logs once how long the `schedules` that are still to run, and `scored` images, will take."""

    def __init__(self, schedules: Sequence[Schedule], scored: int, cached: bool) -> None:
        self._schedules, self._scored, self._cached = schedules, scored, cached
        self._ends: list[float] = []

    def step_done(self, schedule: Schedule, step: int) -> None:
        if schedule is not self._schedules[0] or len(self._ends) > _UNTIMED_STEPS + _TIMED_STEPS:
            return
        self._ends.append(time.monotonic())
        if len(self._ends) > _UNTIMED_STEPS + _TIMED_STEPS:
            pace = (self._ends[-1] - self._ends[_UNTIMED_STEPS]) / _TIMED_STEPS
            minutes = max(round(self.seconds_left(step, pace) / 60), 1)
            length = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"
            logger.info("At this pace the run takes roughly %s more.", length)

    def seconds_left(self, step: int, seconds_a_step: float) -> float:
        """After `step` of the first schedule."""
        first, *later = self._schedules
        cost = (first.steps - step) * self._step_cost(first) + self._scored * _SCORING
        for schedule in later:
            cost += schedule.steps * self._step_cost(schedule)
            cost += _CACHING * self._cached_views(schedule)
        return cost * seconds_a_step / self._step_cost(first) + _SECONDS_A_STAGE * len(later)

    def _step_cost(self, schedule: Schedule) -> float:
        if {*BASE_PARTS} & {*schedule.stage.learns}:
            return schedule.batch_size
        cached = _ADD_ONS_FROM_CACHE if "add_ons" in schedule.stage.learns else _FROM_CACHE
        return schedule.batch_size * (cached if self._cached_views(schedule) else _FORWARD)

    def _cached_views(self, schedule: Schedule) -> int:
        stage = schedule.stage
        copies = (stage.augmentation.copies or 0) if stage.augmentation else 1 + stage.flip
        return self._cached * min(schedule.images * copies, schedule.steps * schedule.batch_size)
