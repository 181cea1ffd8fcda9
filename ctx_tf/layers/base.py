"""The base of every layer and model part: its constructor's arguments are its config."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import gin
import keras

from ctx_tf.errors import UserError

_CLASSES: dict[str, type["Configured"]] = {}

SomeConfigured = TypeVar("SomeConfigured", bound="Configured")


class Configured:
    """A class that keeps each constructor argument in an attribute of the same name."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _CLASSES.setdefault(cls.__name__, cls) is cls:  # gin makes subclasses of the same name.
            keras.saving.register_keras_serializable("ctx_tf")(cls)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as JSON values."""
        return {name: describe(getattr(self, name)) for name in _setting_names(type(self))}

    def get_config(self) -> dict[str, Any]:
        layer: Any = self
        return {**self.settings(), "name": layer.name, "dtype": layer.dtype_policy.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**revive(config))


def _setting_names(cls: type[Configured]) -> list[str]:
    parameters = inspect.signature(cls.__init__).parameters
    return [name for name in parameters if name not in ("self", "kwargs")]


def configurable(cls: type[SomeConfigured]) -> type[SomeConfigured]:
    """Lets gin files name the class and bind its settings, and nothing else.

    The class itself is unchanged, so loading a model never depends on the gin config in force.
    """
    gin.register(cls, allowlist=_setting_names(cls))
    return cls


class Part(Configured, keras.layers.Layer):
    """A layer that casts its own inputs, since boxes must stay float32 under mixed precision."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name=name, autocast=False, **kwargs)

    def build(self, *shapes: Any) -> None:
        """Sublayers make their weights when they are first called."""

    def load_pretrained(self) -> None:
        """Loads the weights that training starts from, if the part has any."""


def describe(value: Any) -> Any:
    """A JSON value from which `revive` makes `value` again."""
    if isinstance(value, Configured):
        return {"class": type(value).__name__, "settings": value.settings()}
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [describe(item) for item in value]
    return value


def revive(value: Any) -> Any:
    """Builds what `describe` described. Only this package's classes can be named."""
    if isinstance(value, list):
        return [revive(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"class", "settings"}:
        return {key: revive(item) for key, item in value.items()}
    if value["class"] not in _CLASSES:
        raise UserError(f"The model has a part that this release lacks: {value['class']!r}.")
    return _CLASSES[value["class"]](**revive(value["settings"]))


def named_weights(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    """All weights, under paths of layer names that do not depend on how they came to be built."""
    held = [value for key, value in vars(layer).items() if not key.startswith("_")]
    children = [item for item in keras.tree.flatten(held) if isinstance(item, keras.layers.Layer)]
    named = {
        f"{child.name}/{path}": weight
        for child in children
        for path, weight in named_weights(child).items()
    }
    theirs = set(map(id, named.values()))
    return named | {weight.name: weight for weight in layer.weights if id(weight) not in theirs}


def output_layer(units: int, name: str, deviation: float = 0.0, bias: float = 0.0) -> keras.Layer:
    """A linear layer that stays float32 under mixed precision, and by default starts at zero."""
    return keras.layers.Dense(
        units,
        kernel_initializer=keras.initializers.RandomNormal(stddev=deviation),
        bias_initializer=keras.initializers.Constant(bias),
        dtype="float32",
        name=name,
    )
