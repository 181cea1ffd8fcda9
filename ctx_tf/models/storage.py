"""A model on disk: one safetensors file that holds the weights and a JSON description."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ctx_tf.data.attachments import Roles
from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.files import MODEL_FILE, model_file
from ctx_tf.layers.base import building, named_weights
from ctx_tf.models.detector import Detector
from ctx_tf.weights_file import Arrays, read_arrays, write_arrays

FORMAT_VERSION = 2


@dataclass
class TrainedDetector:
    """A detector with what it learned of its data."""

    detector: Detector
    categories: tuple[Category, ...]
    roles: Roles | None = None
    run: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Training's record of how the model was made, and how far it got."""


def save_model(model: TrainedDetector, model_dir: Path, left_out: Sequence[str] = ()) -> None:
    """`left_out` names parts that still have their pretrained weights, which loading fetches."""
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(model.detector)))
    _refuse_unregistered(config)
    description = {
        "format_version": FORMAT_VERSION,
        "detector": config,
        "categories": [dataclasses.asdict(category) for category in model.categories],
        "roles": model.roles and dataclasses.asdict(model.roles),
        "run": model.run,
        "left_out": list(left_out),
    }
    weights = weights_of(model.detector, set(model.detector.parts()) - set(left_out))
    write_arrays(model_dir / MODEL_FILE, arrays_of(weights), description)


def read_model(model_dir: Path) -> tuple[Arrays, dict[str, Any]]:
    """The weights and the description in today's format, without building anything."""
    arrays, description = read_arrays(model_file(model_dir))
    version = description.get("format_version")
    if version == 1:
        description["detector"]["settings"]["threshold"] = description.pop("threshold")
        description = {"left_out": [], **description, "detector": _from_1(description["detector"])}
    elif version != FORMAT_VERSION:
        raise UserError(
            f"{model_dir} has model format {version}, and this release of ctx_tf reads up to"
            f" format {FORMAT_VERSION}. If a newer release saved it, upgrade."
        )
    return arrays, description


def load_model(model_dir: Path, dtype_policy: str = "float32") -> TrainedDetector:
    """Builds the model from its description. Nothing is imported, unpickled or parsed as gin."""
    arrays, description = read_model(model_dir)
    _refuse_unregistered(description["detector"])
    with building(dtype_policy):
        detector = keras.saving.deserialize_keras_object(description["detector"])
    for name in description["left_out"]:
        detector.parts()[name].load_pretrained()
    assign(weights_of(detector, set(detector.parts()) - set(description["left_out"])), arrays)
    return TrainedDetector(detector, *classes_of(description), description["run"])


def classes_of(description: Mapping[str, Any]) -> tuple[tuple[Category, ...], Roles | None]:
    categories = tuple(Category(**fields) for fields in description["categories"])
    return categories, description["roles"] and Roles.from_json(description["roles"])


def _from_1(value: Any) -> Any:
    """Format 1 describes a part as {"class", "settings"}, and format 2 as Keras does."""
    if isinstance(value, list):
        return [_from_1(item) for item in value]
    if not isinstance(value, dict):
        return value
    name = value["class"]
    return {
        "class_name": name,
        "registered_name": f"ctx_tf>{name}",
        "config": {key: _from_1(item) for key, item in value["settings"].items()},
        "build_config": {"input_shape": None} if name == "Detector" else None,
    }


def _refuse_unregistered(config: Any) -> None:
    """Keras would look further, as among its own functions. Only imported parts may be named."""
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            _refuse_unregistered(item)
    if not isinstance(config, dict) or config.get("class_name", "__tuple__") == "__tuple__":
        return
    if not isinstance(keras.saving.get_registered_object(config.get("registered_name")), type):
        module = config.get("module")
        raise UserError(
            f"The model has a part that this release lacks: {config['class_name']!r}. If it is"
            " your own, subclass ctx_tf.models.Part and name its module, as in"
            f" --imports={module if module not in (None, '__main__') else 'my_module'}."
        )


def weights_of(
    detector: Detector, parts: Collection[str] | None = None
) -> dict[str, keras.Variable]:
    """The weights of the named parts, or of all, under "part/path"."""
    return {
        f"{name}/{path}": weight
        for name, part in detector.parts().items()
        if parts is None or name in parts
        for path, weight in named_weights(part).items()
    }


def arrays_of(weights: Mapping[str, keras.Variable]) -> Arrays:
    return {name: np.asarray(weight.numpy()) for name, weight in weights.items()}


def assign(weights: Mapping[str, keras.Variable], arrays: Arrays) -> None:
    for name, weight in weights.items():
        if name not in arrays or arrays[name].shape != tuple(weight.shape):
            raise UserError(f"The saved weights do not fit the model: {name} differs.")
        weight.assign(arrays[name])
