"""Reading requests and steps from a diffusers scheduler."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

_TIMESTEP_NAMES = ("timestep", "timesteps", "t", "time", "sigma")
TIME_UNITS = (1, 1000)  # some models take the timestep over 1000


@dataclass(frozen=True)
class Schedule:
    """The steps that a request runs. Where the user marks the steps, only their number is known."""

    steps: int
    find: Callable[[], Any] = lambda: None  # the scheduler, held weakly: an abandoned request ends when that is dropped
    begin: int = 0  # where the first step lies in the scheduler's timesteps
    boundary: float | None = None  # the timestep below which the second expert takes over
    guidance: Mapping[str, float] = field(default_factory=dict)  # the scales that the caller named
    guided: bool = False  # whether the caller said that there are guidance branches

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

    def is_before(self, step: int, timestep: Tensor, first: Tensor) -> bool:
        """Whether a call's timestep is still above that of `step`, as a midpoint's is. `first` is that of step 0."""
        levels = [*torch.as_tensor(self.scheduler.timesteps)[self.begin :].tolist(), 0]
        units = [unit for unit in TIME_UNITS if abs(unit * float(first.max()) - levels[0]) <= 0.01 * levels[0]]
        rounding = levels[step] * torch.finfo(timestep.dtype).eps if timestep.is_floating_point() else 1
        least = levels[step] + (levels[step - 1] - levels[step]) / 8 + rounding
        return bool(units) and units[0] * float(timestep.max()) > least

    def position_elsewhere(self, first: Tensor, second: Tensor) -> int | None:
        """That of a loop's `second` timestep, if it and the `first` are neighbours in a later part of the schedule."""
        levels, given = torch.as_tensor(self.scheduler.timesteps).tolist(), (float(first.max()), float(second.max()))
        for unit in TIME_UNITS:
            errors = [[abs(unit * timestep - level) / (level or 1) for level in levels] for timestep in given]
            one, other = (each.index(min(each)) for each in errors)
            if other == one + 1 and max(map(min, errors)) < 0.005 and errors[0][self.begin] > 0.01:
                return other
        return None

    def switch(self) -> int | None:
        """The second expert's first step, if the pipeline tells."""
        if self.boundary is None:
            return None
        timesteps = self.scheduler.timesteps[self.begin :].tolist()
        return next((step for step, timestep in enumerate(timesteps) if timestep < self.boundary), self.steps)


def check_scheduler(scheduler: Any) -> None:
    if not (hasattr(scheduler, "step") and hasattr(scheduler, "set_timesteps")):
        raise TypeError(
            f"scheduler= needs a diffusers scheduler, not {type(scheduler).__name__}. Without one, mark the steps: "
            "`with cache.request(steps=n):` and `cache.step(i)`"
        )


def read_schedule(scheduler: Any, begin: int | None, pipe: Any, told: Schedule) -> Schedule | None:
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
    return replace(told, steps=steps, find=weakref.ref(scheduler), begin=begin, boundary=boundary)


def _lists_its_end(scheduler: Any) -> bool:
    """Whether the last timestep is where the loop arrives, as in SCM. PNDM lists one more too, but as a repeat."""
    timesteps, asked = scheduler.timesteps, getattr(scheduler, "num_inference_steps", None)
    one_more: bool = asked == len(timesteps) - 1 and getattr(scheduler, "order", 1) == 1
    return one_more and len(set(torch.as_tensor(timesteps).tolist())) == len(timesteps)


def timestep_of(arguments: Mapping[str, Any]) -> Tensor | None:
    found = next((each for each in map(arguments.get, _TIMESTEP_NAMES) if isinstance(each, Tensor | Real)), None)
    return torch.tensor(found, device="cpu") if isinstance(found, Real) else found


def position_of(scheduler: Any, timestep: Any) -> int | None:
    """Where `timestep` lies in the schedule, if it is a view of it. That takes no wait for the device."""
    timesteps = getattr(scheduler, "timesteps", None)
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
