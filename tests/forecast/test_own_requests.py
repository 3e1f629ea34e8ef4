"""What a serving stack needs: it runs the loop itself, with two bare experts."""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from dbcache import Calibration, DBCacheConfig, enable_cache
from tests.support import Toy, blocks_run, noise


@torch.no_grad()
def serve(cache, experts, boundary=700.0):
    holder, x = [FlowMatchEulerDiscreteScheduler()], noise(1, 5, 8)
    with cache.request(scheduler=lambda: holder[0], boundary=boundary):
        scheduler = holder[0] = FlowMatchEulerDiscreteScheduler(shift=3.0)
        scheduler.set_timesteps(30)
        for t in scheduler.timesteps:
            output = experts[int(t < 700)](x, t)
            x = scheduler.step(output, t, x).prev_sample
    return x


def test_the_boundary_is_planned_for_on_a_scheduler_that_was_replaced():
    experts = [Toy(), Toy(seed=1)]
    cache = enable_cache(experts, DBCacheConfig(speedup=3))
    with blocks_run(experts) as ran:
        serve(cache, experts)
    assert len(ran) == 40
    assert {decision.reason for decision in cache.stats.decisions} == {"plan"}
    assert cache.stats.summary.startswith("30 steps, 20 of 30 calls skipped, 40 of 120 blocks ran")
    with pytest.raises(ValueError, match="boundary is 'high'"), cache.request(steps=3, boundary="high"):
        pass


def test_a_boundary_may_be_a_sigma_or_a_timestep():
    experts = [Toy(), Toy(seed=1)]
    cache = enable_cache(experts, DBCacheConfig(speedup=3))
    assert torch.equal(serve(cache, experts, 0.7), serve(cache, experts, 700))
    assert not torch.equal(serve(cache, experts, 0.7), serve(cache, experts, None))


def test_calibration_ends_on_the_uncached_run():
    experts, results = [Toy(), Toy(seed=1)], []
    cache = enable_cache(experts, DBCacheConfig(enabled=False))
    profile = Calibration(cache).add(lambda: results.append(serve(cache, experts)))
    assert torch.equal(results[-1], serve(cache, experts))
    assert not torch.equal(results[1], results[-1])
    with cache.override(enabled=True, speedup=3, profile=profile), blocks_run(experts) as ran:
        serve(cache, experts)
    assert len(ran) == 40
