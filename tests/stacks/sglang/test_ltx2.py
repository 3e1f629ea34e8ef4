"""LTX-2 in two stages, and the work that its calls share. The weights are random."""

import pytest

from tests.stacks.sglang.launch import FP32, data_url, distance, png

pytestmark = pytest.mark.stack

STEPS = 24
BLOCKS = 6
CLIP = {"prompt": "a cat", "size": "128x128", "num_frames": 9, "seed": 0, "num_inference_steps": STEPS}
CLIP["generator_device"] = "cpu"
CLIPS = {
    "plain": CLIP,
    "perturbed": CLIP | {"prompt": "a cat, with STG"},
    "from an image": CLIP | {"reference_url": data_url("image/png", png())},
}
WAYS = {"off": {"enable_cache_dit": False}, "speedup": {}, "rule": {"cache_dit_params": {"max_warmup_steps": 4}}}


def serve_each_way(serve, pipeline, clips, **more):
    requests = {(clip, name): CLIPS[clip] | way for clip in clips for name, way in WAYS.items()} | more
    outcomes = serve("ltx2", {"DBCACHE_SPEEDUP": "3"}, requests, *FP32, "--pipeline-class-name", pipeline)
    assert [outcomes[name].log[-3000:] for name in requests if outcomes[name].error] == []
    return outcomes


@pytest.fixture(scope="module")
def two_stage(serve):
    return serve_each_way(serve, "LTX2TwoStagePipeline", CLIPS)


@pytest.fixture(scope="module")
def high_quality(serve):
    payback = CLIP | {"cache_dit_params": {"max_warmup_steps": 1, "payback": True}}
    return serve_each_way(serve, "LTX2TwoStageHQPipeline", ["perturbed"], payback=payback)


def check_speedup(outcomes, clip):
    """A third of the first stage's steps run, each with as many blocks as without a cache. The second runs whole."""
    off = outcomes[clip, "off"]
    cached = outcomes[clip, "speedup"]
    computed = [step for step in range(STEPS) if cached.blocks[0][step]]
    assert len(computed) == STEPS // 3
    assert [cached.blocks[0][step] for step in computed] == [off.blocks[0][step] for step in computed]
    assert cached.blocks[0][STEPS:] == off.blocks[0][STEPS:] != []
    assert "plain reuse" not in cached.log and "LTX2RefinementStage computes every step" in cached.lines[1]
    errors = [distance(cached.latents, off.latents), distance(cached.audio, off.audio)]
    print(clip, "from the uncached run:", errors)
    assert min(errors) > 0 and max(errors) < 0.05


@pytest.mark.parametrize("clip", CLIPS)
def test_speedup_in_two_stages(two_stage, clip):
    check_speedup(two_stage, clip)


def test_speedup_under_the_sampler_of_the_hq_pipeline(high_quality):
    check_speedup(high_quality, "perturbed")


def test_speedup_keeps_the_blocks_that_the_perturbed_branch_shares(two_stage, high_quality):
    assert two_stage["perturbed", "speedup"].blocks[0][0] == BLOCKS + 3  # the other three branches are one batch
    assert high_quality["perturbed", "speedup"].blocks[0][0] == 2 * (3 * BLOCKS + 3)


def test_speedup_keeps_the_cache_of_the_prompt(two_stage):
    assert [two_stage["plain", name].prompt_caches for name in WAYS] == [2, 2, 0]


def test_the_threshold_rule_in_two_stages(two_stage, high_quality):
    for outcomes, clip in [(two_stage, "plain"), (two_stage, "perturbed"), (high_quality, "perturbed")]:
        off = outcomes[clip, "off"]
        cached = outcomes[clip, "rule"]
        assert sum(cached.blocks[0]) < 0.7 * sum(off.blocks[0])
        assert 0 < distance(cached.latents, off.latents) < 0.05


def test_sglang_allows_no_cache_of_blocks_from_an_image(two_stage):
    assert two_stage["from an image", "rule"].blocks == two_stage["from an image", "off"].blocks
    assert "this request ran UNCACHED" in two_stage["from an image", "rule"].lines[0]


def test_the_hq_second_stages_scheduler_is_known_though_it_lists_a_further_sigma(high_quality):
    second_stage = high_quality["payback"].lines[1]
    assert "3 steps" in second_stage and "taken for Euler" not in high_quality["payback"].log
