"""Imports every part, so that gin files and saved descriptions can name its class."""

from ctx_tf.models import (
    classic_heads,
    classic_trunks,
    detr,
    local_scene,
    necks,
    neighbourhood,
    person,
    rpn,
    trunks,
)

__all__ = [
    "classic_heads",
    "classic_trunks",
    "detr",
    "local_scene",
    "necks",
    "neighbourhood",
    "person",
    "rpn",
    "trunks",
]
