"""The forecaster alone, on a list of sigmas, against the equations in docs/speedup.md."""

import itertools

import numpy as np
import pytest
import torch

from dbcache.forecast.constants import CONSTANTS
from dbcache.forecast.forecaster import Forecaster, dot, pay_back, trust
from dbcache.forecast.path import Path
from dbcache.forecast.plan import best_plan, gap_cost
from dbcache.forecast.prior import Payback, Prior
from subjects.weights import noise
from tests.forecast.support import gain
from tests.forecast.test_schedulers import Exact

PATH = Path.shifted(30)


def euler(model, table, computed, forecast=True):
    x, forecaster = noise(1, 1024), None
    for step, (sigma, weight) in enumerate(zip(PATH.sigma, PATH.weight, strict=False)):
        if step in computed:
            v = model(x, sigma)
        if forecast and forecaster is None:
            forecaster = Forecaster(table, v)
        elif forecast and step in computed:
            shift = forecaster.update(step, v)
            x, v = x if shift is None else x + shift, forecaster.v
        elif forecast:
            v = forecaster.predict(step)
            forecaster.record(step, v)
        x = x + weight * v
    return x


def exact(x, sigma):
    return Exact({})(x.view(1, 1, 32, 32), torch.tensor(1000 * sigma, dtype=x.dtype)).view(x.shape)


def test_a_loop_with_only_its_sigmas_is_far_closer_than_with_reuse():
    prior = Prior(PATH, 1024)
    plan, reference = {0, *best_plan(prior, 0, 1, 9)}, euler(exact, prior, range(30), forecast=False)
    assert torch.equal(euler(exact, prior, range(30)), reference)
    assert gain(euler(exact, prior, plan), euler(exact, prior, plan, forecast=False), reference) > 6


class Linear:
    """Another table than the prior: v is a straight line in the step, and ignores x."""

    path = PATH

    def forecast(self, gaps, step, last):
        a, b = gaps[-1]
        return np.array([0] * (len(gaps) - 1) + [(step - last) / (b - a)])

    def payback(self, gaps):
        a, b = gaps[-1]
        steps = np.arange(a + 1, b)
        return Payback(np.array([0] * (len(gaps) - 1) + [PATH.weight[steps] @ (steps - a) / (b - a)]), 0, 0)

    def top_move(self, gap):
        return 1e3


def test_with_the_true_coefficients_the_payback_leaves_no_error():
    def line(x, sigma):
        return noise(1, 1024, seed=1) + 0.1 * PATH.sigma.tolist().index(sigma) * noise(1, 1024, seed=2)

    reference = euler(line, Linear(), range(30), forecast=False)
    torch.testing.assert_close(euler(line, Linear(), {0, 7, 12, 21}), reference, atol=1e-4, rtol=0)


def test_the_plan_is_the_cheapest_of_all():
    prior = Prior(Path.shifted(12))

    def cost(plan):
        return gap_cost(prior, np.array([0, *plan]), np.array([*plan, 12])).sum()

    assert best_plan(prior, 0, 1, 4) == list(min(itertools.combinations(range(1, 12), 4), key=cost))


def test_trust_falls_for_a_move_that_turns_back_or_is_too_fast():
    v, move, across = torch.eye(3)[:, None]
    assert trust(move, [move], v, 1e3, dot) == 1
    assert trust(move, [across], v, 1e3, dot) == pytest.approx(CONSTANTS.leeway)
    assert trust(move, [-move], v, 1e3, dot) == pytest.approx(-CONSTANTS.leeway)
    assert trust(move, [move], v, 1, dot) == 0.5
    assert trust(0 * move, [0 * move], 0 * v, 1, dot).isfinite()


def test_the_shift_and_the_change_of_v_solve_each_other():
    moves, fed, payback = list(noise(2, 1, 8)), noise(1, 8, seed=1), Payback(np.array([0.02, -0.1]), 2.0, 1.0)
    shift, pull = pay_back(moves, fed, payback, torch.tensor([[0.5]]))
    torch.testing.assert_close(pull, (2.0 - 0.5 * 1.0) * shift)
    torch.testing.assert_close(shift, 0.02 * moves[0] - 0.1 * (moves[1] + pull) - fed)
