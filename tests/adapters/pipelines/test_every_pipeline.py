"""Every DiT pipeline of diffusers, built small, under both rules. A new one is taken up unasked, and must pass."""

import pytest

from dbcache import DBCacheConfig
from subjects import pipelines
from tests.adapters.pipelines.census import COMPUTE_IN_FULL, NOT_RUN, PIPELINES, RUN, SHORTFALLS, SPEEDUP, THRESHOLD
from tests.adapters.pipelines.reference import Reference
from tests.support import ALWAYS, RULES, slow, warnings

# The default run takes those that drive their scheduler oddly.
QUICK = ("CogVideoX", "Cosmos2TextToImage", "LTXCondition", "SanaSprint", "SkyReelsV2DiffusionForcing")
SKIPPING = {THRESHOLD: ALWAYS, SPEEDUP: RULES["speedup"]}
IDLE = {"threshold 0": DBCacheConfig(threshold=0, warmup=1), "speedup 1": DBCacheConfig(speedup=1)}


@pytest.fixture(scope="module", params=[name if name.removesuffix("Pipeline") in QUICK else slow(name) for name in RUN])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def reference(name):
    return Reference(*pipelines.make(name))


def test_every_name_in_the_census_is_a_dit_pipeline_of_diffusers():
    assert {*NOT_RUN, *COMPUTE_IN_FULL, *SHORTFALLS} <= set(PIPELINES)
    assert {"WanPipeline", "FluxModularPipeline", *(f"{name}Pipeline" for name in QUICK)} <= set(RUN)


@pytest.mark.parametrize("config", IDLE.values(), ids=IDLE)
def test_with_nothing_skipped_the_result_is_the_uncached_one(reference, config):
    assert reference.cached(config)[0] == reference.uncached


@pytest.mark.parametrize("rule", SKIPPING)
def test_blocks_are_skipped_and_the_result_is_close_or_a_warning_says_why_not(name, reference, rule, caplog, request):
    result, requests = reference.cached(SKIPPING[rule])
    if name in COMPUTE_IN_FULL:
        assert result == reference.uncached
        assert COMPUTE_IN_FULL[name][1] in " ".join(warnings(caplog))
        return
    assert {stats.completed for stats in requests} == {True}
    # Some pipelines call the model between their loops too, so the totals may differ.
    assert sum(stats.blocks_total - stats.blocks_run for stats in requests) == reference.uncached.blocks - result.blocks
    # The threshold rule computes two steps, and then one in three. Short loops pay more for that start.
    share = 0.7 if rule == THRESHOLD else 0.5
    assert sum(stats.blocks_run - share * stats.blocks_total for stats in requests) <= 0
    assert result.output.isfinite().all()
    if rule in SHORTFALLS.get(name, ()):
        assert reference.wrong_steps(result) < (12 if name.startswith("MiniMaxH3Image") else 5)
        request.applymarker(pytest.mark.xfail(reason="a known shortfall, on random weights", strict=True))
    assert 0 < reference.wrong_steps(result) < 1


def test_the_one_said_to_fail_in_diffusers_still_does():
    pipe, call = pipelines.make("EasyAnimateControlPipeline")
    with pytest.raises(TypeError, match="text_encoder_index"):
        pipe(**call)
