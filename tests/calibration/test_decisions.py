"""The pure parts of calibration."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from dbcache.bench.floor import Floor
from dbcache.calibration import verdict
from dbcache.calibration.clocks import CLOCKS, ClockFit
from dbcache.calibration.floor import COUNTS, Check, FloorSearch
from dbcache.calibration.scores import Score
from dbcache.calibration.shifts import fit_mixes, gram_of
from dbcache.calibration.trials import Outcome
from dbcache.calibration.tuner import Tuner
from dbcache.config.conditions import Conditions, RequestRange
from dbcache.config.findings import Weights, support_in_words, supported_share
from dbcache.forecast.path import Path
from dbcache.forecast.plan import steps_within


def pairs(gains, detail=1):
    return [verdict.Pair([Score(30 + gain, detail)], [Score(30)]) for gain in gains]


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
def test_a_candidate_must_win_clearly(gains, wins):
    assert verdict.wins(pairs(gains)) == wins


def test_a_candidate_that_gains_by_blurring_does_not_win():
    assert verdict.wins(pairs([2] * 8, detail=0.97)) and not verdict.wins(pairs([2] * 8, detail=0.8))


def test_the_clock_that_gains_most_leads_and_those_never_tried_come_first():
    fit = ClockFit(CLOCKS[2])
    fit.add(CLOCKS[0], np.array([-1.0, -2.0]))
    assert fit.leader is None
    fit.add(CLOCKS[1], np.array([4.0]))  # one lucky sample
    fit.add(CLOCKS[2], np.array([3.0] * 8))
    assert fit.leader == CLOCKS[2] and fit.most_promising_first()[:4] == list(CLOCKS[3:])


@pytest.mark.parametrize("samples", [1, 5, 22, 100])
def test_the_promised_share_is_the_one_that_passes_every_sample_one_time_in_ten(samples):
    assert supported_share(samples) ** samples == pytest.approx(0.1)
    assert ("it must hold on 22 samples" in support_in_words(samples)) == (supported_share(samples) < 0.9)


def test_the_fit_finds_the_true_shifts_whatever_was_applied_and_none_in_noise():
    random = np.random.default_rng(0)
    terms = random.normal(size=(3, 4, 6, 500))
    true = random.normal(size=(3, 6))
    applied = random.normal(size=(4, 3, 6))
    misses = np.einsum("nkt,kntd->knd", true - applied, terms).cumsum(0)
    np.testing.assert_allclose(fit_mixes(gram_of(list(terms), list(misses), 4), applied), true, atol=1e-3)
    unrelated = list(random.normal(size=misses.shape))
    assert np.abs(fit_mixes(gram_of(list(terms), unrelated, 4), 0 * applied)).max() < 0.03


def conditions(steps=30, size=9216, guidance=4.0, shift=3):
    path = Path.shifted(steps, shift)
    return Conditions(
        scheduler="Euler",
        levels=path.sigma[:-1].tolist(),
        weights=path.weight.tolist(),
        switch=None,
        size=size,
        guidance=[("guidance_scale", guidance)],
    )


def test_a_range_serves_every_cell_of_a_service_and_a_margin_around_it():
    served = RequestRange.around([conditions(20, 4000, 3), conditions(50, 16000, 5)])
    for steps in (18, 20, 31, 55):
        assert not any(served.differences(conditions(steps, size, 5.3)) for size in (3600, 9000, 17000))
    outside = [conditions(steps=60), conditions(size=2000), conditions(guidance=14), conditions(shift=7)]
    said = [served.differences(each)[0].partition(" from")[0] for each in outside]
    assert said == ["steps", "latent size", "guidance", "middle sigma"]
    assert not served.differences(conditions(steps=8), any_steps=True)


@pytest.mark.parametrize(("steps", "gain_with_many", "limit"), [(8, 5, 7), (20, -5, 7), (20, 5, None)])
def test_a_clock_serves_many_computed_steps_only_if_it_was_seen_to_gain_with_them(steps, gain_with_many, limit):
    probe = SimpleNamespace(key="", steps=steps, conditions=conditions(steps), path=Path.shifted(steps), required=[])

    def outcome(setting):
        gain = gain_with_many if steps_within(steps, setting.speedup) >= 8 else 5
        return Outcome(np.array(4 * [Score(30 + gain * (setting.clock == CLOCKS[5]))]), np.array([0]), np.zeros(0))

    tuner = Tuner(None, probe)
    for fits in (True, False):
        tuner.add(probe, {each: outcome(each) for each in tuner.settings_to_try(probe, fits=fits)}, fits=fits)
        tuner.decide()
    assert (tuner.clock.detail, tuner.clock.most_computed_steps) == (CLOCKS[5].detail, limit)


def test_a_floor_keeps_its_promise_at_the_confidence_that_it_states():
    """Each request needs a number of steps of its own, and one trial in a while is 3 dB better or worse by luck."""
    chance = random.Random(0)
    probe = SimpleNamespace(steps=50, noise=[0], conditions=conditions(50), weights=Weights())

    def scores(needed, count):
        return [Score(30 + 1.5 * (count - needed) + chance.gauss(0, 3))]

    def draw():
        return chance.lognormvariate(2.3, 0.35)

    kept = []
    for _ in range(100):
        search = FloorSearch(Floor(psnr=30), COUNTS)
        for needed in [draw() for _ in range(24)]:
            search.add(Check(probe, {count: scores(needed, count) for count in search.counts_to_try(50, 148)}))
        if floor := search.result():
            held = np.mean([scores(draw(), floor.computed_steps)[0].psnr >= 30 for _ in range(200)])
            kept.append(held >= floor.share and floor.computed_steps < 50)
    assert len(kept) > 80 and np.mean(kept) >= 0.9
