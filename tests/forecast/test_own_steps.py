"""Loops that read their scheduler's sigmas, and take the steps themselves, as LTX-2's do in the serving stacks."""

import functools
import itertools

import diffusers
import pytest
import torch

from dbcache import demo, enable_cache
from subjects.weights import noise
from tests.forecast.support import gain, uncorrected
from tests.forecast.test_schedulers import BETAS, Exact
from tests.support import Euler, Toy, blocks_run, sample

STEPS = 30


def euler(velocity, x, sigma, after, step):
    return x + (after - sigma) * velocity(x, sigma)


def ancestral(velocity, x, sigma, after, step):
    down = after**2 / sigma
    x, kept = x + (down - sigma) * velocity(x, sigma), (1 - after) / (1 - down)
    return kept * x + (after**2 - (kept * down) ** 2).clamp(min=0).sqrt() * noise(*x.shape, seed=100 + step)


def midpoint(velocity, x, sigma, after, step):
    middle, v = (sigma * after).sqrt(), velocity(x, sigma)
    return x + (after - sigma) * (velocity(x + (middle - sigma) * v, middle) if after else v)


@functools.cache
def bundled():
    pipe = demo.load_pipeline()
    with torch.no_grad():
        return pipe, pipe.encode_prompt(list(demo.PROMPTS[:3]), max_sequence_length=8)


@torch.no_grad()
def clips(sampler, steps=STEPS, **settings):
    (pipe, (prompts, negatives)), scheduler = bundled(), Euler(shift=5.0)
    experts = [pipe.transformer, pipe.transformer_2]

    def velocity(x, sigma):
        expert, t = experts[bool(sigma < 0.875)], (1000 * sigma).expand(len(x))
        guided = expert(x, t, prompts).sample
        return expert(x, t, negatives).sample.lerp(guided, 4)

    cache, x = enable_cache(experts, **settings), noise(3, 3, 3, 32, 32)
    scheduler.set_timesteps(steps)
    with cache.request(scheduler=scheduler, boundary=875), blocks_run(experts) as ran:
        for step in range(steps):
            x = sampler(velocity, x, *scheduler.sigmas[step : step + 2], step)
    assert cache.stats.blocks_run == len(ran) and cache.stats.steps == steps
    return x, cache.stats


@pytest.mark.parametrize(("sampler", "least"), [(euler, 2), (ancestral, 0), (midpoint, 2)])
def test_the_forecast_beats_reuse_and_fewer_steps_and_the_stats_count_what_ran(sampler, least):
    (reference, uncached), (fewer, plain) = clips(sampler, enabled=False), clips(sampler, STEPS // 3, enabled=False)
    ours, stats = clips(sampler, speedup=3)
    assert stats.blocks_total == uncached.blocks_run
    assert stats.blocks_run == plain.blocks_run
    assert stats.completed and stats.note_codes == ["adds_noise"] * (sampler is ancestral)
    with uncorrected():
        reused, _ = clips(sampler, speedup=3)
    gains = [[gain(*each) for each in zip(ours, other, reference, strict=True)] for other in (reused, fewer)]
    assert min(sum(each) / len(each) for each in gains) > least


@torch.no_grad()
def test_a_loop_that_steps_a_model_of_noise_itself_gets_what_its_scheduler_would_give():
    scheduler, x = diffusers.DDIMScheduler(**BETAS, clip_sample=False), noise(1, 1, 32, 32)
    cache = enable_cache(model := Exact(scheduler.config), speedup=3)
    with cache.request(scheduler=scheduler):
        expected = sample(model, scheduler, 25, x)
    with cache.request(scheduler=scheduler):
        shares = [*scheduler.alphas_cumprod[scheduler.timesteps], torch.ones(())]
        for t, (share, after) in zip(scheduler.timesteps, itertools.pairwise(shares), strict=True):
            epsilon = model(x, timestep=t)
            x = (after / share).sqrt() * (x - (1 - share).sqrt() * epsilon) + (1 - after).sqrt() * epsilon
    assert cache.stats.plan.count("1") == 8 and not cache.stats.note_codes
    torch.testing.assert_close(x, expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_whoever_takes_a_step_in_the_schedulers_place_sees_no_trial():
    class Delegating(Euler):
        def step(self, model_output, timestep, sample, transition=None, return_dict=True):
            if transition:
                transition()
            return super().step(model_output, timestep, sample, return_dict=return_dict)

    model, scheduler, x, seen = Toy(), Delegating(), noise(1, 5, 8), []
    cache = enable_cache(model, speedup=2, scheduler=scheduler)
    scheduler.set_timesteps(12)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t), t, x, transition=lambda: seen.append(t)).prev_sample  # noqa: B023
    assert len(seen) == 12 and "given a function" in cache.stats.summary


class TakesSigma(Toy):
    def forward(self, x, sigma):
        return super().forward(x, 1000 * sigma)


@torch.no_grad()
def own_loop(model, scheduler, given, begin=0, steps=12):
    scheduler.set_timesteps(steps)
    x = noise(1, 5, 8)
    for sigma, after in itertools.pairwise(scheduler.sigmas[begin:]):
        x = x + (after - sigma) * model(x, given(sigma))
    return x


@pytest.mark.parametrize(("cls", "given"), [(Toy, lambda sigma: 1000 * float(sigma)), (TakesSigma, torch.clone)])
def test_a_bare_models_loop_is_followed_by_a_number_or_a_sigma_and_ends_by_itself(cls, given):
    model, scheduler, seen = cls(), Euler(), []
    enable_cache(model, speedup=3, scheduler=scheduler, on_request=seen.append)
    own_loop(model, scheduler, given)
    (stats,) = seen
    assert stats.completed and stats.plan.count("1") == 4 and not stats.note_codes


@pytest.mark.parametrize("steps", [12, 30])
def test_a_loop_whose_steps_cannot_be_seen_is_warned_of(steps, caplog):
    cache = enable_cache(model := Toy(), speedup=3)
    with cache.request(scheduler=(scheduler := Euler())):
        own_loop(model, scheduler, lambda sigma: torch.ones(1), steps=steps)
    assert cache.stats.note_codes == ["steps_not_marked"] and "every call counted as step 0" in caplog.text


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_timestep_buffer_that_is_filled_in_place_is_followed(mode):
    cache = enable_cache(model := Toy(), speedup=3)
    with mode():
        buffer, results = torch.zeros(1), []
        for given in (lambda sigma: buffer.fill_(1000 * sigma), lambda sigma: 1000 * sigma):
            with cache.request(scheduler=(scheduler := Euler())):
                results.append(own_loop(model, scheduler, given))
            assert cache.stats.plan.count("0") == 8
    assert torch.equal(*results)


def test_a_loop_that_begins_midway_is_planned_from_there():
    cache = enable_cache(model := Toy(), speedup=3)
    with cache.request(scheduler=(scheduler := Euler())):
        own_loop(model, scheduler, lambda sigma: 1000 * sigma, begin=11, steps=30)
    assert (cache.stats.completed, cache.stats.steps, cache.stats.plan.count("1")) == (True, 18, 6)  # after its first
