"""The frames of a clip that are looked at, with their times and the cuts between them."""

import collections
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import GifImagePlugin, Image

from ctx_tf.data.images import read_image
from ctx_tf.errors import UserError

VIDEO_SUFFIXES = frozenset((
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".mpg", ".mpeg", ".ts",
    ".mts", ".m2ts", ".3gp", ".ogv", ".mxf", ".dav", ".mjpeg", ".mjpg", ".h264", ".264", ".h265",
    ".265", ".hevc",
))  # fmt: skip
_THUMBNAIL = (32, 18)
_JUMP, _SURE_JUMP = 20, 50
"""Mean differences between thumbnails, in levels of 255."""
_FADED, _MEMORY = 0.15, 0.97
"""A fade leaves this share of the recent contrast, which is forgotten at this rate a frame."""
_MISSING_SECONDS = 1.0


class Sample(NamedTuple):
    pixels: NDArray[np.uint8]
    frame: int
    """Its place among all the clip's frames, from 0."""
    time: float
    """Seconds since the first frame."""
    after_cut: bool


def is_clip(path: Path) -> bool:
    """By its suffix. A GIF is one if it is animated."""
    if path.suffix.lower() == ".gif":
        # What is wrong with a broken one is said when it is read as an image.
        broken = suppress(
            OSError, SyntaxError, ValueError, IndexError, Image.DecompressionBombError
        )
        with broken, GifImagePlugin.GifImageFile(path) as image:
            return image.is_animated
    return path.suffix.lower() in VIDEO_SUFFIXES


class Frames:
    """Any images, taken as frames `1 / fps` apart. All are looked at.

    Attributes:
        fps: How many samples a second there are.
        duration: In seconds, if it is known.
        damage: Once all are read, what was wrong with them.
    """

    duration: float | None = None
    damage: str | None = None

    def __init__(self, images: Iterable[Any], fps: float) -> None:
        self._images, self.fps = images, fps

    def __iter__(self) -> Iterator[Sample]:
        cuts = _Cuts()
        for place, image in enumerate(self._images):
            pixels = read_image(image)
            step = math.ceil(min(pixels.shape[:2]) / 256)
            small = Image.fromarray(pixels[::step, ::step]).resize(_THUMBNAIL, Image.Resampling.BOX)
            cuts.see(np.asarray(small))
            yield Sample(pixels, place, place / self.fps, cuts.since_last_asked())


class Clip:
    """A file's first frame in each `1 / fps` seconds, as a player shows it. Otherwise `Frames`."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._asked_fps = path, fps
        self.damage: str | None = None
        with self._open() as container:
            stream = container.streams.best("video")
            if stream is None or stream.disposition & stream.disposition.attached_pic:
                raise UserError(f"{path} has no video in it.")
            self._period = 1 / float(stream.guessed_rate or 25)
            self.fps = min(fps, 1 / self._period)
            self.duration = container.duration and container.duration / 1e6

    def __iter__(self) -> Iterator[Sample]:
        from av.video.reformatter import VideoReformatter

        to_thumbnail, to_pixels = VideoReformatter(), VideoReformatter()
        cuts, due, time, stamp, place = _Cuts(), 0, 0.0, None, -1
        with self._open() as container:
            stream = container.streams.best("video")
            stretch = stream.sample_aspect_ratio or 1
            for place, frame in enumerate(self._decode(container, stream)):
                # A raw stream has no times, and those of joined recordings can step back.
                step = 0 if None in (stamp, frame.time) else frame.time - stamp
                time += step if step > 0 else self._period * bool(place)
                stamp = frame.time
                small = to_thumbnail.reformat(frame, *_THUMBNAIL, "rgb24", interpolation="AREA")
                cuts.see(small.to_ndarray())
                if (ticks := time * self._asked_fps + 1e-3) >= due:
                    due = math.floor(ticks) + 1
                    wide = to_pixels.reformat(frame, round(frame.width * stretch), format="rgb24")
                    upright: Any = np.rot90(wide.to_ndarray(), round(frame.rotation / 90))
                    yield Sample(upright.copy(), place, round(time, 3), cuts.since_last_asked())
        if place < 0:
            raise UserError(f"{self._path} has no frame that can be decoded.")

    def _open(self) -> Any:
        import av

        try:
            return av.open(f"file:{self._path}")
        except OSError as error:
            raise UserError(f"{self._path} cannot be opened: {error.strerror}.") from error
        except av.FFmpegError as error:
            raise UserError(
                f"{self._path} is not a video, or its recording was never finished."
            ) from error

    def _decode(self, container: Any, stream: Any) -> Iterator[Any]:
        """All frames that can be had. Damage in the middle does not hide those after it."""
        import av

        damaged = f"{self._path} is damaged. The frames that could be decoded were used."
        stream.codec_context.thread_type, end = "AUTO", 0.0
        try:
            for packet in container.demux():  # The sound may run on after the pictures.
                if (start := packet.pts or packet.dts) is not None:
                    end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
                try:
                    yield from packet.decode() if packet.stream is stream else ()
                except av.FFmpegError:
                    self.damage = damaged
        except av.FFmpegError:
            self.damage = damaged
        if self.duration and 0 < end < self.duration - _MISSING_SECONDS:
            self.damage = f"{self._path} breaks off at {end:.1f} of {self.duration:.1f} seconds."


class _Cuts:
    """A cut is a change far above that of the frames before it, or the depth of a fade."""

    def __init__(self) -> None:
        self._changes = collections.deque[float](maxlen=3)
        self._last: Any = None
        self._last_asked: Any = None
        self._jumped, self._contrast = False, 0.0

    def see(self, thumbnail: NDArray[Any]) -> None:
        now = thumbnail.astype(np.float32)
        contrast = float(now.std(axis=(0, 1)).max())
        self._contrast = max(contrast, _MEMORY * self._contrast)
        if self._last is not None:
            change = float(np.abs(now - self._last).mean())
            limit = min(max(self._changes, default=math.inf) + _JUMP, _SURE_JUMP)
            self._jumped |= change > limit or contrast < _FADED * self._contrast
            self._contrast = contrast if change > limit else self._contrast
            self._changes.append(change)
        self._last = now

    def since_last_asked(self) -> bool:
        """A flash after which the scene is as it was is no cut."""
        cut = self._jumped and np.abs(self._last - self._last_asked).mean() > _JUMP / 2
        self._jumped, self._last_asked = False, self._last
        return bool(cut)
