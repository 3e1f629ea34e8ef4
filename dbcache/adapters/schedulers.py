"""Reading requests and steps from a diffusers scheduler."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dbcache.forecast.path import Array

_TIMESTEP_NAMES = ("timestep", "timesteps", "t", "time", "sigma")
THOUSAND = 1000  # most models take a thousand times the sigma
TIME_UNITS = (1, THOUSAND)
HIGHEST_SIGMA = 1.01  # of a flow, with room for rounding


def time_unit(highest: float) -> int:
    """1 if the highest of some times is a sigma, and 1000 if it is a timestep."""
    return THOUSAND if highest > HIGHEST_SIGMA else 1


@dataclass(frozen=True)
class Schedule:
    """What the caller and the scheduler say of a request's steps. Where the user marks them, that is their number.

    From this, `engine/loops.py` works out a `Loop`, which has a `Path` of sigmas and weights for each output.
    """

    steps: int = 0  # 0 until the scheduler or the sigmas have told
    find: Callable[[], Any] = lambda: None  # the scheduler, held weakly: an abandoned request ends when that is dropped
    begin: int = 0  # where the first step lies in the scheduler's timesteps
    boundary: float | None = None  # the timestep or the sigma below which the second expert takes over
    first_expert_steps: int | None = None  # where the caller has counted them
    guidance: Mapping[str, float] = field(default_factory=dict)  # the scales that the caller named
    guided: bool = False  # whether the caller said that there are guidance branches
    sigmas: tuple[Array, ...] = ()  # for each of the model's outputs, where the caller gave them
    others: tuple[Callable[[], Any], ...] = ()  # a pipeline's further schedulers, as for audio, held weakly

    @property
    def scheduler(self) -> Any:
        return self.find()

    @property
    def order(self) -> int:
        """2 if most steps make two calls, as Heun's do. Some multistep solvers say 2 as well, and make one."""
        if getattr(self.scheduler, "order", 1) != 2:
            return 1
        calls = len(self.scheduler.timesteps)
        return 1 if getattr(self.scheduler, "num_inference_steps", calls) == calls else 2

    def of_other_outputs(self) -> list["Schedule"]:
        """Those of the further schedulers that run as many steps."""
        counts = {find: len(listed(getattr(find(), "timesteps", None))) for find in self.others}
        return [replace(self, find=find) for find, count in counts.items() if count == len(self.scheduler.timesteps)]

    def switch(self) -> int | None:
        """The second expert's first step, if the caller's count or a boundary tells."""
        if self.first_expert_steps is not None:
            return self.first_expert_steps
        if self.boundary is None or not (self.sigmas or self.scheduler is not None):
            return None
        if self.sigmas:
            return first_step_below(self.boundary, self.sigmas[0][:-1].tolist())
        timesteps = listed(self.scheduler.timesteps)
        return max(first_step_below(self.boundary, timesteps) - self.begin, 0)


def first_step_below(boundary: float, levels: Sequence[float]) -> int:
    """Either may be a sigma, up to 1, or a timestep, which is a thousand times that."""
    if (boundary > 1) != (max(levels) > HIGHEST_SIGMA):
        boundary = boundary / 1000 if boundary > 1 else boundary * 1000
    return next((step for step, level in enumerate(levels) if level < boundary), len(levels))


def can_be_watched(scheduler: Any) -> bool:
    """Whether it is like diffusers' own: `set_timesteps` begins a request, and `step` ends a step."""
    is_plain = hasattr(scheduler, "__dict__") and hasattr(scheduler, "__weakref__")
    only_has_sigmas = hasattr(scheduler, "sigmas") and "timesteps" not in getattr(scheduler, "__dict__", ())
    return (
        is_plain
        and not only_has_sigmas
        and all(callable(getattr(type(scheduler), name, None)) for name in ("step", "set_timesteps"))
    )


def check_scheduler(scheduler: Any) -> None:
    if not (can_be_watched(scheduler) or hasattr(scheduler, "sigmas")):
        raise TypeError(
            f"scheduler= needs a diffusers scheduler or any object that has `sigmas`, not {type(scheduler).__name__}. "
            "Without one, use `with cache.request(sigmas=sigmas):`"
        )


def listed(values: Any) -> list[Any]:
    return [] if values is None else list(values.tolist() if hasattr(values, "tolist") else values)


def further_schedulers(pipe: Any) -> list[Any]:
    """Such as the `audio_scheduler`."""
    return [value for name, value in getattr(pipe, "__dict__", {}).items() if name.endswith("_scheduler")]


def read_schedule(
    scheduler: Any, begin: int | None, pipe: Any, further: Sequence[Any], told: Schedule
) -> Schedule | None:
    """None if `set_timesteps` has not been called: a fresh scheduler lists all its training timesteps."""
    timesteps = getattr(scheduler, "timesteps", None)
    trained = getattr(getattr(scheduler, "config", None), "num_train_timesteps", None)
    if timesteps is None or (len(timesteps) == trained and getattr(scheduler, "num_inference_steps", None) is None):
        return None
    if begin is None:
        begin = getattr(scheduler, "step_index", None) or getattr(scheduler, "begin_index", None) or 0
    ratio = getattr(getattr(pipe, "config", None), "boundary_ratio", None)
    boundary = ratio * trained if ratio is not None and trained else told.boundary
    steps = len(timesteps) - _lists_its_end(scheduler) - begin
    others = tuple(weakref.ref(other) for other in further if can_be_watched(other) and other is not scheduler)
    return replace(told, steps=steps, find=weakref.ref(scheduler), begin=begin, boundary=boundary, others=others)


def _lists_its_end(scheduler: Any) -> bool:
    """Whether the last timestep is where the loop arrives, as in SCM. PNDM lists one more too, but as a repeat."""
    timesteps = scheduler.timesteps
    asked = getattr(scheduler, "num_inference_steps", None)
    one_more: bool = asked == len(timesteps) - 1 and getattr(scheduler, "order", 1) == 1
    return one_more and len(set(torch.as_tensor(timesteps).tolist())) == len(timesteps)


def timestep_of(arguments: Mapping[str, Any]) -> Tensor | None:
    found = next((each for each in map(arguments.get, _TIMESTEP_NAMES) if isinstance(each, Tensor | Real)), None)
    return torch.tensor(found, device="cpu") if isinstance(found, Real) else found


def position_of(scheduler: Any, timestep: Any) -> int | None:
    """Where `timestep` lies in the schedule, if it is a view of it. That takes no wait for the device."""
    return position_in(getattr(scheduler, "timesteps", None), timestep)


def position_in(timesteps: Any, timestep: Any) -> int | None:
    if not (isinstance(timestep, Tensor) and isinstance(timesteps, Tensor) and timesteps.ndim == 1):
        return None
    if timestep.device != timesteps.device or not timesteps.stride(0) or timesteps.is_meta:
        return None
    position = (timestep.data_ptr() - timesteps.data_ptr()) // (timesteps.element_size() * timesteps.stride(0))
    return position if 0 <= position < len(timesteps) else None


def position_stepped(scheduler: Any, timestep: Any) -> int | None:
    """The position of the step that the scheduler has just taken."""
    index = getattr(scheduler, "step_index", None)
    return index - 1 if isinstance(index, int) and index > 0 else position_of(scheduler, timestep)
