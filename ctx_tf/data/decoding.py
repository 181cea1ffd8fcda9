"""Opens image files and makes upright 8-bit RGB of them, leaving Pillow's settings alone."""

import struct
import sys
import threading
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "AVIF", "PPM", "HEIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FILTERING = threading.Lock()
"""Threads share one list of warning filters."""
_STRIP_PIXELS = 1 << 22
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def open_image(stream: IO[bytes]) -> ImageFile.ImageFile:
    """As `Image.open`, whose size limit and list of formats belong to the host program."""
    Image.init()
    stream.seek(0)
    prefix = stream.read(16)
    known = (Image.OPEN[name] for name in FORMATS[:-1] if name in Image.OPEN)
    readers: list[Any] = [reader for reader, takes in known if takes and takes(prefix) is True]
    if prefix[4:8] == b"ftyp":
        from pi_heif import HeifImageFile

        readers.append(HeifImageFile)
    if prefix[:2] in (b"II", b"MM"):
        readers.append(_FloatTiff)
    for reader in readers:
        stream.seek(0)
        with (
            suppress(SyntaxError, IndexError, TypeError, struct.error),
            _FILTERING,
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            return reader(stream)
    raise UnidentifiedImageError


def orientation(image: Image.Image) -> int:
    """The EXIF orientation still to apply. As in viewers, unreadable EXIF data means upright."""
    if image.format == "TIFF":  # Pillow's TIFF reader applies it.
        return 1
    try:
        # The PNG reader's own getexif would decode the whole image.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except SyntaxError, ValueError, TypeError:
        return 1


def load(image: Image.Image) -> Image.Image:
    """Decodes an image that `open_image` gave."""
    if tags := getattr(image, "tag_v2", None):  # TIFF's own allocation warns from 89 megapixels.
        size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, size, None).im
    image.load()
    return image


def decode(image: ImageFile.ImageFile, stream: IO[bytes]) -> NDArray[np.uint8]:
    """The pixels of an image that `open_image` gave for `stream`."""
    turn, low_tiles = orientation(image), _low_byte_tiles(image)
    pixels = upright_rgb(load(image), turn)
    if not low_tiles or pixels.max() >= 64:
        return pixels
    low = open_image(stream)
    low.tile = low_tiles
    return _eight_bit(pixels.astype(np.uint16) << 8 | upright_rgb(load(low), turn))


def upright_rgb(image: Image.Image, turn: int) -> NDArray[np.uint8]:
    """[H, W, 3] from a loaded image. Goes strip by strip, so as to make one full-size copy only."""
    if image.mode[0] in "IF":
        image = Image.fromarray(_eight_bit(np.asarray(image)))
    width, height = image.size
    is_turned = turn in (5, 6, 7, 8)
    pixels = np.empty((width, height, 3) if is_turned else (height, width, 3), np.uint8)
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        strip = image.crop((0, top, width, bottom))
        strip.info.pop("transparency", None)
        strip = strip if strip.mode == "RGB" else strip.convert("RGB")
        span = slice(height - bottom, height - top) if turn in (3, 4, 6, 7) else slice(top, bottom)
        place = pixels[:, span] if is_turned else pixels[span]
        place[:] = np.asarray(strip.transpose(_UPRIGHT[turn]) if turn in _UPRIGHT else strip)
    return pixels


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Pillow keeps the high bytes of 16-bit colour. These tiles make it decode the low ones."""
    tiles = []
    for tile in image.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if str(layout)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16"):
            layout = f"{str(layout)[:-1]}{_OTHER_BYTE[str(layout)[-1]]}"
            tiles.append(tile._replace(args=(layout, *rest) if rest else layout))
    return tiles


def _eight_bit(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Scales deeper samples by the range that they use, which their type does not tell."""
    finite = np.isfinite(samples) if samples.dtype.kind == "f" else True
    low, high = (float(end(samples, where=finite, initial=0)) for end in (np.min, np.max))
    is_signed = low < -0.1 * high
    if samples.dtype.kind != "f" and not is_signed:
        bits = max(8, (int(high).bit_length() + 1) // 2 * 2)
        if bits < 16 and not (samples % 257).any():  # A dark picture, widened from 8 bits.
            bits = 16
        return (samples.clip(0, None) >> bits - 8).astype(np.uint8)
    # Filters overshoot white a little. Values in no usual range, such as radiance, are stretched.
    usual = (white for white in (1, 255, 4095, 65535) if white / 8 < high < white * 1.25)
    black, white = (low, high) if is_signed else (0, next(usual, high or 1))
    scaled = np.nan_to_num((samples.astype(np.float32) - black) * (255 / (white - black)))
    return scaled.clip(0, 255).round().astype(np.uint8)


class _FloatTiff(ImageFile.ImageFile):
    """The TIFFs that Pillow lacks: colour in floats, and floats of 16 or 64 bits."""

    def _open(self) -> None:
        import tifffile

        assert self.fp
        self._page = page = tifffile.TiffFile(self.fp).pages.first
        if page.sampleformat != 3 or page.imagedepth > 1 or page.samplesperpixel > 4:
            raise SyntaxError
        self._size, self._mode = (page.imagewidth, page.imagelength), "RGB"
        self.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        self._is_decoded = False

    def load(self) -> Any:
        if not self._is_decoded:
            planes = self._page.asarray(squeeze=False)[:, 0]
            samples = np.concatenate(planes, axis=2)
            colours = samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]
            self.im = Image.fromarray(_eight_bit(colours)).convert("RGB").im
            self._is_decoded = True
        return Image.Image.load(self)
