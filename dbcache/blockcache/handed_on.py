"""Some blocks return an object that they were given, such as a K/V cache. It is no result, and is never stored."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class ArgumentName(str):
    """Stands in an output for the argument of this name."""


def with_names(output: Any, arguments: Mapping[str, Any]) -> Any:
    if type(output) is not tuple or not any(map(_is_object, output)):
        return output
    names = {id(value): ArgumentName(name) for name, value in arguments.items() if _is_object(value)}
    return tuple(names.get(id(item), item) for item in output)


def with_objects(output: Any, arguments: Mapping[str, Any]) -> Any:
    """The reverse of `with_names`, with the objects of the present call."""
    if type(output) is not tuple:
        return output
    return tuple(arguments[item] if isinstance(item, ArgumentName) else item for item in output)


def _is_object(value: Any) -> bool:
    return value is not None and not isinstance(value, (Tensor, int, float, str, tuple, list, dict))
