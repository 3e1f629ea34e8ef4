"""A session that counts the calls of a loop that tells nothing."""

from typing import Any

from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.timesteps import Position, Timestep, leaves_course
from dbcache.engine.calls import ModelCall
from dbcache.engine.installation import Installation
from dbcache.engine.request import Request
from dbcache.engine.session import Scope, Session
from dbcache.stats import Note


class CountedSession(Session):
    """Nothing but the calls is seen: a fixed number make a step, and a fixed number of steps make a request."""

    def __init__(self, installation: Installation, scope: Scope | None, told: Schedule, calls_per_step: int) -> None:
        super().__init__(installation, scope)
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
