"""Limits on the number of boxes that follow the training data."""

import logging
import math
from collections.abc import Sequence

import gin

from ctx_tf.config import is_bound
from ctx_tf.data.dataset import Example
from ctx_tf.models import CloseLook, Rpn, Selection
from ctx_tf.settings import settings_of

logger = logging.getLogger(__name__)

_FOR_EACH_FURTHER_OBJECT = {
    (Selection, "max_detections"): 1.25,
    (CloseLook, "max_people"): 1.25,
    (Rpn, "count"): 2,
    (Rpn, "candidates"): 3,
}
_STEP = 50


def raise_limits(examples: Sequence[Example]) -> None:
    """Where an image has more objects than may be detected, binds the limits that gin does not."""
    most = max(int((~example.crowd).sum()) for example in examples)
    beyond = most - settings_of(Selection)["max_detections"].default
    if beyond <= 0:
        return
    for (part, name), factor in _FOR_EACH_FURTHER_OBJECT.items():
        limit = settings_of(part)[name].default + math.ceil(beyond * factor / _STEP) * _STEP
        if not is_bound(part.__name__, name):
            gin.bind_parameter(f"{part.__name__}.{name}", limit)
            logger.info(
                "An image has %d objects, so %s.%s is %d.", most, part.__name__, name, limit
            )
