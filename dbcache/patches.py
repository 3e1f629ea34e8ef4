"""Wrapping a function of an object, a class or a module for as long as a block of code lasts."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


@dataclass
class _Patch:
    original: Function
    undo: ExitStack = field(default_factory=ExitStack)
    wraps: list[Wrap] = field(default_factory=list)


_lock = threading.Lock()
_patches: dict[tuple[int, str], _Patch] = {}  # by the owner's id, and the function's name


@contextmanager
def wrapped(owner: Any, name: str, wrap: Wrap) -> Iterator[None]:
    """Blocks in several threads may overlap, and end in any order."""
    key = id(owner), name
    with _lock:
        if key not in _patches:
            _patches[key] = patch = _Patch(getattr(owner, name))
            patch.undo.enter_context(mock.patch.object(owner, name, patch.original))
        patch = _patches[key]
        patch.wraps.append(wrap)
        _apply(owner, name, patch)
    try:
        yield
    finally:
        with _lock:
            patch.wraps.remove(wrap)
            _apply(owner, name, patch)
            if not patch.wraps:
                _patches.pop(key).undo.close()


def _apply(owner: Any, name: str, patch: _Patch) -> None:
    setattr(owner, name, functools.reduce(lambda function, wrap: wrap(function), patch.wraps, patch.original))
