"""The `trackers` library's ByteTrack, made to keep the order of rows and a track's first frame."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LOST_SECONDS, _LOST_FRAMES = 2.0, 3
"""Someone who is hidden for no longer than either keeps their track."""
_WIDTHS_A_SECOND = 1.2
"""Boxes are widened by this before they are matched, so that a walker's still overlap."""


class Tracker:
    """Follows the boxes of one shot."""

    def __init__(self, fps: float, threshold: float) -> None:
        self._supervision, trackers = _libraries()
        self._threshold = threshold
        self._byte_track = trackers.ByteTrackTracker(
            lost_track_buffer=max(_LOST_FRAMES, round(_LOST_SECONDS * fps)),  # Frames, by default.
            track_activation_threshold=threshold,
            high_conf_det_threshold=threshold,
            minimum_iou_threshold=0.2,
            iou=trackers.BIoU(min(1.0, 0.1 + _WIDTHS_A_SECOND / fps)),
        )

    def update(self, boxes: NDArray[np.floating], scores: NDArray[np.floating]) -> dict[int, Any]:
        """By row, its tracklet. A new one's `tracker_id` is -1 until the next frame confirms it.

        A box of half the threshold's score keeps a track alive, but starts none.
        """
        rows = np.flatnonzero(
            (scores >= self._threshold / 2) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        )
        known = set(self._byte_track.tracks)
        tracked = self._byte_track.update(
            self._supervision.Detections(boxes[rows], confidence=scores[rows], data={"row": rows})
        )
        rows = tracked.data.get("row", rows)
        by_id = {tracklet.tracker_id: tracklet for tracklet in self._byte_track.tracks}
        pairs = zip(rows.tolist(), tracked.tracker_id, strict=True)
        tracklets = {row: by_id[id_] for row, id_ in pairs if id_ >= 0}
        free = rows[tracked.tracker_id < 0]
        for new in (tracklet for tracklet in self._byte_track.tracks if tracklet not in known):
            gaps = np.abs(boxes[free] - new.get_state_bbox()).sum(axis=1)
            tracklets[int(free[gaps.argmin()])] = new
        return tracklets


def _libraries() -> tuple[Any, Any]:
    import supervision

    try:
        import cv2  # noqa: F401
    except (
        ImportError
    ):  # Servers often lack its libGL. `trackers` imports it; ByteTrack needs none.
        sys.modules["cv2"] = ModuleType("cv2")
        try:
            return supervision, importlib.import_module("trackers")
        finally:
            del sys.modules["cv2"]
    return supervision, importlib.import_module("trackers")
