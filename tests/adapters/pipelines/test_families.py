"""Whole pipelines of the families that people use most. Random weights show the mechanics, not the quality."""

from collections import Counter
from types import SimpleNamespace

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, disable_cache, enable_cache
from subjects import builders
from subjects.builders import STEPS, generate
from tests.adapters.pipelines.families import FAMILIES
from tests.support import ALWAYS, blocks_run

CACHING = {"threshold": ALWAYS, "payback": ALWAYS.replace(payback=True), "speedup": DBCacheConfig(speedup=2)}
EXACT = {
    "threshold 0": DBCacheConfig(threshold=0, warmup=1),
    "threshold 0 with payback": DBCacheConfig(threshold=0, warmup=1, payback=True),
    "speedup 1": DBCacheConfig(speedup=1),
}


@pytest.fixture(scope="module", params=FAMILIES)
def case(request):
    family = FAMILIES[request.param]
    pipe, call = family.build()
    assert type(pipe.transformer).__name__ == family.model
    with blocks_run(pipe) as ran:
        uncached = generate(pipe, call)
    return SimpleNamespace(pipe=pipe, call=call, calls=family.calls, uncached=uncached, blocks=len(ran))


def cached(pipe, call, config):
    """The result, the number of blocks that ran, and the stats."""
    cache = enable_cache(pipe, config)
    try:
        with blocks_run(pipe) as ran:
            return generate(pipe, call), len(ran), cache.stats
    finally:
        disable_cache(pipe)


def near(config):
    """Steering expects the path of a trained denoiser, which random weights do not take."""
    return 0.1 if config.speedup or config.payback else 0.03


def distance(result, reference):
    return float((result - reference).norm() / reference.norm())


@pytest.mark.parametrize("config", EXACT.values(), ids=EXACT)
def test_a_cache_that_skips_nothing_changes_nothing(case, config):
    result, ran, _ = cached(case.pipe, case.call, config)
    assert torch.equal(result, case.uncached)
    assert ran == case.blocks


@pytest.mark.parametrize("config", CACHING.values(), ids=CACHING)
def test_blocks_are_skipped_and_the_result_is_near(case, config):
    result, ran, stats = cached(case.pipe, case.call, config)
    assert stats.steps == STEPS
    assert Counter(decision.step for decision in stats.decisions) == dict(enumerate(case.calls))
    assert len({(decision.step, decision.branch) for decision in stats.decisions}) == sum(case.calls)
    if not (config.speedup and "skip_guidance_layers" in case.call):  # speedup= counts each call as whole
        assert (stats.blocks_run, stats.blocks_total) == (ran, case.blocks)
    assert ran <= case.blocks * (1 / config.speedup if config.speedup else 0.7)
    assert 0 < distance(result, case.uncached) < near(config)


def test_disabling_restores_the_pipeline(case):
    cached(case.pipe, case.call, ALWAYS)
    with blocks_run(case.pipe) as ran:
        assert torch.equal(generate(case.pipe, case.call), case.uncached)
    assert len(ran) == case.blocks


@pytest.mark.parametrize("config", CACHING.values(), ids=CACHING)
@pytest.mark.parametrize(
    ("build", "setting"),
    [(builders.flux_controlnet, "controlnet_conditioning_scale"), (builders.wan_vace, "conditioning_scale")],
)
def test_the_control_is_applied_once(build, setting, config):
    """Along the line from no control to twice as much, the cached result lies where the uncached one does."""
    pipe, call = build()
    none, once, twice = (generate(pipe, call | {setting: scale}) for scale in (0.0, 1.0, 2.0))
    result, _, stats = cached(pipe, call, config)
    assert stats.blocks_run < stats.blocks_total
    line = (twice - none).flatten() / 2
    assert abs(float((result - once).flatten() @ line / (line @ line))) < 0.03


@pytest.mark.parametrize("config", CACHING.values(), ids=CACHING)
def test_a_guider_that_leaves_out_a_block_in_a_third_call(config):
    pipe, call = builders.wan_modular()
    skip = diffusers.LayerSkipConfig([2], fqn="blocks")
    guider = diffusers.SkipLayerGuidance(3.0, skip_layer_guidance_stop=0.75, skip_layer_config=skip)
    pipe.update_components(guider=guider)
    result, ran, stats = cached(pipe, call, config)
    calls = Counter(decision.step for decision in stats.decisions)
    assert set(calls.values()) == {2, 3}
    assert ran < 0.7 * stats.blocks_total
    assert distance(result, generate(pipe, call)) < near(config)
