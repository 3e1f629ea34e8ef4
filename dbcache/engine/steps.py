"""The three kinds of session, by what tells them their steps: marks, a count of calls, or a scheduler."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters import schedulers
from dbcache.adapters.schedulers import Schedule
from dbcache.engine.installation import Installation
from dbcache.engine.request import ModelCall, Request
from dbcache.engine.session import Session
from dbcache.hooks import Method
from dbcache.stats import logger
from dbcache.stepcache.corrector import Corrector

_NOT_CALLED = (
    "a whole loop ran, but dbcache saw no call of the model. Call the enabled object itself: after torch.compile, "
    "enable what it returned, and write model(...) rather than model.forward(...). If the steps run in different "
    "threads, wrap the loop in `with cache.request(...)`, and run them in its context"
)


class MarkedSession(Session):
    """The user marks each step with `cache.step(i)`."""

    def mark(self, index: int) -> None:
        if request := self.request:
            step, steps = request.clock.step, request.schedule.steps
            if not step <= operator.index(index) < steps:
                raise ValueError(f"step is {index}, but must be from {step} to {steps - 1}")
            if index != step:  # marking a step again must not restart its branches
                self.move_to(int(index))

    def close(self, *, failed: bool = False) -> None:
        if self.request and not (failed or self._model_was_called):
            logger.warning(_NOT_CALLED)
        super().close(failed=failed)


class CountedSession(Session):
    """Nothing but the calls is seen: a fixed number make a step, and a fixed number of steps make a request."""

    def __init__(self, installation: Installation, steps: int, calls_per_step: int) -> None:
        super().__init__(installation)
        self._steps, self._calls_per_step = steps, calls_per_step
        self._first: Tensor | None = None  # the request's first timestep
        self._at_first = self._returned = True  # whether the latest call had that, and whether it returned

    def on_model_call(self, call: ModelCall) -> Any:
        # A call that failed, or a return to the first timestep, means that the last request was abandoned.
        was_at_first, self._at_first = self._at_first, _same(self._first, call.timestep)
        if self.request is None or not self._returned or (self._at_first and not was_at_first):
            self._first, self._at_first = None if call.timestep is None else call.timestep.max(), True
            self.begin(Schedule(self._steps))
        self._returned, self._stray_calls = False, 0  # a one-step request is not opened, but no call is stray
        output = super().on_model_call(call)
        self._returned = True
        if self.request and (clock := self.request.clock).calls.total() + clock.writes >= self._calls_per_step:
            self.move_to(clock.step + 1)
        return output


class SchedulerSession(Session):
    """New timesteps begin a request, and `scheduler.step` ends a step. Guidance and Heun change no count here."""

    def __init__(self, installation: Installation, find: Callable[[], Any], told: Schedule, pipe: Any = None) -> None:
        """`told` has what the caller said of its requests, which no scheduler shows."""
        super().__init__(installation)
        self.find, self._pipe, self._told = find, pipe, told
        self.watched: list[Any] = []  # the schedulers that a scoped session has hooked
        # Other schedulers of the same loop, as for audio. They may step after the request's end.
        self.followers: dict[Any, Corrector | None] = {}
        # Those of the latest request. A pipeline's present ones are left from its last call.
        self._timesteps: Any = None if pipe is None else getattr(find(), "timesteps", None)
        self._stepped = False  # whether the scheduler has stepped in this request
        self._timestep: Tensor | None = None  # of the latest call before that
        self._calls_before = 0  # in the step before, where the loop takes its own steps
        self._opening: tuple[Tensor, int] | None = None  # the request's first timestep, and its position

    @property
    def scheduler(self) -> Any:
        return self.find()

    def takes(self, obj: object) -> bool:
        return bool(self.models) and any(obj is each for each in (*self.models, self.scheduler, *self.followers))

    def restart(self) -> None:
        self.end()
        self._model_was_called, self._stray_calls, self._timesteps = False, 0, None

    def on_model_call(self, call: ModelCall) -> Any:
        if getattr(self.scheduler, "timesteps", None) is not self._timesteps:
            self._begin_at(call.timestep, schedulers.position_of(self.scheduler, call.timestep))
        elif self.request and not self._stepped:
            self._follow_timestep(self.request, call)
        # A pipeline may start over on the same timesteps, as for a long video's next chunk.
        if self.request is None and self._pipe is not None and self._opening and _same(self._opening[0], call.timestep):
            self._begin_at(call.timestep, self._opening[1])
        output = super().on_model_call(call)
        # Nothing else would end a standing request whose loop takes its own steps.
        if not (self._stepped or self.models) and self._has_made_its_last_call():
            self.end()
        return output

    def on_scheduler_step(self, scheduler: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        if scheduler is not self.scheduler:
            follower, leader = self.followers[scheduler], request.corrector if request else None
            if leader is not None and (follower is None or follower.leader is not leader):
                follower = self.followers[scheduler] = leader.follower(scheduler)
            return follower.step(method, args, kwargs) if follower else method(*args, **kwargs)
        result = request.on_scheduler_step(method, args, kwargs) if request else method(*args, **kwargs)
        self._after_step(schedulers.position_stepped(scheduler, args[1] if len(args) > 1 else kwargs.get("timestep")))
        return result

    def _has_made_its_last_call(self) -> bool:
        if (request := self.request) is None:
            return False
        return request.clock.step == request.schedule.steps - 1 and request.clock.calls.total() == self._calls_before

    def _after_step(self, position: int | None) -> None:
        self._timesteps = self.scheduler.timesteps
        stepped, self._stepped = self._stepped, True
        if (request := self.request) is not None:
            step = request.clock.step if position is None else position - request.schedule.begin
            if position is None or (step >= request.clock.step - 1 if stepped else step == 0):
                self.move_to(step + 1)
                return
        if position is not None and position + 1 < len(self._timesteps):
            self.restart()  # the loop began elsewhere than the scheduler said, or began again
        elif position and not self._model_was_called:
            logger.warning(_NOT_CALLED)

    def _begin_at(self, timestep: Tensor | None, position: int | None) -> None:
        self._opening, self._stepped = None, False
        self.begin(schedulers.read_schedule(self.scheduler, position, self._pipe, self._told))
        self._timesteps, self._timestep = getattr(self.scheduler, "timesteps", None), timestep
        if self.request is not None and timestep is not None:
            self._opening = timestep, self.request.schedule.begin

    def _follow_timestep(self, request: Request, call: ModelCall) -> None:
        """Until the scheduler has stepped, a change of timestep is a step: some loops do their own stepping."""
        last, self._timestep, clock = self._timestep, call.timestep, request.clock
        if (
            self._opening is None
            or last is None
            or call.timestep is None
            or last.data_ptr() == call.timestep.data_ptr()
        ):
            return
        new_branch = call.branch is not None and all(name != call.branch for _, name in clock.calls)
        if new_branch or _same(last, call.timestep):  # only from here on does it wait for the device
            return
        falls = bool(call.timestep.max() < last.max())
        if clock.step == 0 and (position := request.schedule.position_elsewhere(last, call.timestep)):
            self._begin_at(call.timestep, position)  # it began midway, as for image-to-image
        elif not (falls and request.schedule.is_before(clock.step + 1, call.timestep, self._opening[0])):
            self._calls_before = clock.calls.total()
            self.move_to(clock.step + 1)


def _same(timestep: Tensor | None, other: Tensor | None) -> bool:
    return timestep is not None and other is not None and torch.equal(timestep.max(), other.max().to(timestep))
