"""A session on a list of sigmas."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.timesteps import StepTracker, Timestep, rises_from_midway, start_of
from dbcache.engine.calls import ModelCall
from dbcache.engine.installation import Installation
from dbcache.engine.session import Scope
from dbcache.engine.steps.marked import NOT_CALLED, MarkedSession
from dbcache.engine.steps.timed import TimedSession
from dbcache.forecast.path import Array
from dbcache.stats import Note, logger

MOST_STAGES = 3  # between two sigmas. With more, the sigmas are not the loop's
_OTHER_SIGMAS = Note(
    "uncached_sampler",
    "the rest of the request runs uncached, since the model's timesteps do not follow the sigmas that were given. "
    "Pass the sigmas that the loop steps on, after any shift",
)


class SigmaSession(TimedSession, MarkedSession):
    """The caller gives sigmas. The model's timestep tells the steps, until one is marked."""

    def __init__(
        self,
        installation: Installation,
        scope: Scope | None,
        find: Callable[[], tuple[Any, tuple[Array, ...]]],
        told: Schedule,
    ) -> None:
        """`find` gives the sigmas as the caller has them, and as lists for each output."""
        super().__init__(installation, scope)
        self._thread = threading.get_ident()
        self._find = find
        self._told = told
        self._levels: list[float] = []
        self._mark: int | None = None  # the latest
        self._rises = False  # whether the model is known to take 1 - sigma

    @property
    def thread(self) -> int:
        return self._thread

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
        if self._tracker is not None and call.timestep is not None:
            self._follow(self._tracker, call, self.timesteps.read(call.timestep))
        elif self.request is None:
            self._begin_at(call.timestep)
        output = super().on_model_call(call)
        self._end_after_last_call()
        return output

    def close(self, *, failed: bool = False) -> None:
        if self.is_scoped and not (self.request or failed or self._model_was_called):
            logger.warning(NOT_CALLED)
        super().close(failed=failed)

    def _follow(self, tracker: StepTracker, call: ModelCall, timestep: Timestep) -> None:
        request = self.request
        in_first_step = request is not None and request.clock.step == 0
        if in_first_step and not self._rises and rises_from_midway(tracker.first, timestep, self._levels):
            self._rises = True
            self._begin_at(call.timestep)
        elif tracker.starts_again(timestep):
            self._begin_at(call.timestep)
        elif request is None:  # a sampler's last calls may lie at the end of the sigmas. They just compute
            self._stray_calls = 0
        else:
            self._advance(request, tracker, call, timestep)
            if tracker.skips and not self.is_scoped:  # with no block around it, the loop may have been abandoned
                self._begin_at(call.timestep)
            elif (tracker.skips > 2 or request.clock.stage > MOST_STAGES) and request.skips_steps:
                request.note(_OTHER_SIGMAS)
                request.stop_caching()

    def _begin_at(self, given: Tensor | None) -> None:
        tensor, lists = self._find()
        levels = self._levels = lists[0].tolist()
        self.timesteps.know(tensor, levels)
        timestep = None if given is None else self.timesteps.read(given)
        start = 0 if timestep is None else start_of(timestep, levels, rises=self._rises)
        self._tracker = None if timestep is None else StepTracker(levels[start:], timestep, rises=self._rises)
        self._calls_before = 0
        self.begin(replace(self._told, steps=len(levels) - 1 - start, sigmas=tuple(each[start:] for each in lists)))
