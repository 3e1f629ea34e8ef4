"""The families of loop beside Wan's and FLUX's, on random weights."""

import pytest

from tests.stacks.vllm_omni.engine import attention_calls, start

pytestmark = pytest.mark.stack

STEPS = 9
WAYS = {"off": {"enabled": False}, "speedup": {"speedup": 3}, "rule": {"threshold": 1, "warmup": 1}}
SHAPES = {"ltx2": {"num_frames": 9}, "sana_video": {"num_frames": 5}, "krea2": {}}


@pytest.mark.parametrize("family", SHAPES)
def test_both_rules_skip_and_the_stats_count_what_ran(checkpoint, lines, family):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    shape = {"height": 64, "width": 64, "max_sequence_length": 8, "num_inference_steps": STEPS} | SHAPES[family]
    work = {}
    logged = {}
    with start(checkpoint(family), cache_backend="dbcache", boundary_ratio=None) as engine:
        for name, settings in WAYS.items():
            (before,) = attention_calls(1)
            params = OmniDiffusionSamplingParams(
                **shape, seed=0, output_type="latent", extra_args={"dbcache": settings}
            )
            (output,) = engine.omni.generate({"prompt": "a cat"}, params, use_tqdm=False)
            assert output.images, output.error
            work[name] = attention_calls(1)[0] - before
            logged[name] = lines[-1]
    print("calls of attention:", work, logged)
    once = 4 if family == "ltx2" else 0  # its text connectors attend too
    assert work["off"] - once == 3 * (work["speedup"] - once) and work["rule"] < work["off"]
    assert "(3.00x" in logged["speedup"] and "plain reuse" not in logged["speedup"]
