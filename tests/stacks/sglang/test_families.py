"""Wan2.2's other models, and the other families of loop. Their weights are wholly or partly random."""

import pytest
import torch

from tests.stacks.sglang.launch import CLIP, FP32, data_url, distance, png

pytestmark = pytest.mark.stack

SPEEDUP = {"DBCACHE_SPEEDUP": "3"}
RULE = {"max_warmup_steps": 2}
WAYS = {"off": {"enable_cache_dit": False}, "speedup": {}, "rule": {"cache_dit_params": RULE}}


def each_way(request, **more):
    return {name: {"num_inference_steps": 18} | request | way for name, way in (WAYS | more).items()}


def check(outcomes, blocks_in_a_step):
    assert [each.log[-3000:] for each in list(outcomes.values())[1:] if each.error] == []
    work = {name: sum(outcomes[name].blocks[0]) for name in WAYS}
    errors = {name: distance(outcomes[name].latents, outcomes["off"].latents) for name in ("speedup", "rule")}
    print("blocks:", work, "from the uncached run:", errors)
    assert work["off"] == len(outcomes["off"].blocks[0]) * blocks_in_a_step == 3 * work["speedup"]
    assert work["rule"] < work["off"]
    for name, error in errors.items():
        assert f"{work[name]} of {work['off']} blocks ran" in outcomes[name].lines[-1]
        assert "plain reuse" not in outcomes[name].log
        assert 0 < error < 0.2  # unrelated latents lie 1.4 apart


@pytest.mark.parametrize(("model", "blocks", "steps", "frames"), [("i2v", 12, 39, 9), ("ti2v", 4, 12, 5)])
def test_wan_from_an_image_on_one_rank_and_on_two(serve, model, blocks, steps, frames):
    requests = each_way(
        CLIP | {"num_inference_steps": steps, "num_frames": frames, "reference_url": data_url("image/png", png())}
    )
    alone = serve(model, SPEEDUP, requests, *FP32)
    check(alone, 2 * blocks)
    sharded = serve(model, SPEEDUP, requests, *FP32, "--num-gpus", 2, "--ulysses-degree", 2)
    for name in WAYS:
        assert sharded[name].blocks == 2 * alone[name].blocks, sharded[name].log[-3000:]
        assert distance(sharded[name].latents, alone[name].latents) < 1e-3, name


def test_flux2_whose_blocks_defer_their_last_addition(serve):
    outcomes = serve("flux2", SPEEDUP, each_way({"prompt": "a cat", "size": "64x64", "seed": 0}), *FP32)
    check(outcomes, 6)


def test_ltx2_has_its_video_and_its_audio_corrected(serve):
    reuse = {"residual_diff_threshold": 1, "max_warmup_steps": 1, "max_continuous_cached_steps": 2}
    request = {"prompt": "a cat", "size": "64x64", "num_frames": 9, "seed": 0}
    outcomes = serve("ltx2", SPEEDUP, each_way(request, reuse={"cache_dit_params": reuse}), *FP32)
    check(outcomes, 6)
    for track in ("latents", "audio"):
        off, ours, reused = (getattr(outcomes[name], track) for name in ("off", "speedup", "reuse"))
        print(track, distance(ours, off), "against reuse:", distance(reused, off))
        assert not torch.equal(ours, off) and distance(ours, off) < distance(reused, off)


PICTURE = {"prompt": "a cat", "size": "64x64", "seed": 0}


@pytest.mark.parametrize(
    ("model", "fields", "arguments"),
    [
        ("qwen", PICTURE, ()),
        ("qwen_edit", PICTURE | {"picture": png()}, ()),
        ("z_image", PICTURE, ()),
        ("hunyuan15", PICTURE | {"num_frames": 5}, ("fp32", "--vae-precision", "fp32")),
    ],
    ids=["Qwen-Image", "Qwen-Image-Edit", "Z-Image", "HunyuanVideo 1.5"],
)
def test_a_model_with_two_guidance_branches(serve, model, fields, arguments):
    fewer = {"enable_cache_dit": False, "num_inference_steps": 6}
    outcomes = serve(model, SPEEDUP, each_way(fields, fewer=fewer), *FP32, *arguments)
    check(outcomes, 2 * 4)
    errors = {name: distance(outcomes[name].latents, outcomes["off"].latents) for name in ("speedup", "fewer")}
    print(errors)
    assert errors["speedup"] < errors["fewer"] / 3


def test_a_pipeline_of_diffusers(serve):
    outcomes = serve("qwen", SPEEDUP, each_way(PICTURE), "--backend", "diffusers", "--dit-precision", "fp32")
    check(outcomes, 18 * 2 * 4)
