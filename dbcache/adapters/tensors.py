"""The tensors within a call's arguments and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_LATENT_NAMES = frozenset({"x", "x_t", "xt", "z", "sample", "hidden_states", "latent", "latents", "img"})


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of a model's or block's output, with each tensor changed."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if leaf is None or isinstance(leaf, int | float | str | torch.Size):
            return leaf
        members = _members_of(leaf)
        if members is None:
            raise TypeError(
                f"dbcache cannot cache an output of type {type(leaf).__name__}: models and blocks must return a "
                "tensor, or a tuple, list, dictionary or dataclass of tensors"
            )
        return _with_members(leaf, map_tensors(members, change))

    return change(value) if isinstance(value, Tensor) else pytree.tree_map(visit, value, is_leaf=_is_leaf)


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


def leaves_of(name: str, value: Any) -> Iterator[tuple[str, Tensor | float]]:
    """The tensors and numbers within an argument, each with where it lies."""
    if isinstance(value, Tensor):
        yield name, value
        return
    for keys, leaf in pytree.tree_leaves_with_path(value, is_leaf=_is_leaf):
        path = name + pytree.keystr(keys)
        if isinstance(leaf, Tensor | int | float):
            yield path, leaf
        elif (members := _members_of(leaf)) is not None:
            yield from leaves_of(path, members)


def version_of(tensor: Tensor) -> int | None:
    """It counts a tensor's changes in place. None for one from `inference_mode`, where torch keeps no such count."""
    return None if tensor.is_inference() else tensor._version


def signature_of(value: Any) -> object:
    """What must stay the same in a call's arguments for stored results to apply: all but the numbers."""
    leaves, structure = pytree.tree_flatten(value, is_leaf=lambda each: _is_leaf(each) or _is_sizes(each))
    return structure, list(map(_leaf_signature, leaves))


def _leaf_signature(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, bool | str):
        return leaf
    if isinstance(leaf, int | float):
        return float
    if _is_sizes(leaf):
        return tuple(leaf)
    members = _members_of(leaf)
    return type(leaf) if members is None else signature_of(members)


def _is_sizes(value: Any) -> bool:
    """Whole numbers in a list are sizes, or the layers to leave out."""
    return isinstance(value, tuple | list) and all(type(each) is int for each in value)


def _is_leaf(value: Any) -> bool:
    """Other libraries teach torch's pytree their own classes, such as KV caches. It must not look into those."""
    return not (type(value) is dict or isinstance(value, tuple | list))


def _members_of(leaf: Any) -> dict[str, Any] | None:
    """Of the two kinds of container that pytree leaves closed: dataclasses, and subclasses of dict."""
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        return {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf) if field.init}
    return dict(leaf) if isinstance(leaf, dict) else None


def _with_members(container: Any, members: dict[str, Any]) -> Any:
    if dataclasses.is_dataclass(container) and not isinstance(container, type):
        return dataclasses.replace(container, **members)
    changed = copy.copy(container)
    for name, value in members.items():
        changed[name] = value
    return changed
