"""Which plan to try next. One sample's gain is noisy, so the gains of like plans are pooled by a Gaussian process."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dbcache.forecast.path import Array
from dbcache.forecast.plan import best_plan, gap_cost
from dbcache.forecast.prior import Prior

Plan = tuple[int, ...]  # the computed steps

DRAWS = 150
# Set by hand. The spreads are in dB: between plans, between samples under one plan, and of what is not smooth.
PLANS, SAMPLES, ROUGH = 3.5, 2.4, 0.4
# The shift of its steps, as a share of the run, that makes a plan another: in the mean, and for one sample's luck.
REACH, SAMPLE_REACH = 0.05, 0.017
COST_SLOPE = 0.6  # the dB that a plan is expected to lose, for each dB of its cost (3)
CURIOSITY = 1.5  # the weight of doubt in choosing what to try


class Seen(NamedTuple):
    """A plan's gain over the default, in the mean over some samples of one call."""

    shape: Array
    surprise: float  # the gain, less the expected one
    computed: int  # steps
    call: int
    samples: int


class Space:
    """The plans with as many steps as the default."""

    def __init__(self, prior: Prior, default: Plan, required: Collection[int]) -> None:
        self._prior, self.default, self._steps = prior, default, len(prior.path.weight)
        self._fixed = {0, *required} & set(default)
        random = np.random.default_rng(0)
        drawn = (best_plan(_warped(prior, random), 0, 1, len(default) - 1, required) for _ in range(DRAWS))
        self._drawn = [(0, *plan) for plan in drawn]

    def around(self, plan: Plan) -> list[Plan]:
        """The best plans for many other clocks, and this plan with one step moved."""
        moved = [
            (*plan[:index], step + by, *plan[index + 1 :])
            for index, step in enumerate(plan)
            for by in (-1, 1)
            if step not in self._fixed and step + by not in (*plan, self._steps)
        ]
        return [each for each in dict.fromkeys([*self._drawn, *moved]) if each != self.default]

    def shape(self, plan: Plan) -> Array:
        """How far its steps lie from the default's, along the run. Plans of any length can be compared by this."""
        even = np.linspace(0, 1, len(plan) + 1)
        shift = np.interp([*plan, self._steps], [*self.default, self._steps], even) - even
        return np.interp(np.linspace(0, 1, 26)[1:-1], even, shift)

    def expected(self, plan: Plan) -> float:
        """Its gain in dB, before anything is measured."""
        own, default = (
            gap_cost(self._prior, np.array(each), np.array([*each[1:], self._steps])).sum() + 1e-30
            for each in (plan, self.default)
        )
        return float(-COST_SLOPE * 10 * np.log10(own / default))

    def believed(self, plans: Sequence[Plan], seen: Sequence[Seen]) -> tuple[Array, Array]:
        """The gain of each plan on new samples, and its standard deviation."""
        shapes, expected = np.array([self.shape(plan) for plan in plans]), np.array(list(map(self.expected, plans)))
        variance = PLANS**2 * _likeness(shapes, shapes).diagonal()
        if not seen:
            return expected, np.sqrt(variance)
        known, surprise, count, call, samples = map(np.array, zip(*seen, strict=True))
        same_count = np.where(count[:, None] == count, 1, 0.5)  # another speedup tells half as much
        luck = SAMPLES**2 * _likeness(known, known, SAMPLE_REACH) * (call[:, None] == call) / samples
        among = (PLANS**2 * _likeness(known, known) + luck) * same_count + ROUGH**2 * np.eye(len(seen))
        towards = PLANS**2 * _likeness(shapes, known) * np.where(count == len(self.default), 1, 0.5)
        weights = np.linalg.solve(among, towards.T).T
        return expected + weights @ surprise, np.sqrt((variance - (weights * towards).sum(1)).clip(min=0))

    def leader(self, tried: Sequence[Plan], seen: Sequence[Seen]) -> Plan:
        plans = [self.default, *tried]
        return plans[int(self.believed(plans, seen)[0].argmax())]

    def to_try(self, leader: Plan, done: Collection[Plan], seen: Sequence[Seen]) -> Plan | None:
        plans = [plan for plan in dict.fromkeys([leader, *self.around(leader)]) if plan not in done]
        if not plans:
            return None
        gain, doubt = self.believed(plans, seen)
        return plans[int((gain + CURIOSITY * doubt).argmax())]


def _likeness(shapes: Array, others: Array, reach: float = REACH) -> Array:
    """The covariance of gains over the default, whose shape is zero."""
    own, other = (np.square(each).mean(1) / (2 * reach**2) for each in (shapes, others))
    apart = own[:, None] + other - shapes @ others.T / (shapes.shape[1] * reach**2)
    return np.asarray(np.exp(-apart) - np.exp(-own)[:, None] - np.exp(-other) + 1)


def _warped(prior: Prior, random: np.random.Generator) -> Prior:
    """With a clock that runs smoothly faster and slower, and other costs for the gaps that get no payback."""
    warped, c, ticks = copy.copy(prior), prior.constants, np.diff(prior.tau)
    waves = np.cos(np.pi * np.outer(np.linspace(0, 1, len(ticks)), [1, 2, 3]))
    spread = random.uniform(0.2, 1.2)
    warped.tau = np.append(0, np.cumsum(ticks * np.exp(waves @ random.normal(0, spread * np.array([0.6, 0.4, 0.25])))))
    end, switch = np.exp(random.normal(0, 1.5 * spread, 2))
    warped.constants = c._replace(open_end=c.open_end * end, switch_gap=c.switch_gap * switch)
    return warped
