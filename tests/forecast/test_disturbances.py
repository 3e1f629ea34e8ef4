"""What real loops do to a request: overflows, steps with no call, fades, overwritten inputs, and generators."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

from dbcache import enable_cache
from subjects import flux_model
from subjects.pretrained import psnr
from subjects.weights import noise
from tests.forecast.support import gain, uncorrected
from tests.forecast.test_branches import Echo
from tests.forecast.test_schedulers import BETAS, Exact
from tests.support import Euler, Toy, sample

START = noise(1, 1, 32, 32)


@pytest.mark.parametrize("name", ["DDPM", "DPMSolverMultistep"])
def test_an_output_that_overflows_in_one_value_leaves_the_sample_finite(name):
    def overflow(model, args, output):
        if 300 < args[1] < 600:
            output[0, 0, 0, 0] = torch.inf

    scheduler = getattr(diffusers, f"{name}Scheduler")(**BETAS, thresholding=name != "DDPM")
    model = Exact(scheduler.config)
    model.register_forward_hook(overflow)
    assert sample(model, scheduler, 30, START).isfinite().all()
    cache = enable_cache(model, speedup=3, scheduler=scheduler)
    assert sample(model, scheduler, 30, START).isfinite().all() and cache.stats.plan.count("1") == 10


@pytest.mark.parametrize("missing", [7, 8, 9])
@torch.no_grad()
def test_after_a_step_with_no_model_call_the_forecast_goes_on(missing):
    model, scheduler = Exact({}), Euler(shift=3.0)

    def run():
        scheduler.set_timesteps(30)
        x = START
        for step, t in enumerate(scheduler.timesteps):
            x = scheduler.step(Exact({})(x, t) if step == missing else model(x, t), t, x).prev_sample
        return x

    reference = run()
    cache = enable_cache(model, speedup=3, scheduler=scheduler)
    ours = run()
    assert cache.stats.completed and not cache.stats.note_codes
    with uncorrected():
        assert gain(ours, run(), reference) > 6


@pytest.mark.parametrize("start", [7, 8, 9])
@torch.no_grad()
def test_the_start_and_the_end_of_a_fade_compute(start):
    model, scheduler, x = Echo(), Euler(), noise(1, 5, 8)
    first, second = noise(2, 1, 1, 8)
    cache = enable_cache(model, speedup=3, scheduler=scheduler)
    scheduler.set_timesteps(30)
    for step, t in enumerate(scheduler.timesteps):
        prompt = first.lerp(second, min(max(step - start + 1, 0) / 9, 1))
        output = model(x, t, prompt)
        assert start + 1 < step < start + 9 or torch.equal(output, prompt.expand_as(x))
        x = scheduler.step(output, t, x).prev_sample
    assert model.calls == 10 and not cache.stats.note_codes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("at", range(10, 14))
def test_conditioning_that_is_overwritten_in_place_is_seen(mode, at):
    model, scheduler = Echo(), Euler()
    enable_cache(model, speedup=3, scheduler=scheduler)
    scheduler.set_timesteps(30)
    with mode():
        x, prompt = noise(1, 5, 8), noise(1, 1, 8)
        for step, t in enumerate(scheduler.timesteps):
            if step == at:
                prompt.neg_()
            output = model(x, t, prompt)
            assert torch.equal(output, prompt.expand_as(x))
            x = scheduler.step(output, t, x).prev_sample
    assert model.calls == 10


def steps_of(cache, model, seed):
    scheduler, x = Euler(), noise(1, 5, 8, seed=seed)
    with cache.request(scheduler=scheduler):
        scheduler.set_timesteps(24)
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t.clone()), t, x).prev_sample
            yield x


@torch.no_grad()
def test_generators_that_take_turns_each_equal_their_run_alone_and_a_plain_call_computes():
    cache = enable_cache(model := Toy(), speedup=3)
    alone = [list(steps_of(cache, model, seed)) for seed in (0, 1)]
    stray = noise(1, 5, 8, seed=5), torch.tensor(500.0)
    together = []
    for pair in zip(steps_of(cache, model, 0), steps_of(cache, model, 1), strict=True):
        together.append(pair)
        assert torch.equal(model(*stray), Toy()(*stray))
    assert all(map(torch.equal, together[-1], (alone[0][-1], alone[1][-1])))
    assert cache.stats.plan.count("1") == 8


@torch.no_grad()
def test_a_generator_may_hold_the_block_for_the_loop_that_it_feeds():
    def timesteps():
        with cache.request(scheduler=scheduler):
            scheduler.set_timesteps(24)
            yield from scheduler.timesteps

    model, scheduler, x = Toy(), Euler(), noise(1, 5, 8)
    cache = enable_cache(model, speedup=3)
    for t in timesteps():
        x = scheduler.step(model(x, t), t, x).prev_sample
    assert torch.equal(x, list(steps_of(cache, model, 0))[-1])


def test_threads_with_no_generator_never_repeat_each_others_noise():
    model, barrier = Toy(), threading.Barrier(4)
    cache = enable_cache(model, speedup=2)

    def serve(number):
        scheduler = Euler(shift=1.2345, stochastic_sampling=True)
        if number < 4:
            barrier.wait()
        x = torch.randn(1, 5, 8)
        with cache.request(scheduler=scheduler):
            sample(model, scheduler, 13 + number, x)
        return float(x.sum())

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(serve, range(40)))) == 40


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_default_rule_in_half_precision_is_as_close_as_rounding_allows(dtype):
    pipe = flux_model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    half = copy.deepcopy(pipe).to(dtype=dtype)
    prompts = list(flux_model.PROMPTS[:3])

    def latents(pipe, steps=24):
        start = noise(3, 64, 48).to(pipe.transformer.dtype)
        call = {"true_cfg_scale": 3.0, "negative_prompt": [""] * 3, "output_type": "latent"}
        return pipe(prompts, num_inference_steps=steps, latents=start, **call)[0]

    exact, uncached, fewer = latents(pipe), latents(half), latents(half, 12)
    cache = enable_cache(half)
    ours = latents(half)
    assert ours.dtype == dtype and cache.stats.plan.count("1") == 12 and not cache.stats.note_codes
    closeness, rounding = (float(psnr(each.float(), exact).mean()) for each in (ours, uncached))
    assert closeness > min(rounding, 50) - 3
    assert closeness > psnr(fewer.float(), exact).mean() + 5
