"""The pure parts of calibration."""

import numpy as np
import pytest

from dbcache.calibration import verdict
from dbcache.calibration.search import Seen, Space
from dbcache.calibration.shifts import fit_mixes, gram_of
from dbcache.config.findings import Held
from dbcache.forecast.path import Path
from dbcache.forecast.plan import best_plan
from dbcache.forecast.prior import Prior


@pytest.mark.parametrize(
    ("gains", "wins"),
    [
        ([3, 4, 3, 4], True),
        ([9], False),  # too few
        ([9, 1, -5, 1], False),  # not clear
        ([0.2] * 40, False),  # too small
        ([3] * 15 + [-5], False),  # the worst loses more than the mean gains
    ],
)
def test_a_challenger_must_win_clearly(gains, wins):
    assert verdict.winner([10 ** (-np.array(gains) / 20)], np.ones(len(gains))) == (0 if wins else None)


def test_of_two_that_gain_alike_the_one_that_helps_the_worst_sample_wins():
    default = np.array([1.0] * 7 + [8])
    assert verdict.winner([default / [4, *[2] * 7], default / [*[2] * 7, 4]], default) == 1


@pytest.mark.parametrize("samples", [1, 5, 22, 100])
def test_the_promised_share_is_the_one_that_passes_every_sample_one_time_in_ten(samples):
    assert Held(speedup=2, limits="", samples=samples).share ** samples == pytest.approx(0.1)


def test_the_fit_finds_the_true_shifts_whatever_was_applied_and_none_in_noise():
    random = np.random.default_rng(0)
    terms, true, applied = random.normal(size=(3, 4, 6, 500)), random.normal(size=(3, 6)), random.normal(size=(4, 3, 6))
    misses = np.einsum("nkt,kntd->knd", true - applied, terms).cumsum(0)
    np.testing.assert_allclose(fit_mixes(gram_of(list(terms), list(misses), 4), applied), true, atol=1e-3)
    unrelated = list(random.normal(size=misses.shape))
    assert np.abs(fit_mixes(gram_of(list(terms), unrelated, 4), 0 * applied)).max() < 0.03


def test_the_search_finds_a_hidden_plan_through_noise_and_keeps_the_required_steps():
    prior, random = Prior(Path.shifted(40), 9216), np.random.default_rng(0)
    space = Space(prior, (0, *best_plan(prior, 0, 1, 9, [17])), [17])
    best = max(space.around(space.default), key=lambda plan: space.expected(plan) + 60 * space.shape(plan).mean())

    def gain(plan):
        return -1000 * np.square(space.shape(plan) - space.shape(best)).mean()

    seen, tried = [], []
    for trial in range(40):
        plan = space.to_try(space.leader(tried, seen), tried[trial % 4 :: 4], seen)
        assert len(set(plan)) == 10 and {0, 17} <= set(plan) and list(plan) == sorted(plan)
        noisy = gain(plan) - gain(space.default) + random.normal()
        seen.append(Seen(space.shape(plan), noisy - space.expected(plan), 10, trial % 4, 1))
        tried.append(plan)
    assert gain(space.leader(tried, seen)) > gain(space.default) / 3 and gain(space.default) < -2
