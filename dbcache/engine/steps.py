"""The kinds of session, by what tells them their steps: marks, a list of sigmas, a count of calls, or a scheduler."""

import operator
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from dbcache.adapters import schedulers
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import version_of
from dbcache.adapters.timesteps import (
    THOUSAND,
    Position,
    Timestep,
    TimestepClock,
    TimestepReader,
    leaves_course,
    rises_from_midway,
    start_of,
)
from dbcache.engine.installation import Installation
from dbcache.engine.request import ModelCall, Request
from dbcache.engine.session import Session
from dbcache.forecast.path import Array
from dbcache.hooks import Method
from dbcache.stats import Note, logger

MOST_STAGES = 3  # between two sigmas. With more, the sigmas are not the loop's
_OTHER_SIGMAS = Note(
    "uncached_sampler",
    "the rest of the request runs uncached, since the model's timesteps do not follow the sigmas that were given. "
    "Pass the sigmas that the loop steps on, after any shift",
)
_NOT_CALLED = (
    "a whole loop ran, but dbcache saw no call of the model. Call the enabled object itself: after torch.compile, "
    "enable what it returned, and write model(...) rather than model.forward(...). If the steps run in different "
    "threads, wrap the loop in `with cache.request(...)`, and run them in its context"
)


class MarkedSession(Session):
    """The user marks each step with `cache.step(i)`."""

    def mark(self, index: int) -> None:
        if request := self.request:
            step = request.clock.step
            steps = request.schedule.steps
            if not step <= operator.index(index) < steps:
                raise ValueError(f"step is {index}, but must be from {step} to {steps - 1}")
            if index != step:  # marking a step again must not restart its branches
                self.move_to(Position(int(index)))

    def close(self, *, failed: bool = False) -> None:
        if self.request and not (failed or self._model_was_called):
            logger.warning(_NOT_CALLED)
        super().close(failed=failed)


class TimedSession(Session):
    """Its loop may take steps of its own, which only the model's timestep tells."""

    def __init__(self, installation: Installation) -> None:
        super().__init__(installation)
        self._clock: TimestepClock | None = None
        self._calls_before = 0  # in the step before

    def _advance(self, request: Request, clock: TimestepClock, call: ModelCall, timestep: Timestep) -> None:
        position = clock.advance(timestep, request.clock.step, lambda: request.repeats_first_call(call))
        if position is not None:
            self._calls_before = request.clock.calls.total()
            self.move_to(position)

    def _end_after_last_call(self) -> None:
        """Nothing else would end a standing request."""
        if (request := self.request) is not None and not self.models:
            is_last_step = request.clock.step == request.schedule.steps - 1
            if is_last_step and request.clock.calls.total() == self._calls_before:
                self.end()


class SigmaSession(TimedSession, MarkedSession):
    """The caller gives sigmas. The model's timestep tells the steps, until one is marked."""

    def __init__(
        self, installation: Installation, find: Callable[[], tuple[Any, tuple[Array, ...]]], told: Schedule
    ) -> None:
        """`find` gives the sigmas as the caller has them, and as lists for each output."""
        super().__init__(installation)
        self.thread = threading.get_ident()
        self._find = find
        self._told = told
        self._levels: list[float] = []
        self._mark: int | None = None  # the latest
        self._rises = False  # whether the model is known to take 1 - sigma

    def mark(self, index: int) -> None:
        if self._mark is None or index < self._mark:  # a block may hold several loops
            self._begin_at(None)
        self._mark = index
        if self.request is not None and index == self.request.schedule.steps:  # the sigmas lacked their end
            self.end()
        super().mark(index)

    def on_model_call(self, call: ModelCall) -> Any:
        if self._mark is not None:
            return super().on_model_call(call)
        if self._clock is not None and call.timestep is not None:
            self._follow(self._clock, call, self.timesteps.read(call.timestep))
        elif self.request is None:
            self._begin_at(call.timestep)
        output = super().on_model_call(call)
        self._end_after_last_call()
        return output

    def close(self, *, failed: bool = False) -> None:
        if self.models and not (self.request or failed or self._model_was_called):
            logger.warning(_NOT_CALLED)
        super().close(failed=failed)

    def _follow(self, clock: TimestepClock, call: ModelCall, timestep: Timestep) -> None:
        request = self.request
        is_second = request is not None and request.clock.step == 0
        if is_second and not self._rises and rises_from_midway(clock.first, timestep, self._levels):
            self._rises = True
            self._begin_at(call.timestep)
        elif clock.starts_again(timestep):
            self._begin_at(call.timestep)
        elif request is None:  # a sampler's last calls may lie at the end of the sigmas. They just compute
            self._stray_calls = 0
        else:
            self._advance(request, clock, call, timestep)
            if clock.skips and not self.models:  # with no block around it, the loop may have been abandoned
                self._begin_at(call.timestep)
            elif (clock.skips > 2 or request.clock.stage > MOST_STAGES) and request.skips_steps:
                request.note(_OTHER_SIGMAS)
                request.stop_caching()

    def _begin_at(self, given: Tensor | None) -> None:
        tensor, lists = self._find()
        levels = self._levels = lists[0].tolist()
        self.timesteps.know(tensor, levels)
        timestep = None if given is None else self.timesteps.read(given)
        start = 0 if timestep is None else start_of(timestep, levels, rises=self._rises)
        self._clock = None if timestep is None else TimestepClock(levels[start:], timestep, rises=self._rises)
        self._calls_before = 0
        self.begin(replace(self._told, steps=len(levels) - 1 - start, sigmas=tuple(each[start:] for each in lists)))


class CountedSession(Session):
    """Nothing but the calls is seen: a fixed number make a step, and a fixed number of steps make a request."""

    def __init__(self, installation: Installation, told: Schedule, calls_per_step: int) -> None:
        super().__init__(installation)
        self._told = told
        self._calls_per_step = calls_per_step
        self._seen: list[Timestep] = []  # in this request, without repeats
        self._returned = True  # whether the latest call did

    def on_model_call(self, call: ModelCall) -> Any:
        timestep = None if call.timestep is None or call.timestep.is_meta else self.timesteps.read(call.timestep)
        request = self.request
        if request is None or not self._returned or self._starts_again(request, timestep):
            self._seen = []
            self.begin(self._told)
        elif timestep is not None and self._seen and request.skips_steps:
            self._check_count(request, timestep)
        if timestep is not None and timestep not in self._seen[-1:]:
            self._seen.append(timestep)
        self._returned = False
        self._stray_calls = 0  # a one-step request is not opened, but no call is stray
        output = super().on_model_call(call)
        self._returned = True
        if self.request and (clock := self.request.clock).calls.total() + clock.writes >= self._calls_per_step:
            self.move_to(Position(clock.step + 1))
        return output

    def _starts_again(self, request: Request, timestep: Timestep | None) -> bool:
        """Whether the request was abandoned, or was only a warm-up call."""
        if timestep is None or not self._seen:
            return False
        step = request.clock.step
        if not request.skips_steps:  # the threshold rule counts as cache-dit does
            return timestep == self._seen[0] != self._seen[-1]
        if timestep == self._seen[-1]:
            return step == 1 and len(self._seen) == 1 and not self._may_round_alike(timestep, step)
        starts_again = leaves_course(self._seen, timestep, self._told.steps)
        if starts_again and step > 1:
            text = f"the loop began again after {step} of steps={self._told.steps}. Unless it was cancelled"
            request.note(Note("steps_miscounted", f"{text}, pass steps={step}"))
        return starts_again

    def _check_count(self, request: Request, timestep: Timestep) -> None:
        """The step cache's plan and forecast rest on the counts, so they are checked against the timesteps."""
        clock = request.clock
        is_new = timestep != self._seen[-1]
        advice = f"a step of calls_per_step={self._calls_per_step}. Pass the number of model calls that each step makes"
        if clock.calls and is_new and clock.step == 0:  # a warm-up call took the place of one of this step's
            self.move_to(Position(1))
        elif clock.calls and is_new:
            request.cannot_follow(f"the timestep changed within {advice}")
        elif not (clock.calls or is_new or self._may_round_alike(timestep, clock.step)):
            request.cannot_follow(f"the timestep stayed the same after {advice}")

    def _may_round_alike(self, timestep: Timestep, step: int) -> bool:
        """A shifted schedule's early steps are as little as a twelfth of the mean one."""
        mean_step = max(timestep.highest, 1) / self._told.steps
        return step < 0.6 * self._told.steps and timestep.rounding >= mean_step / 12


class SchedulerSession(TimedSession):
    """New timesteps begin a request, and `scheduler.step` ends a step. Guidance and Heun change no count here."""

    def __init__(self, installation: Installation, find: Callable[[], Any], told: Schedule, pipe: Any = None) -> None:
        """`told` has what the caller said of its requests, which no scheduler shows."""
        super().__init__(installation)
        self.find = find
        self.told = told
        self.watched: list[Any] = []  # the schedulers that a scoped session has hooked
        self._pipe = pipe
        # Those of the latest request. A pipeline's present ones are left from its last call.
        self._timesteps: Any = None if pipe is None else getattr(find(), "timesteps", None)
        self._stepped = False  # whether the scheduler has stepped in this request
        self._first: Tensor | None = None  # a copy of the request's first timestep
        self._first_position = 0
        self._latest: tuple[Tensor, int | None] | None = None  # the latest call's timestep, and its version

    @property
    def scheduler(self) -> Any:
        return self.find()

    def takes(self, obj: object) -> bool:
        return bool(self.models) and any(obj is each for each in (*self.models, self.scheduler))

    def restart(self) -> None:
        self.end()
        self._model_was_called = False
        self._stray_calls = 0
        self._timesteps = None

    def on_model_call(self, call: ModelCall) -> Any:
        if getattr(self.scheduler, "timesteps", None) is not self._timesteps:
            self._begin_at(call.timestep, self._position_of(call.timestep))
        elif self.request and not self._stepped and self.request.is_expert(call.model):
            self._follow_timestep(self.request, call)
        # A pipeline may start over on the same timesteps, as for a long video's next chunk.
        if self.request is None and self._pipe is not None and self._is_first(call.timestep):
            self._begin_at(call.timestep, self._first_position)
        if self.request is not None and self._first is None and self.request.is_expert(call.model):
            self._keep_first(call.timestep)
        output = super().on_model_call(call)
        if not self._stepped:
            self._end_after_last_call()
        return output

    def on_scheduler_step(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        result = request.on_scheduler_step(method, args, kwargs) if request else method(*args, **kwargs)
        timestep = args[1] if len(args) > 1 else kwargs.get("timestep")
        self._after_step(schedulers.position_stepped(self.scheduler, timestep))
        return result

    def _after_step(self, position: int | None) -> None:
        self._timesteps = getattr(self.scheduler, "timesteps", None)
        had_stepped = self._stepped
        self._stepped = True
        if (request := self.request) is not None:
            step = request.clock.step if position is None else position - request.schedule.begin
            if position is None or (step >= request.clock.step - 1 if had_stepped else step == 0):
                self.move_to(Position(step + 1))
                return
        if position is not None and position + 1 < len(self._timesteps):
            self.restart()  # the loop began elsewhere than the scheduler said, or began again
        elif position and not self._model_was_called:
            logger.warning(_NOT_CALLED)

    def _begin_at(self, timestep: Tensor | None, position: int | None) -> None:
        self._first = None
        self._clock = None
        self._stepped = False
        self.begin(schedulers.read_schedule(self.scheduler, position, self._pipe, self.told))
        self._timesteps = getattr(self.scheduler, "timesteps", None)
        if self.request is not None:
            self._first_position = self.request.schedule.begin

    def _position_of(self, timestep: Tensor | None) -> int | None:
        """Where a loop begins. If the scheduler will not tell later, that is worth a wait for the device."""
        scheduler = self.scheduler
        position = schedulers.position_of(scheduler, timestep)
        if position is not None or timestep is None or timestep.is_meta or hasattr(scheduler, "step_index"):
            return position
        timesteps = schedulers.listed(getattr(scheduler, "timesteps", None))
        return start_of(self.timesteps.read(timestep), _as_levels(timesteps)) or None if timesteps else None

    def _keep_first(self, timestep: Tensor | None) -> None:
        """It is read only if it is needed, since that waits for the device."""
        if timestep is not None and not timestep.is_meta:
            self._first = timestep.clone()
            self._latest = timestep, version_of(timestep)

    def _is_first(self, timestep: Tensor | None) -> bool:
        if timestep is None or self._first is None:
            return False
        return self.timesteps.read(timestep).highest == TimestepReader().read(self._first).highest

    def _follow_timestep(self, request: Request, call: ModelCall) -> None:
        """Until the scheduler has stepped, a change of timestep is a step: some loops do their own stepping."""
        if self._first is None or call.timestep is None or self._is_surely_same_step(request, call, call.timestep):
            return
        begin = request.schedule.begin
        if self._clock is None:
            timesteps = schedulers.listed(self._timesteps)
            self.timesteps.know(self._timesteps, timesteps)
            levels = _as_levels(timesteps)
            first = TimestepReader().read(self._first)
            if self.timesteps.read(call.timestep) != first and (start := start_of(first, levels[begin:])):
                self._begin_at(call.timestep, begin + start + 1)  # it began midway, as for image-to-image
                return
            if self.timesteps.read(call.timestep) == first and start_of(first, levels[begin:]):
                return
            self._clock = TimestepClock(levels[begin:], first)
        self._advance(request, self._clock, call, self.timesteps.read(call.timestep))

    def _is_surely_same_step(self, request: Request, call: ModelCall, timestep: Tensor) -> bool:
        """What can be told with no wait for the device. It covers the guidance of the usual pipelines."""
        latest = self._latest
        self._latest = timestep, version_of(timestep)
        if call.branch is not None and all(name != call.branch for _, name in request.clock.calls):
            return True
        position = schedulers.position_of(self.scheduler, timestep)
        if position is not None:
            return position == request.schedule.begin + request.clock.step
        is_same_memory = latest is not None and latest[0].data_ptr() == timestep.data_ptr()
        return is_same_memory and latest is not None and latest[1] is not None and latest[1] == self._latest[1]


def _as_levels(timesteps: list[float]) -> list[float]:
    """A scheduler's timesteps as sigmas, with the end."""
    unit = THOUSAND if max(timesteps) > 1.01 else 1
    rises = timesteps[-1] > timesteps[0]
    return [*(1 - each / unit if rises else each / unit for each in timesteps), 0]
