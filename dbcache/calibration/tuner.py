"""Tuning one speedup: search the plan and fit the shifts on some cases, and choose among the results on others."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from dbcache.calibration import verdict
from dbcache.calibration.search import Plan, Seen, Space
from dbcache.calibration.shifts import fit_mixes
from dbcache.calibration.trials import PROBED_STEPS, Call, Case, Trial, Workshop, measured
from dbcache.config.findings import TERMS, Tuning
from dbcache.config.profile import MAX_STEPS
from dbcache.forecast.plan import steps_within

SPEEDUPS = (3.0, 4.0)
FIRST_WORK, MORE_WORK = 5, 2  # uncached generations for each call: for the first speedup, and for each further one
CHECKS = 3  # trials of a call that checks: the default, and two challengers
ROUNDS = 3  # of fitting the shifts
WORST_COUNTED = -12.0  # dB. That a plan is worse still says nothing of its neighbours


def read_speedups(speedups: Any) -> list[float]:
    given = list(speedups) if isinstance(speedups, Iterable) else []
    if not given or not all(isinstance(each, Real) and 1 < float(each) <= MAX_STEPS for each in given):
        raise ValueError(f"speedups is {speedups!r}, but must be a list of numbers above 1, such as [3, 5]")
    return list(dict.fromkeys(map(float, given)))


def tuners_for(speedups: Iterable[float], shop: Workshop) -> list["Tuner"]:
    tuners: list[Tuner] = []
    for speedup in speedups:
        tuners.append(Tuner(speedup, shop, [*tuners]))
    return tuners


class Tuner:
    def __init__(self, speedup: float, shop: Workshop, others: Sequence["Tuner"] = ()) -> None:
        """What the `others` have seen, at their speedups, guides the search."""
        self.default, self._shop, self._others = Tuning(speedup=speedup), shop, others
        self._cases: list[Case] = []
        self._errors: dict[tuple[Case, Plan], np.ndarray] = {}  # with no shifts
        self._space: Space | None = None

    def trials_for(self, call: Call, *, last_uncached: bool = False) -> float:
        """How many trials the work for one call pays for. The first speedup pays for the uncached runs too."""
        work = MORE_WORK if self._others else FIRST_WORK - 1 - last_uncached - PROBED_STEPS / call.steps
        return work * call.steps / max(steps_within(call.steps, self.default.speedup), PROBED_STEPS)

    def tune(self, fitted: Sequence[Case], unseen: Sequence[Case]) -> Tuning:
        if not fitted:
            return self.default
        # The calls that only check cost little, which leaves more for the others.
        checking, paid = (
            {case.call for case in unseen} - {case.call for case in fitted},
            self.trials_for(fitted[0].call),
        )
        if paid < CHECKS:
            return self.default
        trials = int(paid + (paid - CHECKS) * min(len(checking) / len(fitted), 1)) - 1
        return self.choose(self.learn(fitted, trials, min(ROUNDS, trials // 2)), unseen)

    def learn(self, cases: Sequence[Case], trials: int, rounds: int) -> list[Tuning]:
        """The challengers, after so many `trials` of each case, beside the default. `rounds` of them fit shifts."""
        first = cases[0].call.trial(self.default)
        space = self._space = self._space or Space(cases[0].call.prior, tuple(first.plan), first.required)
        self._cases += cases
        for case in cases:
            self._try(space, case, space.default)
        for_leader = len(self._cases) > 1  # which may have run on other cases alone
        for case in [*cases] * (trials - rounds - for_leader):
            done = [plan for each, plan in self._errors if each is case]
            if plan := self._shop.agreed(space.to_try(self._leader(space), done, self._seen())):
                self._try(space, case, plan)
        leader = self._shop.agreed(self._leader(space)) if trials > 0 else space.default
        for case in cases:
            self._try(space, case, leader)
        challengers = [self._tuning(space, leader), self._with_shifts(space, leader, cases, rounds)]
        return [each for each in dict.fromkeys(challengers) if each != self.default]

    def forget(self, case: Case) -> None:
        self._cases = [each for each in self._cases if each is not case]
        self._errors = {key: error for key, error in self._errors.items() if key[0] is not case}
        self._space = self._space if self._cases else None

    def choose(self, challengers: Sequence[Tuning], unseen: Sequence[Case]) -> Tuning:
        default = measured(unseen, self.default)
        errors = [measured(unseen, each) for each in challengers]
        index = verdict.winner(errors, default)
        best, error = (self.default, default) if index is None else (challengers[index], errors[index])
        found = {
            "samples": len(default),
            "gain": round(float(verdict.gains(error, default).mean()), 2),
            "worst_gain": round(float(verdict.gains(error.max(), default.max())), 2),
        }
        return best.model_copy(update=found)

    def _try(self, space: Space, case: Case, plan: Plan) -> None:
        self._errors[case, plan] = measured([case], self._tuning(space, plan))

    def _tuning(self, space: Space, plan: Plan, mixes: tuple[tuple[float, ...], ...] = ()) -> Tuning:
        if plan == space.default and not mixes:
            return self.default
        digits = "".join("01"[step in plan] for step in range(self._cases[0].call.steps))
        return Tuning(speedup=self.default.speedup, plan=digits, mixes=mixes)

    def _leader(self, space: Space) -> Plan:
        return space.leader(list(dict.fromkeys(plan for _, plan in self._errors)), self._seen())

    def _seen(self) -> list[Seen]:
        return [each for tuner in (*self._others, self) for each in tuner._own_seen()]

    def _own_seen(self) -> list[Seen]:
        if (space := self._space) is None:
            return []
        defaults = {case: error for (case, plan), error in self._errors.items() if plan == space.default}
        typical, seen = float(np.median(np.concatenate(list(defaults.values())))), []
        for (case, plan), error in self._errors.items():
            if plan != space.default:
                gain = max(verdict.merit(error, defaults[case], typical), WORST_COUNTED)
                seen.append(Seen(space.shape(plan), gain - space.expected(plan), len(plan), id(case.call), len(error)))
        return seen

    def _with_shifts(self, space: Space, plan: Plan, cases: Sequence[Case], rounds: int) -> Tuning:
        """The best of the rounds on these cases. Each round fits every case's latest run of the plan."""
        tried = [self._tuning(space, plan)]
        for _ in range(rounds):
            grams, applied = [], []
            for case in self._cases:
                if trial := _latest(case, self.default.speedup, plan):
                    grams += list(trial.gram[case.rows])
                    applied += len(case.rows) * [trial.tuning.mixes or np.zeros((len(plan), TERMS))]
            mixes = self._shop.agreed(fit_mixes(np.array(grams), np.array(applied))) if len(grams) > 1 else ()
            if not np.any(mixes):
                break
            measured(cases, tuning := self._tuning(space, plan, mixes))
            tried.append(tuning)
        return max(tried, key=lambda each: verdict.merit(measured(cases, each), measured(cases, tried[0])))


def _latest(case: Case, speedup: float, plan: Plan) -> Trial | None:
    alike = (each for each in reversed(case.call.trials.values()) if each.tuning.speedup == speedup)
    return next((each for each in alike if tuple(each.plan) == plan and each.gram.size), None)
