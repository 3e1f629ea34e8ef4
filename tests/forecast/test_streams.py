"""Loops with no scheduler object: the forms that a model's inputs and outputs take, and several outputs."""

import itertools
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn

from dbcache import enable_cache
from dbcache.forecast.path import Path
from subjects.waits import waits
from subjects.weights import noise
from tests.forecast.support import gain, uncorrected
from tests.forecast.test_schedulers import BETAS, Exact
from tests.support import Euler, sample, warnings

SIGMAS = torch.tensor(Path.shifted(30, 3).sigma, dtype=torch.float32)
START = noise(1, 1, 32, 32)


def flow(x, sigma):
    return Exact({})(x.reshape(START.shape), 1000 * torch.as_tensor(sigma).max()).reshape(x.shape)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.calls = 0

    def forward(self, x, timestep, other=None):
        self.calls += 1
        return self.function(x, timestep) if other is None else self.function(x, timestep, other)


@torch.no_grad()
def euler(velocity, sigmas=SIGMAS):
    x = START
    for sigma, after in itertools.pairwise(sigmas):
        x = x + (after.float() - sigma.float()) * velocity(x, sigma)
    return x


def under_a_scheduler():
    scheduler = Euler()
    enable_cache(model := Model(lambda x, t: flow(x, t / 1000)), speedup=3, scheduler=scheduler)
    scheduler.set_timesteps(sigmas=SIGMAS[:-1].tolist())
    x = START
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t), t, x).prev_sample
    return x


def reusing_buffers():
    given, time, returned = torch.empty_like(START), torch.empty(1), torch.empty_like(START)

    def velocity(model, x, sigma):
        output = model(given.copy_(x), time.fill_(sigma))
        v = output.clone()
        output.fill_(torch.nan)
        return v

    return lambda x, t: returned.copy_(flow(x, t)), velocity


# What the model computes, and how the loop gets v from it.
FORMS = {
    "a sigma": (flow, lambda model, x, sigma: model(x, sigma)),
    "a number": (lambda x, t: flow(x, t / 1000), lambda model, x, sigma: model(x, 1000 * float(sigma))),
    "minus v": (lambda x, t: -flow(x, t), lambda model, x, sigma: -model(x, sigma)),
    "a rising time": (lambda x, t: -flow(x, 1 - t), lambda model, x, sigma: -model(x, 1 - sigma)),
    "x0": (lambda x, t: x - t * flow(x, t), lambda model, x, sigma: (x - model(x, sigma)) / sigma),
    "a list": (lambda x, t: [flow(x[0], t)], lambda model, x, sigma: model([x[0]], sigma)[0][None]),
    "rows": (flow, lambda model, x, sigma: model(x.view(256, 4), sigma).view(x.shape)),
    "a timestep for each token": (flow, lambda model, x, sigma: model(x, torch.arange(99.0).sign() * sigma)),
    "more input channels": (
        lambda x, t: flow(x[:, :1], t),
        lambda model, x, sigma: model(torch.cat([x, START], 1), sigma),
    ),
    "a variance": (lambda x, t: torch.cat([flow(x, t), x], 1), lambda model, x, sigma: model(x, sigma)[:, :1]),
    "reference tokens": (
        lambda x, t: torch.cat([flow(x[:, :1], t), t * x[:, 1:]], 1),
        lambda model, x, sigma: model(torch.cat([x, noise(1, 3, 32, 32, seed=4)], 1), sigma)[:, :1],
    ),
    "a packed output": (
        lambda x, t: flow(x, t).mT.flatten(1),
        lambda model, x, sigma: model(x, sigma).view(x.shape).mT,
    ),
    "both v and x0": (
        lambda x, t: (v := flow(x, t), x - t * v),
        lambda model, x, sigma: (x - model(x, sigma)[1]) / sigma,
    ),
    "reused buffers": reusing_buffers(),
}
ROUTES = {
    "sigmas": ({}, lambda cache: cache.request(sigmas=SIGMAS)),
    "an object in a block": ({}, lambda cache: cache.request(scheduler=SimpleNamespace(sigmas=SIGMAS.tolist()))),
    "an object": ({"scheduler": SimpleNamespace(sigmas=SIGMAS)}, lambda cache: torch.no_grad()),
    "counted": ({"steps": 30}, lambda cache: torch.inference_mode()),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_a_diffusers_scheduler_gives(form, route):
    function, velocity = FORMS[form]
    options, block = ROUTES[route]
    cache = enable_cache(model := Model(function), speedup=3, **options)
    for run in (1, 2):
        with block(cache):
            result = euler(lambda x, sigma: velocity(model, x, sigma))
        assert (model.calls, cache.stats.note_codes, cache.stats.completed) == (10 * run, [], True)
        assert abs(gain(result, under_a_scheduler(), euler(flow))) < 0.1


def test_marked_steps_with_no_sigmas_read_them_from_the_timesteps():
    cache = enable_cache(model := Model(flow), speedup=3)
    steps = itertools.count()
    with cache.request(steps=30):
        result = euler(lambda x, sigma: cache.step(next(steps)) or model(x, sigma))
    assert abs(gain(result, under_a_scheduler(), euler(flow))) < 0.1


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("shift", [3, 12])
def test_sigmas_in_bf16_whose_neighbours_are_equal_run(shift, calls):
    sigmas = torch.tensor(Path.shifted(100, shift).sigma).bfloat16()
    assert (sigmas.diff() == 0).any()
    cache = enable_cache(model := Model(lambda x, t, prompt: flow(x, t.float()) + prompt), speedup=4)

    def velocity(x, sigma):
        return sum(model(x, sigma, 0.01 * branch) for branch in range(calls)) / calls

    reference = euler(velocity, sigmas)
    model.calls = 0
    with cache.request(sigmas=sigmas):
        result = euler(velocity, sigmas)
    assert (model.calls, len(cache.stats.plan), cache.stats.completed) == (25 * calls, 100, True)
    with uncorrected(), cache.request(sigmas=sigmas):
        assert gain(result, euler(velocity, sigmas), reference) > 6


AUDIO_SIGMAS = torch.tensor(Path.shifted(30, 12).sigma, dtype=torch.float32)


@torch.no_grad()
def video_and_audio(model, audio_sigmas):
    video, audio = START, noise(1, 64, 16, seed=1)
    for step in range(30):
        model.audio_sigma = audio_sigmas[step]
        v, audio_v = model(video, SIGMAS[step], audio)
        video = video + SIGMAS.diff()[step] * v
        audio = audio + audio_sigmas.diff()[step] * audio_v
    return video, audio


def two_outputs():
    model = Model(lambda x, t, audio: (flow(x, t), flow(audio, model.audio_sigma)))
    return model


@pytest.mark.parametrize(
    ("audio_sigmas", "given"),
    [(SIGMAS, SIGMAS), (AUDIO_SIGMAS, [SIGMAS, AUDIO_SIGMAS])],
    ids=["the same sigmas", "its own"],
)
def test_a_second_output_is_forecast_too(audio_sigmas, given):
    references = video_and_audio(two_outputs(), audio_sigmas)
    cache = enable_cache(model := two_outputs(), speedup=3)
    with cache.request(sigmas=given):
        ours = video_and_audio(model, audio_sigmas)
    assert (model.calls, cache.stats.note_codes) == (10, [])
    with uncorrected(), cache.request(sigmas=given):
        assert min(map(gain, ours, video_and_audio(model, audio_sigmas), references)) > 3


def test_a_second_output_is_closer_on_its_own_sigmas_than_on_the_firsts_and_then_than_with_reuse():
    cache, results = enable_cache(model := two_outputs(), speedup=3), []
    for given in ([SIGMAS, AUDIO_SIGMAS], SIGMAS):
        with cache.request(sigmas=given):
            results.append(video_and_audio(model, AUDIO_SIGMAS)[1])
    reference = video_and_audio(two_outputs(), AUDIO_SIGMAS)[1]
    assert gain(*results, reference) > 1
    with uncorrected(), cache.request(sigmas=SIGMAS):
        assert gain(results[1], video_and_audio(model, AUDIO_SIGMAS)[1], reference) > 1


def test_an_output_that_is_no_latent_is_reused_and_the_stats_say_so():
    cache = enable_cache(model := Model(lambda x, t: (flow(x, t), t.expand(7).clone())), plan="1001" + "0" * 26)
    seen = []
    with cache.request(sigmas=SIGMAS):
        euler(lambda x, sigma: seen.append(output := model(x, sigma)) or output[0])
    assert [float(extra[0]) for _, extra in seen[:5]] == SIGMAS[[0, 0, 0, 3, 3]].tolist()
    assert cache.stats.note_codes == ["output_reused"]


def test_a_counted_loop_that_is_no_flow_gets_plain_reuse_and_is_told_what_to_pass(caplog):
    scheduler = diffusers.DDIMScheduler(**BETAS, clip_sample=False)
    enable_cache(model := Exact(scheduler.config), speedup=3, steps=30)
    ours = sample(model, scheduler, 30, START)
    (warning,) = warnings(caplog)
    assert "plain reuse" in warning and "scheduler=" in warning
    with uncorrected():
        assert torch.equal(ours, sample(model, scheduler, 30, START))


@pytest.mark.parametrize(
    "options", [{"steps": 30}, {"scheduler": SimpleNamespace(sigmas=SIGMAS)}], ids=["counted", "sigmas"]
)
@torch.no_grad()
def test_a_call_after_an_abandoned_loop_gets_the_models_own_output(options):
    model, other = Model(flow), noise(1, 1, 32, 32, seed=7)
    for stop in range(2, 30):
        enable_cache(model, speedup=3, **options)
        euler(model, SIGMAS[: stop + 1])
        assert torch.equal(model(other, SIGMAS[stop]), flow(other, SIGMAS[stop]))


@pytest.mark.parametrize(
    ("sigmas", "said"),
    [
        ([0, 0.5, 1], "falling list"),
        ("1, 0.5, 0", "falling list"),
        (30, "falling list"),
        ([14, 1, 0], "cached_denoiser"),
        ([[1, 0.5, 0], [1, 0]], "the same"),
        ([SIGMAS, SIGMAS], "2 lists, but the model has 1"),
    ],
)
def test_bad_sigmas_are_named(sigmas, said):
    cache = enable_cache(model := Model(flow), speedup=3)
    with pytest.raises(ValueError, match=said), cache.request(sigmas=sigmas):
        euler(model)
    assert model.calls <= 1


def test_sigmas_are_read_once_and_a_view_of_them_never():
    cache = enable_cache(model := Model(lambda x, t: 0.5 * x), speedup=3)
    counts = []
    for given in (lambda sigma: sigma, lambda sigma: 1000 * sigma):
        with waits("cpu") as seen, cache.request(sigmas=SIGMAS):
            euler(lambda x, sigma, given=given: model(x, given(sigma)))
        counts.append(len(seen))
    assert counts == [3, 3 + 30]  # the sigmas, the first step and the end; and each new timestep


@pytest.mark.parametrize("rounded", [torch.int64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shift", [3, 7, 12, 17])
@pytest.mark.parametrize("steps", [28, 50])
def test_a_counted_loop_is_followed_through_rounded_timesteps_and_latents(steps, shift, rounded):
    sigmas = 0.9999 * torch.tensor(Path.shifted(steps, shift).sigma, dtype=torch.float32)
    model = Model(lambda x, t: flow(x.float(), model.sigma))

    def velocity(x, sigma):
        model.sigma = sigma
        return model(x.bfloat16(), (1000 * sigma).to(rounded))

    reference = euler(velocity, sigmas)
    cache = enable_cache(model, speedup=2.5, steps=steps)
    counted = euler(velocity, sigmas)
    assert cache.stats.note_codes == [] and cache.stats.plan.count("1") == int(steps / 2.5)
    with cache.request(sigmas=sigmas):
        told = euler(velocity, sigmas)
    assert cache.stats.note_codes == [] and cache.stats.plan.count("1") == int(steps / 2.5) and cache.stats.completed
    assert gain(counted, told, reference) > -1.5


@pytest.mark.parametrize("samples", [1, 2])
@torch.no_grad()
def test_guidance_branches_in_two_outputs_of_one_call_give_what_two_calls_give(samples):
    exact = Exact({})

    def guided(in_one_call):
        class Branches(torch.nn.Module):
            def forward(self, x, timestep, prompts, picture):
                return tuple(exact(x, timestep, prompt) for prompt in prompts)

        model = Branches()
        cache = enable_cache(model, speedup=3)
        x = noise(samples, 1, 32, 32)
        picture = noise(samples, 1, 32, 32, seed=1)  # conditioning of the latent's shape
        with cache.request(sigmas=SIGMAS):
            for sigma, after in itertools.pairwise(SIGMAS):
                calls = [[1.0, 0.5]] if in_one_call else [[1.0], [0.5]]
                cond, uncond = (each for prompts in calls for each in model(x, 1000 * sigma, prompts, picture))
                x = x + (after - sigma) * uncond.lerp(cond, 4)
        assert cache.stats.note_codes == []
        return x

    torch.testing.assert_close(guided(True), guided(False), atol=1e-4, rtol=0)
