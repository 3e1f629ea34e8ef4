"""Which steps to compute: the plan whose gaps cost least, by dynamic programming."""

from collections.abc import Collection

import numpy as np

from dbcache.forecast.path import Array, Steps
from dbcache.forecast.prior import Prior

_WIDEST_GAP = 6  # times the mean gap. It bounds the work, and no good plan comes near it


def steps_within(steps: int, speedup: float) -> int:
    """How many of a run's steps compute at this speedup."""
    return int(steps / speedup + 1e-9)


def gap_cost(prior: Prior, a: Steps, b: Steps) -> Array:
    """(3) The error that is left of skipping the steps between `a` and `b`."""
    tau = prior.tau
    path = prior.path
    c = prior.constants
    unpaid = np.where(b == len(path.weight), c.open_end, np.where(b == path.switch, c.switch_gap, 1))
    within = (np.abs(tau[b] - tau[a + 1]) * (tau[b] - tau[a])) ** 1.5
    signal = 1 - path.sigma + prior.onset
    growth = (signal[a + 1] * signal[b]) ** (-prior.growth / 2)
    return np.asarray(unpaid * within * (growth + prior.detail))


def best_plan(prior: Prior, last: int, start: int, count: int, required: Collection[int] = ()) -> list[int]:
    """The best `count` steps from `start` on, if `last` was computed. They include `required`, as far as they can."""
    steps = len(prior.path.weight)
    required = sorted([step for step in dict.fromkeys(required) if start <= step < steps][:count])
    widest = min(start + _WIDEST_GAP * steps // (count - len(required) + 1), steps) - last
    # cost[b, k] is that of the gap from the computed step a = b - k - 1 to the next, b. Step `steps` is the end.
    b = np.arange(steps + 1)[:, None]
    a = np.maximum(b - 1 - np.arange(widest), 0)
    cost = gap_cost(prior, a, b)
    cost[(b < start) | (np.searchsorted(required, a, "right") < np.searchsorted(required, b))] = np.inf
    # total[b] is the least cost of reaching b with the steps placed so far.
    total = np.where(b[:, 0] == last, 0, np.inf)
    before = []
    for _ in range(count + 1):
        options = total[a] + cost
        before.append(a[b[:, 0], options.argmin(1)])
        total = options.min(1)
    plan = [steps]
    for earlier in before[:0:-1]:
        plan.append(int(earlier[plan[-1]]))
    return plan[:0:-1]
