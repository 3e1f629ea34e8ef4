"""Three Wan2.2 set-ups in which other caches were reported to crash, on narrow models."""

import diffusers
import pytest

from dbcache import DBCacheConfig
from dbcache.bench import ulysses
from dbcache.masks import fit_mask
from subjects import builders
from subjects.weights import build
from tests.adapters.ranks.runs import assert_as_alone, check, even, fsdp, mesh, run
from tests.adapters.ranks.world import on_ranks
from tests.support import slow, timeline

DEPLOYMENT = (
    "ENABLED=true WARMUP=4 MC=8 RDT=0.24 FN=1 BN=0 SECONDARY_WARMUP=2 SECONDARY_MC=20 SECONDARY_RDT=0.24 "
    "SECONDARY_FN=1 SECONDARY_BN=0 SCM_PRESET=medium SCM_POLICY=dynamic"
)


def deployment():
    return DBCacheConfig.from_env(dict(f"SGLANG_CACHE_DIT_{word}".split("=") for word in DEPLOYMENT.split()))


def ti2v_5b():
    """480 x 832 and 48 frames, which the pipeline makes 49: 13 x 15 x 26 tokens behind the 16x VAE."""
    parts, call = builders.wan_ti2v(layers=2, heads=2)
    model = build(type(parts.transformer), **dict(parts.transformer.config) | {"attention_head_dim": 8})
    parts.vae.register_to_config(scale_factor_spatial=16)
    pipe = diffusers.WanPipeline(None, None, parts.vae, parts.scheduler, model, expand_timesteps=True)
    pipe.set_progress_bar_config(disable=True)
    del call["image"]
    clip = {"height": 480, "width": 832, "num_frames": 48, "latents": None}
    return pipe, call | clip | {"num_inference_steps": 40, "guidance_scale": 1.0}


@pytest.mark.slow
def test_ti2v_5b_with_5070_tokens_on_ulysses_2():
    config = DBCacheConfig(threshold=0.01, max_consecutive=None)
    runs, alone = on_ranks(2, run, ti2v_5b, config, even, timeout=400), run(ti2v_5b, config)
    assert_as_alone(runs, alone)
    bytes_a_token = 2 * 16 * 4  # two tensors of width 16, in fp32
    assert alone.stats.bytes_held == 5070 * bytes_a_token
    assert [each.stats.bytes_held for each in runs] == [2535 * bytes_a_token] * 2


def t2v_a14b():
    pipe, call = builders.wan_t2v(layers=2)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=12.0)
    pipe.register_to_config(boundary_ratio=0.875)
    return pipe, call | {"num_inference_steps": 40, "guidance_scale": 4.0, "guidance_scale_2": 3.0}


@pytest.mark.slow
def test_t2v_a14b_with_the_deployments_variables_on_ulysses_4():
    config = deployment()
    runs = on_ranks(4, run, t2v_a14b, config, even)
    assert_as_alone(runs, run(t2v_a14b, config), probed=False)
    decisions, mask = runs[0].stats.decisions, fit_mask("medium", 40)
    assert {d.expert for d in decisions if d.skipped} == {"transformer", "transformer_2"}
    assert {d.expert for d in decisions if mask[d.step]} == {"transformer", "transformer_2"}
    assert not any(d.skipped for d in decisions if mask[d.step])


def i2v_a14b():
    pipe, call = builders.wan_i2v(layers=3)
    assert pipe.scheduler.config.flow_shift == 5
    pipe.register_to_config(boundary_ratio=0.875)
    return pipe, call | {"num_inference_steps": 4}


def _ulysses_2_with_weights_over_2(pipe):
    grid = mesh(shard=2, ring=1, ulysses=2)
    ulysses.shard(pipe, 2, mesh=grid, uneven=False)
    fsdp(pipe, grid["shard"])


@pytest.mark.parametrize("split", [slow(even), _ulysses_2_with_weights_over_2])
def test_i2v_a14b_in_four_steps_on_4_ranks(split):
    config = DBCacheConfig(threshold=0.24, warmup=1)
    runs = on_ranks(4, run, i2v_a14b, config, split)
    assert_as_alone(runs, run(i2v_a14b, config), probed=False)
    assert timeline(runs[0].stats) == "1010"  # each expert has two steps


@pytest.mark.slow
def test_i2v_a14b_in_more_steps():
    check(2, builders.wan_i2v, even)
