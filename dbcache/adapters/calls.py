"""Reading the arguments of a pipeline's call."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def check_call(pipe: Any, call: Mapping[str, Any], name: str = "this call") -> None:
    try:
        inspect.signature(pipe.__call__).bind(**call)
    except TypeError as error:
        raise ValueError(f"{type(pipe).__name__} cannot take {name}: {error}") from None


def guidance_of(method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, float]:
    """The guidance scales of a pipeline's call, by the names of their arguments, and its LoRA scale if it has one."""
    parameters = inspect.signature(method).parameters
    values = {name: each.default for name, each in parameters.items()} | dict(zip(parameters, args, strict=False))
    values |= dict(kwargs)
    scales = {name: value for name, value in values.items() if re.search("(guidance|cfg)_scale", name)}
    for name, options in values.items():
        if name.endswith("attention_kwargs") and isinstance(options, Mapping) and options.get("scale", 1) != 1:
            scales["LoRA scale"] = options["scale"]
    return {name: float(value) for name, value in scales.items() if isinstance(value, int | float)}
