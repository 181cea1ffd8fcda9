"""A model on disk: one safetensors file that holds the weights and a JSON description."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ctx_tf.data.attachments import Roles
from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.files import write_atomically
from ctx_tf.layers.base import describe, named_weights, revive
from ctx_tf.models import catalogue  # noqa: F401
from ctx_tf.models.detector import DEFAULT_THRESHOLD, Detector

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
PRETRAINED_DIR = Path(__file__).parents[1] / "pretrained"
"""The model that ships in the package."""

Arrays = dict[str, NDArray]


@dataclass
class Model:
    """A detector with all that using it takes."""

    detector: Detector
    categories: tuple[Category, ...]
    roles: Roles | None = None
    threshold: float = DEFAULT_THRESHOLD
    """The operating score threshold."""
    run: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Training's record of how the model was made, and how far it got."""


def save_model(model: Model, model_dir: Path, left_out: Sequence[str] = ()) -> None:
    """`left_out` names parts that still have their pretrained weights, which loading fetches."""
    description = {
        "format_version": FORMAT_VERSION,
        "detector": describe(model.detector),
        "categories": [dataclasses.asdict(category) for category in model.categories],
        "roles": model.roles and dataclasses.asdict(model.roles),
        "threshold": model.threshold,
        "run": model.run,
        "left_out": list(left_out),
    }
    weights = weights_of(model.detector, set(model.detector.parts()) - set(left_out))
    write_arrays(model_dir / MODEL_FILE, arrays_of(weights), description)


def read_model(model_dir: Path) -> tuple[Arrays, dict[str, Any]]:
    """The weights and the description, without building anything."""
    if not (model_dir / MODEL_FILE).is_file():
        raise UserError(f"{model_dir} is not a model folder: it has no {MODEL_FILE}.")
    arrays, description = read_arrays(model_dir / MODEL_FILE)
    if (version := description.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{model_dir} has model format {version}, and this release of ctx_tf reads format"
            f" {FORMAT_VERSION}. If a newer release saved it, upgrade."
        )
    return arrays, description


def load_model(model_dir: Path) -> Model:
    """Builds the model from its description. No code, pickle or gin text is read."""
    arrays, description = read_model(model_dir)
    detector = revive(description["detector"])
    detector.make_weights()
    left_out = description.get("left_out", [])
    for name in left_out:
        detector.parts()[name].load_pretrained()
    assign(weights_of(detector, set(detector.parts()) - set(left_out)), arrays)
    roles: Any = description["roles"]
    roles = roles and {k: tuple(v) if isinstance(v, list) else v for k, v in roles.items()}
    return Model(
        detector,
        tuple(Category(**fields) for fields in description["categories"]),
        roles and Roles(**roles),
        description["threshold"],
        description["run"],
    )


def weights_of(detector: Detector, parts: Any = None) -> dict[str, keras.Variable]:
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


def write_arrays(path: Path, arrays: Arrays, description: dict[str, Any]) -> None:
    write_atomically(path, safetensors.numpy.save(arrays, {"ctx_tf": json.dumps(description)}))


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = json.loads((file.metadata() or {}).get("ctx_tf", "{}"))
            return {name: file.get_tensor(name) for name in file.keys()}, description  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
