"""The audit and a floor in a real server, on one rank and on two."""

import re

import pytest

import dbcache
from dbcache import demo
from subjects import flux_model
from tests.stacks.floors import floor_from_diffusers
from tests.stacks.sglang.launch import CLIP, FP32, distance

pytestmark = pytest.mark.stack

SMALL = CLIP | {"size": "128x128", "num_frames": 1, "num_inference_steps": 12}
OFF = {"enable_cache_dit": False}


def audited_psnr(outcome):
    """The ranks agree, so any of their lines will do."""
    (psnr,) = set(re.findall(r"audited PSNR ([\d.]+) dB", outcome.log))
    return float(psnr)


def test_an_audited_request_is_answered_uncached_and_two_ranks_measure_what_one_does(serve):
    variables = {"DBCACHE_SPEEDUP": "2", "DBCACHE_AUDIT": "1"}
    requests = {"audited": SMALL, "off": SMALL | OFF}
    alone = serve("wan", variables, requests, *FP32)
    sharded = serve("wan", variables, requests, *FP32, "--num-gpus", 2, "--ulysses-degree", 2)
    for outcomes in (alone, sharded):
        assert distance(outcomes["audited"].latents, outcomes["off"].latents) == 0
        assert "audited" not in outcomes["off"].log and "the audit" not in outcomes["audited"].log
    assert 10 < audited_psnr(alone["audited"]) < 100
    assert audited_psnr(sharded["audited"]) == pytest.approx(audited_psnr(alone["audited"]), abs=0.3)


def test_a_floor_is_calibrated_on_mixed_requests_and_kept(serve, tmp_path):
    path = tmp_path / "profile.json"
    mixed = [SMALL | {"prompt": demo.PROMPTS[n], "seed": n, "num_inference_steps": 10 + n % 2 * 4} for n in range(10)]
    calibrating = serve(
        "wan", {"DBCACHE_CALIBRATE": str(path), "DBCACHE_MIN_PSNR": "20"}, dict(enumerate(mixed)), *FP32
    )
    floor = dbcache.Profile.load(path).floor
    assert floor is not None and floor.samples == 2, calibrating[9].log[-3000:]

    requests = {"inside": SMALL, "outside": SMALL | {"guidance_scale": 14}}
    outcomes = serve("wan", {"DBCACHE_PROFILE": str(path)}, requests, *FP32)
    assert sum(outcomes["inside"].blocks[0]) == floor.computed_steps * 24 < 12 * 24
    assert sum(outcomes["outside"].blocks[0]) == 12 * 24 and "uncached to keep the floor" in outcomes["outside"].log


def test_wans_floor_from_diffusers_is_kept(serve, checkpoint, tmp_path):
    path = tmp_path / "profile.json"
    call = {"height": 128, "width": 128, "num_frames": 1, "num_inference_steps": 12, "max_sequence_length": 8}
    floor = floor_from_diffusers(checkpoint("wan"), path, demo.PROMPTS, **call, guidance_scale=4, guidance_scale_2=3)
    requests = {"inside": SMALL | {"guidance_scale_2": 3}, "outside": SMALL | {"guidance_scale_2": 14}}
    outcomes = serve("wan", {"DBCACHE_PROFILE": str(path)}, requests, *FP32)
    assert sum(outcomes["inside"].blocks[0]) == floor.computed_steps * 24 < 12 * 24, outcomes["inside"].lines
    assert sum(outcomes["outside"].blocks[0]) == 12 * 24 and "guidance_scale_2 from" in outcomes["outside"].log


def test_fluxs_floor_from_diffusers_is_kept(serve, checkpoint, tmp_path):
    path = tmp_path / "profile.json"
    call = {"height": 32, "width": 32, "num_inference_steps": 16, "max_sequence_length": 8, "guidance_scale": 1}
    floor = floor_from_diffusers(checkpoint("flux"), path, flux_model.PROMPTS, **call)
    image = {"prompt": flux_model.PROMPTS[0], "size": "32x32", "num_inference_steps": 16}
    inside = serve("flux", {"DBCACHE_PROFILE": str(path)}, {"inside": image})["inside"]
    assert sum(map(bool, inside.blocks[0])) == floor.computed_steps < 16, inside.lines
