"""Settings brought from cache-dit skip the same steps here, and give the same picture."""

import functools
import statistics

import cache_dit
import pytest
import torch

from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.masks import fit_mask
from subjects.builders import flux, generate, wan_t2v
from tests.support import blocks_run, slow

STEPS = 28
SETTINGS = [
    {},
    {"fn": 2, "bn": 1, "warmup": 2, "max_consecutive": None},
    {"warmup": 1, "max_consecutive": 2, "max_cached": 12},
    {"warmup": 3},
    {"warmup": 6, "warmup_interval": 2},
]
FORECASTS = [{}, {"forecast": "taylor"}, {"forecast": "taylor", "taylor_order": 2}]


def peer_config(config, **more):
    return cache_dit.DBCacheConfig(
        Fn_compute_blocks=config.fn,
        Bn_compute_blocks=config.bn,
        residual_diff_threshold=config.threshold,
        max_warmup_steps=config.warmup,
        warmup_interval=config.warmup_interval,
        max_continuous_cached_steps=config.max_consecutive or -1,
        max_cached_steps=config.max_cached or -1,
        steps_computation_mask=[int(step) for step in fit_mask(config.mask, STEPS)] or None,
        steps_computation_policy=config.mask_policy,
        **more,
    )


@functools.cache
def telling_threshold(build, fn=1):
    """One that some steps pass and others don't."""
    pipe, call = build(layers=6)
    cache = enable_cache(pipe, DBCacheConfig(threshold=0, fn=fn))
    generate(pipe, call | {"num_inference_steps": STEPS})
    return 1.7 * statistics.median(d.difference for d in cache.stats.decisions if d.difference)


def compare(build, config, **peer):
    pipe, call = build(layers=6)
    call |= {"num_inference_steps": STEPS}
    models = [model for model in (pipe.transformer, getattr(pipe, "transformer_2", None)) if model is not None]
    names = {block: (i, name) for i, model in enumerate(models) for name, block in model.named_modules()}
    cache = enable_cache(pipe, config)
    with blocks_run(pipe) as ran:
        ours, our_blocks = generate(pipe, call), ran.copy()
        ran.clear()

        stats = cache.stats
        disable_cache(pipe)
        taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=config.taylor_order)
        cache_dit.enable_cache(
            pipe,
            cache_config=peer_config(config),
            calibrator_config=taylor if config.forecast == "taylor" else None,
            **peer,
        )
        try:
            theirs = generate(pipe, call)
        finally:
            cache_dit.disable_cache(pipe)
    assert [names[block] for block in our_blocks] == [names[block] for block in ran]
    assert {"below threshold", "not below threshold"} <= {d.reason for d in stats.decisions} or config.mask
    assert any(decision.skipped for decision in stats.decisions)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("forecast", FORECASTS, ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("build", [slow(wan_t2v), flux])
def test_same_blocks_run_and_same_output(build, settings, forecast):
    threshold = telling_threshold(build, settings.get("fn", 1))
    compare(build, DBCacheConfig(threshold=threshold, **settings, **forecast))


def test_with_secondary_settings():
    threshold = telling_threshold(wan_t2v)
    secondary = {"warmup": 2, "max_consecutive": 20, "threshold": 2 * threshold}
    config = DBCacheConfig(threshold=threshold, secondary=secondary)
    modifiers = [cache_dit.ParamsModifier(cache_config=peer_config(config.for_expert(i))) for i in range(2)]
    compare(wan_t2v, config, params_modifiers=modifiers)


@pytest.mark.parametrize("policy", ["dynamic", "static"])
@pytest.mark.parametrize("mask", ["medium", "ultra"])
def test_with_a_mask_on_one_expert(mask, policy):
    compare(
        flux,
        DBCacheConfig(threshold=telling_threshold(flux), warmup=8, mask=mask, mask_policy=policy, forecast="taylor"),
    )
