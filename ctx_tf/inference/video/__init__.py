"""Clips: their frames, the people tracked through them, and one verdict a track.

Its modules import without the extra `video`, which they ask for when they need it.
"""

import importlib.util

from ctx_tf.errors import UserError

DEFAULT_FPS = 4.0


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("av", "trackers"))):
        raise UserError("Video needs more packages. In ctx_tf's folder: pip install '.[video]'")
