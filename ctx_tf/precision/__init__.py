"""Choosing the precision that a saved model runs in. Only converting imports TensorFlow."""

from typing import Literal, get_args

Precision = Literal["auto", "float32", "bfloat16", "int8"]
PRECISIONS = get_args(Precision)
