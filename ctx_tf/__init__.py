"""An object detector that uses person context and local scene context."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf import cuda

if TYPE_CHECKING:
    from ctx_tf.inference.predictor import Predictor

cuda.load_libraries()


def load(model_dir: str | os.PathLike[str] | None = None) -> "Predictor":
    """Opens a folder that `train` wrote, or the pretrained model: `load().predict(images)`."""
    from ctx_tf.inference.predictor import Predictor, load_for_inference

    return Predictor(load_for_inference(None if model_dir is None else Path(model_dir)))
