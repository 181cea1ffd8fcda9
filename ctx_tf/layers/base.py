"""The base of every layer and model part: its constructor's arguments are its config."""

import contextlib
import inspect
import random
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras

from ctx_tf.settings import is_ours

Label = tuple[str | None, Hashable]
"""What one input or output of a layer stands for: its class, if it has one, and its role."""


class Configured:
    """A Keras object that is saved and rebuilt from the arguments that it was made with."""

    _arguments: inspect.BoundArguments

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not _is_gin(cls):
            keras.saving.register_keras_serializable("ctx_tf" if is_ours(cls) else "Custom")(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        arguments = inspect.signature(cls.__init__).bind_partial(None, *args, **kwargs)
        arguments.apply_defaults()
        object.__setattr__(self, "_arguments", arguments)
        return self

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments by name."""
        config, parameters = dict[str, Any](), self._arguments.signature.parameters
        for name, value in list(self._arguments.arguments.items())[1:]:
            if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                config |= value
            elif parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL:
                config[name] = value
        return config

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(self.settings())

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))

    def configure(self, **settings: Any) -> None:
        """Changes settings that no weight depends on, both now and for saving."""
        self._arguments.arguments.update(settings)
        for name, value in settings.items():
            setattr(self, name, value)


def _is_gin(cls: type) -> bool:
    """gin makes a subclass of the same name, with a metaclass of its own."""
    base = cls.__bases__[0]
    return cls.__name__ == base.__name__ and type(cls) is not type(base)


class Part(Configured, keras.layers.Layer):
    """A layer of the detector. It casts its own inputs, since boxes must stay float32.

    Attributes:
        default_name: Its name in `Stage.learns`. By default the class's, in snake case.
    """

    default_name = ""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"name": self.usual_name(), **kwargs}, autocast=False)

    @classmethod
    def usual_name(cls) -> str:
        return cls.default_name or _snake_case(cls.__name__)

    def build(self, *shapes: Any) -> None:
        """Sublayers make their weights when they are first called."""

    def load_pretrained(self) -> None:
        """Loads the weights that training starts from, if the part has any."""


@contextlib.contextmanager
def building(dtype_policy: str = "float32", seed: int = 0) -> Iterator[None]:
    """Layers made within get this policy and seeded weights. The host's own settings return."""
    policy, state = keras.config.dtype_policy(), random.getstate()
    keras.config.set_dtype_policy(dtype_policy)
    random.seed(seed)  # Keras's initializers draw their seeds from it.
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(state)


def describe(value: Any) -> Any:
    """A JSON value that is the same for parts that have the same settings."""
    if isinstance(value, Configured):
        name = keras.saving.get_registered_name(type(value)).removeprefix("ctx_tf>")
        return {"class": name, "settings": describe(value.settings())}
    if isinstance(value, keras.layers.Layer):
        return type(value).__name__  # Its settings are those of the part that made it.
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [describe(item) for item in value]
    return value


def named_layers(layer: keras.layers.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """The layer and those within it, under paths of names that end in a slash."""
    yield path, layer
    children = [(child.name, _snake_case(type(child).__name__)) for child in layer._layers]
    for name, child in zip(_stable(children), layer._layers, strict=True):
        yield from named_layers(child, f"{path}{name}/")


def named_weights(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    """All weights, under paths that do not depend on what else the process has built."""
    paths = {}
    for path, child in reversed(list(named_layers(layer))):
        own = [weight for weight in child.weights if id(weight) not in paths]
        for name, weight in zip(_stable([(w.name, "variable") for w in own]), own, strict=True):
            paths[id(weight)] = path + name
    return {paths[id(weight)]: weight for weight in layer.weights}


def _stable(names: Sequence[tuple[str, str]]) -> list[str]:
    """Takes (name, the stem of Keras's automatic names), and numbers those names afresh."""
    stems = [stem if re.fullmatch(rf"{stem}_\d+", name) else name for name, stem in names]
    return [f"{s}_{n}" if (n := stems[:i].count(s)) else s for i, s in enumerate(stems)]


@dataclass(frozen=True)
class Labels:
    inputs: Sequence[Label] | None
    outputs: Sequence[Label] | None


def label(
    layer: keras.layers.Dense,
    *,
    inputs: Sequence[Label] | None = None,
    outputs: Sequence[Label] | None = None,
) -> keras.layers.Dense:
    """Says what a linear layer's rows and columns mean, so that `--init_from` matches them up."""
    earlier = getattr(layer, "labels", Labels(None, None))
    layer.labels = Labels(inputs or earlier.inputs, outputs or earlier.outputs)
    return layer


def per_class(classes: Sequence[str | None], count: int = 1) -> list[Label]:
    """The labels of `count` values for each class in turn. None stands for no class."""
    return [(name, place) for name in classes for place in range(count)]


def output_layer(
    outputs: int | Sequence[Label], name: str, deviation: float = 0.0, bias: float = 0.0
) -> keras.layers.Dense:
    """A linear layer that stays float32 under mixed precision, and by default starts at zero.

    Args:
        outputs: Their number or, where they go by class, their labels.
    """
    layer = keras.layers.Dense(
        outputs if isinstance(outputs, int) else len(outputs),
        kernel_initializer=keras.initializers.RandomNormal(stddev=deviation),
        bias_initializer=keras.initializers.Constant(bias),
        dtype="float32",
        name=name,
    )
    return layer if isinstance(outputs, int) else label(layer, outputs=outputs)


def _snake_case(name: str) -> str:
    """As Keras spells a class in automatic names."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()
