"""A session on a scheduler that is like diffusers' own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dbcache.adapters import schedulers
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import version_of
from dbcache.adapters.timesteps import Position, StepTracker, TimestepReader, start_of
from dbcache.engine.calls import ModelCall
from dbcache.engine.installation import Installation
from dbcache.engine.request import Request
from dbcache.engine.session import Scope
from dbcache.engine.steps.marked import NOT_CALLED
from dbcache.engine.steps.timed import TimedSession
from dbcache.hooks import Method
from dbcache.stats import logger


class SchedulerSession(TimedSession):
    """New timesteps begin a request, and `scheduler.step` ends a step. Guidance and Heun change no count here."""

    def __init__(
        self,
        installation: Installation,
        scope: Scope | None,
        find: Callable[[], Any],
        told: Schedule,
        *,
        pipe: Any = None,
        find_others: Callable[[], Sequence[Any]] = tuple,
    ) -> None:
        """`told` has what the caller said of its requests. `find_others` gives the schedulers of further outputs."""
        super().__init__(installation, scope)
        self.find = find
        self.told = told
        self.watched: list[Any] = []  # the schedulers that a scoped session has hooked
        self._pipe = pipe
        self._find_others = find_others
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
        return super().takes(obj) or (self.is_scoped and obj is self.scheduler)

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
            continues = step >= request.clock.step - 1 if had_stepped else step == 0
            if position is None or continues:
                self.move_to(Position(step + 1))
                return
        if position is not None and position + 1 < len(self._timesteps):
            self.restart()  # the loop began elsewhere than the scheduler said, or began again
        elif position and not self._model_was_called:
            logger.warning(NOT_CALLED)

    def _begin_at(self, timestep: Tensor | None, position: int | None) -> None:
        self._first = None
        self._tracker = None
        self._stepped = False
        self.begin(schedulers.read_schedule(self.scheduler, position, self._pipe, self._find_others(), self.told))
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
        if not timesteps:
            return None
        start = start_of(self.timesteps.read(timestep), _as_levels(timesteps))
        return start if start > 0 else None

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
        if self._tracker is None:
            timesteps = schedulers.listed(self._timesteps)
            self.timesteps.know(self._timesteps, timesteps)
            levels = _as_levels(timesteps)
            first = TimestepReader().read(self._first)
            if self.timesteps.read(call.timestep) != first and (start := start_of(first, levels[begin:])):
                self._begin_at(call.timestep, begin + start + 1)  # it began midway, as for image-to-image
                return
            if self.timesteps.read(call.timestep) == first and start_of(first, levels[begin:]):
                return
            self._tracker = StepTracker(levels[begin:], first)
        self._advance(request, self._tracker, call, self.timesteps.read(call.timestep))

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
    unit = schedulers.time_unit(max(timesteps))
    rises = timesteps[-1] > timesteps[0]
    return [*(1 - each / unit if rises else each / unit for each in timesteps), 0]
