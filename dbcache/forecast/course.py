"""Corrector a sampler that computes few steps to where it would have gone with all: the weights, and the steps.

At each computed step we have the sample and the last few clean predictions. Least squares gives the mix of them
that lands nearest the uncached sample at a later step. That one fit both extrapolates over the coming gap, and
pays back the error of the last, which the new prediction reveals.
"""

import copy
import functools
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dbcache.adapters.solver import Array, LinearSolver
from dbcache.forecast.motion import points_of
from dbcache.forecast.response import Response

DEPTH = 4  # predictions kept; more gain only on the smoothest models
# Bounds on the search, which only schedules of hundreds of steps reach.
_MOST_ROUNDS = 30
_MOST_TRIALS = 10_000  # computed steps tried in one round

Steps = NDArray[np.int_]
Mix = tuple[float, ...]
"""Weights of the last computed step's sample and the latest predictions."""
Past = tuple[tuple[int, Mix], ...]
"""Each computed step, and the mix that led to it. That may have come from another course."""


class Course:
    """The uncached run of a typical request, as points."""

    def __init__(self, sampler: LinearSolver, gram: Array, response: Response) -> None:
        assert sampler.path is not None
        points = points_of(gram)
        self.steps = len(points) - 1
        self.ends_on_a_repeat = sampler.ends_on_a_repeat
        self.predictions = points[1:]
        self.samples = sampler.path @ points
        shares = response.follows, response.scatters, response.keeps(sampler.level)
        self.follows, self.scatters, self.keeps = np.array(shares) / (sampler.signal + sampler.noise)
        self._latest: tuple[Past, Trial] = (), Trial(self, self.steps)
        self.mixes = functools.lru_cache(maxsize=256)(self._mixes)
        self.improve = functools.lru_cache(maxsize=64)(self._improve)

    def _mixes(self, past: Past) -> Array:
        """A row for each later step, and one for the end: the mix that lands nearest its uncached sample."""
        done, trial = self._latest  # requests ask step by step, so the last trial can usually be carried on
        if past[: len(done)] != done:
            done, trial = (), Trial(self, self.steps)
        trial = copy.copy(trial)
        for step, mix in past[len(done) :]:
            trial.compute(np.array([step]), mix)
        self._latest = past, trial
        return trial.weights(np.arange(past[-1][0], self.steps) + 1)

    def errors(self, plans: Steps) -> Array:
        """The mean squared error to expect of the result, for each row of computed steps."""
        trial = Trial(self, plans.shape[1])
        for computed in plans.T:
            trial.compute(computed)
        missed = trial.land(np.full(len(plans), self.steps)) - trial.true_sample(np.array([self.steps]))
        return np.asarray(np.square(missed).sum(1))

    def _improve(self, best: tuple[int, ...], fixed: tuple[int, ...], start: int, caution: float) -> tuple[int, ...]:
        """A local search from the plan `best`, which moves neither the `fixed` steps nor any to before `start`.

        `caution` counts against uneven plans: over a long gap, an error grows too large for a linear response.
        """
        for _ in range(_MOST_ROUNDS):
            moves = sorted(_moves(best, set(fixed), start, self.steps))
            plans = np.array([best, *moves[:: 1 + len(moves) * len(best) // _MOST_TRIALS]])
            gaps = np.diff(plans, axis=1, append=self.steps) * len(best) / self.steps
            errors = np.log(self.errors(plans) + 1e-30) + caution * np.square(gaps).mean(1)
            if not errors.min() < errors[0] - 0.001:
                break
            best = tuple(plans[errors.argmin()].tolist())
        return best


class Trial:
    """Cached runs along a course, several side by side. It mirrors what `Corrector` does with the real tensors."""

    def __init__(self, course: Course, most_computed: int) -> None:
        self._course, self._extra = course, most_computed  # each computed step scatters into a direction of its own
        self._known: list[Array] = []  # the sample at the latest computed step, then the latest predictions
        self._computed = 0

    def true_sample(self, steps: Steps) -> Array:
        return np.hstack([self._course.samples[steps], np.zeros((len(steps), self._extra))])

    def compute(self, steps: Steps, mix: Mix = ()) -> None:
        course, width = self._course, self._course.samples.shape[1]
        sample = self.land(steps, mix) if self._known else self.true_sample(steps)
        error = sample - self.true_sample(steps)
        fresh, old = error[:, :width], error[:, width:]
        prediction = np.hstack(
            [course.predictions[steps] + course.follows[steps, None] * fresh, course.keeps[steps, None] * old]
        )
        prediction[:, width + self._computed] = course.scatters[steps] * np.linalg.norm(fresh, axis=1)
        self._known = [sample, *[*self._known[1:], prediction][-DEPTH:]]
        self._computed += 1

    def weights(self, steps: Steps) -> Array:
        """Of the sample and the predictions, to land nearest the uncached sample at `steps`."""
        return _nearest(np.stack(self._known, 1), self.true_sample(steps))

    def land(self, steps: Steps, mix: Mix = ()) -> Array:
        return np.asarray(np.einsum("rk,krd->rd", [mix] if mix else self.weights(steps), self._known))


def extrapolation(course: Course, computed: Sequence[int], step: int) -> list[float]:
    """The weights of the computed steps' predictions in a forecast of the one at `step`."""
    weights: list[float] = _nearest(course.predictions[None, computed], course.predictions[None, step])[0].tolist()
    return weights


def _nearest(known: Array, wanted: Array) -> Array:
    gram = known @ known.transpose(0, 2, 1) + 1e-10 * np.eye(known.shape[1])
    return np.asarray(np.linalg.solve(gram, known @ wanted[:, :, None])[:, :, 0], dtype=np.float64)


def _moves(plan: tuple[int, ...], fixed: set[int], start: int, end: int) -> set[tuple[int, ...]]:
    """The plans that move one step into the middle of a gap, or shift a run of steps by one."""
    loose = [step for step in plan if step not in fixed]
    stride = 1 + len(loose) // 32
    middles = [(before + after) // 2 for before, after in pairwise([*plan, end])]
    changed = [
        [*loose[:i], *loose[i + 1 :], middle] for i in range(0, len(loose), stride) for middle in middles[::stride]
    ]
    for i in range(0, len(loose), stride):
        for j in range(i + 1, len(loose) + 1, stride):
            changed += [[*loose[:i], *(step + by for step in loose[i:j]), *loose[j:]] for by in (-1, 1)]
    plans = (tuple(sorted({*fixed, *steps})) for steps in changed if start <= min(steps) and max(steps) < end)
    return {other for other in plans if len(other) == len(plan)}
