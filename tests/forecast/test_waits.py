"""The step cache waits for the device as a request opens, to check the first step, and after the last one."""

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from subjects.builders import STEPS, flux, flux_img2img, wan_t2v
from subjects.waits import waits_by_step
from tests.support import ALWAYS, Toy, sample

AFTER_FIRST_AND_LAST = [0, 1, *[0] * (STEPS - 3), 1]
families = pytest.mark.parametrize("builder", [wan_t2v, flux, flux_img2img])


@families
@pytest.mark.parametrize("config", [{"speedup": 2}, {"plan": "110100100010"}], ids=["speedup", "plan"])
def test_no_other_step_waits(builder, config):
    pipe, call = builder()
    cache = enable_cache(pipe, DBCacheConfig(**config))
    assert waits_by_step(pipe, call)[1] == AFTER_FIRST_AND_LAST
    assert "0" in cache.stats.plan


@families
def test_payback_adds_no_wait_to_those_of_the_probes(builder):
    pipe, call = builder()
    cache = enable_cache(pipe, ALWAYS.replace(payback=True))
    _, waits = waits_by_step(pipe, call)
    expected = AFTER_FIRST_AND_LAST.copy()
    for decision in cache.stats.decisions:
        expected[decision.step] += decision.difference is not None
    assert waits == expected != AFTER_FIRST_AND_LAST


def test_the_waits_as_a_request_opens_do_not_grow_with_its_steps():
    pipe, call = wan_t2v(layers=2)
    enable_cache(pipe, DBCacheConfig(speedup=2))
    calls = [call | {"num_inference_steps": steps} for steps in (6, 12)]
    *_, few, many = (waits_by_step(pipe, each)[0] for each in 2 * calls)  # the first two measure the scheduler
    assert few == many <= 3  # the timesteps, the sigmas, and the second expert's first step


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_cache_keeps_to_the_latents_device(stochastic):
    """A tensor on the meta device has no values to read, and does not mix with one on the CPU."""
    model = Toy().to("meta")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=stochastic)
    cache = enable_cache(model, DBCacheConfig(speedup=2), scheduler=scheduler)
    assert sample(model, scheduler, x=torch.empty(2, 5, 8, device="meta")).is_meta
    assert cache.stats.note_codes == ["adds_noise"] * stochastic
    assert cache.stats.plan.count("0") == 6
