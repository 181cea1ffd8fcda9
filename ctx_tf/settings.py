"""What gin files may set, and the check of their values against the annotations."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import gin
import pydantic

from ctx_tf.errors import UserError

Count = Annotated[int, pydantic.Field(ge=1)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


_ANY_TYPE = pydantic.ConfigDict(arbitrary_types_allowed=True)


def is_ours(target: Any) -> bool:
    return str(target.__module__).partition(".")[0] == "ctx_tf"


def settings_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of a function, or of a class and those that its `**kwargs` reach."""
    functions = [target]
    if inspect.isclass(target):
        bases = (base for base in target.__mro__ if not base.__module__.startswith("keras."))
        functions = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    found: dict[str, inspect.Parameter] = {}
    for function in functions:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        found = {p.name: p for p in named if p.name != "self"} | found
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return found


def configurable[Target: Callable[..., Any]](target: Target) -> Target:
    """Lets gin files name a class and bind its constructor's arguments.

    The class itself is unchanged, so loading a model never depends on the gin config in force.
    One that shares its name with one of ours is `@module.Name` in gin.
    """
    module, names = target.__module__, list(settings_of(target))
    with gin.config.interactive_mode():  # A notebook's cell may run twice.
        if is_ours(target):
            # gin then registers the bare name, which outranks any other module's.
            target.__module__ = None  # type: ignore[assignment]
        try:
            gin.register(target, allowlist=names)
        finally:
            target.__module__ = module
    return target


def check_setting(key: str, target: Callable[..., Any], value: Any) -> None:
    """Raises a UserError if `value` does not fit the annotation of `scope/Target.parameter`."""
    parameter = settings_of(target).get(key.rpartition(".")[2])
    if parameter is None or parameter.annotation is parameter.empty:
        return
    try:
        adapter = pydantic.TypeAdapter(tuple[parameter.annotation], config=_ANY_TYPE)  # type: ignore[name-defined]
        adapter.validate_python((value,), strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        wrong, reason = first["input"], first["msg"].replace("Input should", "it should", 1)
        if inspect.isclass(wrong):
            raise UserError(f"{key} needs @{wrong.__name__}(), with the brackets.") from None
        is_plain = type(wrong).__module__ == "builtins"
        shown = repr(wrong) if is_plain else f"@{type(wrong).__name__}()"
        raise UserError(f"{key} cannot be {shown}: {reason}.") from None
