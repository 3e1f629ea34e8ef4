"""Find the constants for a large latent that agree with the published plans and scores. See subjects/published.py.

Many do. `training.constants` chooses among them by real runs, which also show blur.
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
FIRST_SKIPS = {21: 8, 13: 5, 9: 3}  # the earliest, by calls
MOST_DISTANCE = 0.1  # from any model's searched plans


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


def agrees_with_what_is_published():
    psnr = predicted_psnr()
    gain = psnr(published.EARLIER_13) - psnr(published.SEACACHE_13)
    return (
        all(first_skip(our_plan(FITTED_ON, calls)) >= step for calls, step in FIRST_SKIPS.items())
        and all(distance(model) < MOST_DISTANCE for model in (FITTED_ON, "Qwen-Image", "Wan2.1"))
        and all(abs(psnr(plan) - seen) < 1.5 for plan, seen in published.OTHER_FORECASTS.items())
        and published.EARLIER_RANGE[0] < gain < published.EARLIER_RANGE[1]
    )


def candidates(values):
    """For each onset and growth, the highest weight of detail that still agrees."""
    for onset, growth in itertools.product((0.005, 0.008, 0.012, 0.019, 0.03), (2.0, 2.3, 2.6, 2.9, 3.2)):
        for detail in (20, 10, 5, 2, 0):
            constants.CONSTANTS = values._replace(large_onset=onset, large_growth=growth, large_detail=detail)
            if agrees_with_what_is_published():
                yield constants.CONSTANTS
                break
