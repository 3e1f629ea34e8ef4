"""The tensors within a call's arguments and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

_LATENT_NAMES = frozenset({"x", "x_t", "xt", "z", "sample", "hidden_states", "latent", "latents", "img"})


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of a model's or block's output, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: map_tensors(getattr(value, f.name), change) for f in dataclasses.fields(value) if f.init}
        return dataclasses.replace(value, **fields)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    raise TypeError(
        f"dbcache cannot cache an output of type {type(value).__name__}: models and blocks must return a tensor, "
        "or a tuple, list, dictionary or dataclass of tensors"
    )


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, collect)
    return found


def template_of(value: Any) -> Any:
    """The output's structure, shapes and dtypes, with no data."""
    return map_tensors(value, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def fill(template: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(template, lambda _: next(remaining))


def named_tensors(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in named_arguments(names, args, kwargs).items() if isinstance(value, Tensor)}


def named_arguments(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by parameter name, in the order of the signature, without those that are None."""
    given: Iterable[tuple[str, Any]] = zip(chain(names, map(str, count(len(names)))), args, strict=False)
    if kwargs:
        given = (dict.fromkeys(names) | dict(given) | dict(kwargs)).items()
    return {name: value for name, value in given if value is not None}


def latent_name(arguments: Mapping[str, Any]) -> str | None:
    """The argument that is named as a latent usually is, or else the first."""
    return next((name for name in arguments if name in _LATENT_NAMES), None) or next(iter(arguments), None)


def latent_of(arguments: Mapping[str, Any]) -> Tensor | None:
    """That argument, or else the first tensor with more axes than a timestep has. Of a list of samples, the first."""
    given = (arguments.get(latent_name(arguments) or ""), *arguments.values())
    values = (each[0] if isinstance(each, list) and each else each for each in given)
    return next((each for each in values if isinstance(each, Tensor) and each.ndim > 1), None)


def leaves_of(path: str, value: Any) -> Iterator[tuple[str, Tensor | float]]:
    """The tensors and numbers within an argument, each with where it lies."""
    if isinstance(value, Tensor | int | float):
        yield path, value
    elif isinstance(value := members_of(value), dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_of(f"{path}.{key}", item)


def version_of(tensor: Tensor) -> int | None:
    """It counts a tensor's changes in place. None for one from `inference_mode`, where torch keeps no such count."""
    return None if tensor.is_inference() else tensor._version


def members_of(value: Any) -> Any:
    """A dataclass's fields as a dictionary. Anything else is returned as it is."""
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type | dict)
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)} if is_record else value


def signature_of(value: Any) -> object:
    """What must stay the same in a call's arguments for stored results to apply: all but the numbers."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, (tuple, list)):  # whole numbers in a list are sizes, or the layers to leave out
        return [(item,) if type(item) is int else signature_of(item) for item in value]
    if isinstance(value := members_of(value), dict):
        return [(key, signature_of(item)) for key, item in value.items()]
    return value if isinstance(value, (bool, str)) else isinstance(value, (int, float)) or type(value)
