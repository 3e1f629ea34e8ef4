"""The step cache is never worse than plain reuse, also where the pipeline does not treat every step alike."""

import random

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from subjects import pipelines
from subjects.builders import generate, wan_t2v
from subjects.weights import noise
from tests.adapters.pipelines.reference import outcome
from tests.forecast.support import falls_short, gain, uncorrected
from tests.forecast.test_schedulers import BETAS, FLOW, Exact, V
from tests.support import ALWAYS, Euler, blocks_run, sample

TIE = -0.3  # dB. A fall-back sets in over a ramp, so it ties with reuse only nearly
SCHEDULERS = [
    lambda rng: diffusers.FlowMatchEulerDiscreteScheduler(shift=rng.uniform(1, 9)),
    lambda rng: diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True),
    lambda rng: diffusers.FlowMatchHeunDiscreteScheduler(shift=rng.uniform(1, 5)),
    lambda rng: diffusers.UniPCMultistepScheduler(**FLOW | {"flow_shift": rng.uniform(1, 9)}),
    lambda rng: diffusers.DPMSolverMultistepScheduler(**rng.choice([FLOW, BETAS, V])),
    lambda rng: diffusers.DDIMScheduler(**rng.choice([BETAS, V]), clip_sample=False),
]
GUIDANCE = [
    lambda rng, steps: [3.0] * steps,
    lambda rng, steps: [rng.uniform(1, 6) for _ in range(steps)],
    lambda rng, steps: torch.linspace(rng.uniform(1, 6), rng.uniform(1, 6), steps).tolist(),
    lambda rng, steps: [4.0 if step < 0.4 * steps else 1.0 for step in range(steps)],
]
LOSSES = {35: 0.7, 47: 0.6}  # in dB, by seed


@pytest.mark.parametrize("seed", range(48))
@torch.no_grad()
def test_never_worse_than_reuse_over_schedulers_guidance_and_edits(seed, request):
    rng = random.Random(seed)
    scheduler, count = SCHEDULERS[seed % len(SCHEDULERS)](rng), rng.randrange(16, 40)
    scheduler.set_timesteps(count)
    steps = len(scheduler.timesteps)
    scales, zeroed = rng.choice(GUIDANCE)(rng, steps), rng.choice([0, 0, 1, 2])
    zeroed *= scheduler.config.get("prediction_type", "flow").startswith("flow")  # CFG-Zero* is for flows
    edit_at = rng.choice([None, rng.randrange(steps)])
    model = Exact(scheduler.config)

    def run():
        scheduler.set_timesteps(count)
        x = noise(1, 1, 32, 32, seed=seed)
        for step, t in enumerate(scheduler.timesteps):
            output = model(x, t, 0.5).lerp(model(x, t, 1.0), scales[step]) * (step >= zeroed)
            x = scheduler.step(output, t, x).prev_sample + 0.3 * (step == edit_at) * noise(1, 1, 32, 32, seed=99)
        return x

    reference = run()
    cache = enable_cache(model, DBCacheConfig(speedup=rng.uniform(1.5, 4)), scheduler=scheduler)
    ours, plan = run(), cache.stats.plan
    with uncorrected(), cache.override(plan=plan):
        reuse = run()
    if seed in LOSSES:
        falls_short(request, gain(ours, reuse, reference), LOSSES[seed], "the guidance scale changes within long gaps")
    assert gain(ours, reuse, reference) > TIE


def against_reuse(name, outputs=lambda pipe, call: [generate(pipe, call)], speedup=2, **changes):
    pipe, call = pipelines.make(name)
    call |= {"num_inference_steps": 24} | changes
    references = outputs(pipe, call)
    cache = enable_cache(pipe, DBCacheConfig(speedup=speedup))
    ours, stats = outputs(pipe, call), cache.stats
    with uncorrected(), cache.override(plan=stats.plan):
        reused = outputs(pipe, call)
    return list(map(gain, ours, reused, references)), stats


def both_tracks(pipe, call):
    torch.manual_seed(0)
    result = pipe(**call | {"generator": torch.Generator().manual_seed(0)})
    return list(result.values() if isinstance(result, dict) else result)


@pytest.mark.parametrize("name", ["Cosmos2TextToImagePipeline", "LTXConditionPipeline", "SanaWMPipeline"])
def test_odd_sigmas_and_negated_outputs_are_corrected_in_full(name):
    (gained,), stats = against_reuse(name)
    assert gained > 0
    assert set(stats.note_codes) <= {"forecast_fell_back"}


def test_guidance_that_changes_at_every_step_is_forecast_beneath_it():
    (gained,), stats = against_reuse("CogVideoXPipeline", use_dynamic_cfg=True)
    assert gained > 0
    assert stats.note_codes == []


@pytest.mark.parametrize(
    ("name", "changes"), [("LTX2Pipeline", {}), ("MiniMaxH3ModularPipeline", {"output": ["latents", "audio_latents"]})]
)
def test_video_and_audio_are_both_corrected(name, changes):
    gains, stats = against_reuse(name, both_tracks, **changes)
    assert len(gains) == 2 and min(gains) > 0
    assert set(stats.note_codes) <= {"forecast_fell_back"}


@pytest.mark.parametrize("name", ["LattePipeline", "StableAudioPipeline"])
def test_an_untrained_model_that_predicts_noise_or_edms_mix_is_no_worse_than_with_reuse(name):
    (gained,), _ = against_reuse(name, lambda pipe, call: [outcome(pipe, call).output], speedup=3)
    assert gained > TIE


@pytest.mark.parametrize("ar_step", [0, 2])
def test_with_a_scheduler_for_each_frame_the_budget_holds(ar_step):
    pipe, call = pipelines.make("SkyReelsV2DiffusionForcingPipeline")
    cache = enable_cache(pipe, DBCacheConfig(speedup=3))
    with blocks_run(pipe) as ran:
        generate(pipe, call | {"ar_step": ar_step})
        cached = len(ran)
        with cache.override(enabled=False):
            generate(pipe, call | {"ar_step": ar_step})
    assert 3 * cached <= len(ran) - cached


@pytest.mark.parametrize("scheduler", [None, "stochastic", "LCM"])
def test_payback_is_no_worse_than_none_where_blocks_matter_little_or_noise_is_added(scheduler):
    pipe, call = wan_t2v()
    if scheduler == "stochastic":
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    elif scheduler == "LCM":
        pipe.scheduler = diffusers.FlowMatchLCMScheduler()
    reference = generate(pipe, call)
    cache = enable_cache(pipe, ALWAYS)
    without = generate(pipe, call)
    with cache.override(payback=True):
        assert gain(generate(pipe, call), without, reference) > TIE


@pytest.mark.parametrize("name", ["EDMEuler", "EDMDPMSolverMultistep"])
@torch.no_grad()
def test_edm_schedulers_are_corrected(name, request):
    scheduler, flow = getattr(diffusers, f"{name}Scheduler")(), Exact({})

    class Preconditioned(Exact):
        def forward(self, x, timestep):
            sigma = (4 * timestep).exp()
            share = sigma / (1 + sigma)
            x0 = x / (1 + sigma) - share * flow(x / (1 + sigma), 1000 * share)
            return (x0 - scheduler.precondition_outputs(x, 0, sigma)) / scheduler.precondition_outputs(0, 1, sigma)

    model, x = Preconditioned({}), 80 * noise(1, 1, 32, 32)
    reference = sample(model, scheduler, 30, x)
    cache = enable_cache(model, DBCacheConfig(speedup=2), scheduler=scheduler)
    ours = sample(model, scheduler, 30, x)
    assert set(cache.stats.note_codes) <= {"forecast_fell_back"}
    with uncorrected(), cache.override(plan=cache.stats.plan):
        beyond_half = gain(ours, sample(model, scheduler, 30, x), reference) - 6  # dB
    if name == "EDMDPMSolverMultistep":
        falls_short(request, beyond_half, 4, "this toy forms detail at lower noise than the clock's tail assumes")
    assert beyond_half > 0  # at least half the error is gone


def test_another_default_device_changes_nothing():
    model, scheduler = Exact({}), diffusers.FlowMatchEulerDiscreteScheduler(shift=2.345)
    cache, results = enable_cache(model, DBCacheConfig(speedup=2), scheduler=scheduler), []
    for device in ("meta", "cpu"):
        scheduler.set_timesteps(20)
        x = noise(1, 1, 32, 32)
        with torch.no_grad(), torch.device(device):
            for t in scheduler.timesteps:
                x = scheduler.step(model(x, t), t, x).prev_sample
        results.append(x)
        assert not cache.stats.notes
    assert torch.equal(*results)


@torch.no_grad()
def test_a_sample_is_the_same_alone_and_beside_any_neighbour():
    model, scheduler = Exact({}), diffusers.UniPCMultistepScheduler(**FLOW)
    cache = enable_cache(model, DBCacheConfig(speedup=3), scheduler=scheduler)

    def run(x):
        scheduler.set_timesteps(30)
        for step, t in enumerate(scheduler.timesteps):
            x = scheduler.step(model(x, t), t, x).prev_sample
            x[1:] += (step == 16) * noise(1, 32, 32, seed=9)  # the neighbour must fall back
        return x[0], cache.stats.note_codes

    alone, together = run(noise(2, 1, 32, 32)[:1]), run(noise(2, 1, 32, 32))
    torch.testing.assert_close(alone[0], together[0], rtol=1e-4, atol=1e-6)
    assert (alone[1], together[1]) == ([], ["forecast_fell_back"])


def own_loop(scheduler, config, sigmas=None, around_step=torch.no_grad):
    model, x = Exact({}), noise(1, 1, 32, 32)
    cache = enable_cache(model, config, scheduler=scheduler)
    scheduler.set_timesteps(None if sigmas else 20, sigmas=sigmas)
    for t in scheduler.timesteps:
        with torch.no_grad():
            output = model(x, t)
        with around_step():
            x = scheduler.step(output, t, x).prev_sample
    return x, cache.stats


def test_a_loop_with_no_grad_around_the_model_alone_is_corrected():
    expected, _ = own_loop(Euler(), DBCacheConfig(speedup=2))
    result, stats = own_loop(Euler(), DBCacheConfig(speedup=2), around_step=torch.enable_grad)
    assert torch.equal(result, expected) and not stats.note_codes


def test_a_sample_that_carries_gradients_keeps_them():
    model, scheduler, x = Exact({}), Euler(), noise(1, 1, 32, 32).requires_grad_()
    cache = enable_cache(model, DBCacheConfig(speedup=3), scheduler=scheduler)
    scheduler.set_timesteps(12)
    for t in scheduler.timesteps:
        with torch.no_grad():
            output = model(x, t)
        x = scheduler.step(output, t, x).prev_sample
    assert x.requires_grad and cache.stats.plan.count("1") == 4 and not cache.stats.note_codes


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("sigmas", [[1, 0.8, 0.6, 0.4, 0.2, 0], [1.009, 0.8, 0.6, 0.4, 0.2, 0.1]], ids=["0", "over 1"])
def test_sigmas_at_the_ends_of_their_range(sigmas, stochastic):
    result, stats = own_loop(Euler(stochastic_sampling=stochastic), DBCacheConfig(plan="110100"), sigmas)
    assert result.isfinite().all() and "unknown_scheduler" not in stats.note_codes
