"""Generated images on which int8 is calibrated, so that converting a model needs none of its data.

Overlapping shapes of all sizes have much the same edges and contrasts as photos (Lee, Mumford and
Huang, 2001).
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

_IMAGES = 4
_LEAVES = 600


def dead_leaves(height: int, width: int) -> Iterator[NDArray[np.uint8]]:
    """The same few RGB images every time."""
    random = np.random.default_rng(0)
    for _ in range(_IMAGES):
        image = Image.new("RGB", (width, height), "grey")
        draw = ImageDraw.Draw(image)
        for reach in np.sort(3 / random.uniform(0.02, 1, _LEAVES))[::-1]:
            centre, sides = random.uniform(0, [width, height]), reach * random.uniform(0.1, 1, 2)
            colour = random.normal(random.normal(120, 70), 20, 3).clip(0, 255).astype(int)
            shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
            shape([*(centre - sides), *(centre + sides)], tuple(colour))
        draw.rectangle([0, 0, 7, 7], "black")  # Every image has the whole range of a pixel.
        draw.rectangle([width - 8, 0, width - 1, 7], "white")
        yield np.asarray(image.filter(ImageFilter.GaussianBlur(1)))
