"""One person through a clip, and their verdicts from all its frames."""

from dataclasses import dataclass, field

from ctx_tf.data.results import verdict_row
from ctx_tf.reporting.people import Row
from ctx_tf.structures.detections import Verdict

_FRAMES, _SECONDS = 3, 0.6
"""A verdict takes hold once it leads its opposite by this many frames, and this much video."""
_UNSURE_WEIGHT = 0.25
"""An unsure frame takes back this share of a frame's lead, so that stray frames never add up."""


@dataclass
class _Run:
    """Frames that agree."""

    start: float
    end: float
    p_lacks_sum: float = 0.0
    frames: int = 0
    lead: float = 0.0

    def add(self, time: float, p_lacks: float) -> None:
        self.end, self.p_lacks_sum, self.frames = time, self.p_lacks_sum + p_lacks, self.frames + 1


class ItemHistory:
    """Whether one person has one item, by a cumulative sum of the frames' verdicts.

    Attributes:
        held: The verdict that last took hold.
    """

    def __init__(self) -> None:
        self.held = Verdict.UNSURE
        self._all = _Run(0, 0)
        self._balance = 0
        self._rising: dict[Verdict, _Run] = {}
        self._lacked: list[_Run] = []

    def see(self, time: float, seconds: float, verdict: Verdict, p_lacks: float) -> bool:
        """Takes a frame that stands for `seconds` of video. Says whether a lack took hold now."""
        weight = min(1 / _FRAMES, seconds / _SECONDS)
        self._all.add(time, p_lacks)
        self._balance += (verdict == Verdict.HAS) - (verdict == Verdict.LACKS)
        for other in self._rising.keys() - {verdict}:
            self._rising[other].lead -= weight * (
                _UNSURE_WEIGHT if verdict == Verdict.UNSURE else 1
            )
            if self._rising[other].lead < 1e-6:
                del self._rising[other]
        if verdict == self.held == Verdict.LACKS:
            self._lacked[-1].add(time, p_lacks)
        if verdict in (self.held, Verdict.UNSURE):
            return False
        run = self._rising.setdefault(verdict, _Run(time, time))
        run.add(time, p_lacks)
        run.lead += weight
        if run.lead < 1 - 1e-6:
            return False
        self.held, self._rising = verdict, {}
        if verdict == Verdict.LACKS:
            self._lacked.append(run)
        return verdict == Verdict.LACKS

    def row(self) -> Row:
        """`lacks` if that ever took hold, with the mean `p_lacks` of those frames, or else all."""
        has = self.held == Verdict.HAS or self._balance >= 2
        verdict = Verdict.LACKS if self._lacked else Verdict.HAS if has else Verdict.UNSURE
        runs = self._lacked or [self._all]
        p_lacks = sum(run.p_lacks_sum for run in runs) / sum(run.frames for run in runs)
        times = [[run.start, run.end] for run in self._lacked]
        return {**verdict_row(verdict, p_lacks), "lacked_during": times}


@dataclass
class Track:
    first_time: float
    last_time: float = 0.0
    frames: int = 0
    items: dict[str, ItemHistory] = field(default_factory=dict)
