"""Fit where a large latent's steps sit to the published plans and scores. See subjects/published.py.

The fit sees FLUX.1-dev's searched plans and SeaCache's scores. The other models' plans and scores check it.
"""

import itertools
from statistics import fmean

import numpy as np

from dbcache.forecast import constants
from dbcache.forecast.path import Path
from dbcache.forecast.plan import best_plan, gap_cost
from dbcache.forecast.prior import Prior
from subjects import published
from subjects.published import STEPS

FITTED_ON = "FLUX.1-dev"
AS_GOOD = 0.01  # in misfit: the published searches differ among themselves by more


def prior_of(model):
    return Prior(Path.shifted(STEPS, published.SHIFTS[model]))


def our_plan(model, calls, required=()):
    return (0, *best_plan(prior_of(model), 0, 1, calls - 1, required))


def first_skip(plan):
    return min(set(range(STEPS)) - set(plan))


def distance(model):
    """The mean of |log(1 + our step) - log(1 + theirs)|. Theirs hold the last step fixed, so here ours do too."""
    pairs = ((our_plan(model, len(plan), [STEPS - 1]), plan) for plan in published.SEARCHED[model])
    return fmean(np.abs(np.log1p(ours) - np.log1p(theirs)).mean() for ours, theirs in pairs)


def predicted_psnr():
    """A function of the plan: the straight line in log(cost) that is nearest to SeaCache's plans with a forecast."""
    prior = prior_of(FITTED_ON)

    def log_cost(plan):
        return np.log(gap_cost(prior, np.array(plan), np.array([*plan[1:], STEPS])).sum())

    line = np.polyfit([*map(log_cost, published.SEACACHE)], [psnr for _, psnr, _ in published.SEACACHE.values()], 1)
    return lambda plan: float(np.polyval(line, log_cost(plan)))


def misfit():
    """An error of 1 dB in the scores counts as much as one of 2% in the steps."""
    psnr = predicted_psnr()
    return distance(FITTED_ON) + 0.02 * fmean(
        abs(psnr(plan) - seen) for plan, (_, seen, _) in published.SEACACHE.items()
    )


def fit(values):
    def tried(pair):
        constants.CONSTANTS = values._replace(large_onset=pair[0], large_growth=pair[1])
        return misfit()

    grid = itertools.product(np.geomspace(0.004, 0.128, 21).round(4).tolist(), np.arange(1, 5, 0.1).round(1).tolist())
    misfits = {pair: tried(pair) for pair in grid}
    # The good fits lie along a ridge. The mildest growth on it is nearest to the small models', and suits the replicas.
    good = [pair for pair in misfits if misfits[pair] <= min(misfits.values()) + AS_GOOD]
    tried(min(good, key=lambda pair: (pair[1], misfits[pair])))
    return constants.CONSTANTS
