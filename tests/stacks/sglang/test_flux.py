"""FLUX: two lists of blocks, another scheduler, and latents that are themselves split between the ranks."""

import pytest

from subjects.flux_model import PROMPTS
from tests.stacks.sglang.launch import FP32, check_padded, distance

pytestmark = pytest.mark.stack

IMAGE = {"prompt": PROMPTS[0], "size": "32x32", "num_inference_steps": 28, "seed": 0}
SHARED = {
    "off": IMAGE | {"enable_cache_dit": False},
    "rule": IMAGE,
    "preset": IMAGE | {"cache_dit_params": {"scm_preset": "fast", "Fn_compute_blocks": 5, "Bn_compute_blocks": 1}},
    "taylor": IMAGE | {"cache_dit_params": {"enable_taylorseer": True}},
}
OURS = {
    "speedup": IMAGE | {"cache_dit_params": {"speedup": 3}},
    "payback": IMAGE | {"cache_dit_params": {"payback": True}},
}
PADDED = {f"{name}, padded": (SHARED | OURS)[name] | {"size": "28x28"} for name in ("off", "rule", "speedup")}
PRECISION = (*FP32, "fp32")  # for the second text encoder


@pytest.fixture(scope="module")
def ours(serve):
    own_loop = {"progressive": IMAGE | {"progressive_mode": "dct_rewind"}}
    return serve("flux", {"DBCACHE_ENABLED": "true"}, own_loop | SHARED | OURS | PADDED, *PRECISION)


def test_the_same_steps_and_picture_as_cache_dit(serve, ours):
    theirs = serve("flux", {"SGLANG_CACHE_DIT_ENABLED": "true"}, SHARED, *PRECISION)
    for name in SHARED:
        assert ours[name].blocks == theirs[name].blocks, name
        assert distance(ours[name].latents, theirs[name].latents) <= (1e-4 if name == "taylor" else 0), name
        assert (sum(ours[name].blocks[0]) == 28 * 12) == (name == "off")


def test_speedup_and_payback_beat_the_rule(ours):
    errors = {name: distance(ours[name].latents, ours["off"].latents) for name in ("speedup", "payback", "rule")}
    print("FLUX, from the uncached run:", errors, {name: sum(ours[name].blocks[0]) for name in errors})
    assert sum(ours["speedup"].blocks[0]) == 9 * 12
    assert errors["speedup"] < errors["rule"] and errors["payback"] < errors["rule"]


def test_a_loop_of_its_own_is_said_to_be_uncached(ours):
    assert "this request ran UNCACHED" in ours["progressive"].log


def test_ulysses_equals_one_rank(serve, ours):
    requests = SHARED | OURS | PADDED
    sharded = serve("flux", {"DBCACHE_ENABLED": "true"}, requests, *PRECISION, "--num-gpus", 2, "--ulysses-degree", 2)
    errors = {name: distance(sharded[name].latents, ours[name].latents) for name in requests}
    print("FLUX, two ranks from one:", errors)
    for name in SHARED | OURS:
        assert sharded[name].blocks == ours[name].blocks * 2 and errors[name] < 1e-3, name
    check_padded(sharded, ours)
