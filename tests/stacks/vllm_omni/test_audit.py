"""The audit and a floor in the real engine, on one rank and on two."""

import re

import pytest
import torch

import dbcache
from dbcache import demo
from tests.stacks.floors import floor_from_diffusers
from tests.stacks.vllm_omni.engine import BLOCKS, start

pytestmark = pytest.mark.stack

STEPS = 12
SMALL = {"size": (16, 16), "num_inference_steps": STEPS}
AUDITED = {"DBCACHE_SPEEDUP": "2", "DBCACHE_AUDIT": "1"}
ALL_BLOCKS = 2 * STEPS * BLOCKS


def audited_psnr(log):
    (psnr,) = set(re.findall(r"audited PSNR ([\d.]+) dB", log))
    return float(psnr)


def audited_request(checkpoint, **layout):
    with start(checkpoint("t2v"), AUDITED, **layout) as engine:
        audited = engine.wan(**SMALL)
        uncached = engine.wan({"enabled": False}, **SMALL)
    assert torch.equal(audited.latents, uncached.latents)
    assert audited.blocks == [1.5 * blocks for blocks in uncached.blocks]
    return audited


def test_an_audited_request_is_answered_uncached_and_two_ranks_measure_what_one_does(checkpoint, lines, capfd):
    audited_request(checkpoint)
    alone = audited_psnr("\n".join(lines))
    capfd.readouterr()
    audited_request(checkpoint, ranks=2, ulysses_degree=2)
    assert 10 < alone < 100 and audited_psnr(capfd.readouterr().err) == pytest.approx(alone, abs=0.3)


def test_a_floor_is_calibrated_on_mixed_requests_and_kept(checkpoint, lines, tmp_path):
    path = tmp_path / "profile.json"
    with start(
        checkpoint("t2v"), {"DBCACHE_CALIBRATE": str(path), "DBCACHE_MIN_PSNR": "20"}, output_type="np"
    ) as engine:
        for seed in range(10):
            own = {"prompt": demo.PROMPTS[seed], "seed": seed, "num_inference_steps": 10 + seed % 2 * 4}
            engine.wan(**SMALL | own, output_type="np")
    floor = dbcache.Profile.load(path).floor
    assert floor is not None and floor.samples == 2, lines[-3:]

    with start(checkpoint("t2v"), {"DBCACHE_PROFILE": str(path)}) as engine:
        assert engine.wan(**SMALL).blocks == [2 * floor.computed_steps * BLOCKS] != [ALL_BLOCKS]
        assert engine.wan(**SMALL, guidance_scale=14.0).blocks == [ALL_BLOCKS]
    assert "uncached to keep the floor" in lines[-1]


def test_a_floor_from_diffusers_is_kept(checkpoint, lines, tmp_path):
    path = tmp_path / "profile.json"
    call = {"height": 128, "width": 128, "num_frames": 9, "num_inference_steps": STEPS, "max_sequence_length": 8}
    floor = floor_from_diffusers(checkpoint("t2v"), path, demo.PROMPTS, **call, guidance_scale=4)
    with start(checkpoint("t2v"), {"DBCACHE_PROFILE": str(path)}) as engine:
        assert engine.wan(**SMALL).blocks == [2 * floor.computed_steps * BLOCKS] != [ALL_BLOCKS], lines[-1]
        assert engine.wan(**SMALL, guidance_scale_2=14.0).blocks == [ALL_BLOCKS]
    assert "guidance_scale_2 from" in lines[-1]
