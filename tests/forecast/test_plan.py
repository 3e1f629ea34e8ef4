"""The plan and the prior, as pure functions; and pinning a plan."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dbcache import DBCacheConfig, enable_cache
from dbcache.forecast.path import Path
from dbcache.forecast.plan import best_plan
from dbcache.forecast.prior import Prior
from subjects import published
from subjects.builders import flux, generate, wan_t2v
from tests.support import blocks_run
from training import plans


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.integers(2, 120), st.sampled_from([40, 4_000, 400_000]))
def test_a_plan_has_the_count_asked_for_and_the_required_steps(data, steps, size):
    start = data.draw(st.integers(1, steps - 1))
    last, count = data.draw(st.integers(0, start - 1)), data.draw(st.integers(0, steps - start))
    required = data.draw(st.lists(st.integers(0, steps - 1), max_size=4, unique=True))
    plan = best_plan(Prior(Path.shifted(steps), size), last, start, count, required)
    assert plan == sorted(set(plan) & set(range(start, steps)))
    assert len(plan) == count
    assert set([step for step in required if step >= start][:count]) <= set(plan)


def test_a_larger_latent_gets_earlier_steps():
    plans = [best_plan(Prior(Path.shifted(50), size), 0, 1, 12) for size in (3_000, 20_000, 262_144)]
    assert all(sum(larger) < sum(smaller) for smaller, larger in itertools.pairwise(plans))
    assert plans[-1][:2] == [1, 2]


@pytest.mark.parametrize(("calls", "earliest"), [(21, 8), (13, 5), (9, 3)])
def test_at_fluxs_size_the_first_skip_comes_as_late_as_in_the_published_plans(calls, earliest):
    assert plans.first_skip(plans.our_plan("FLUX.1-dev", calls)) >= earliest


def test_the_cost_agrees_with_other_models_published_plans_and_scores():
    assert max(map(plans.distance, ("Qwen-Image", "Wan2.1"))) < 0.1
    psnr = plans.predicted_psnr()
    assert all(abs(psnr(plan) - seen) < 1.5 for plan, seen in published.OTHER_FORECASTS.items())
    assert 1.9 < psnr(published.EARLIER_13) - psnr(published.SEACACHE_13) < 4.6


@pytest.mark.parametrize("build", [wan_t2v, flux])
def test_a_requests_plan_can_be_pinned(build):
    pipe, call = build()
    cache = enable_cache(pipe, DBCacheConfig(speedup=2))
    expected, plan = generate(pipe, call), cache.stats.plan
    assert (len(plan), plan.count("1"), cache.stats.to_dict()["plan"]) == (12, 6, plan)
    with cache.override(plan=plan), blocks_run(pipe) as ran:
        assert torch.equal(generate(pipe, call), expected)
    assert (cache.stats.plan, len(ran)) == (plan, cache.stats.blocks_total / 2)
    with cache.override(plan="101"), blocks_run(pipe) as ran:
        pytest.raises(ValueError, generate, pipe, call).match("plan has 3 steps, but the request has 12")
    assert not ran


@pytest.mark.parametrize(("warmup", "codes"), [(4, []), (5, []), (9, ["warmup_cut"])])
def test_warmup_forces_the_first_steps_within_the_budget(warmup, codes):
    pipe, call = flux()
    cache = enable_cache(pipe, DBCacheConfig(speedup=2))
    with cache.override(warmup=warmup):
        generate(pipe, call)
    assert cache.stats.plan.startswith("1" * min(warmup, 6))
    assert cache.stats.plan.count("1") == 6
    assert [code for code in cache.stats.note_codes if code != "forecast_fell_back"] == codes


def test_computed_steps_takes_the_place_of_a_speedup():
    assert DBCacheConfig(speedup=3, warmup=2).replace(computed_steps=9) == DBCacheConfig(computed_steps=9, warmup=2)
    assert DBCacheConfig(computed_steps=9).replace(speedup=3) == DBCacheConfig(speedup=3)
    assert DBCacheConfig(computed_steps=9).replace(threshold=0.1) == DBCacheConfig(threshold=0.1)
    assert DBCacheConfig(computed_steps=9).replace(computed_steps=None) == DBCacheConfig()
    assert DBCacheConfig().replace(computed_steps=9) == DBCacheConfig(fn=2).replace(computed_steps=9)
    assert DBCacheConfig(speedup=3).overridden(DBCacheConfig(computed_steps=9)) == DBCacheConfig(computed_steps=9)
    for other in {"speedup": 2}, {"plan": "10"}, {"threshold": 0.1}, {"min_steps": 4}:
        pytest.raises(ValueError, DBCacheConfig, computed_steps=9, **other).match("cannot be combined|limits a speedup")
    for wrong in 0, -1, 2.5, "many", True:
        pytest.raises(ValueError, DBCacheConfig, computed_steps=wrong).match("computed_steps is .* whole number")


def test_the_new_settings_are_stored_and_exclude_each_other():
    for config in DBCacheConfig(speedup=3, warmup=4), DBCacheConfig(computed_steps=9), DBCacheConfig(plan=[1, 1, 0, 1]):
        assert config == DBCacheConfig.model_validate_json(config.model_dump_json())
        assert config == DBCacheConfig.from_env(config.to_env()) != DBCacheConfig(speedup=3)
    assert DBCacheConfig(speedup=3, warmup=4).replace(plan="10") == DBCacheConfig(plan="10")
    assert DBCacheConfig(speedup=3, warmup=2).replace(threshold=0.1) == DBCacheConfig(threshold=0.1)
    assert DBCacheConfig(warmup=2).replace(speedup=3) == DBCacheConfig(speedup=3)
    for other in {"speedup": 2}, {"warmup": 2}, {"threshold": 0.1}:
        pytest.raises(ValueError, DBCacheConfig, plan="10", **other).match("cannot be combined")
