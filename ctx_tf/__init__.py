"""An object detector that uses person context and local scene context.

```python
model = ctx_tf.train("DATASET", gin_files=["gin/full.gin"], model_dir="runs/mine")
[result] = ctx_tf.load("runs/mine").predict(["photo.jpg"], required_items=["helmet"])
```
"""

import importlib
from typing import TYPE_CHECKING, Any

from ctx_tf import cuda, processor

if TYPE_CHECKING:
    from ctx_tf.api import Model, load, train
    from ctx_tf.evaluation.results import evaluate_results
    from ctx_tf.inference.linking import link
    from ctx_tf.inference.result import Result

__all__ = ["Model", "Result", "evaluate_results", "link", "load", "train"]

cuda.load_libraries()
processor.avoid_slow_onednn()


def __getattr__(name: str) -> Any:
    """TensorFlow is imported only once a model is needed."""
    if name not in __all__:
        raise AttributeError(f"module 'ctx_tf' has no attribute {name!r}")
    homes = {
        "Result": "inference.result",
        "link": "inference.linking",
        "evaluate_results": "evaluation.results",
    }
    module = homes.get(name, "api")
    return getattr(importlib.import_module(f"ctx_tf.{module}"), name)
