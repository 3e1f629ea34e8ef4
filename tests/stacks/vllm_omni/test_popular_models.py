"""The most used models whose own scheduler steps them, at a small size and with random weights."""

from dataclasses import dataclass, field

import PIL.Image
import pytest
import torch

from dbcache.integrations.vllm_omni import pipelines
from tests.stacks.vllm_omni import shrinking
from tests.stacks.vllm_omni.worker import OFF, start_worker

pytestmark = pytest.mark.stack

STEPS = 12
PROMPT = {"prompt": "a red circle", "negative_prompt": "blur"}
PICTURE = PIL.Image.linear_gradient("L").convert("RGB")
RULE = {"residual_diff_threshold": 0.9, "max_warmup_steps": 2, "max_continuous_cached_steps": 2}


@dataclass
class Case:
    blocks: str = "transformer.transformer_blocks"
    prompt: dict = field(default_factory=dict)
    params: dict = field(default_factory=dict)


CASES = {
    "qwen_image": Case(),
    "qwen_image_edit": Case(prompt={"multi_modal_data": {"image": PICTURE}}),
    "z_image": Case("transformer.layers", params={"guidance_scale": 3.0}),
    "hunyuan_video15": Case(params={"num_frames": 5, "guidance_scale": 3.0}),
}


def generate(worker, case, settings=None, steps=STEPS):
    size = {"height": 64, "width": 64, "num_inference_steps": steps}
    return worker.generate(PROMPT | case.prompt, settings, **size | case.params)


@pytest.mark.parametrize("name", CASES)
def test_both_rules(checkpoint, lines, monkeypatch, name):
    case = CASES[name]
    if hasattr(shrinking, name):
        getattr(shrinking, name)(monkeypatch, checkpoint(name))
    with start_worker(checkpoint(name), case.blocks, cache_backend="none") as worker:
        stock = generate(worker, case)
        fewer_steps = generate(worker, case, steps=STEPS // 3)
    with start_worker(checkpoint(name), case.blocks, cache_backend="cache_dit", cache_config=dict(RULE)) as worker:
        theirs = generate(worker, case)
    with start_worker(checkpoint(name), case.blocks) as worker:
        assert generate(worker, case, {"speedup": 1}).equals(stock)
        ours = generate(worker, case, RULE)
        fast = generate(worker, case, {"speedup": 3})

    print(f"{name}: speedup=3 {fast.errors(stock)}, a third of the steps {fewer_steps.errors(stock)}; {lines[-1]}")
    print(f"{name}: blocks: cache-dit {theirs.blocks}, dbcache {ours.blocks}; {ours.errors(theirs)} apart")
    assert stock.blocks == 3 * fast.blocks and lines[-1].endswith("MB held")
    assert fast.errors(stock)[0] < fewer_steps.errors(stock)[0]
    assert ours.blocks == theirs.blocks < stock.blocks and ours.equals(theirs)


def test_two_stage_ltx2_computes_its_second_stage_in_full(checkpoint, lines):
    """The stack refuses cache-dit for it."""
    case = Case(params={"num_frames": 9, "max_sequence_length": 8})
    server = {"model_class_name": "LTX2TwoStagePipeline", "dtype": torch.bfloat16}
    with start_worker(checkpoint("ltx2_two_stage"), case.blocks, cache_backend="none", **server) as worker:
        stock = generate(worker, case)
        blocks = len(worker.pipeline.transformer.transformer_blocks)
    with start_worker(checkpoint("ltx2_two_stage"), case.blocks, **server) as worker:
        assert generate(worker, case, OFF).equals(stock)
        assert generate(worker, case, {"speedup": 1}).equals(stock)
        rule = generate(worker, case, RULE)
        fast = generate(worker, case, {"speedup": 3})

    second_stage = 3 * blocks
    assert stock.blocks - second_stage == 3 * (fast.blocks - second_stage)
    assert rule.blocks < stock.blocks and lines[-1].endswith("MB held")


def test_ltx2_forecasts_video_and_audio(checkpoint):
    """With one stage, since two need bf16, whose rounding would hide the forecast's error."""
    case = Case(params={"num_frames": 9, "max_sequence_length": 8})
    with start_worker(checkpoint("ltx2"), case.blocks) as worker:
        off = generate(worker, case, OFF, steps=24)
        fewer_steps = generate(worker, case, OFF, steps=8)
        fast = generate(worker, case, {"speedup": 3}, steps=24)
    print(f"ltx2: speedup=3 {fast.errors(off)}, a third of the steps {fewer_steps.errors(off)}")
    assert fast.blocks == fewer_steps.blocks
    assert all(map(float.__lt__, fast.errors(off), fewer_steps.errors(off)))


def test_a_loop_that_has_moved_is_an_error(checkpoint, monkeypatch):
    monkeypatch.setitem(pipelines.ROWS, "QwenImagePipeline", pipelines.Row(functions=("post_decode",)))
    with start_worker(checkpoint("qwen_image"), Case.blocks) as worker:
        pytest.raises(RuntimeError, generate, worker, Case()).match("ran a loop that dbcache cannot see")
