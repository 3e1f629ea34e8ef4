"""`speedup` under step execution, where requests share batches. The model is a small Qwen-Image."""

import gc
import logging
import random

import pytest
import torch

from tests.stacks.vllm_omni.engine import start
from tests.stacks.vllm_omni.worker import OFF, relative_error, start_worker

pytestmark = pytest.mark.stack

BLOCKS = "transformer.transformer_blocks"
BLOCKS_IN_A_STEP = 8  # four, for each of two guidance branches
PROMPT = {"prompt": "a cat", "negative_prompt": "blur"}
SIZE = {"height": 64, "width": 64}
STEPWISE = {"step_execution": True, "max_num_seqs": 8}
ROUNDING = 1e-4  # between a request in a batch and alone, also with no cache


@pytest.fixture
def worker(checkpoint, lines):
    with start_worker(checkpoint("qwen_image"), BLOCKS, warm_up=True, **STEPWISE) as worker:
        yield worker


def add(worker, settings, steps=12, seed=0, prompt=PROMPT):
    return worker.add(prompt, settings, num_inference_steps=steps, seed=seed, **SIZE)


def alone(worker, *request):
    name = add(worker, *request)
    worker.run_all()
    return worker.outputs_of(name)[0]


def live(kind):
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def open_caches():
    from dbcache.stepcache.outputs import Outputs

    return sum(outputs.nbytes > 0 for outputs in live(Outputs))


def test_requests_that_share_batches_give_what_they_give_alone(worker):
    longer = {"prompt": "a red circle that moves to the left", "negative_prompt": "text"}
    requests = [
        ({"speedup": 3}, 24, 0),
        ({"computed_steps": 5}, 17, 1, longer),
        (OFF, 6, 2),
        ({"speedup": 2}, 12, 3, longer),
        ({"plan": "110100100"}, 9, 4),
        ({"speedup": 2}, 2, 5),
    ]
    names = []
    for request in requests:  # each arrives one batch after the last
        names.append(add(worker, *request))
        worker.run_batch()
    worker.run_all()

    places = [sum(name in batch for batch in worker.batches) for name in names]
    assert places == [8, 5, 6, 6, 4, 1]  # one for each computed step
    assert max(map(len, worker.batches)) == 6
    assert worker.blocks_run == len(worker.batches) * BLOCKS_IN_A_STEP
    for name, request in zip(names, requests, strict=True):
        assert relative_error(worker.outputs_of(name)[0], alone(worker, *request)) < ROUNDING


def test_it_is_as_close_as_without_step_execution(checkpoint, lines):
    def run(**arguments):
        with start_worker(checkpoint("qwen_image"), BLOCKS, **arguments) as worker:
            return [worker.generate(PROMPT, each, num_inference_steps=24, **SIZE) for each in ways]

    ways = [OFF, {"speedup": 1}, {"speedup": 3}]
    off, unskipped, fast = run(**STEPWISE)
    assert lines[-1].endswith(": 8 of 24 steps computed")
    whole_off, _, whole_fast = run()
    ways = [None]
    (stock,) = run(cache_backend="none", **STEPWISE)

    print(f"speedup=3: {fast.errors(off)} under step execution, {whole_fast.errors(whole_off)} without")
    assert off.equals(stock) and unskipped.equals(stock)
    assert fast.blocks == whole_fast.blocks == stock.blocks / 3
    assert 0 < fast.errors(off)[0] < 1.25 * whole_fast.errors(whole_off)[0]


def test_cancelled_and_failed_requests_are_freed_and_leave_the_others_alone(worker, lines):
    expected = alone(worker, {"speedup": 2})
    kept, cancelled, failing = (add(worker, {"speedup": 2}, 12, seed) for seed in range(3))
    refused = [add(worker, settings) for settings in ({"threshold": 0.2}, {"speedup": "fast"}, {"plan": "101"})]
    worker.run_batch()
    worker.run_batch()
    assert open_caches() == 3

    worker.engine.abort(cancelled)
    worker.runner.state_cache[failing].scheduler.sigmas = torch.zeros(0)
    gc.disable()  # they must not wait for the collector
    try:
        worker.run_batch()
        worker.run_batch()
        assert open_caches() == 1
        worker.run_all()
        assert open_caches() == 0
    finally:
        gc.enable()

    assert relative_error(worker.outputs_of(kept)[0], expected) < ROUNDING
    messages = ["out of bounds", "cannot run under step execution", "speedup is 'fast'", "plan"]
    for name, message in zip([failing, *refused], messages, strict=True):
        pytest.raises(RuntimeError, worker.outputs_of, name).match(message)
    assert sum("NOT COMPLETED" in line for line in lines) == 2


def test_200_mixed_requests_leave_no_growth(worker, monkeypatch):
    from dbcache.engine.request import Request

    runner_log = logging.getLogger(type(worker.runner).__module__)
    monkeypatch.setattr(runner_log, "disabled", True)  # pytest would keep each error's traceback
    choices = random.Random(0)
    settings = [OFF, None, {"speedup": 2}, {"speedup": 3}, {"computed_steps": 4}, {"threshold": 0.1}]

    def serve(count):
        for seed in range(count):
            name = add(worker, choices.choice(settings), choices.randint(1, 14), seed)
            for _ in range(choices.randint(0, 2)):
                worker.run_batch()
            if choices.random() < 0.2:
                worker.engine.abort(name)
        worker.run_all()
        alone(worker, {"speedup": 2})  # the stack keeps its last batch
        worker.finished.clear()
        gc.collect()
        tensors = [each for each in live(torch.Tensor) if type(each) is torch.Tensor]  # a compiler leaves fake ones
        return len(live(Request)), sum(tensor.nbytes for tensor in tensors)

    before = serve(20)
    after = serve(200)
    print(f"requests and bytes of tensors that are alive: {before} after 20 requests, {after} after 200 more")
    assert after[0] <= before[0] and after[1] <= before[1]


def test_a_profile_from_whole_requests_serves(checkpoint, tmp_path, lines):
    profile = str(tmp_path / "profile.json")
    model = checkpoint("qwen_image")
    with start_worker(model, BLOCKS, {"DBCACHE_CALIBRATE": profile, "DBCACHE_SPEEDUP": "3"}) as worker:
        worker.generate(PROMPT, num_inference_steps=12, **SIZE)
    for arguments in ({}, STEPWISE):
        with start_worker(model, BLOCKS, {"DBCACHE_PROFILE": profile, "DBCACHE_SPEEDUP": "3"}, **arguments) as worker:
            worker.generate(PROMPT, num_inference_steps=12, **SIZE)
            assert "profile" not in lines[-1]
            worker.generate(PROMPT, num_inference_steps=12, true_cfg_scale=7.0, **SIZE)
            assert "made for guidance from 3.6 to 4.4, not 7" in lines[-1]


@pytest.mark.parametrize("layout", [{"ulysses_degree": 2}, {"cfg_parallel_size": 2}], ids=["ulysses", "guidance"])
def test_two_ranks_equal_one(checkpoint, layout):
    results = []
    for ranks, arguments in ((1, {}), (2, layout)):
        cached = {"cache_backend": "dbcache", "cache_config": {"speedup": 3}}
        with start(checkpoint("qwen_image"), ranks=ranks, **cached, **STEPWISE, **arguments) as engine:
            results.append(engine.generate(PROMPT, 1, num_inference_steps=12, output_type="pil", **SIZE))
    one, two = results
    assert one.blocks == [4 * BLOCKS_IN_A_STEP]
    assert two.blocks == [one.blocks[0] // layout.get("cfg_parallel_size", 1)] * 2
    assert two.error(one) < 1e-3  # of pictures with 8 bits


@pytest.mark.parametrize(
    ("kind", "variables", "message"),
    [
        ("qwen_image", {"DBCACHE_THRESHOLD": "0.2"}, "threshold rule decides once for a whole batch"),
        ("qwen_image", {"DBCACHE_CALIBRATE": "profile.json"}, "server without --step-execution"),
        ("qwen_image", {"DBCACHE_AUDIT": "0.1"}, "server without --step-execution"),
        ("t2v", {}, "cannot serve WanPipeline under step execution"),
    ],
)
def test_refused_at_start_up(checkpoint, kind, variables, message):
    with pytest.raises(Exception, match=message), start_worker(checkpoint(kind), BLOCKS, variables, **STEPWISE):
        pass


def test_streaming_output_is_refused(checkpoint):
    server = start_worker(checkpoint("qwen_image"), BLOCKS, streaming_output=True)
    with pytest.raises(ValueError, match="cannot run with streaming output"), server:
        pass
