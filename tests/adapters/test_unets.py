"""Skipping whole calls needs no blocks, so `speedup=` serves UNets and any other module."""

import diffusers
import pytest
import torch
from torch import nn

from dbcache import enable_cache
from subjects.builders import generate, stable_diffusion, stable_diffusion_xl
from tests.forecast.support import gain, uncorrected
from tests.support import Euler, blocks_run, sample, warnings

each_pipeline = pytest.mark.parametrize("build", [stable_diffusion, stable_diffusion_xl])


@each_pipeline
@pytest.mark.parametrize("scheduler", ["DDIM", "EulerDiscrete", "EulerAncestralDiscrete", "DPMSolverMultistep", "PNDM"])
def test_a_unets_calls_are_skipped_and_one_is_the_uncached_run(build, scheduler, caplog):
    pipe, call = build()
    pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(pipe.scheduler.config, skip_prk_steps=True)
    call |= {"num_inference_steps": 24}
    with blocks_run(pipe, [pipe.unet.mid_block]) as uncached:
        reference = generate(pipe, call)
    cache = enable_cache(pipe, speedup=3)
    with blocks_run(pipe, [pipe.unet.mid_block]) as ran:
        ours, plan = generate(pipe, call), cache.stats.plan
    assert len(ran) == len(uncached) // 3 == plan.count("1")
    assert ["adds noise" in each for each in warnings(caplog)] == [True] * ("Ancestral" in scheduler)
    assert (ours - reference).norm() < 0.2 * reference.norm()
    with cache.override(speedup=1):
        assert torch.equal(generate(pipe, call), reference)


@each_pipeline
def test_the_threshold_rule_is_refused_with_the_mend(build):
    pipe, call = build()
    mend = r"found no list of blocks.*speedup="
    pytest.raises(ValueError, enable_cache, pipe, threshold=0.24).match(mend)
    cache = enable_cache(pipe, speedup=2)
    with (
        blocks_run(pipe, [pipe.unet.mid_block]) as ran,
        pytest.raises(ValueError, match=mend),
        cache.override(threshold=0.24),
    ):
        generate(pipe, call)
    assert not ran


class Blockless(nn.Module):
    calls = 0

    def forward(self, x, timestep):
        self.calls += 1
        return torch.tanh(x) * (1 + timestep / 1000)


def test_a_module_with_no_blocks_or_weights_is_skipped_and_corrected():
    model, scheduler = Blockless(), Euler()
    reference = sample(model, scheduler, 30)
    cache = enable_cache(model, speedup=3, scheduler=scheduler)
    ours = sample(model, scheduler, 30)
    assert model.calls == 30 + 10
    with uncorrected(), cache.override(plan=cache.stats.plan):
        assert gain(ours, sample(model, scheduler, 30), reference) > 3
