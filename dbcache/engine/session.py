"""A session is one caller's use of the models: a pipeline call, or a loop. It finds the requests within it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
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
    "the model computes in full, because nothing tells dbcache its steps. Pass the scheduler that the loop uses to "
    "enable_cache or cache.request as scheduler=, or use `with cache.request(steps=n):` and `cache.step(i)`"
)
_NOT_CALLED = (
    "a whole loop ran, but dbcache saw no call of the model. Call the enabled object itself: after torch.compile, "
    "enable what it returned, and write model(...) rather than model.forward(...). If the steps run in different "
    "threads, wrap the loop in `with cache.request(...)`, and run them in its context"
)

_claims: ContextVar[tuple[object, ...]] = ContextVar("dbcache_claims", default=())  # the latest first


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
        self._stray_calls = 0
        self._stepped = False
        self._timestep: Tensor | None = None
        self._opening: tuple[Tensor, int] | None = None  # the first timestep of the latest request, and its place
        self._called = False
        self.claimed: object = None

    def claim(self) -> None:
        """The next loop is this thread's, and no longer any other's."""
        self.claimed = object()
        _claims.set((self.claimed, *_claims.get()[:15]))

    def begin(self, schedule: Schedule | None) -> None:
        self.end(completed=False)
        self._stepped, self._timestep = False, None
        if schedule is not None:
            self.request = self._open_request(schedule)

    def end(self, *, completed: bool) -> None:
        request, self.request = self.request, None
        if request is not None:
            request.close(completed=completed)
            if completed and not self._called:
                logger.warning(_NOT_CALLED)

    def ignore_present_timesteps(self) -> None:
        self._timesteps = getattr(self.scheduler(), "timesteps", None)

    def restart(self) -> None:
        self.end(completed=False)
        self._timesteps, self._called, self._stray_calls = None, False, 0

    def on_model_call(
        self, model: nn.Module, name: str | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Handling:
        scheduler, self._called = self.scheduler(), True
        if scheduler is not None:
            fresh = getattr(scheduler, "timesteps", None) is not self._timesteps
            if fresh or not self._stepped or self.request is None:
                timestep = _timestep_of(model, args, kwargs)
                if not fresh:
                    self._follow_timestep(timestep, name)
                if fresh or (again := self._begins_again(timestep)) is not None:
                    self._begin_loop(timestep, schedulers.position_of(scheduler, timestep) if fresh else again)
        if self.request is None:
            self.count_stray_call()
            return (yield)
        self._stray_calls = 0
        return (yield from self.request.call(model, name, args, kwargs))

    def count_stray_call(self) -> None:
        """A few calls outside any request are a server's warm-up. More are a loop that we fail to see."""
        self._stray_calls += 1
        if self._stray_calls == (3 if self.scheduler() is None else 10):
            logger.warning(_NO_CLOCK)

    def on_scheduler_step(self, scheduler: Any, args: list[Any], kwargs: dict[str, Any], proceed: Handling) -> Handling:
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
        elif position and not self._called:
            logger.warning(_NOT_CALLED)
        self._stepped = True
        return output

    def move_to(self, step: int) -> None:
        if self.request is not None:
            self.request.clock.move_to(step)
            if step >= self.request.clock.steps:
                self.end(completed=True)

    def _begin_loop(self, timestep: Tensor | None, begin: int | None) -> None:
        self._opening = None
        self.begin(schedulers.read_schedule(self.scheduler(), self._pipe, begin))
        self._timesteps, self._timestep = self.scheduler().timesteps, timestep
        if self._pipe is not None and self.request is not None and timestep is not None:
            self._opening = timestep, self.request.schedule.begin

    def _begins_again(self, timestep: Tensor | None) -> int | None:
        """Where the loop begins, if a pipeline starts over on the same timesteps, as for a long video's next chunk."""
        if self.request is not None or self._opening is None or timestep is None:
            return None
        first, begin = self._opening
        return begin if _same(first, timestep) else None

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
        if not _same(last, timestep):
            self.move_to(self.request.clock.step + 1)


def session_of_caller(
    sessions: Sequence[Session], model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> Session | None:
    """Whose call this is, among a bare model's sessions: its timestep may tell, or else who set the timesteps."""
    timestep = _timestep_of(model, args, kwargs) if sessions else None
    owners = [
        *(session for session in sessions if schedulers.position_of(session.scheduler(), timestep) is not None),
        *(session for claim in _claims.get() for session in sessions if session.claimed is claim),
        *(session for session in sessions if session.scheduler() is None),
    ]
    return owners[0] if owners else None


def _timestep_of(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    return schedulers.timestep_of(named_tensors(parameters_of(model), args, kwargs))


def _same(timestep: Tensor, other: Tensor) -> bool:
    return torch.equal(timestep.max(), other.max().to(timestep))
