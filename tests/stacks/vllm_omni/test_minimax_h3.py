"""MiniMax-H3, with its real pipeline, transformer and text encoder at a small size. The VAEs are stand-ins."""

import PIL.Image
import pytest
import torch

from tests.stacks.vllm_omni.engine import attention_calls, start
from tests.stacks.vllm_omni.native import BLOCKS
from tests.stacks.vllm_omni.worker import OFF, Run, relative_error, start_worker

pytestmark = pytest.mark.stack

STEPS = 24
PROMPT = {"prompt": "a cat"}
PICTURE = PIL.Image.linear_gradient("L").convert("RGB")
SERVER = {"trust_remote_code": True, "dtype": torch.bfloat16}
RULE = {"residual_diff_threshold": 0.1, "max_warmup_steps": 2}


def shape(steps=STEPS, **extra):
    extra_args = {"duration": 4, "aspect_ratio": "1:1"} | extra
    return {"height": 64, "width": 64, "num_inference_steps": steps, "extra_args": extra_args}


def start_h3(checkpoint, variables=None, blocks="transformer.blocks", **arguments):
    return start_worker(checkpoint("minimax_h3"), blocks, variables, **SERVER | arguments)


def generate(worker, settings=None, prompt=PROMPT, **params):
    """The outputs are the video's and the audio's latents, before the video is rounded to 8 bits."""
    decode = worker.pipeline.decode
    latents = []

    def keep_latents(video, audio, **size):
        latents.extend([video.clone(), audio.clone()])
        return decode(video, audio, **size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker.pipeline, "decode", keep_latents)
        return Run(latents, worker.generate(prompt, settings, **shape() | params).blocks)


@pytest.fixture(scope="module")
def stock(checkpoint):
    with start_h3(checkpoint, cache_backend="none") as worker:
        return generate(worker)


def test_speedup_forecasts_video_and_audio(checkpoint, stock, lines):
    with start_h3(checkpoint, cache_config={"speedup": 3, "minimax_h3_adaln_cache": True}) as worker:
        fast = generate(worker)
        summary = lines[-1]
        for settings in (OFF, {"speedup": 1}, {"threshold": 0.0}):
            assert generate(worker, settings).equals(stock)
        assert generate(worker, quality="lossless").equals(stock)
        fewer_steps = generate(worker, OFF, **shape(STEPS // 3))
        assert generate(worker, **shape(50)).blocks == 16 * BLOCKS  # the first sigmas lie 0.002 apart
    print(f"video and audio: speedup=3 {fast.errors(stock)}, a third of the steps {fewer_steps.errors(stock)}")
    assert fast.blocks == stock.blocks / 3 == STEPS * BLOCKS / 3
    assert summary.endswith("MB held") and f"{fast.blocks} of {stock.blocks} blocks ran" in summary
    for error, baseline in zip(fast.errors(stock), fewer_steps.errors(stock), strict=True):
        assert error < baseline / 3


def test_each_stream_has_its_own_sigmas(checkpoint, monkeypatch):
    from vllm_omni.diffusion.models.minimax_h3.time_request import minimax_h3_time_shift_sigmas as sigmas

    from dbcache.forecast.forecaster import Forecaster

    seen = {}
    predict = Forecaster.predict

    def note_sigmas(forecaster, *args, **kwargs):
        v = predict(forecaster, *args, **kwargs)
        seen[id(forecaster)] = forecaster.prior.path.sigma.tolist()
        return v

    monkeypatch.setattr(Forecaster, "predict", note_sigmas)
    for arguments in ({}, {"step_execution": True}):
        seen.clear()
        with start_h3(checkpoint, **arguments) as worker:
            generate(worker, {"speedup": 3})
        assert list(seen.values()) == [pytest.approx(sigmas(num_steps=STEPS, shift_scale=each)) for each in (12, 3)]


@pytest.mark.parametrize(("task", "model"), [("fl2va", "transformer"), ("ref2va", "transformers_ref")])
def test_pictures_as_conditions(checkpoint, lines, task, model):
    prompt = PROMPT | {"multi_modal_data": {"image": PICTURE}}
    with start_h3(checkpoint, blocks=f"{model}.blocks") as worker:
        off = generate(worker, OFF, prompt, **shape(12, task=task))
        fewer_steps = generate(worker, OFF, prompt, **shape(4, task=task))
        fast = generate(worker, {"speedup": 3}, prompt, **shape(12, task=task))
    print(f"video and audio: speedup=3 {fast.errors(off)}, a third of the steps {fewer_steps.errors(off)}")
    assert fast.blocks == off.blocks / 3 == 4 * BLOCKS and "reuse" not in lines[-1]
    assert all(map(float.__lt__, fast.errors(off), fewer_steps.errors(off)))


def test_the_threshold_rule_equals_cache_dit(checkpoint, stock):
    results = []
    for variables in ({}, {"DBCACHE_ENABLED": "true"}):
        with start_h3(checkpoint, variables, cache_backend="cache_dit", cache_config=dict(RULE)) as worker:
            results.append([generate(worker), generate(worker, quality="high")])
            assert worker.pipeline.is_cache_dit_enabled() == (not variables)
    for theirs, ours in zip(*results, strict=True):
        print(f"blocks: cache-dit {theirs.blocks}, dbcache {ours.blocks}, of {stock.blocks}; {ours.errors(theirs)}")
        assert ours.blocks == theirs.blocks < stock.blocks
        assert ours.equals(theirs)


def test_step_execution(checkpoint, stock):
    with start_h3(checkpoint) as worker:
        whole = generate(worker, {"speedup": 3})
    with start_h3(checkpoint, step_execution=True, max_num_seqs=4) as worker:
        assert generate(worker, {"speedup": 1}).equals(stock)
        fast = generate(worker, {"speedup": 3})
        requests = [({"speedup": 3}, shape()), ({"computed_steps": 5}, shape(13)), (OFF, shape(4))]
        alone = [worker.generate(PROMPT, settings, **params) for settings, params in requests]
        names = []
        for settings, params in requests:
            names.append(worker.add(PROMPT, settings, **params))
            worker.run_batch()
        worker.run_all()
        assert max(map(len, worker.batches)) == 3
        for name, expected in zip(names, alone, strict=True):
            assert Run(worker.outputs_of(name), 0).equals(expected)
    assert fast.blocks == whole.blocks and max(fast.errors(whole)) < 1e-4


def test_two_ulysses_ranks_equal_one(checkpoint):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    def run(ranks):
        results = []
        arguments = SERVER | {"cache_backend": "dbcache", "ulysses_degree": ranks, "output_type": "np"}
        with start(checkpoint("minimax_h3"), ranks=ranks, **arguments) as engine:
            for settings in (OFF, {"speedup": 1}, {"speedup": 3}, RULE):
                before = attention_calls(ranks)
                params = OmniDiffusionSamplingParams(seed=0, **shape(12, dbcache=settings))
                (output,) = engine.omni.generate(PROMPT, params, use_tqdm=False)
                calls = [after - earlier for after, earlier in zip(attention_calls(ranks), before, strict=True)]
                results.append(
                    (calls, [torch.as_tensor(output.images[0]), torch.as_tensor(output.multimodal_output["audio"])])
                )
        return results

    one = run(1)
    two = run(2)
    for (own_calls, own), (calls, outputs) in zip(one, two, strict=True):
        errors = list(map(relative_error, outputs, own))
        print(f"calls of attention: {calls} against {own_calls}; video and audio {errors}")
        assert calls == 2 * own_calls and max(errors) < 1e-2  # its blocks compute in bf16
    off, unskipped, fast, rule = two
    assert all(map(torch.equal, off[1], unskipped[1]))
    assert fast[0][0] == off[0][0] / 3 and rule[0][0] < off[0][0]
