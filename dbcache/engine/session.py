"""A session is one caller's use of the models: a pipeline call, or a loop. It finds the requests within it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dbcache.adapters import schedulers
from dbcache.adapters.models import parameters_of
from dbcache.adapters.schedulers import Schedule
from dbcache.engine.request import Request, logger
from dbcache.hooks import Handling
from dbcache.streams import named_tensors

_NO_CLOCK = (
    "the model computes in full, because nothing tells dbcache its steps. Pass scheduler= to enable_cache, or use "
    "`with cache.request(steps=n):` and `cache.step(i)`"
)


class Session:
    def __init__(
        self,
        open_request: Callable[[Schedule], Request | None],
        scheduler: Callable[[], Any],
        pipe: Any = None,
    ) -> None:
        self.request: Request | None = None
        self.scheduler = scheduler
        self._open_request, self._pipe = open_request, pipe
        self._timesteps: Any = None  # those of the latest request; others are a new one
        self._unmarked_calls = 0
        self._stepped = False
        self._timestep: Tensor | None = None

    def begin(self, schedule: Schedule | None) -> None:
        self.end(completed=False)
        self._stepped, self._timestep = False, None
        if schedule is not None:
            self.request = self._open_request(schedule)

    def end(self, *, completed: bool) -> None:
        request, self.request = self.request, None
        if request is not None:
            request.close(completed=completed)

    def ignore_present_timesteps(self) -> None:
        self._timesteps = getattr(self.scheduler(), "timesteps", None)

    def restart(self) -> None:
        self.end(completed=False)
        self._timesteps = None

    def on_model_call(
        self, model: nn.Module, name: str | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Handling:
        scheduler = self.scheduler()
        if scheduler is not None:
            fresh = getattr(scheduler, "timesteps", None) is not self._timesteps
            if fresh or not self._stepped:
                timestep = schedulers.timestep_of(named_tensors(parameters_of(model), args, kwargs))
                if fresh:
                    begin = schedulers.position_of(scheduler, timestep)
                    self.begin(schedulers.read_schedule(scheduler, self._pipe, begin))
                    self._timesteps = scheduler.timesteps
                self._follow_timestep(timestep, name)
        elif self.request is None:
            self._unmarked_calls += 1
            if self._unmarked_calls == 3:  # more than a server's warm-up
                logger.warning(_NO_CLOCK)
        if self.request is None:
            return (yield)
        return (yield from self.request.call(model, name, args, kwargs))

    def on_scheduler_step(
        self, scheduler: Any, args: list[Any], kwargs: dict[str, Any], proceed: Handling
    ) -> Handling:
        timestep = args[1] if len(args) > 1 else kwargs.get("timestep")
        request = self.request
        output = yield from request.step(args, kwargs, proceed) if request else proceed
        position = schedulers.position_stepped(scheduler, timestep)
        self._timesteps = scheduler.timesteps
        if request is not None and position is None:
            self.move_to(request.clock.step + 1)
        elif request is not None and position is not None and self._expected(request, position):
            self.move_to(position - request.schedule.begin + 1)
        elif position is not None and position + 1 < len(scheduler.timesteps):
            self.restart()  # the loop began elsewhere than the scheduler said, or began again
        self._stepped = True
        return output

    def move_to(self, step: int) -> None:
        if self.request is not None:
            self.request.clock.move_to(step)
            if step >= self.request.clock.steps:
                self.end(completed=True)

    def _expected(self, request: Request, position: int) -> bool:
        step = position - request.schedule.begin
        return step >= request.clock.step - 1 if self._stepped else step == 0

    def _follow_timestep(self, timestep: Tensor | None, name: str | None) -> None:
        """Until the scheduler has stepped, a change of timestep is a step: some loops do their own stepping."""
        last, self._timestep = self._timestep, timestep
        if self.request is None or last is None or timestep is None or last.data_ptr() == timestep.data_ptr():
            return
        if name is not None and not self.request.clock.has_seen(name):
            return  # a new branch, which we can tell without waiting for the device
        if not torch.equal(last.max(), timestep.max().to(last)):
            self.move_to(self.request.clock.step + 1)
