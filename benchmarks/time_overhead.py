"""The time that the cache itself takes, beside cache-dit's at the same settings. `make timings` runs it."""

import gc

import cache_dit
import pytest
import torch

from benchmarks.free_model import FreeModel, activations, under_cache_dit, under_dbcache
from benchmarks.timed import CALLS, DEVICE, DTYPES, GPU, HIDDEN, HOOKED_BLOCKS, ROUNDS, STEP_KINDS, measure, wide_wan
from dbcache import DBCacheConfig, demo, enable_cache


@pytest.mark.parametrize("cache", ["dbcache", "cache-dit"])
@pytest.mark.parametrize("kind", STEP_KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_step(benchmark, dtype, kind, cache):
    """Over 40 blocks that cost nothing."""
    gc.collect()  # cache-dit's hooks hold their tensors in cycles
    steps = (ROUNDS + 1) * CALLS + 1
    model = FreeModel(activations(HIDDEN, DTYPES[dtype], DEVICE), changing=kind == "Computed")
    under = under_dbcache if cache == "dbcache" else under_cache_dit
    with torch.no_grad(), under(model, steps, warmup=steps if kind == "Warm-up" else 1) as step:
        step()
        measure(benchmark, f"{kind} step, {dtype}", cache, step, calls=CALLS)
    assert model.computed_steps == (1 if kind == "Skipped" else steps)


@pytest.mark.parametrize("cache", ["dbcache", "uncached"])
def test_hooks(benchmark, cache, rounds=100):
    """With so many blocks, the work done once a step is negligible."""
    model = FreeModel(activations((1, 16, 16), torch.float32, DEVICE), changing=True, blocks=HOOKED_BLOCKS)
    if cache == "uncached":
        measure(benchmark, "Hooks", cache, lambda: model(model.start), rounds)
    else:
        with torch.no_grad(), under_dbcache(model, rounds + 1) as step:
            measure(benchmark, "Hooks", cache, step, rounds)
    assert model.computed_steps == rounds + 1


@pytest.mark.parametrize("cache", ["dbcache", "cache-dit", "uncached"])
def test_generation(benchmark, cache, rounds=2 if GPU else 15):
    pipe, call = wide_wan() if GPU else (demo.load_pipeline(), {"prompt": demo.PROMPTS[0]})
    pipe.set_progress_bar_config(disable=True)
    computed, config = [], DBCacheConfig(threshold=0.24)
    for model in filter(None, (pipe.transformer, pipe.transformer_2)):
        model.blocks[-1].register_forward_hook(lambda *_: computed.append(None))
    if cache == "dbcache":
        enable_cache(pipe, config)
    elif cache == "cache-dit":
        pipe.__class__ = type("WanPipeline", (type(pipe),), {})  # cache-dit patches the class
        same_settings = cache_dit.DBCacheConfig(
            Fn_compute_blocks=config.fn,
            residual_diff_threshold=config.threshold,
            max_warmup_steps=config.warmup,
            max_continuous_cached_steps=config.max_consecutive,
        )
        cache_dit.enable_cache(pipe, cache_config=same_settings)
    measure(benchmark, "Generation", cache, lambda: pipe(**call, generator=torch.Generator().manual_seed(0)), rounds)
    benchmark.extra_info["computed"] = len(computed)
    assert (len(computed) == (rounds + 1) * 2 * pipe.num_timesteps) == (cache == "uncached")
