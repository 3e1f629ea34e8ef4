"""The pure parts of calibration."""

import numpy as np
import pytest
import torch

from dbcache import DBCacheConfig
from dbcache.calibration import verdict
from dbcache.calibration.search import Seen, Space
from dbcache.calibration.shifts import fit_mixes, gram_of
from dbcache.config.findings import Held
from dbcache.config.profile import Conditions
from dbcache.forecast.path import Path
from dbcache.forecast.plan import best_plan
from dbcache.forecast.prior import Prior
from dbcache.stepcache.tape import WIDTH, Tape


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


@pytest.mark.parametrize(("samples", "spread", "most", "least"), [(7, 0.1, 0, 0), (8, 0.3, 1, 0.95), (8, 1.1, 0.1, 0)])
def test_an_estimate_is_given_only_if_it_was_shown_to_be_near(samples, spread, most, least):
    """A spread of 1.1 octaves leaves 64% within a factor of 2."""
    random = np.random.default_rng(0)

    def draw():
        return 3 * 2 ** random.normal(0, spread, samples), np.ones(samples)

    scales = [verdict.error_scale(draw(), draw()) for _ in range(200)]
    assert least <= np.mean([scale is not None for scale in scales]) <= most
    assert all(1.5 < scale < 6 for scale in filter(None, scales))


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


def test_a_sketch_keeps_the_length_of_a_still_video_and_of_a_single_spot():
    rows = torch.zeros(2, 40 * WIDTH)
    rows[0], rows[1, 777:800] = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)).repeat(40), 1
    tape = Tape(DBCacheConfig())
    tape.conditions = Conditions(scheduler="", levels=[], switch=None, size=rows.shape[1])
    assert np.linalg.norm(tape.sketch(rows), axis=1) == pytest.approx(rows.norm(dim=1).numpy(), rel=0.03)
