"""Reading the roughness, and reading it again."""

import math

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler

from dbcache import DBCacheConfig, enable_cache
from dbcache.adapters.solver import typical_sampler
from dbcache.forecast.motion import Roughness, assumed_gram
from dbcache.forecast.roughness import (
    UNKNOWN_ROUGHNESS,
    Move,
    first_roughness,
    measured_roughness,
    moves_of,
    revised_roughness,
)
from subjects.weights import noise
from tests.support import timeline

SAMPLER, COMPUTED = typical_sampler(40), (0, 1, 3, 6, 10, 15)


def moves(roughness, switch=None):
    return [Move(*row) for row in moves_of(assumed_gram(SAMPLER, switch, roughness), COMPUTED)]


@pytest.mark.parametrize(
    ("move", "change", "roughness"),
    [(0.07, 0.005, 16), (0, 0.01, 0.5), (9, 0.01, 128), (math.nan, 0.01, 32), (1, 0, 32)],
)
def test_the_first_roughness_is_rounded_and_bounded(move, change, roughness):
    assert first_roughness(Move(move**2, 0), np.array([1, 1 - change])) == (roughness, roughness)


@pytest.mark.parametrize("first", [1.0, 8.0, 64.0])
def test_a_request_that_moves_as_assumed_keeps_its_roughness(first):
    held = Roughness(first, first)
    assert revised_roughness(held, SAMPLER, None, COMPUTED, moves(held)) == held


@pytest.mark.parametrize("truth", [Roughness(128, 1), Roughness(32, 0.5), Roughness(1, 32)])
def test_a_first_move_that_misled_is_corrected(truth):
    read = revised_roughness(Roughness(truth.first, truth.first), SAMPLER, None, COMPUTED, moves(truth))
    assert read.first == truth.first
    assert 0.5 <= read.lasting / truth.lasting <= 2


def test_a_profile_is_not_misled_by_a_false_start():
    read = measured_roughness(assumed_gram(SAMPLER, None, Roughness(128, 1)), SAMPLER.level, None)
    assert read.first >= 64
    assert read.lasting <= 4


def test_the_jump_between_experts_is_no_roughness():
    held = Roughness(2, 2)
    jumped = [*moves(held, 5)[:2], Move(4, 0)]
    assert revised_roughness(held, SAMPLER, 5, COMPUTED[:4], jumped) == held
    assert revised_roughness(held, SAMPLER, None, COMPUTED[:4], jumped).lasting > 2


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_move_that_is_no_number_changes_nothing(bad):
    given = [*moves(Roughness(32, 1))[:-1], Move(bad, 0)]
    assert revised_roughness(UNKNOWN_ROUGHNESS, SAMPLER, None, COMPUTED, given) == UNKNOWN_ROUGHNESS


class Denoiser(torch.nn.Module):
    """The exact one for Gaussian values of many sizes, but for a slight error in the noise, as trained ones have."""

    def __init__(self, alphas):
        super().__init__()
        self.blocks, self.alphas = torch.nn.ModuleList([torch.nn.Identity()]), alphas
        self.variances = torch.logspace(0, -2, 256) ** 2 * 4

    def forward(self, x, timestep):
        alpha = self.alphas[timestep]
        return self.blocks[0](x) * (1 - alpha).sqrt() / (alpha * self.variances + 1 - alpha) + 0.02 * x.roll(1)


def denoise(steps, speedup=1):
    scheduler = DPMSolverMultistepScheduler()
    model = Denoiser(scheduler.alphas_cumprod)
    cache = enable_cache(model, DBCacheConfig(speedup=speedup), scheduler=scheduler)
    scheduler.set_timesteps(steps)
    x = noise(1, 1, 1, 256)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t), t, x).prev_sample
    return x, timeline(cache.stats)


@pytest.mark.parametrize("speedup", [3, 4])
def test_reading_again_mends_a_false_start_and_keeps_the_plan(speedup, monkeypatch):
    (uncached, _), (cached, plan) = denoise(40), denoise(40, speedup)
    monkeypatch.setattr("dbcache.engine.gauge.revised_roughness", lambda held, *_: held)
    misled, first_plan = denoise(40, speedup)
    assert plan == first_plan
    assert (cached - uncached).norm() < (misled - uncached).norm() / 2
