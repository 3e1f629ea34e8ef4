"""Which step a model call belongs to. A `StepSource` tells its session when a request begins, and when it moves on."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dbcache.adapters import schedulers
from dbcache.adapters.schedulers import Schedule
from dbcache.stats import Note, logger

if TYPE_CHECKING:
    from dbcache.engine.session import Session

_NOT_CALLED = (
    "a whole loop ran, but dbcache saw no call of the model. Call the enabled object itself: after torch.compile, "
    "enable what it returned, and write model(...) rather than model.forward(...). If the steps run in different "
    "threads, wrap the loop in `with cache.request(...)`, and run them in its context"
)
_NEVER_MARKED = Note("steps_not_marked", "cache.step(i) was never called, so every call counted as step 0")


@dataclass
class Clock:
    """A request's step, counted from 0 over those that run, and the model calls made in it."""

    step: int = 0
    calls: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by expert and branch name
    writes: int = 0  # the calls that write a KV cache

    def count(self, expert: str, name: str | None, *, writes: bool) -> None:
        if writes:
            self.writes += 1
        else:
            self.calls[expert, name] += 1


class StepSource:
    """The events that a source can react to. This base reacts to none, so its session opens no request."""

    @property
    def scheduler(self) -> Any:
        return None

    def on_open(self, session: "Session") -> None: ...
    def before_call(self, session: "Session", timestep: Tensor | None, branch: str | None) -> None: ...
    def after_call(self, session: "Session") -> None: ...
    def on_close(self, session: "Session") -> None: ...


class MarkedSteps(StepSource):
    """The user marks each step with `cache.step(i)`."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_open(self, session: "Session") -> None:
        session.begin(Schedule(self._steps))

    def mark(self, session: "Session", index: int) -> None:
        if request := session.request:
            if not request.clock.step <= operator.index(index) < self._steps:
                raise ValueError(f"step is {index}, but must be from {request.clock.step} to {self._steps - 1}")
            if index != request.clock.step:  # marking a step again must not restart its branches
                session.move_to(int(index))

    def on_close(self, session: "Session") -> None:
        if (request := session.request) and not session.model_was_called:
            logger.warning(_NOT_CALLED)
        elif request and request.clock.step == 0 and request.clock.calls.total() > 3:
            request.note(_NEVER_MARKED)


class CountedSteps(StepSource):
    """Nothing but the calls is seen: a fixed number make a step, and a fixed number of steps make a request."""

    def __init__(self, steps: int, calls_per_step: int) -> None:
        self._steps, self._calls_per_step = steps, calls_per_step
        self._first: Tensor | None = None  # the request's first timestep
        self._at_first = True
        self._returned = True  # whether the latest call did

    def before_call(self, session: "Session", timestep: Tensor | None, branch: str | None) -> None:
        # A call that failed, or a return to the first timestep, means that the last request was abandoned.
        was_at_first, self._at_first = self._at_first, _same(self._first, timestep)
        if session.request is None or not self._returned or (self._at_first and not was_at_first):
            self._first, self._at_first = None if timestep is None else timestep.max(), True
            session.begin(Schedule(self._steps))
        self._returned, session.stray_calls = False, 0  # a one-step request is not opened, but no call is stray

    def after_call(self, session: "Session") -> None:
        self._returned = True
        if session.request and (clock := session.request.clock).calls.total() + clock.writes >= self._calls_per_step:
            session.move_to(clock.step + 1)


class SchedulerSteps(StepSource):
    """New timesteps begin a request, and `scheduler.step` ends a step. Guidance and Heun change no count here."""

    def __init__(self, find: Callable[[], Any], pipe: Any = None, told: Schedule | None = None) -> None:
        """`told` has what the caller said of its requests, which no scheduler shows."""
        self.find, self._pipe, self._told = find, pipe, told or Schedule(0)
        # Those of the latest request. A pipeline's present ones are left from its last call.
        self._timesteps: Any = None if pipe is None else getattr(find(), "timesteps", None)
        self._stepped = False  # whether the scheduler has stepped in this request
        self._timestep: Tensor | None = None  # of the latest call before that
        self._opening: tuple[Tensor, int] | None = None  # a pipeline's first timestep, and its position

    @property
    def scheduler(self) -> Any:
        return self.find()

    def restart(self, session: "Session") -> None:
        session.end()
        session.model_was_called, session.stray_calls, self._timesteps = False, 0, None

    def before_call(self, session: "Session", timestep: Tensor | None, branch: str | None) -> None:
        if getattr(self.scheduler, "timesteps", None) is not self._timesteps:
            self._begin(session, timestep, schedulers.position_of(self.scheduler, timestep))
            return
        if session.request and not self._stepped:
            self._follow_timestep(session, timestep, branch)
        # A pipeline may start over on the same timesteps, as for a long video's next chunk.
        if session.request is None and self._opening and _same(self._opening[0], timestep):
            self._begin(session, timestep, self._opening[1])

    def after_step(self, session: "Session", timestep: Any) -> None:
        request, position = session.request, schedulers.position_stepped(self.scheduler, timestep)
        self._timesteps = self.scheduler.timesteps
        stepped, self._stepped = self._stepped, True
        if request is not None:
            step = request.clock.step if position is None else position - request.schedule.begin
            if position is None or (step >= request.clock.step - 1 if stepped else step == 0):
                session.move_to(step + 1)
                return
        if position is not None and position + 1 < len(self._timesteps):
            self.restart(session)  # the loop began elsewhere than the scheduler said, or began again
        elif position and not session.model_was_called:
            logger.warning(_NOT_CALLED)

    def _begin(self, session: "Session", timestep: Tensor | None, begin: int | None) -> None:
        self._opening, self._stepped = None, False
        session.begin(schedulers.read_schedule(self.scheduler, begin, self._pipe, self._told))
        self._timesteps, self._timestep = getattr(self.scheduler, "timesteps", None), timestep
        if self._pipe is not None and session.request is not None and timestep is not None:
            self._opening = timestep, session.request.schedule.begin

    def _follow_timestep(self, session: "Session", timestep: Tensor | None, branch: str | None) -> None:
        """Until the scheduler has stepped, a change of timestep is a step: some loops do their own stepping."""
        last, self._timestep = self._timestep, timestep
        if session.request is None or last is None or timestep is None or last.data_ptr() == timestep.data_ptr():
            return
        clock = session.request.clock
        new_branch = branch is not None and all(name != branch for _, name in clock.calls)
        if not new_branch and not _same(last, timestep):  # only the comparison waits for the device
            session.move_to(clock.step + 1)


def _same(timestep: Tensor | None, other: Tensor | None) -> bool:
    return timestep is not None and other is not None and torch.equal(timestep.max(), other.max().to(timestep))
