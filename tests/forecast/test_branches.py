"""No call is handed another branch's output, and a step at which the branches or their conditioning change computes."""

import dataclasses
import functools
import random

import diffusers
import pytest
import torch
from torch import nn

from dbcache import demo, enable_cache
from subjects.builders import flux_controlnet, generate, wan_modular
from subjects.weights import noise
from tests.forecast.support import gain, uncorrected
from tests.support import Euler, Toy, blocks_run


class Echo(nn.Module):
    """Its output tells which prompt it was computed for."""

    calls = 0

    def forward(self, x, timestep, prompt):
        self.calls += 1
        return prompt.expand_as(x) * 1.0


@pytest.mark.parametrize("seed", range(24))
@torch.no_grad()
def test_each_call_gets_its_own_prompts_output_however_branches_come_go_and_swap(seed):
    rng, model, scheduler = random.Random(seed), Echo(), Euler()
    prompts, x, asked = list(noise(4, 1, 1, 8)), noise(1, 5, 8), 0
    changes = {0, *rng.sample(range(1, 30), 2)}
    cache = enable_cache(model, speedup=2, scheduler=scheduler)
    scheduler.set_timesteps(30)
    for step, t in enumerate(scheduler.timesteps):
        if step in changes:
            active = rng.sample(prompts, rng.randint(1, 3))
        for prompt in active:
            output = model(x, t, prompt.clone() if seed % 2 else prompt)  # some pipelines build theirs anew each time
            assert torch.equal(output, prompt.expand_as(x))
            asked += 1
        x = scheduler.step(output, t, x).prev_sample
    assert (model.calls > asked / 2) == ("speedup_missed" in cache.stats.note_codes)
    assert model.calls < 0.6 * asked


@torch.no_grad()
def test_one_hot_prompts_that_trade_places_in_a_batch_are_seen_to_change():
    model, scheduler, x, prompts = Echo(), Euler(), noise(2, 5, 8), torch.eye(8)[:2, None]
    enable_cache(model, plan="10000000", scheduler=scheduler)
    scheduler.set_timesteps(8)
    for step, t in enumerate(scheduler.timesteps):
        prompts = prompts.flip(0) if step == 4 else prompts
        output = model(x, t, prompts)
        assert torch.equal(output, prompts.expand_as(x))
        x = scheduler.step(output, t, x).prev_sample
    assert model.calls == 2


@dataclasses.dataclass
class Conditioning:
    prompt: torch.Tensor


class Unwraps(Echo):
    def forward(self, x, timestep, conditioning):
        return super().forward(x, timestep, conditioning.prompt)


@pytest.mark.parametrize("turn", [lambda step: step // 11, lambda step: step % 2], ids=["changes", "alternates"])
@torch.no_grad()
def test_a_prompt_within_a_dataclass_that_changes_or_alternates_is_followed(turn):
    model, scheduler, x, prompts = Unwraps(), Euler(), noise(1, 5, 8), list(noise(3, 1, 1, 8))
    enable_cache(model, scheduler=scheduler)
    scheduler.set_timesteps(30)
    for step, t in enumerate(scheduler.timesteps):
        output = model(x, t, Conditioning(prompts[turn(step)].clone()))
        assert torch.equal(output, prompts[turn(step)].expand_as(x))
        x = scheduler.step(output, t, x).prev_sample
    assert model.calls == (30 if turn(1) else 15)


class Tells(nn.Module):
    def forward(self, x, timestep):
        return x.mean().round().expand_as(x) + (timestep < 0)


@pytest.mark.parametrize("extra", ["a tile that ends", "one other latent", "one other time"])
@pytest.mark.parametrize("at", range(8, 16))
@torch.no_grad()
def test_calls_of_one_conditioning_are_told_apart(extra, at):
    model, scheduler, x = Tells(), Euler(), 0.1 * noise(1, 5, 8)
    cache = enable_cache(model, speedup=3, scheduler=scheduler)
    scheduler.set_timesteps(30)
    for step, t in enumerate(scheduler.timesteps):
        if step < at if extra == "a tile that ends" else step == at:
            assert model(*((x, -t) if extra == "one other time" else (x + 5, t))).all()
        output = model(x, t)
        assert not output.any()
        x = scheduler.step(output, t, x).prev_sample
    assert cache.stats.plan.count("0") >= 15


@functools.cache
def wan():
    return demo.load_pipeline()


@torch.no_grad()
def wan_loop(scales, steps, **settings):
    """An own loop on the bundled model. `scales(step)` gives the weight of each prompt that is called."""
    pipe, x = wan(), noise(1, 3, 3, 32, 32, seed=5)
    scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    cache = enable_cache([pipe.transformer, pipe.transformer_2], scheduler=scheduler, **settings)
    embed = functools.cache(lambda text: pipe.encode_prompt(text, None, False, max_sequence_length=8)[0])
    scheduler.set_timesteps(steps)
    with cache.request(scheduler=scheduler, boundary=875):
        for step, t in enumerate(scheduler.timesteps):
            model = pipe.transformer if t >= 875 else pipe.transformer_2
            v = sum(scale * model(x, t[None], embed(text)).sample for text, scale in scales(step).items())
            x = scheduler.step(v, t, x).prev_sample
    return x, cache.stats


def decibels(result, reference):
    return float(-10 * ((result.clamp(-1, 1) - reference.clamp(-1, 1)).square().mean() / 4).log10())


@pytest.mark.parametrize("settings", [{}, {"warmup": 2}], ids=str)
def test_guidance_that_starts_at_the_second_step_costs_no_quality(settings):
    def scales(step):
        return {demo.PROMPTS[0]: 4, "": -3} if step else {demo.PROMPTS[0]: 1}

    (reference, _), (ours, stats) = wan_loop(scales, 30, enabled=False), wan_loop(scales, 30, speedup=3, **settings)
    assert "1" in stats.plan[1:3] and 3 * stats.blocks_run <= stats.blocks_total
    assert decibels(ours, reference) > 33


def test_an_extra_prompt_that_ends_is_not_taken_for_the_negative_one():
    def scales(step):
        return {demo.PROMPTS[0]: 3, demo.PROMPTS[1]: 1, "": -3} if step < 10 else {demo.PROMPTS[0]: 4, "": -3}

    def extra_last(step):
        return dict(sorted(scales(step).items(), key=lambda item: item[0] == demo.PROMPTS[1]))

    (ours, stats), (in_place, _) = wan_loop(scales, 24, speedup=3), wan_loop(extra_last, 24, speedup=3)
    assert [each.branch for each in stats.decisions if each.step == 10] == ["0", "2"]
    assert "1" in stats.plan[10:12] and 3 * stats.blocks_run <= stats.blocks_total
    torch.testing.assert_close(ours, in_place, rtol=0, atol=1e-3)


def test_a_guider_that_starts_late_computes_that_step_within_the_budget():
    pipe, call = wan_modular()
    pipe.update_components(guider=diffusers.ClassifierFreeGuidance(3.0, start=0.3))
    call |= {"num_inference_steps": 30}
    with blocks_run(pipe) as uncached:
        generate(pipe, call)
    cache = enable_cache(pipe, speedup=3)
    with blocks_run(pipe) as ran:
        generate(pipe, call)
    first = next(each for each in cache.stats.decisions if each.branch != cache.stats.decisions[0].branch)
    assert (first.step, first.skipped) == (9, False)
    assert 3 * len(ran) <= len(uncached)


def test_a_controlnet_that_starts_and_ends_computes_those_steps_and_is_no_worse_than_reuse():
    pipe, call = flux_controlnet()
    call |= {"num_inference_steps": 30, "control_guidance_start": 0.1, "control_guidance_end": 0.8}
    reference = generate(pipe, call)
    cache = enable_cache(pipe, speedup=3)
    ours, plan = generate(pipe, call), cache.stats.plan
    assert (plan[3], plan[24], plan.count("1")) == ("1", "1", 10)
    with uncorrected(), cache.override(plan=plan):
        assert gain(ours, generate(pipe, call), reference) > 0


@torch.no_grad()
def test_what_a_first_call_fills_for_the_later_ones_is_no_conditioning():
    """As the serving stacks call Qwen-Image-2.1."""

    class QwenImage21Transformer2DModel(Toy):
        def forward(self, x, timestep, prefix_caches):
            prefix_caches.setdefault("keys", x.clone())
            return super().forward(x, timestep)

    model, scheduler, x, caches = QwenImage21Transformer2DModel(), Euler(), noise(1, 5, 8), {}
    cache = enable_cache(model, plan="10010010", scheduler=scheduler)
    scheduler.set_timesteps(8)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t, caches), t, x).prev_sample
    assert cache.stats.plan == "10010010"


class Pooled(Toy):
    def forward(self, x, timestep, prompt):
        return super().forward(x, timestep) + prompt.mean()


@torch.no_grad()
def test_prompts_of_two_lengths_are_told_apart_where_rounding_makes_two_timesteps_equal():
    model = Pooled()
    even = torch.linspace(1, 0, 51)
    sigmas = 12 * even / (1 + 11 * even)
    prompts = [noise(1, 7, 8), noise(1, 3, 8, seed=1)]
    cache = enable_cache(model, speedup=2)
    x = noise(1, 5, 8)
    with blocks_run(model) as ran, cache.request(sigmas=sigmas):
        for step in range(50):
            cond, uncond = (model(x, (1000 * sigmas[step]).bfloat16(), prompt) for prompt in prompts)
            x = x + (sigmas[step + 1] - sigmas[step]) * (2 * cond - uncond)
    assert len(ran) == 25 * 2 * 4
