"""The parts of dbcache.forecast alone, against the equations in docs/speedup.md."""

import itertools

import numpy as np
import pytest
import torch

from dbcache.forecast.constants import CONSTANTS
from dbcache.forecast.forecaster import Forecaster
from dbcache.forecast.observer import Observer, trust
from dbcache.forecast.path import Path, extrapolate_sigmas
from dbcache.forecast.plan import best_plan, gap_cost
from dbcache.forecast.prior import Prior
from dbcache.forecast.sketch import WIDTH, Sketcher
from subjects.weights import noise
from tests.forecast.support import gain
from tests.forecast.test_schedulers import Exact

PATH = Path.shifted(30)
BRANCH = ("model", "0")
ONE = torch.ones(1, 1)


def euler(model, prior, computed, forecast=True, expected=None):
    """`expected` are the steps that the forecaster is told will compute."""
    x = noise(1, 1024)
    forecaster = Forecaster(prior, 0)
    for step, (sigma, weight) in enumerate(zip(prior.path.sigma, prior.path.weight, strict=False)):
        if step in computed:
            v = model(x, sigma)
        if forecast and step in computed:
            if step:
                next_computed = min(each for each in (*(expected or computed), 30) if each > step)
                forecaster.open_computed_step(step, next_computed, ONE, ONE)
            forecaster.update(BRANCH, v)
            v = forecaster.with_shift(BRANCH, step, v)
        elif forecast:
            v = forecaster.predict(BRANCH, step, 0, ONE)
        x = x + weight * v
    return x


def exact(x, sigma):
    return Exact({})(x.view(1, 1, 32, 32), torch.tensor(1000 * sigma, dtype=x.dtype)).view(x.shape)


def test_a_loop_with_only_its_sigmas_is_far_closer_than_with_reuse():
    prior = Prior(PATH, 1024)
    plan, reference = {0, *best_plan(prior, 0, 1, 9)}, euler(exact, prior, range(30), forecast=False)
    assert torch.equal(euler(exact, prior, range(30)), reference)
    assert gain(euler(exact, prior, plan), euler(exact, prior, plan, forecast=False), reference) > 6


class Linear(Prior):
    """Another table than the prior: v is a straight line in the step, and ignores x."""

    def forecast(self, gaps, steps, origin):
        a, b = gaps[-1]
        return np.array([[0] * (len(gaps) - 1) + [(step - origin) / (b - a)] for step in steps])

    def dv_dx(self, step):
        return 0, 0


@pytest.mark.parametrize("expected", [None, {7, 25}], ids=["as planned", "with unplanned steps"])
def test_with_the_true_coefficients_the_payback_leaves_no_error(expected):
    def line(x, sigma):
        return noise(1, 1024, seed=1) + 0.1 * PATH.sigma.tolist().index(sigma) * noise(1, 1024, seed=2)

    reference = euler(line, Linear(PATH), range(30), forecast=False)
    result = euler(line, Linear(PATH), {0, 7, 12, 21}, expected=expected)
    torch.testing.assert_close(result, reference, atol=1e-4, rtol=0)


def test_the_shift_and_the_change_of_v_solve_each_other():
    class Stiff(Linear):
        def dv_dx(self, step):
            return 2.0, 0.5

    first, second = noise(2, 1, 8)
    forecaster = Forecaster(Stiff(PATH), 0)
    forecaster.update(BRANCH, first.clone())
    forecaster.open_computed_step(10, 11, ONE, ONE)
    forecaster.update(BRANCH, second.clone())
    history = forecaster.histories[BRANCH]
    torch.testing.assert_close(history.v, second + (2.0 - 0.5) * history.shift)
    interpolated = float(PATH.weight[1:10] @ np.arange(1, 10) / 10)
    torch.testing.assert_close(history.shift, interpolated * (history.v - first))


def test_the_plan_is_the_cheapest_of_all():
    prior = Prior(Path.shifted(12))

    def cost(plan):
        return gap_cost(prior, np.array([0, *plan]), np.array([*plan, 12])).sum()

    assert best_plan(prior, 0, 1, 4) == list(min(itertools.combinations(range(1, 12), 4), key=cost))


def test_trust_falls_for_a_move_that_turns_back_or_is_too_fast():
    v, move, across = torch.eye(3)[:, None]
    assert trust(move, move, v, 1e3) == 1
    assert trust(move, across, v, 1e3) == pytest.approx(CONSTANTS.leeway)
    assert trust(move, -move, v, 1e3) == pytest.approx(-CONSTANTS.leeway)
    assert trust(move, move, v, 1) == 0.5
    assert trust(0 * move, 0 * move, 0 * v, 1).isfinite()


@pytest.mark.parametrize("weights", [[5.0, -4.0], [-2.0, 3.0], [4.0, 1.5, -4.5]])
def test_the_guidance_is_read_from_the_latents_move_through_bf16(weights):
    fed = noise(1, 2, WIDTH) + 0.1 * noise(len(weights), 2, WIDTH, seed=1)
    guided = (torch.tensor(weights)[:, None, None] * fed).sum(0)
    before = noise(2, WIDTH, seed=2).bfloat16().float()
    after = (before - 0.02 * guided).bfloat16().float()
    observer = Observer(before)
    observer.add_step(fed, after - before, after, 0.9)
    moved = after != before
    assert ((observer.guided(fed) - guided) * moved).norm() < 0.1 * (guided - fed[0]).norm()


@pytest.mark.parametrize("shape", [(16, 21, 90, 160), (4096, 64), (3, 3, 32, 32)])
def test_a_sketch_meets_every_index_of_every_axis_alike(shape):
    sketch = Sketcher(int(np.prod(shape)), torch.device("cpu"))
    for indices in torch.meshgrid(*map(torch.arange, shape), indexing="ij"):
        counts = sketch(indices.reshape(1, -1).float())[0].long().bincount()
        mean = WIDTH / (indices.max() + 1)
        assert counts.max() < 1.2 * mean + 4 and (counts.min() > 0.8 * mean - 4)


@pytest.mark.parametrize("shift", [1, 3, 5, 12])
@pytest.mark.parametrize("steps", [12, 40])
def test_a_shifted_schedule_is_foretold_from_its_first_whole_timesteps(shift, steps):
    true = Path.shifted(steps, shift).sigma
    seen = np.floor(1000 * true[: steps // 4 + 1]) / 1000
    assert extrapolate_sigmas(seen, steps, 1e-3) == pytest.approx(true, abs=0.02)


@pytest.mark.parametrize("part", [slice(0, 16), slice(15, 41)], ids=["first expert", "second expert"])
def test_a_part_of_a_schedule_is_foretold(part):
    true = Path.shifted(40, 5).sigma[part]
    assert extrapolate_sigmas(true[:10], len(true) - 1, 3e-4) == pytest.approx(true, abs=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_any_falling_sigmas_give_a_falling_schedule_that_keeps_them(seed):
    random = np.random.default_rng(seed)
    seen = np.sort(random.uniform(0, 1, random.integers(2, 20)))[::-1]
    sigmas = extrapolate_sigmas(seen, 20, 1e-3)
    assert len(sigmas) == 21 and (np.diff(sigmas) <= 0).all() and sigmas[-1] >= 0
    assert sigmas[: len(seen)] == pytest.approx(seen, abs=1e-3)
