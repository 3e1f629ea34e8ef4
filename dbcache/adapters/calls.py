"""Checking a pipeline call, and running it again with the same noise."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def check_call(pipe: Any, call: Mapping[str, Any], name: str = "this call") -> None:
    try:
        inspect.signature(pipe.__call__).bind(**call)
    except TypeError as error:
        raise ValueError(f"{type(pipe).__name__} cannot take {name}: {error}") from None


def replay(pipe: Callable[..., Any], call: Mapping[str, Any], seed: int = 0) -> Any:
    """Gives the same result each time and on each rank, and leaves the caller's generators and tensors as they were.

    `seed` serves calls without a generator, and pipelines that draw beside theirs.
    """
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kind, devices = (accelerator.type, range(torch.accelerator.device_count())) if accelerator else ("cuda", ())
    with torch.random.fork_rng(devices, device_type=kind):
        torch.manual_seed(seed)
        return pipe(**_fresh(dict(call)))


def _fresh(value: Any) -> Any:
    """A copy of whatever a call would use up or write to."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if type(value) in (list, tuple):
        return type(value)(map(_fresh, value))
    if type(value) is dict:
        return {name: _fresh(item) for name, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


def guidance_of(method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, float]:
    """The guidance scales of a pipeline's call, by the names of their arguments."""
    parameters = inspect.signature(method).parameters
    values = {name: each.default for name, each in parameters.items()} | dict(zip(parameters, args, strict=False))
    scales = {name: value for name, value in (values | dict(kwargs)).items() if re.search("(guidance|cfg)_scale", name)}
    return {name: float(value) for name, value in scales.items() if isinstance(value, int | float)}
