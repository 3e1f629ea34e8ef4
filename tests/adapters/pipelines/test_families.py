"""Whole pipelines of the families that people use most. Random weights show the mechanics, not the quality."""

from collections import Counter

import diffusers
import pytest

from dbcache import DBCacheConfig, enable_cache
from subjects import builders
from subjects.builders import STEPS, generate
from tests.adapters.pipelines.families import FAMILIES
from tests.adapters.pipelines.reference import Reference, distance, outcome
from tests.support import ALWAYS, each_rule, slow

EXACT = {
    "threshold 0": DBCacheConfig(threshold=0, warmup=1),
    "threshold 0 with payback": DBCacheConfig(threshold=0, warmup=1, payback=True),
    "speedup 1": DBCacheConfig(speedup=1),
}
QUICK = ("Wan T2V", "Wan modular", "FLUX.1 image-to-image", "FLUX.2 Klein KV", "SD3 skip-layer guidance", "PixArt")


@pytest.fixture(scope="module", params=[name if name in QUICK else slow(name) for name in FAMILIES])
def case(request):
    family = FAMILIES[request.param]
    pipe, call = family.build()
    return Reference(pipe, call), family.calls


@pytest.mark.parametrize("config", EXACT.values(), ids=EXACT)
def test_a_cache_that_skips_nothing_changes_nothing(case, config):
    reference, _ = case
    assert reference.cached(config)[0] == reference.uncached


@each_rule
def test_blocks_are_skipped_and_the_result_is_near(case, config):
    reference, calls = case
    result, (stats,) = reference.cached(config)
    assert stats.steps == STEPS
    assert Counter(decision.step for decision in stats.decisions) == dict(enumerate(calls))
    assert len({(decision.step, decision.branch) for decision in stats.decisions}) == sum(calls)
    if not (config.speedup and "skip_guidance_layers" in reference.call):  # speedup= counts each call as whole
        assert (stats.blocks_run, stats.blocks_total) == (result.blocks, reference.uncached.blocks)
    assert result.blocks <= reference.uncached.blocks * (1 / config.speedup if config.speedup else 0.7)
    assert 0 < reference.wrong_steps(result) < 1
    if config is ALWAYS:
        assert distance(result, reference.uncached) < 0.03


def test_disabling_restores_the_pipeline(case):
    reference, _ = case
    reference.cached(ALWAYS)
    assert outcome(reference.pipe, reference.call) == reference.uncached


@each_rule
@pytest.mark.parametrize(
    ("build", "setting"),
    [(builders.flux_controlnet, "controlnet_conditioning_scale"), slow(builders.wan_vace, "conditioning_scale")],
)
def test_the_control_is_applied_once(build, setting, config):
    """Along the line from no control to twice as much, the cached result lies where the uncached one does."""
    pipe, call = build()
    none, once, twice = (generate(pipe, call | {setting: scale}) for scale in (0.0, 1.0, 2.0))
    cache = enable_cache(pipe, config)
    result = generate(pipe, call)
    assert cache.stats.blocks_run < cache.stats.blocks_total
    line = (twice - none).flatten() / 2
    assert abs(float((result - once).flatten() @ line / (line @ line))) < 0.03


@each_rule
def test_a_guider_that_leaves_out_a_block_in_a_third_call(config):
    pipe, call = builders.wan_modular()
    skip = diffusers.LayerSkipConfig([2], fqn="blocks")
    guider = diffusers.SkipLayerGuidance(3.0, skip_layer_guidance_stop=0.75, skip_layer_config=skip)
    pipe.update_components(guider=guider)
    reference = Reference(pipe, call)
    result, (stats,) = reference.cached(config)
    calls = Counter(decision.step for decision in stats.decisions)
    assert set(calls.values()) == {2, 3}
    assert result.blocks < 0.7 * stats.blocks_total
    assert reference.wrong_steps(result) < 1
