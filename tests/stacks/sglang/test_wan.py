"""Wan2.2 on one rank, at SGLang's own precision."""

import pytest
import torch

from tests.stacks.sglang.launch import CLIP, distance, lines_of

pytestmark = pytest.mark.stack

THEIRS = {"SGLANG_CACHE_DIT_ENABLED": "true", "SGLANG_CACHE_DIT_SCM_PRESET": "medium"}
THEIRS |= {"SGLANG_CACHE_DIT_SECONDARY_RDT": "0.3"}
PARAMS = {
    "variables alone": None,
    "no mask": {"scm_preset": "none", "residual_diff_threshold": 0.12},
    "static": {"scm_preset": "fast", "scm_policy": "static"},
    "bins, which cut both warm-ups": {"scm_compute_bins": [2] * 6, "scm_cache_bins": [3] * 5, "max_warmup_steps": 6},
    "more blocks": {"Fn_compute_blocks": 3, "Bn_compute_blocks": 2, "secondary": {"Fn_compute_blocks": 2}},
    "no limit": {"scm_preset": "none", "max_continuous_cached_steps": -1, "secondary": {"max_warmup_steps": 2}},
    "taylor": {"enable_taylorseer": True, "taylorseer_order": 2},
}
SHARED = {name: CLIP | {"cache_dit_params": params} for name, params in PARAMS.items()} | {
    "off": CLIP | {"enable_cache_dit": False},
    "no guidance": CLIP | {"guidance_scale": 1, "guidance_scale_2": 1, "num_inference_steps": 28},
}
REFUSED = {
    "Remove enable_teacache": CLIP | {"enable_teacache": True},
    "speedup is 0.5": CLIP | {"cache_dit_params": {"speedup": 0.5}},
    "remove scm_preset": CLIP | {"cache_dit_params": {"speedup": 3, "scm_preset": "fast"}},
    "Unknown cache_dit_params keys": CLIP | {"cache_dit_params": {"profile": "profile.json"}},
    "leave no block to skip": CLIP | {"cache_dit_params": {"Fn_compute_blocks": 12}},
}
OURS = {
    "guidance gate": CLIP | {"cfg_gate_step": 0.8, "enable_cache_dit": False},
    "speedup": CLIP | {"cache_dit_params": {"speedup": 3}},
    "payback": CLIP | {"cache_dit_params": {"payback": True}},
    "speedup, gated": CLIP | {"cfg_gate_step": 0.8, "cache_dit_params": {"speedup": 3}},
    "rule, gated": CLIP | {"cfg_gate_step": 0.8},
    "again": CLIP,
}


@pytest.fixture(scope="module")
def theirs(serve):
    return serve("wan", THEIRS, SHARED)


@pytest.fixture(scope="module")
def ours(serve):
    return serve("wan", THEIRS | {"DBCACHE_ENABLED": "true"}, SHARED | REFUSED | OURS)


def test_without_our_variables_cache_dit_runs(theirs):
    assert "cache-dit enabled on dual transformers" in theirs["variables alone"].log
    assert not lines_of(theirs["startup"]) + theirs["variables alone"].lines


@pytest.mark.parametrize("name", SHARED)
def test_the_same_steps_and_picture_as_cache_dit(theirs, ours, name):
    assert "cache-dit enabled" not in ours[name].log
    assert ours[name].blocks == theirs[name].blocks
    if name != "taylor":  # its forecast rounds otherwise in bf16, so test_flux.py compares the picture in fp32
        assert torch.equal(ours[name].latents, theirs[name].latents)
    (blocks,) = ours[name].blocks
    assert (min(blocks) < 12) == SHARED[name].get("enable_cache_dit", True)


def test_one_line_at_start_up_and_one_for_each_request(ours):
    (line,) = lines_of(ours["startup"])  # the warm-up has none
    assert "takes cache-dit's place" in line and "mask='medium'" in line and "'threshold': 0.3" in line
    for name in (*PARAMS, "speedup", "payback"):
        (line,) = ours[name].lines
        assert f"{sum(ours[name].blocks[0])} of 960 blocks ran" in line and "reuse" not in line
    assert ours["off"].lines == ["dbcache: off for this request"]


@pytest.mark.parametrize("why", REFUSED)
def test_a_request_that_cannot_be_served_fails_and_says_why(ours, why):
    assert ours[why].error and why in ours[why].log


def test_no_request_leaves_a_trace(ours):
    assert torch.equal(ours["again"].latents, ours["variables alone"].latents)


def test_a_request_can_ask_for_a_speedup(ours):
    assert sum(ours["speedup"].blocks[0]) == 13 * 24
    errors = {name: distance(ours[name].latents, ours["off"].latents) for name in ("speedup", "payback", "again")}
    print("bf16, from the uncached run:", errors)
    assert errors["speedup"] < errors["again"] and errors["payback"] < errors["again"]


def test_the_guidance_gate_works_beside_either_rule(ours):
    uncached = ours["guidance gate"]
    assert 3 * sum(ours["speedup, gated"].blocks[0]) <= sum(uncached.blocks[0]) < 960
    assert sum(ours["rule, gated"].blocks[0]) < sum(ours["again"].blocks[0])
    for name in ("speedup, gated", "rule, gated"):
        assert distance(ours[name].latents, uncached.latents) < 2 * distance(ours["again"].latents, ours["off"].latents)


def test_generate_on_four_ranks(generate, theirs):
    outcome = generate(THEIRS | {"DBCACHE_ENABLED": "true"}, "--num-gpus", 4, "--ulysses-degree", 4)
    assert outcome.blocks == theirs["variables alone"].blocks * 4, outcome.log[-3000:]
    assert len(outcome.lines) == 2
    assert distance(outcome.latents, theirs["variables alone"].latents) < 1e-2
    print("bf16, four ranks from cache-dit on one:", distance(outcome.latents, theirs["variables alone"].latents))
