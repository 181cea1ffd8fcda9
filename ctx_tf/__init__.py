"""An object detector that uses person context and local scene context."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctx_tf.serving.predictor import Predictor


def load(model_dir: str | os.PathLike[str]) -> "Predictor":
    """Opens a model folder that `train` wrote: `ctx_tf.load(folder).predict(images)`."""
    from ctx_tf.serving.predictor import Predictor, load_for_inference

    return Predictor(load_for_inference(Path(model_dir)))
