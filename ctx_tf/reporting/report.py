"""A comparison as one HTML page that needs no other file and runs no script."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps, colors
from PIL import Image, ImageDraw

from ctx_tf.data.dataset import ImageSource
from ctx_tf.data.images import read_image
from ctx_tf.errors import UserError
from ctx_tf.evaluation.outputs import percent
from ctx_tf.structures.detections import Id

logger = logging.getLogger(__name__)

CROP_SIDE = 320


def render(report: dict[str, Any], sources: Mapping[Id, ImageSource]) -> str:
    """The page for the result of `compare`. `sources` has the images by id."""
    unread = []

    def crop(item: dict[str, Any]) -> str | None:
        try:
            return _data_url(_crop(read_image(sources[item["image_id"]]), item["bbox"]))
        except UserError as error:
            unread.append(error)
            return None

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "signed": _signed, "crop": crop}
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(report, colours=_colours(report["classes"]))
    if unread:
        logger.warning("%s Pass --data to show the %d missing picture(s).", unread[0], len(unread))
    return page


def _signed(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:+.1f}".replace("-", "\N{MINUS SIGN}")


def _colours(classes: Sequence[dict[str, Any]]) -> dict[str, str]:
    """By supercategory: the ten dark colours of the palette, then the ten light ones."""
    names = dict.fromkeys(row["supercategory"] for row in classes if row["objects"])
    palette = colormaps["tab20"]
    return {name: colors.to_hex(palette(2 * k % 20 + k // 10 % 2)) for k, name in enumerate(names)}


def _crop(image: np.ndarray, bbox: Sequence[float]) -> Image.Image:
    """The object, outlined, with its surroundings."""
    corner, size, bounds = np.array(bbox[:2]), np.array(bbox[2:]), np.array(image.shape[1::-1])
    window = np.minimum(max(3 * size.max(), bounds.max() / 4), bounds)
    start = np.clip(corner + (size - window) / 2, 0, bounds - window)
    zoom = CROP_SIDE / window.max()
    width, height = np.ceil(window * zoom).astype(int).tolist()
    area = *start, *np.minimum(start + window, bounds)
    picture = Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC, area)
    outline = np.r_[corner - start, corner + size - start] * zoom
    for colour, margin, line in ("black", 5, 5), ("yellow", 4, 3):
        box = outline + margin * np.array([-1, -1, 1, 1])
        ImageDraw.Draw(picture).rectangle(box.tolist(), outline=colour, width=line)
    return picture


def _data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
