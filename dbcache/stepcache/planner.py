"""Which steps of one request compute: as many as its budget holds, where they do the most good."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dbcache.config import DBCacheConfig
from dbcache.config.rules import MILD
from dbcache.forecast.path import Path
from dbcache.forecast.plan import best_plan, steps_within
from dbcache.forecast.prior import Prior
from dbcache.masks import fit_mask
from dbcache.stats import Note, Reason
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.profiles import ProfileUse

FEWEST_STEPS = 3  # with fewer, the picture is poor even from a distilled model
FEWEST_OF_A_LONG_RUN = 8  # the same, for a run that is longer than a distilled model's
TURN = 0.7  # what a turn of the latent adds to the prior's clock
TURN_LENGTH = 0.15  # the share of the run over which it does

_CAUSES = {
    Reason.FIRST: "each expert's first step computes",
    Reason.NEW_INPUT: "a call with an input of another shape computes",
    Reason.NEW_BRANCH: "a step with a new branch or other conditioning computes",
    Reason.SIDE_EFFECT: "calls that write a cache compute",
    Reason.GRADIENTS: "calls that carry gradients compute",
    Reason.TOO_MANY_CALLS: "the calls of a step that has too many compute",
}


class StepWork(NamedTuple):
    """The blocks that a step's calls would run."""

    first: int = 0  # those at the step's own sigma
    all: int = 0  # and those of a sampler's further stages


class Planner:
    def __init__(self, config: DBCacheConfig, loop: Loop, profile: ProfileUse, note: Callable[[Note], None]) -> None:
        self._config = config
        self._profile = profile
        self._note = note
        self._steps = loop.path.steps
        self._ends_clean = loop.path.sigma[-1] < loop.path.sigma[-2] / 4  # with one long step
        self._count = config.computed_steps
        self._speedup = config.speedup and self._limited(config.speedup, config.min_steps)
        if config.rule == "floor" and self._count is not None and self._count >= self._steps:
            note(Note("few_steps", f"nothing is skipped, since the floor needs {self._count} computed steps"))
        pinned = fit_mask(config.plan, self._steps, loop.order, "plan")
        self.plan = [step for step, computes in enumerate(pinned) if computes] or [0]  # the rest follows step 0
        self.computed: list[int] = []
        self.reason = Reason.PLAN  # why the planned steps compute
        self._asked_for: list[int] = []  # by the host
        self._turns: list[int] = []
        self._planned_for: tuple[Path, bool] | None = None
        self._unplanned: dict[Reason, None] = {}  # why calls computed against the plan
        self._blocks_run = 0
        self._blocks_total = 0
        self._work = StepWork()  # of this step so far
        self._work_done: list[StepWork] = []  # of the steps before

    @property
    def planned_count(self) -> int | None:
        """How many steps the budget holds, if each costs the same. None for a pinned plan."""
        if self._count is not None:
            return min(self._count, self._steps)
        return steps_within(self._steps, self._speedup) if self._speedup else None

    @property
    def _varies_stages(self) -> bool:
        """Whether earlier steps had further stages, but the latest had none.

        Such a sampler may make a further call in its long last step. That is nearly the result, so it is kept.
        """
        has_stages = [done.all > done.first for done in self._work_done]
        return any(has_stages) and not has_stages[-1]

    def next_computed(self, step: int) -> int:
        return next((planned for planned in self.plan if planned > step), self._steps)

    def begin_computing(self, step: int) -> int:
        """Returns the next step that will compute."""
        self.computed.append(step)
        return self.next_computed(step)

    def adopt(self, plan: Sequence[int]) -> None:
        """The one that the ranks have agreed on."""
        self.plan = list(plan)

    def without_profile(self) -> None:
        """A floor is a promise, which only the uncached run keeps for a request that it was not checked on."""
        if self._config.rule == "floor":
            self.compute_all()
            self.reason = Reason.OUTSIDE_FLOOR

    def require(self, step: int, *, turns: bool) -> None:
        self._asked_for.append(step)
        self._turns += [step] if turns else []
        if turns or step not in self.plan:
            self._planned_for = None

    def compute_all(self) -> None:
        self._count = None
        self._speedup = 1

    def open_step(self) -> None:
        if self._work.all:
            self._work_done.append(self._work)
        self._work = StepWork()

    def replan(self, step: int, loop: Loop, size: int, *, reserve: int, reuses: bool) -> bool:
        """Plan the steps from `step` on, unless the present plan still holds. Returns whether the plan is new.

        `reserve` steps are kept for experts that have yet to run. A loop that `reuses` its outputs has no forecast.
        """
        if self.planned_count is None or not self.computed:
            return False
        left = self._steps - step
        count = min(max(self._affordable(step) - min(reserve, left - 1), 0), left)
        if count == sum(planned >= step for planned in self.plan) and self._planned_for == (loop.path, reuses):
            return False
        self._planned_for = loop.path, reuses
        required = self._required(loop, count, reuses)
        prior = Prior(loop.path, size, self._profile.clock)
        for turn in self._turns:
            since = (np.arange(self._steps + 1) - turn).clip(min=0) / self._steps
            prior.tau = prior.tau - TURN * np.expm1(-since / TURN_LENGTH)
        tuned = self._profile.plan(step, count, required)
        self.plan = tuned or best_plan(prior, self.computed[-1], step, count, required)
        self._profile.record(self.plan, required)
        return True

    def computes_stage(self, step: int) -> bool:
        """Whether a computed step's further stage computes too. Under a speedup, first stages have the first claim."""
        if not self._speedup or self._speedup == 1 or step == 0:
            return True
        # A sampler may stop making further calls at any step, so only those that it has made can pay for this one.
        first_stages = (self._steps - step) * self._work.first  # this call, and one for each later step
        return (self._blocks_total + first_stages) / self._speedup - self._blocks_run >= first_stages - 1e-9

    def charge(self, blocks: int, stage: int, reason: Reason | None) -> None:
        """Count a call. A skipped one has no `reason`."""
        self._blocks_total += blocks
        self._work = StepWork(self._work.first + (0 if stage else blocks), self._work.all + blocks)
        if reason is not None:
            self._blocks_run += blocks
        if reason not in (None, self.reason):
            self._unplanned[reason] = None

    def conclude(self, further_calls: int = 0) -> None:
        """After the last step, say what could not be held. That step may still skip some `further_calls`."""
        config = self._config
        count = self._count
        if count is not None:
            budget = f"computed_steps={count}"
            missed = len(self.computed) > count
        elif self._speedup:
            budget = f"speedup={self._speedup:g}"
            total = self._blocks_total + further_calls * self._work.first
            missed = total < self._blocks_run * self._speedup - 1e-6
        else:
            return
        self._warn_of_too_few_steps(budget)
        warmup = config.forced_steps
        if self.computed[:warmup] != list(range(min(warmup, self._steps))):
            self._note(Note("warmup_cut", f"warmup={warmup} was cut short, to hold {budget}"))
        if missed:
            causes = " and ".join(_CAUSES[reason] for reason in self._unplanned)
            otherwise = _CAUSES[Reason.FIRST] if len(self.computed) == 1 else "the later steps made fewer calls"
            self._note(Note("speedup_missed", f"{budget} was missed, because {causes or otherwise}"))

    def _affordable(self, step: int) -> int:
        """How many more steps may compute, if later ones have as many stages as the last, or the mean if lower."""
        if self._count is not None:
            return self._count - len(self.computed)
        assert self._speedup
        work = self._work_done[-1] if self._work_done else StepWork()
        later = self._work_done[1:] or [work]  # the first step is no guide: Heun's has one call, and the rest two
        each = min(work.all, work.first * sum(done.all for done in later) / max(sum(done.first for done in later), 1))
        foreseen = self._blocks_total + (self._steps - step - 1) * each + work.first  # a last step has one stage
        closing = work.first if self._varies_stages and self._ends_clean else 0
        unspent = (foreseen + closing) / self._speedup - self._blocks_run - closing
        return self._steps if self._speedup == 1 else math.floor(unspent / max(work.first, 1) + 1e-9)

    def _required(self, loop: Loop, count: int, reuses: bool) -> Sequence[int]:
        """The most needed come first."""
        last = self._steps - 1
        required = [] if loop.path.switch is None else [loop.path.switch]
        required += [*loop.jumps, *self._asked_for]
        required += range(min(self._config.forced_steps, self._steps))
        if count >= 4 * len(loop.jumps):  # a gap that ends at a jump gets no payback
            required += [jump - 1 for jump in loop.jumps]
        if reuses:
            required.append(last)  # no forecast makes up for a skipped last step
        if loop.order == 2:
            required += [last, last - 1]  # Heun's last correction is a large one
        return required

    def _limited(self, speedup: float, min_steps: int) -> float:
        if speedup > 1 and self._steps <= min_steps:
            text = f"nothing is skipped in a run of at most min_steps={min_steps} steps, as a distilled model's"
            self._note(Note("few_steps", f"{text}. To skip some of them all the same, give computed_steps"))
        return max(min(speedup, self._steps / max(min_steps, 1e-9)), 1)

    def _warn_of_too_few_steps(self, budget: str) -> None:
        if self._config.rule == "floor":  # it has been measured
            return
        is_long = self._steps > MILD["min_steps"]
        fewest = FEWEST_OF_A_LONG_RUN if is_long else FEWEST_STEPS
        if len(self.computed) < min(fewest, self._steps) and self._blocks_run < self._blocks_total:
            text = f"{self._steps} steps cannot bear {budget}: expect a poor picture from fewer than {fewest} computed"
            self._note(Note("too_few_steps", f"{text} steps. Give computed_steps={fewest} or more"))
