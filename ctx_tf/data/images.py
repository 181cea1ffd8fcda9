"""Finding, reading and verifying images. Sizes and pixels are those of the upright image."""

import glob
import io
import os
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from ctx_tf.data import decoding
from ctx_tf.data.dataset import Example, ImageSource
from ctx_tf.errors import UserError
from ctx_tf.files import PathLike, local_path

MAX_PIXELS = 160_000_000
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".avif", ".ppm"}
    | {".pgm", ".mpo", ".heic", ".heif", ".hif"}
)

ImageFileLike = PathLike | ImageSource | bytes
ImageLike = ImageFileLike | Image.Image | NDArray[np.uint8]


def read_image(source: ImageLike, shrink: int = 1) -> NDArray[np.uint8]:
    """A new array of upright RGB, [H, W, 3], from a file, its bytes, a PIL image or an array.

    Alpha is dropped, deeper samples are scaled to 8 bits, and an animation gives its first frame.
    An array is uint8, [H, W] or [H, W, 1, 3 or 4]. A JPEG file may come up to `shrink` times
    smaller, which saves time and memory.
    """
    if isinstance(source, Image.Image):
        return _from_pillow(source)
    if isinstance(source, str | os.PathLike | bytes) or hasattr(source, "read_bytes"):
        with _opened(source) as (image, stream):
            image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
            return decoding.decode(image, stream)
    array = np.asarray(source)
    array = array[..., None] if array.ndim == 2 else array
    if array.dtype != np.uint8 or array.shape[2:] not in ((1,), (3,), (4,)) or not array.size:
        raise UserError(
            f"An image must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}."
        )
    return np.repeat(array, 3, axis=2) if array.shape[2] == 1 else array[..., :3].copy()


def image_size(source: ImageFileLike, *, decode: bool = False) -> tuple[int, int]:
    """The upright (height, width). With `decode`, also makes sure that all pixels are there."""
    with _opened(source) as (image, _):
        width, height = image.size
        turned = decoding.orientation(image) in (5, 6, 7, 8)
        if decode:
            image.draft(None, (1, 1))
            decoding.load(image)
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


def find_images(spec: PathLike, suffixes: Container[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The images that a file, a folder (with its subfolders) or a glob stands for, sorted."""
    path = local_path(spec)
    if path.is_file():
        return [path]
    matches = expand(path)
    files = _distinct(file for match in matches for file in (match, *walk(match)))
    images = {file for file in files if file.suffix.lower() in suffixes and not file.is_dir()}
    targets = {file.resolve() for file in images if not file.is_symlink()}
    if not images:
        reason = "holds no images" if matches else "matches no file or folder"
        raise UserError(f"{spec} {reason}.")
    return sorted(f for f in images if not (f.is_symlink() and _real(f) in targets))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path, is_alias: Callable[[Path], bool] | None = None) -> list[Path]:
    """The files under a folder, sorted, following links and skipping hidden entries.

    Each folder is read once, and again under each link to it for which `is_alias` holds.
    """
    files: list[Path] = []
    for parent, names in _folders(folder):
        if names is not None:
            files += (parent / name for name in names if name[0] != ".")
        elif is_alias and is_alias(parent):
            files += walk(parent)
    return sorted(files, key=lambda file: (file.parts[:-1], file.name))


def expand(pattern: Path) -> list[Path]:
    """The path itself if it exists, or else what it matches as a glob, each once."""
    return [pattern] if pattern.exists() else _distinct(_matches(pattern))


def _matches(pattern: Path) -> Iterator[Path]:
    """The standard library's `**` never ends among folders that link to each other."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))  # noqa: PTH207
        return
    place = pattern.parts.index("**")
    for top in _matches(Path(*pattern.parts[:place])):
        for folder, _ in _folders(top):
            yield from _matches(Path(glob.escape(str(folder)), *pattern.parts[place + 1 :] or "*"))


def _folders(top: Path) -> Iterator[tuple[Path, list[str] | None]]:
    """Each folder with its files' names, or None if it was seen. Those behind links come last."""
    seen, queue = set(), deque([top])
    while queue:
        folder = queue.popleft()
        if (real := _real(folder)) in seen:
            yield folder, None
            continue
        seen.add(real)
        _, children, names = next(os.walk(folder), ("", [], []))
        yield folder, names
        for child in sorted(children):
            if child[0] != "." and child != "__MACOSX":
                (queue.append if (folder / child).is_symlink() else queue.appendleft)(
                    folder / child
                )


def _distinct(paths: Iterable[Path]) -> list[Path]:
    """Sorted, with only the shortest of the paths that links between folders give a file."""
    own = sorted(set(paths), key=lambda path: (len(path.parts), path), reverse=True)
    real = {folder: _real(folder) for folder in {path.parent for path in own}}
    return sorted({real[path.parent] / path.name: path for path in own}.values())


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it bears links that form a loop.


def _from_pillow(image: Image.Image) -> NDArray[np.uint8]:
    file = os.fsdecode(getattr(image, "filename", ""))
    with _blaming(file or "The image"):
        _check_size(image, file or "The image")
        if isinstance(image, ImageFile.ImageFile) and image.tile and not image.fp:
            raise UserError(f"{file or 'The image'} was closed before it was loaded.")
        image.load()
        pixels = decoding.upright_rgb(image, decoding.orientation(image))
    if image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and pixels.max() < 64:
        # Pillow has kept little of 12-bit colour. Unless it was edited, its file has the rest.
        with suppress(UserError), _opened(file) as (saved, _):
            if decoding.load(saved).tobytes() == image.tobytes():
                return read_image(file)
    return pixels


@contextmanager
def _opened(source: Any) -> Iterator[tuple[ImageFile.ImageFile, IO[bytes]]]:
    source = local_path(source) if isinstance(source, str | os.PathLike) else source
    name = "The image" if isinstance(source, bytes) else str(source)
    with _blaming(name):
        content = source if isinstance(source, bytes | Path) else source.read_bytes()
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as stream:
            image = decoding.open_image(stream)
            _check_size(image, name)
            yield image, stream


def _check_size(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise UserError(f"{name} has no pixels.")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Turns any failure to read an image into a UserError that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{name} is missing.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UserError(f"{name} is over the limit of {limit}. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image ({', '.join(decoding.FORMATS)}).") from error
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"{name} cannot be opened: {error.strerror}.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UserError(f"{name} is truncated or damaged ({error}).") from error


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
