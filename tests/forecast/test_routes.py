"""Every way to tell dbcache of a loop gives what a diffusers scheduler gives, on trained weights."""

import functools

import pytest
import torch

from dbcache import demo, enable_cache
from subjects import loops
from subjects.pretrained import psnr
from tests.support import slow, warnings

PROMPTS = demo.PROMPTS[:3]


@functools.cache
def uncached(solver, steps):
    return loops.WanStyle().generate(PROMPTS, steps=steps, solver=solver)


@functools.cache
def scored(route, solver, steps):
    clips, stats, calls = loops.cached_run(route, {"speedup": 3}, PROMPTS, steps, solver=solver)
    assert (calls, stats.note_codes, stats.completed) == (2 * (steps // 3), [], True)
    return float(psnr(clips, uncached(solver, steps)).mean())


@pytest.mark.parametrize("route", loops.ROUTES[1:])
@pytest.mark.parametrize(("solver", "steps"), [("UniPC", 30), slow("Euler", 40)])
def test_wans_loop_comes_close_to_the_run_under_a_diffusers_scheduler(route, solver, steps):
    assert scored(route, solver, steps) > scored(loops.ROUTES[0], solver, steps) - 1.5


def test_wans_loop_is_closer_than_fewer_steps():
    assert scored("counted calls", "UniPC", 30) > psnr(uncached("UniPC", 10), uncached("UniPC", 30)).mean() + 3


def test_guidance_with_momentum_is_far_ahead_of_fewer_steps():
    reference, fewer = (
        loops.WanStyle().generate(PROMPTS, steps=steps, guide=loops.guidance_with_momentum()) for steps in (30, 15)
    )
    ours, _, calls = loops.cached_run("sigmas", {"speedup": 2}, PROMPTS, 30, guide=loops.guidance_with_momentum())
    assert calls == 30
    assert psnr(ours, reference).mean() > psnr(fewer, reference).mean() + 5


@torch.no_grad()
def test_guidance_in_one_batch_gives_what_two_calls_give():
    pipe = loops.bundled()
    texts = pipe.encode_prompt(list(PROMPTS[:2]), max_sequence_length=8)
    sigmas = torch.linspace(0.85, 0, 21)
    model = pipe.transformer_2

    def clips(predict):
        x = loops.noise(2, 3, 3, 32, 32)
        with cache.request(sigmas=sigmas):
            for step, sigma in enumerate(sigmas[:-1]):
                prompted, unprompted = predict(x, 1000 * sigma)
                x = x + (sigmas[step + 1] - sigma) * unprompted.lerp(prompted, 5)
        return x

    cache = enable_cache(model, computed_steps=8)
    try:
        apart = clips(lambda x, t: [model(x, t.expand(2), text).sample for text in texts])
        together = clips(lambda x, t: model(torch.cat([x, x]), t.expand(4), torch.cat(texts)).sample.chunk(2))
    finally:
        loops.disable_cache(model)
    torch.testing.assert_close(together, apart, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"steps": 24, "calls_per_step": 1}, "stayed the same after a step of calls_per_step=1"),
        ({"steps": 6, "calls_per_step": 4}, "changed within a step of calls_per_step=4"),
        ({"steps": 20, "calls_per_step": 2}, "pass steps=12"),
    ],
)
def test_a_wrong_count_is_named_with_what_to_pass(counts, said, caplog):
    wan = loops.WanStyle()
    enable_cache(wan.experts, speedup=2, **counts)
    for _ in range(2):
        wan.generate(PROMPTS[:1], steps=12)
    assert said in " ".join(warnings(caplog))
