"""Running a request again from the same noise, without seeding or rewinding any generator."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, overrides
from torch.utils import _pytree as pytree

T = TypeVar("T")

_NEW_TENSOR = (torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli, torch.multinomial)
_IN_PLACE = (Tensor.normal_, Tensor.uniform_, Tensor.random_, Tensor.bernoulli_, Tensor.exponential_)
# Before torch 2.10 these take no generator, so each stands for its equal in place.
_LIKE: dict[Any, Callable[..., Tensor]] = {
    torch.randn_like: Tensor.normal_,
    torch.rand_like: Tensor.uniform_,
    torch.randint_like: Tensor.random_,
}
_DRAWS = frozenset({*_NEW_TENSOR, *_IN_PLACE, *_LIKE, Tensor.bernoulli, Tensor.multinomial})


class Replay:
    """The first run draws its noise as it would anyway. Later runs are given copies of that, and draw nothing.

    It acts on the calling thread alone. With a `seed`, a private generator takes the place of the global one.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed
        self._drawn: dict[tuple[str, int], tuple[Tensor, torch.device]] = {}  # by the kind of draw and its number
        self._generators: dict[torch.device, torch.Generator] = {}
        self._has_run = False

    def run(self, generate: Callable[[], T]) -> T:
        with _Draws(self):
            result = generate()
        self._has_run = True
        return result

    def draw(self, key: tuple[str, int], function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        if key in self._drawn:
            values, device = self._drawn[key]
            target = args[0] if function in _IN_PLACE else kwargs.get("out")
            return values.to(device, copy=True) if target is None else target.resize_(values.shape).copy_(values)
        is_private = self._has_run or (self._seed is not None and kwargs.get("generator") is None)
        result: Tensor = self._draw_privately(function, args, kwargs) if is_private else function(*args, **kwargs)
        if not result.is_meta:
            self._drawn[key] = result.detach().to("cpu", copy=True), result.device
        return result

    def _draw_privately(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        devices = [kwargs.get("device"), *(each.device for each in args if isinstance(each, Tensor))]
        device = torch.empty(0, device=next((each for each in devices if each is not None), None)).device
        if device.type == "meta":
            return function(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed or 0)
        options = {name: value for name, value in kwargs.items() if name != "generator"}
        if function in _LIKE:
            like, *bounds = args
            bounds += [options.pop(name) for name in ("low", "high") if name in options]
            return _LIKE[function](torch.empty_like(like, **options), *bounds, generator=self._generators[device])
        return function(*args, **options, generator=self._generators[device])


class _Draws(overrides.TorchFunctionMode):
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._counts = Counter[str]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or function not in _DRAWS:
            return function(*args, **kwargs)
        kind = repr([function.__name__, *map(_describe, args), *map(_describe, kwargs.values())])
        self._counts[kind] += 1
        return self._replay.draw((kind, self._counts[kind]), function, args, kwargs)


def outside_replay() -> AbstractContextManager[Any]:
    """For a call of the model. Under any mode, torch would recompile it, and would leave out its fused kernels."""
    modes: Any = overrides
    return modes._pop_mode_temporarily() if isinstance(modes._get_current_function_mode(), _Draws) else nullcontext()


def copy_arguments(value: Any) -> Any:
    """A copy of whatever a request would use up or write to."""
    # Other libraries teach pytree their own classes. Those are passed on as they are.
    return pytree.tree_map(_copied, value, is_leaf=lambda each: type(each) not in (list, tuple, dict))


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, torch.Generator):
        return torch.Generator(leaf.device).set_state(leaf.get_state())
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _describe(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    return None if isinstance(argument, torch.Generator) else argument
