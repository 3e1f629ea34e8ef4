"""Where a host's loop calls its model, if that is not `model(...)` with a latent and a timestep."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dbcache.adapters.tensors import named_arguments
from dbcache.patches import wrapped

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    """During a request that has one, only the calls that go through it are calls of the model.

    Attributes:
        owner: The model, or any other object or module that has the methods. None stands for `model(...)`.
        methods: The names of those that give one prediction. One that another has called is a part of that call.
        view: Turns a call's arguments into what the cache should see of it, by name: first the latent of each output
            in that output's layout, then the `timestep` and the conditioning. It gives None for a call that is no
            denoising step, such as one for text.
    """

    owner: Any = None
    methods: tuple[str, ...] = ()
    view: Callable[[Arguments], Arguments | None] = dict

    def __post_init__(self) -> None:
        if (self.owner is None) == bool(self.methods):
            raise ValueError("an Entry needs both an owner and its methods, or neither")

    @contextmanager
    def intercepted(self, on_call: Callable[[Arguments, Callable[[], Any]], Any]) -> Iterator[None]:
        """Within the block, each call of the methods goes to `on_call`, with a function that runs it."""
        with ExitStack() as stack:
            for name in self.methods:
                stack.enter_context(wrapped(self.owner, name, functools.partial(_routed, on_call=on_call)))
            yield


def _routed(method: Callable[..., Any], on_call: Callable[[Arguments, Callable[[], Any]], Any]) -> Callable[..., Any]:
    parameters = inspect.signature(method).parameters.values()
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return on_call(named_arguments(names, args, kwargs), functools.partial(method, *args, **kwargs))

    return wrapper
