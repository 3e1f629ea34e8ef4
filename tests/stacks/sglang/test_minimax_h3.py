"""MiniMax-H3 in a real server, from the prompt to the video file. Its weights are random."""

import io
import json
import re
import wave

import pytest
import torch

from subjects.weights import noise
from tests.stacks.sglang.launch import ROOT, data_url, distance, png
from tests.stacks.sglang.minimax_h3 import BLOCKS

pytestmark = pytest.mark.stack

STEPS = 50
TARGET = {"short_edge": 64, "aspect_ratio": "1:1", "duration_seconds": 4}
# The request that the manual shows, for a small video.
CLIP = json.loads(re.search(r"-d '(.+?)'", (ROOT / "docs" / "sglang.md").read_text(), re.S)[1]) | {"target": TARGET}
OFF = {"enable_cache_dit": False}
SPEEDUP = {"DBCACHE_SPEEDUP": "3"}
RULES = {
    "rule": {"max_warmup_steps": 4},
    # cache-dit rounds the difference to bf16, by up to 1%. No step's difference lies that near this threshold.
    "tight": {"residual_diff_threshold": 0.0265, "Fn_compute_blocks": 2, "Bn_compute_blocks": 1},
    "masked": {"scm_preset": "medium"},
}
SHARED = {"off": CLIP | OFF} | {name: CLIP | {"cache_dit_params": params} for name, params in RULES.items()}
OURS = {
    "speedup": CLIP,
    "no step skipped": CLIP | {"cache_dit_params": {"speedup": 1}},
    "no block skipped": CLIP | {"cache_dit_params": {"residual_diff_threshold": 0}},
}
ONE_RANK = {
    "fewer steps": CLIP | OFF | {"num_inference_steps": STEPS // 3},
    "lossless": CLIP | {"quality": "lossless"},
}
WARM_UP = ("--warmup-mode", "server", "--warmup-resolutions", "64x64")
TWO_RANKS = ("--num-gpus", 2, "--ulysses-degree", 2)


def checked(outcomes):
    assert [each.log[-3000:] for name, each in outcomes.items() if name != "startup" and each.error] == []
    return outcomes


def distances(outcome, reference):
    """Of the video, and of the audio."""
    return torch.tensor([distance(outcome.latents, reference.latents), distance(outcome.audio, reference.audio)])


def are_equal(outcome, other):
    return torch.equal(outcome.latents, other.latents) and torch.equal(outcome.audio, other.audio)


@pytest.fixture(scope="module")
def alone(serve):
    return checked(serve("h3", SPEEDUP, SHARED | OURS | ONE_RANK, *WARM_UP))


@pytest.fixture(scope="module")
def sharded(serve):
    return checked(serve("h3", SPEEDUP, SHARED | OURS, *TWO_RANKS))


@pytest.fixture(params=["alone", "sharded"])
def ours(request):
    return request.getfixturevalue(request.param)


def test_with_nothing_skipped_the_result_is_the_uncached_one(ours):
    for name in ("no step skipped", "no block skipped"):
        assert all(blocks == [BLOCKS] * STEPS for blocks in ours[name].blocks)
        assert are_equal(ours[name], ours["off"]), name


def test_speedup_runs_a_third_of_the_blocks_and_beats_fewer_steps(ours, alone):
    cached = ours["speedup"]
    assert {sum(blocks) for blocks in cached.blocks} == {STEPS // 3 * BLOCKS}
    assert cached.lines[0].endswith("MB held")  # so there is no note, such as of plain reuse
    errors = distances(cached, ours["off"])
    with_fewer_steps = distances(alone["fewer steps"], alone["off"])
    print("video and audio from the uncached run:", errors, "and with fewer steps:", with_fewer_steps)
    assert (errors > 0).all() and (errors < with_fewer_steps / 3).all()


@pytest.mark.parametrize("arguments", [(), TWO_RANKS], ids=["one rank", "two ranks"])
def test_the_threshold_rule_gives_cache_dits_blocks_and_latents(serve, request, arguments):
    ours = request.getfixturevalue("sharded" if arguments else "alone")
    theirs = checked(serve("h3", {"SGLANG_CACHE_DIT_ENABLED": "true"}, SHARED, *arguments))
    print("blocks:", {name: sum(ours[name].blocks[0]) for name in SHARED})
    assert len({sum(ours[name].blocks[0]) for name in SHARED}) == len(SHARED)
    for name in SHARED:
        assert ours[name].blocks == theirs[name].blocks, name
        assert are_equal(ours[name], theirs[name]), name


def test_two_ranks_equal_one(sharded, alone):
    for name in SHARED | OURS:
        assert sharded[name].blocks == 2 * alone[name].blocks, name
        print(name, distances(sharded[name], alone[name]))
        assert (distances(sharded[name], alone[name]) < 1e-3).all(), name


def test_a_request_that_names_a_lossless_quality_is_uncached_as_in_sglang(alone):
    assert alone["lossless"].lines == ["dbcache: off for this request"]
    assert are_equal(alone["lossless"], alone["off"])


def sound():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 32_000, 0, "NONE", ""))
        writer.writeframes((3000 * noise(3 * 32_000, 2)).short().numpy().tobytes())
    return file.getvalue()


def test_keyframes_and_references_on_a_server_with_both_models(serve):
    keyframe = {"role": "keyframe", "type": "image", "frame_index": 0, "uri": data_url("image/png", png())}
    voice = {"role": "reference", "type": "audio", "uri": data_url("audio/wav", sound())}
    picture = {"role": "reference", "type": "image", "uri": data_url("image/png", png())}
    tasks = {"fl2va": [keyframe], "ref2va": [picture, voice]}
    ways = {
        "off": OFF,
        "speedup": {},
        "rule": {"cache_dit_params": RULES["rule"]},
        "fewer steps": OFF | {"num_inference_steps": 8},
    }
    requests = {
        (task, name): CLIP | {"task": task, "conditions": conditions, "num_inference_steps": 24} | way
        for task, conditions in tasks.items()
        for name, way in ways.items()
    }
    outcomes = checked(serve("h3", SPEEDUP, requests, "--model-variant", "fl2va+ref2va"))
    for task in tasks:
        off, cached, ruled, shorter = (outcomes[task, name] for name in ways)
        assert sum(cached.blocks[0]) == 8 * BLOCKS < sum(ruled.blocks[0]) < sum(off.blocks[0]) == 24 * BLOCKS
        assert cached.lines[0].endswith("MB held")
        print(task, distances(cached, off), "with fewer steps:", distances(shorter, off))
        assert (distances(cached, off) < distances(shorter, off) / 3).all()


def test_a_sampler_that_adds_noise_is_noticed(serve):
    clip = CLIP | {"num_inference_steps": 6}
    requests = {"off": clip | OFF, "speedup": clip, "rule": clip | {"cache_dit_params": {"residual_diff_threshold": 1}}}
    outcomes = checked(serve("h3_renoising", {"DBCACHE_COMPUTED_STEPS": "4"}, requests))
    assert [sum(outcomes[name].blocks[0]) for name in requests] == [6 * BLOCKS, 4 * BLOCKS, 4 * BLOCKS + 2]
    assert "this sampler adds noise" in outcomes["speedup"].lines[0]


def test_an_audit_decodes_both_runs_and_serves_the_uncached_one(serve, alone):
    audited = checked(serve("h3", SPEEDUP | {"DBCACHE_AUDIT": "1"}, {"clip": CLIP}))["clip"]
    print(audited.lines)
    assert audited.blocks[0] == alone["speedup"].blocks[0] + alone["off"].blocks[0]
    assert are_equal(audited, alone["off"])
    assert re.search(r"audit.* dB", audited.lines[0]) and "latents" not in audited.lines[0]
