"""One small instance of each loop that is not a pipeline's own scheduler around `transformer(...)`."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import PIL.Image
import pytest
import torch

from subjects.weights import noise
from tests.stacks.vllm_omni import shrinking
from tests.stacks.vllm_omni.native import BLOCKS, WIDTH
from tests.stacks.vllm_omni.worker import OFF, start_worker

pytestmark = pytest.mark.stack

STEPS = 12
PICTURE = PIL.Image.linear_gradient("L").convert("RGB").resize((64, 64))
RULE = {"residual_diff_threshold": 0.9, "max_warmup_steps": 2, "max_continuous_cached_steps": 2}
OBSERVATION = {
    "observation/wrist_image_left": np.array(PICTURE),
    "observation/joint_position": np.zeros(7),
    "prompt": "a red circle",
}
BF16 = {"dtype": torch.bfloat16}


@dataclass
class Case:
    blocks: str
    calls_per_step: int
    prompt: dict = field(default_factory=dict)
    params: dict = field(default_factory=dict)
    server: dict = field(default_factory=dict)
    shrink: Callable = lambda patch, folder: None
    prefill_calls: int = 0  # of the same blocks, outside the loop
    extra_steps: int = 0  # that must be asked for, and do not run


CASES = {
    "cosmos3": Case(
        "transformer.gen_layers",
        2,
        params={"num_frames": 5, "guidance_scale": 3.0},
        server={"model_config": {"guardrails": False}},
    ),
    "hidream_o1": Case(
        "model.model.language_model.layers", 2, params={"guidance_scale": 3.0}, server=BF16, shrink=shrinking.hidream_o1
    ),
    "sensenova_u1": Case("transformer.layers", 2, shrink=shrinking.sensenova_u1, prefill_calls=2),
    "bagel": Case("transformer.layers", 1, server=BF16, shrink=shrinking.bagel, prefill_calls=2, extra_steps=1),
    "mammoth_moda2": Case(
        "gen_transformer.layers",
        2,
        prompt={
            "additional_information": {
                "full_hidden_states": noise(4, WIDTH),
                "full_token_ids": [1, 2, 200_000, 200_001],
                "answer_start_index": 2,
            }
        },
        params={"guidance_scale": 3.0},
    ),
    "sana_wm": Case(
        "transformer.blocks",
        2,
        prompt={"multi_modal_data": {"image": PICTURE}, "sana_wm": {"action": "w-16"}},
        params={"num_frames": 17},
        shrink=shrinking.sana_wm,
    ),
    "hunyuan_image3": Case(
        "model.layers",
        1,
        params={"height": 256, "width": 256, "guidance_scale": 3.0},
        server=BF16,
        shrink=shrinking.hunyuan_image3,
    ),
    "magi2": Case("transformer.block.layers", 1, params={"height": None, "width": None}, shrink=shrinking.magi2),
    "dreamzero": Case(
        "transformer.blocks",
        2,
        params={"extra_args": {"robot_obs": OBSERVATION, "reset": True}},
        server=BF16 | {"engine_backend": "vllm_omni.experimental.ar_diffusion.engine.ARDiffusionEngine"},
        shrink=shrinking.dreamzero,
        prefill_calls=2,
    ),
}

WITHOUT_CACHE_DIT = ("sensenova_u1", "sana_wm", "dreamzero")


@contextmanager
def start_case(checkpoint, name, variables=None, **arguments):
    folder = checkpoint(name)
    case = CASES[name]
    with pytest.MonkeyPatch.context() as patch:
        own = case.shrink(patch, folder) or {}
        with start_worker(folder, case.blocks, variables, **case.server | own | arguments) as worker:
            yield worker


def generate(worker, name, settings=None, steps=STEPS, prompt=None, **params):
    case = CASES[name]
    params = {"height": 64, "width": 64, "num_inference_steps": steps + case.extra_steps} | case.params | params
    worker.pipeline.num_inference_steps = steps  # DreamZero takes them from the server
    run = worker.generate({"prompt": "a red circle"} | case.prompt | (prompt or {}), settings, **params)
    return run._replace(blocks=run.blocks - case.prefill_calls * BLOCKS)


@pytest.mark.parametrize("name", CASES)
def test_speedup(checkpoint, lines, name):
    with start_case(checkpoint, name, cache_backend="none") as worker:
        stock = generate(worker, name)
        fewer_steps = generate(worker, name, steps=STEPS // 3)
    with start_case(checkpoint, name) as worker:
        assert generate(worker, name, {"speedup": 1}).equals(stock)
        lines.clear()
        fast = generate(worker, name, {"speedup": 3})
    print(f"{name}: speedup=3 {fast.errors(stock)}, a third of the steps {fewer_steps.errors(stock)}; {lines}")
    assert stock.blocks == STEPS * CASES[name].calls_per_step * BLOCKS == 3 * fast.blocks
    assert len(lines) == 1 and f"{fast.blocks} of {stock.blocks} blocks ran" in lines[0]
    assert lines[0].endswith("MB held")  # with no note
    assert all(map(float.__lt__, fast.errors(stock), fewer_steps.errors(stock)))


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*WITHOUT_CACHE_DIT, "bagel")])
def test_the_threshold_rule_equals_cache_dit(checkpoint, name):
    results = []
    for variables in ({}, {"DBCACHE_ENABLED": "true"}):
        with start_case(checkpoint, name, variables, cache_backend="cache_dit", cache_config=dict(RULE)) as worker:
            results.append(generate(worker, name))
    theirs, ours = results
    print(f"{name}: blocks: cache-dit {theirs.blocks}, dbcache {ours.blocks}; {ours.errors(theirs)} apart")
    assert ours.blocks == theirs.blocks < STEPS * CASES[name].calls_per_step * BLOCKS
    assert ours.equals(theirs)


def test_bagels_threshold_rule_equals_cache_dit_but_for_the_prompts_calls(checkpoint):
    """cache-dit counts the two calls that read the prompt as steps of its warm-up."""
    results = []
    for backend, warmup in (("cache_dit", 4), ("dbcache", 2)):
        rule = RULE | {"max_warmup_steps": warmup}
        with start_case(checkpoint, "bagel", cache_backend=backend, cache_config=rule) as worker:
            results.append(generate(worker, "bagel"))
    theirs, ours = results
    assert ours.blocks == theirs.blocks < STEPS * BLOCKS
    assert ours.equals(theirs)


@pytest.mark.parametrize("name", WITHOUT_CACHE_DIT)
def test_the_threshold_rule_serves_where_cache_dit_cannot_start(checkpoint, lines, name):
    message = "Failed to enable Cache-DiT|no attribute 'transformer_blocks'"
    with pytest.raises(Exception, match=message), start_case(checkpoint, name, cache_backend="cache_dit"):
        pass
    with start_case(checkpoint, name) as worker:
        off = generate(worker, name, OFF)
        assert generate(worker, name, {"threshold": 0.0}).equals(off)
        fast = generate(worker, name, RULE)
        summary = lines[-1]
        fewer_steps = generate(worker, name, OFF, steps=STEPS // 3)
    print(f"{name}: blocks: {fast.blocks} of {off.blocks}; {fast.errors(off)} apart")
    assert fast.blocks < off.blocks and f"{fast.blocks} of {off.blocks} blocks ran" in summary
    assert fast.errors(off)[0] < fewer_steps.errors(off)[0]


@pytest.mark.parametrize("name", ["bagel", "hunyuan_image3"])
def test_step_execution(checkpoint, lines, name):
    with start_case(checkpoint, name, step_execution=True) as worker:
        off = generate(worker, name, OFF)
        fewer_steps = generate(worker, name, OFF, steps=STEPS // 3)
        assert generate(worker, name, {"speedup": 1}).equals(off)
        fast = generate(worker, name, {"speedup": 3})
    print(f"{name}: speedup=3 {fast.errors(off)}, a third of the steps {fewer_steps.errors(off)}; {lines[-1]}")
    assert off.blocks == 3 * fast.blocks and lines[-1].endswith("4 of 12 steps computed")
    assert fast.errors(off)[0] < fewer_steps.errors(off)[0]


@pytest.mark.parametrize("name", ["bagel", "sensenova_u1"])
def test_a_request_for_text_runs_as_without_the_cache(checkpoint, lines, name):
    runs = []
    for backend in ("none", "dbcache"):
        with start_case(checkpoint, name, cache_backend=backend) as worker:
            prompt = {"prompt": "a red circle", "modalities": ["text"]}
            request = worker.add(prompt, RULE, extra_args={"max_tokens": 12, "max_think_tokens": 12})
            worker.run_all()
            runs.append((worker.finished[request].output["payload"]["text"], worker.blocks_run))
    assert runs[0] == runs[1] and runs[0][1] > 10 * BLOCKS
    assert lines[1:] == ["dbcache: a single step is never cached"]


def test_a_robots_session_is_never_run_twice(checkpoint):
    with pytest.raises(Exception, match="its session"), start_case(checkpoint, "dreamzero", {"DBCACHE_AUDIT": "1"}):
        pass
