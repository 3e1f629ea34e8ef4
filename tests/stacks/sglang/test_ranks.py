"""Wan2.2 in fp32, where rounding hides nothing: against diffusers, on several ranks, and calibrated."""

import pytest
import torch

import dbcache
from dbcache import demo
from tests.stacks.sglang.launch import CLIP, FP32, check_padded, distance

pytestmark = pytest.mark.stack

SPEEDUP = {"DBCACHE_SPEEDUP": "3"}
OFF = {"enable_cache_dit": False}
CLIPS = [CLIP | {"prompt": prompt, "seed": seed} for seed, prompt in enumerate(demo.PROMPTS[:3])]
SMALL = CLIP | {"size": "128x128", "num_inference_steps": 18}
MIXED = {
    "off": SMALL | OFF,
    "speedup": SMALL,
    "rule": SMALL | {"cache_dit_params": {"max_warmup_steps": 2, "Bn_compute_blocks": 1}},
    "payback": SMALL | {"cache_dit_params": {"max_warmup_steps": 2, "payback": True}},
}
PADDED = {f"{name}, padded": MIXED[name] | {"size": "96x96"} for name in ("off", "speedup", "rule")}  # 27 tokens
ROUNDING = 1e-3


@pytest.fixture(scope="module")
def alone(serve):
    clips = {("speedup", index): clip for index, clip in enumerate(CLIPS)}
    clips |= {("off", index): clip | OFF for index, clip in enumerate(CLIPS)}
    outcomes = serve("wan", SPEEDUP, MIXED | PADDED | clips, *FP32)
    assert [name for name in MIXED if sum(outcomes[name].blocks[0]) == 18 * 24] == ["off"]
    return outcomes


def test_speedup_is_as_close_as_under_diffusers(alone):
    pipe, in_sglang, in_diffusers = demo.load_pipeline(), [], []
    cache = dbcache.enable_cache(pipe, {"speedup": 3})
    for index, clip in enumerate(CLIPS):
        uncached, cached = alone["off", index], alone["speedup", index]
        assert uncached.latents.dtype == torch.float32
        assert (sum(uncached.blocks[0]), sum(cached.blocks[0])) == (40 * 24, 13 * 24)
        call = {"prompt": clip["prompt"], "latents": uncached.noise, "output_type": "latent"}
        with cache.override(enabled=False):
            reference = pipe(**call).frames
        assert distance(uncached.latents, reference) < 0.05  # SGLang does run the trained model
        in_sglang.append(distance(cached.latents, uncached.latents))
        in_diffusers.append(distance(pipe(**call).frames, reference))
    print("fp32, speedup=3 from the uncached run:", in_sglang, "and under diffusers:", in_diffusers)
    assert sum(in_sglang) < 1.2 * sum(in_diffusers)


def test_ulysses_equals_one_rank(serve, alone):
    sharded = serve("wan", SPEEDUP, MIXED | PADDED, *FP32, "--num-gpus", 2, "--ulysses-degree", 2)
    errors = {name: distance(sharded[name].latents, alone[name].latents) for name in MIXED | PADDED}
    print("fp32, two ranks from one:", errors)
    for name in MIXED:
        assert sharded[name].blocks == alone[name].blocks * 2 and errors[name] < ROUNDING, name
    check_padded(sharded, alone)


@pytest.mark.parametrize("how", [["--enable-cfg-parallel"], ["--tp-size", 2]], ids=["guidance", "tensor"])
def test_other_parallelism_equals_one_rank(serve, alone, how):
    requests = {name: MIXED[name] for name in ("speedup", "rule", "payback")}
    split = serve("wan", SPEEDUP, requests, *FP32, "--num-gpus", 2, *how)
    errors = {name: distance(split[name].latents, alone[name].latents) for name in requests}
    print("fp32, two ranks from one:", errors)
    copies = 2 if "--tp-size" in how else 1
    for name in requests:
        together = [sum(step) for step in zip(*split[name].blocks, strict=True)]
        assert len(split[name].blocks) == 2 and together == [copies * n for n in alone[name].blocks[0]], name
        assert errors[name] < ROUNDING, name


def test_calibrate_on_two_ranks_and_use_the_profile(generate, alone, tmp_path):
    path = tmp_path / "profile.json"
    other = ["--prompt", CLIPS[1]["prompt"], "--seed", 1]
    calibrating = generate({"DBCACHE_CALIBRATE": str(path)}, *FP32, *other, "--num-gpus", 2, "--ulysses-degree", 2)
    assert not calibrating.error, calibrating.log[-3000:]
    assert distance(calibrating.latents, alone["off", 1].latents) < ROUNDING
    profile = dbcache.Profile.load(path)
    assert profile.scheduler == "FlowUniPCMultistepScheduler" and profile.guided and profile.switch

    profiled, plain = generate(SPEEDUP | {"DBCACHE_PROFILE": str(path)}, *FP32), alone["speedup", 0]
    assert sum(profiled.blocks[0]) == 13 * 24
    errors = [distance(outcome.latents, alone["off", 0].latents) for outcome in (profiled, plain)]
    print("fp32, speedup=3 with a profile and without:", errors)
    assert errors[0] == errors[1]  # one request cannot both choose a plan and check it, so the default stays
    assert [tuning.speedup for tuning in profile.tunings] == [3, 4]
