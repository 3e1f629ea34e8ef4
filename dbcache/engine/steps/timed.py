"""What the sessions share whose steps the model's timestep tells."""

from dbcache.adapters.timesteps import StepTracker, Timestep
from dbcache.engine.calls import ModelCall
from dbcache.engine.installation import Installation
from dbcache.engine.request import Request
from dbcache.engine.session import Scope, Session


class TimedSession(Session):
    """Its loop may take steps of its own, which only the model's timestep tells."""

    def __init__(self, installation: Installation, scope: Scope | None) -> None:
        super().__init__(installation, scope)
        self._tracker: StepTracker | None = None
        self._calls_before = 0  # in the step before

    def _advance(self, request: Request, tracker: StepTracker, call: ModelCall, timestep: Timestep) -> None:
        position = tracker.advance(timestep, request.clock.step, lambda: request.repeats_first_call(call))
        if position is not None:
            self._calls_before = request.clock.calls.total()
            self.move_to(position)

    def _end_after_last_call(self) -> None:
        """Nothing else would end a request that has no scope."""
        if (request := self.request) is not None and not self.is_scoped:
            is_last_step = request.clock.step == request.schedule.steps - 1
            if is_last_step and request.clock.calls.total() == self._calls_before:
                self.end()
