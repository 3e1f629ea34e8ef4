"""Wan2.2 with layerwise offloading, and with compilation, against a server that has neither."""

import pytest
import torch

from tests.stacks.sglang.launch import CLIP, FP32, distance

pytestmark = pytest.mark.stack

SHORT = CLIP | {"num_inference_steps": 20}
REQUESTS = {"rule": SHORT, "speedup": SHORT | {"cache_dit_params": {"speedup": 3}}, "rule again": SHORT}
ON = {"DBCACHE_ENABLED": "true"}
ALL_BLOCKS = 20 * 2 * 12


@pytest.fixture(scope="module")
def plain(serve):
    return serve("wan", ON, REQUESTS, *FP32)


def test_layerwise_offloading_changes_nothing(serve, plain):
    offloaded = serve("wan", ON, REQUESTS, *FP32, "--dit-layerwise-offload", "true", "--pin-cpu-memory", "false")
    for name in REQUESTS:
        assert offloaded[name].offloaded > plain[name].offloaded == 0
        assert offloaded[name].blocks == plain[name].blocks and sum(plain[name].blocks[0]) < ALL_BLOCKS
        assert torch.equal(offloaded[name].latents, plain[name].latents)


def test_compilation_changes_nothing(serve, plain):
    arguments = "--enable-torch-compile", "true", "--offload-during-compile", "false"
    compiled = serve("wan", ON | {"TORCHDYNAMO_DISABLE": "0"}, REQUESTS, *FP32, *arguments)
    for name in REQUESTS:
        assert compiled[name].graphs > plain[name].graphs == 0
        assert compiled[name].blocks == plain[name].blocks
        assert distance(compiled[name].latents, plain[name].latents) < 1e-4  # fp32 rounding, where fused paths differ
