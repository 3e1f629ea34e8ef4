"""Quality on trained weights, with margins well below the measured ones."""

import functools
from statistics import fmean

import pytest
import torch

from benchmarks import flux_model
from dbcache import DBCacheConfig, calibrate, enable_cache
from dbcache.bench.metrics import psnr


@functools.cache
def load():
    pipe = flux_model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@functools.cache
def pictures(config=None, steps=28):
    enable_cache(load(), config or DBCacheConfig(enabled=False))
    generator = torch.Generator().manual_seed(11)
    return load()(list(flux_model.PROMPTS[:6]), num_inference_steps=steps, generator=generator, output_type="np")[0]


def score(config=None, steps=28):
    """The mean over pictures, as in the benchmarks: in their pooled error, one stray picture would decide."""
    return fmean(map(psnr, pictures()[:, None], pictures(config, steps)[:, None]))


@pytest.mark.parametrize("speedup", [3, 4])
def test_a_speedup_is_closer_than_fewer_steps_at_the_same_cost(speedup):
    assert score(DBCacheConfig(speedup=speedup)) > score(steps=28 // speedup) + 8


def test_a_profile_from_other_prompts_is_no_loss():
    profile = calibrate(load(), [{"prompt": prompt} for prompt in flux_model.PROMPTS[6:10]], progress=False)
    assert score(DBCacheConfig(speedup=4, profile=profile)) > score(DBCacheConfig(speedup=4)) - 0.5


@pytest.mark.parametrize("settings", [{}, {"fn": 4, "threshold": 0.1, "forecast": "taylor"}])
def test_payback_gains_on_the_threshold_rule(settings):
    assert score(DBCacheConfig(**settings, payback=True)) > score(DBCacheConfig(**settings)) + 4
