"""Finding, decoding and verifying images. Sizes and pixels are those of the upright image."""

import glob
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ctx_tf.data.dataset import Example, ImageSource
from ctx_tf.errors import UserError

MAX_PIXELS = 160_000_000
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".avif", ".ppm"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "AVIF", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns from 89 megapixels, which some cameras exceed.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def read_image(source: ImageSource | bytes) -> NDArray[np.uint8]:
    """Decodes to upright RGB, [H, W, 3]. Alpha is dropped and 16-bit keeps its high byte."""
    with _opened(source) as image:
        turn = _UPRIGHT.get(_orientation(image))
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        image.load()
        image.info.pop("transparency", None)
        image = image.convert("RGB")
        return np.array(image if turn is None else image.transpose(turn))


def image_size(source: ImageSource | bytes, *, decode: bool = False) -> tuple[int, int]:
    """The upright (height, width). With `decode`, also makes sure that all pixels are there."""
    with _opened(source) as image:
        width, height = image.size
        turned = _orientation(image) in (5, 6, 7, 8)
        if decode:
            image.draft(None, (1, 1))
            image.load()
    return (width, height) if turned else (height, width)


def verify_images(examples: Iterable[Example]) -> None:
    """Raises one UserError that names the missing, damaged and wrongly sized images."""
    problems = defaultdict(list)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for kind, detail in filter(None, pool.map(_problem, examples)):
            problems[kind].append(detail)
    lines = []
    for kind, details in problems.items():
        lines += [f"{len(details)} image(s) {kind}:", *(f"  {detail}" for detail in details[:10])]
        if len(details) > 10:
            lines.append(f"  and {len(details) - 10} more")
    if lines:
        raise UserError("\n".join(lines))


def find_images(spec: str) -> list[Path]:
    """The images that a file, a folder (with its subfolders) or a glob stands for, sorted."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    matches = [str(path)] if path.is_dir() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    files = {file for match in map(Path, matches) for file in (match, *walk(match))}
    images = sorted(file for file in files if is_image(file) and not file.is_dir())
    if not images:
        reason = "holds no images" if matches else "matches no file or folder"
        raise UserError(f"{spec} {reason}.")
    return images


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path) -> Iterator[Path]:
    """The files under a folder in sorted order, following links and skipping hidden entries."""
    above: dict[str, frozenset[str]] = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        base, real = Path(parent), os.path.realpath(parent)
        ancestors = above.get(str(base.parent), frozenset())
        if real in ancestors:
            folders.clear()
            continue
        above[str(base)] = ancestors | {real}
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        yield from (base / name for name in sorted(names) if name[0] != ".")


@contextmanager
def _opened(source: ImageSource | bytes) -> Iterator[Image.Image]:
    """Opens an image, and turns any failure to read it into a UserError that names it."""
    name = "The image" if isinstance(source, bytes) else str(source)
    too_large = f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    try:
        content = source if isinstance(source, bytes | Path) else source.read_bytes()
        file = content if isinstance(content, Path) else io.BytesIO(content)
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            yield image
    except FileNotFoundError as error:
        raise UserError(f"{name} is missing.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UserError(too_large) from error
    except UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image ({', '.join(_FORMATS)}).") from error
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"{name} cannot be opened: {error.strerror}.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{name} is truncated or damaged ({error}).") from error


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation still to apply. As in viewers, unreadable EXIF data means upright."""
    if image.format == "TIFF":  # Pillow's TIFF reader applies it.
        return 1
    try:
        # The PNG reader's own getexif would decode the whole image.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):
        return 1


def _problem(example: Example) -> tuple[str, str] | None:
    """What is wrong with an example's image, as (kind, detail)."""
    try:
        height, width = image_size(example.source, decode=True)
    except UserError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return "not found (if they lie elsewhere, pass --images)", str(example.source)
        return "unreadable (replace or remove them)", str(error)
    if (height, width) == (example.height, example.width):
        return None
    detail = f"{example.source} is {width}x{height}, stated as {example.width}x{example.height}"
    if (width, height) == (example.height, example.width):
        return "with width and height swapped (labelled without their EXIF rotation?)", detail
    if abs(height * example.width / width - example.height) <= 1 + example.width / width:
        return "rescaled since labelling (use the originals, or rescale the labels)", detail
    return "of another size and shape than stated (cropped, or another photo?)", detail
