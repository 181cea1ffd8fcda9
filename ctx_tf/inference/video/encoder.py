"""Drawn frames as an MP4 that browsers play: H.264 in 4:2:0, with its index first."""

from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

_LONGEST_SIDE = 1280
_TICKS = 1000
_BT709 = 1


class Encoder:
    """The first picture sets the size. Each is shown from its time on."""

    def __init__(self, path: Path, fps: float) -> None:
        import av

        self._container = av.open(f"file:{path}", "w", "mp4", {"movflags": "+faststart"})
        self._fps, self._last = max(fps, 0.1), -1
        self._stream: Any = None

    def add(self, picture: Image.Image, time: float) -> None:
        import av

        self._stream = self._stream or self._add_stream(picture.size)
        codec = self._stream.codec_context
        frame = av.VideoFrame.from_image(picture).reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", interpolation="AREA"
        )
        frame.pts = self._last = max(round(time * _TICKS), self._last + 1)
        frame.time_base = Fraction(1, _TICKS)
        self._mux(frame)

    def close(self) -> None:
        with self._container:
            if self._stream:
                self._mux(None)

    def _add_stream(self, size: tuple[int, int]) -> Any:
        rate = Fraction(self._fps).limit_denominator(10**5)
        options = {"preset": "superfast", "tune": "zerolatency"}
        stream = self._container.add_stream("libx264", rate, options)
        codec, scale = stream.codec_context, min(1, _LONGEST_SIDE / max(size))
        codec.width, codec.height = (max(2, 2 * round(side * scale / 2)) for side in size)
        codec.pix_fmt, codec.time_base = "yuv420p", Fraction(1, _TICKS)
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.gop_size = 40
        return stream

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = max(1, round(_TICKS / self._fps))  # Or the last would not be shown.
            self._container.mux(packet)
