"""A model's results over a clip, with people followed from frame to frame."""

import collections
import math
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.attachments import Roles
from ctx_tf.errors import UserError
from ctx_tf.files import PathLike, local_path
from ctx_tf.inference.result import Result, Stream
from ctx_tf.inference.video import DEFAULT_FPS, require_extra
from ctx_tf.inference.video.frames import Clip, Frames, Sample
from ctx_tf.inference.video.tracker import Tracker
from ctx_tf.inference.video.tracks import ItemHistory, Track
from ctx_tf.reporting.people import Row, shown_items, with_lacks
from ctx_tf.structures.detections import Verdict

NO_TRACK = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameResult(Result):
    """A frame's detections that reach the threshold.

    `p_lacks` is the frame's own. `verdicts` are the tracks' so far, so one bad frame changes none.
    """

    frame: int
    """Its place among all the clip's frames, from 0."""
    time: float
    """Seconds since the first frame."""
    track_ids: NDArray[np.int32]
    """[D] from 1, and -1 for other objects and for people who are seen in this frame alone."""
    alarms: tuple[int, ...] = ()
    """The tracks whose lack of a required item took hold in this frame."""

    def people_rows(self, first_id: int) -> list[Row]:
        rows = super().people_rows(first_id)
        return [row | self._stamp(row["id"] - first_id) for row in rows]

    def detection_rows(self, first_id: int) -> list[Row]:
        return [row | self._stamp(d) for d, row in enumerate(super().detection_rows(first_id))]

    def select(self, indices: NDArray[Any]) -> Self:
        return replace(super().select(indices), track_ids=self.track_ids[indices])

    def _stamp(self, d: int) -> Row:
        track_id = None if self.track_ids[d] == NO_TRACK else int(self.track_ids[d])
        return {"frame": self.frame, "time": self.time, "track_id": track_id}

    def _tags(self) -> Mapping[int, str]:
        return {d: f"#{id_}" for d, id_ in enumerate(self.track_ids) if id_ != NO_TRACK}


class Tracking(Iterator[FrameResult]):
    """Yields a result for each frame that is looked at. Damage is raised after the last of them.

    Args:
        source: A clip's path, or any iterable of images.
        fps: How many of a clip's frames are looked at in each second, or the images' own rate.

    Attributes:
        duration: The clip's length in seconds, if its file states it.
    """

    def __init__(
        self, stream: Stream, source: PathLike | Iterable[Any], fps: float = DEFAULT_FPS
    ) -> None:
        require_extra()
        if not (isinstance(fps, Real) and 0 < fps < math.inf):
            raise UserError(f"fps is a number of frames a second, such as 4, and not {fps!r}.")
        self._source: Clip | Frames
        if isinstance(source, str | os.PathLike):
            self._source = Clip(local_path(source), fps)
        elif isinstance(source, bytes) or getattr(source, "ndim", 4) != 4:
            raise UserError("Pass a clip's path, or an iterable of frames.")
        else:
            self._source = Frames(source, fps)
        self.fps: float = self._source.fps
        self.duration: float | None = self._source.duration
        self._roles: Roles | None = None
        self._tracks: dict[int, Track] = {}
        self._ids: dict[tuple[int, int], int] = {}
        self._results: Iterator[FrameResult] = self._run(stream)

    def __next__(self) -> FrameResult:
        return next(self._results)

    @property
    def people(self) -> list[Row]:
        """A row of people.json for each track, from the frames so far."""
        return [
            {
                "track_id": track_id,
                "first_time": track.first_time,
                "last_time": track.last_time,
                "frames": track.frames,
                **with_lacks({item: seen.row() for item, seen in track.items.items()}, self._roles),
            }
            for track_id, track in self._tracks.items()
            if self._roles
        ]

    def _run(self, stream: Stream) -> Iterator[FrameResult]:
        """A frame is given out one step late, when it is known which new tracks go on."""
        tracker, shot, waiting, before = None, 0, None, None
        for sample, result in _paired(stream, self._source):
            if isinstance(result, UserError):
                yield from [self._finish(*waiting)] if waiting else ()
                raise result
            if tracker is None or sample.after_cut:
                tracker, shot = Tracker(self.fps, result.threshold), shot + 1
            self._roles = roles = result.roles
            people = np.flatnonzero([bool(roles and n == roles.person) for n in result.names])
            tracked = tracker.update(result.boxes[people], result.scores[people])
            tracklets = {
                people[row]: tracklet
                for row, tracklet in sorted(tracked.items())
                if result.scores[people[row]] >= result.threshold
            }
            if waiting:
                yield self._finish(*waiting, set(tracklets.values()))
            seconds = 1 / self.fps if before is None else sample.time - before
            waiting, before = (sample, seconds, result, shot, tracklets), sample.time
        if waiting:
            yield self._finish(*waiting)
        if self._source.damage:
            raise UserError(self._source.damage)

    def _finish(
        self,
        sample: Sample,
        seconds: float,
        result: Result,
        shot: int,
        tracklets: dict[int, Any],
        seen_next: Container[Any] = (),
    ) -> FrameResult:
        ids, alarms = np.full(len(result), NO_TRACK, np.int32), {}
        # Until a track has a verdict, a frame is believed that someone has an item, but no more.
        steady = {
            item: np.where(own == Verdict.LACKS, Verdict.UNSURE, own).astype(np.int32)
            for item, own in result.verdicts.items()
        }
        for d, tracklet in tracklets.items():
            if (key := (shot, tracklet.tracker_id)) not in self._ids and tracklet not in seen_next:
                continue
            ids[d] = id_ = self._ids.setdefault(key, len(self._ids) + 1)
            track = self._tracks.setdefault(id_, Track(sample.time))
            track.last_time, track.frames = sample.time, track.frames + 1
            for item in shown_items(result, result.roles):
                if (verdict := Verdict(result.verdicts[item][d])) == Verdict.NONE:
                    continue
                history = track.items.setdefault(item, ItemHistory())
                lacks = history.see(sample.time, seconds, verdict, float(result.p_lacks[item][d]))
                if lacks and result.roles and result.roles.required_items:
                    alarms[id_] = True
                if history.held != Verdict.UNSURE:
                    steady[item][d] = history.held
        return FrameResult(
            **vars(replace(result, verdicts=steady, image=sample.pixels)),
            frame=sample.frame,
            time=sample.time,
            track_ids=ids,
            alarms=tuple(alarms),
        ).above(result.threshold)


def _paired(stream: Stream, source: Iterable[Sample]) -> Iterator[tuple[Any, Result | UserError]]:
    """Each sample with its result. The stream reads ahead, so a bad frame's error must wait."""
    samples, errors = collections.deque[Sample](), []

    def pixels() -> Iterator[NDArray[np.uint8]]:
        try:
            for sample in source:
                samples.append(sample)
                yield sample.pixels
        except UserError as error:
            errors.append((None, error))

    for result in stream(pixels()):
        yield samples.popleft(), result
    yield from errors
