"""DBCACHE_SPEEDUP in a replay of TensorRT-LLM's calls for Wan2.2, on the bundled model's trained experts."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dbcache.integrations.cache_dit as cache_dit
from dbcache.demo.pipeline import WanDemoPipeline
from subjects.weights import noise
from tests.adapters.ranks.own_model import STEPS, Layout, Model, drift
from tests.adapters.ranks.world import on_ranks
from tests.support import blocks_run, warnings

GUIDANCE = 4


class Worker:
    """It enables both experts at once, refreshes each before a request, and has guidance in one batch."""

    def __init__(self, variables, *, miscount=0):
        self.pipe = WanDemoPipeline.load()
        self.experts = [self.pipe.transformer, self.pipe.transformer_2]
        self.miscount = miscount
        self.adapter = cache_dit.BlockAdapter(
            transformer=self.experts, blocks=[expert.blocks for expert in self.experts]
        )
        with mock.patch.dict(os.environ, variables):
            cache_dit.enable_cache(self.adapter, cache_config=cache_dit.DBCacheConfig(enable_separate_cfg=False))

    @torch.no_grad()
    def generate(self, steps, *, splits_guidance=False):
        """The latent, and how many calls of each expert ran."""
        scheduler = self.pipe.scheduler
        scheduler.set_timesteps(steps)
        boundary = 1000 * self.pipe.config.boundary_ratio
        high = int((scheduler.timesteps >= boundary).sum()) + self.miscount
        for expert, count in zip(self.experts, (high, steps - high), strict=True):
            cache_dit.refresh_context(expert, num_inference_steps=count, verbose=False)
        prompts = torch.cat(self.pipe.encode_prompt("a red circle moving left on grass", "", max_sequence_length=8))
        x = noise(1, 3, 3, 32, 32)
        with blocks_run(self.pipe, [expert.blocks[-1] for expert in self.experts]) as ran:
            for t in scheduler.timesteps:
                expert = self.experts[int(t < boundary)]
                if splits_guidance:
                    own = self.call(expert, x, t, prompts[dist.get_rank()][None])
                    cond, uncond = outputs = [torch.empty_like(own) for _ in range(2)]
                    dist.all_gather(outputs, own.contiguous())
                else:
                    cond, uncond = self.call(expert, torch.cat([x, x]), t, prompts).chunk(2)
                x = scheduler.step(uncond + GUIDANCE * (cond - uncond), t, x, return_dict=False)[0]
        return x, [ran.count(expert.blocks[-1]) for expert in self.experts]

    def call(self, expert, x, t, prompts):
        return expert(hidden_states=x, timestep=t.expand(len(x)), encoder_hidden_states=prompts, return_dict=False)[0]


def psnr(got, expected):
    return float(10 * (4 / (got - expected).square().mean()).log10())


@pytest.fixture(scope="module")
def uncached():
    return {steps: Worker({"DBCACHE_SPEEDUP": "1"}).generate(steps)[0] for steps in (12, 36)}


def test_both_experts_share_one_budget_and_beat_fewer_steps(uncached, caplog):
    worker = Worker({"DBCACHE_SPEEDUP": "3"})
    worker.generate(1)  # its warm-up
    latent, calls = worker.generate(36)
    assert sum(calls) == 12
    assert min(calls) > 1
    assert not warnings(caplog)
    assert psnr(latent, uncached[36]) > psnr(uncached[12], uncached[36]) + 3
    worker.generate(24)
    assert torch.equal(worker.generate(36)[0], latent)
    cache_dit.disable_cache(worker.adapter)
    again, calls = worker.generate(36)
    assert sum(calls) == 36
    assert torch.equal(again, uncached[36])


@pytest.mark.parametrize("miscount", [-3, 3])
def test_the_budget_holds_where_the_stack_splits_the_steps_wrongly(uncached, miscount):
    latent, calls = Worker({"DBCACHE_COMPUTED_STEPS": "12"}, miscount=miscount).generate(36)
    assert sum(calls) == 12
    assert psnr(latent, uncached[36]) > psnr(uncached[12], uncached[36])


def _generate(splits_guidance):
    return Worker({"DBCACHE_SPEEDUP": "3"}).generate(36, splits_guidance=splits_guidance)


@pytest.mark.parametrize("splits_guidance", [False, True], ids=["whole outputs", "a branch each"])
def test_two_ranks_equal_one(splits_guidance):
    expected, expected_calls = _generate(False)
    for latent, calls in on_ranks(2, _generate, splits_guidance):
        assert calls == expected_calls
        assert psnr(latent, expected) > 60


@torch.no_grad()
def _with_ulysses():
    model = Model()
    layout = Layout(14, dist.group.WORLD if dist.is_initialized() else None)
    with mock.patch.dict(os.environ, DBCACHE_SPEEDUP="2"):
        cache_dit.enable_cache(cache_dit.BlockAdapter(transformer=model, blocks=model.stack))
    cache_dit.refresh_context(model, num_inference_steps=STEPS)
    x = layout.shard(drift(0, 14))
    with blocks_run(model, list(model.stack)) as ran:
        for step in range(STEPS):
            x = x - model(x, torch.tensor(1 - step / STEPS), layout) / STEPS
    return x, len(ran)


def test_ranks_that_each_hold_some_tokens_equal_one():
    expected, blocks = _with_ulysses()
    shards, counts = zip(*on_ranks(2, _with_ulysses), strict=True)
    assert set(counts) == {blocks} == {4 * STEPS // 2}
    torch.testing.assert_close(torch.cat(shards, 1), expected, rtol=0, atol=1e-4)
