"""The two ends of a stream of results: the images that go in, and the list that comes out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from ctx_tf.data.images import ImageLike, read_image
from ctx_tf.errors import UserError
from ctx_tf.inference.result import Result, jpeg


def detached(images: Iterable[ImageLike]) -> Iterator[Any]:
    """Each file as it is, a copy of pixels in memory, or the `UserError` of what is neither."""
    is_one = isinstance(images, str | bytes | os.PathLike | Image.Image)
    if is_one or getattr(images, "ndim", 4) != 4:
        raise UserError("predict takes a list of images. For one image, pass [image].")
    return map(_detached, images)


def _detached(image: Any) -> Any:
    """Pixels in memory are copied at once, since the caller may refill them with the next frame."""
    if isinstance(image, str | bytes | os.PathLike) or hasattr(image, "read_bytes"):
        return image
    try:
        return read_image(image)
    except UserError as error:
        return error


def collected(
    stream: Iterable[Result | UserError], images: Iterable[ImageLike], threshold: float | None
) -> list[Result]:
    """The results from `threshold` up, or from their own. Raises the first error."""
    results = []
    for place, result in enumerate(stream):
        if isinstance(result, UserError):
            raise result
        # Decoded pixels would make memory grow quickly with the number of images.
        image = images[place] if isinstance(images, Sequence) else result.image
        if not isinstance(images, Sequence) and isinstance(image, np.ndarray):
            image = jpeg(Image.fromarray(image))
        least = result.threshold if threshold is None else threshold
        results.append(replace(result.above(least), image=image))
    return results
