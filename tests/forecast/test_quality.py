"""Quality on trained weights, with margins well below the measured ones."""

import functools
from statistics import fmean

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, calibrate, demo, disable_cache, enable_cache
from dbcache.bench.metrics import psnr
from subjects import flux_model
from tests.forecast.support import falls_short, gain


@functools.cache
def load():
    pipe = flux_model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@functools.cache
def pictures(config=None, steps=28):
    enable_cache(load(), config or DBCacheConfig(enabled=False))
    generator = torch.Generator().manual_seed(11)
    return load()(list(flux_model.PROMPTS[:6]), num_inference_steps=steps, generator=generator, output_type="np")[0]


def score(config=None, steps=28):
    """The mean over pictures, as in the benchmarks: in their pooled error, one stray picture would decide."""
    return fmean(map(psnr, pictures()[:, None], pictures(config, steps)[:, None]))


@pytest.mark.parametrize("speedup", [3, 4])
def test_a_speedup_is_closer_than_fewer_steps_at_the_same_cost(speedup):
    assert score(DBCacheConfig(speedup=speedup)) > score(steps=28 // speedup) + 8


def test_a_profile_from_other_prompts_and_step_counts_gains():
    calls = [{"prompt": list(flux_model.PROMPTS[6:10]), "num_inference_steps": steps} for steps in (20, 24, 30, 32)]
    profile = calibrate(load(), calls, speedups=[4], progress=False)
    assert score(DBCacheConfig(speedup=3, profile=profile)) > score(DBCacheConfig(speedup=3)) + 1.5


def prompts_swap(step):
    def swap(pipe, index, timestep, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"].roll(1, 0)} if index == step else {}

    edit = {"callback_on_step_end": swap, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    return edit | {"prompt": list(flux_model.PROMPTS[:4])}


@pytest.mark.parametrize("step", [10, 14])
def test_a_prompt_that_changes_as_a_gap_ends_is_not_spread_over_the_gap(step):
    assert over_plain_reuse(flux_model.load_pipeline(), 3, num_inference_steps=28, **prompts_swap(step)) > 0


def test_payback_does_not_spread_a_change_of_prompt_either():
    pipe, call = flux_model.load_pipeline(), {"num_inference_steps": 28, "output_type": "latent"} | prompts_swap(14)

    def run(**settings):
        enable_cache(pipe, settings)
        return pipe(**call, generator=torch.Generator().manual_seed(7))[0]

    assert gain(run(payback=True), run(payback=False), run(enabled=False)) > 0


TAYLOR = {"fn": 4, "threshold": 0.1, "forecast": "taylor"}


@pytest.mark.parametrize(("settings", "least"), [({"threshold": 0.24}, 15), (TAYLOR, 4)])
def test_payback_gains_on_the_threshold_rule(settings, least):
    assert score(DBCacheConfig(**settings, payback=True)) > score(DBCacheConfig(**settings)) + least


def over_plain_reuse(pipe, speedup, **call):
    """The gain in dB over reusing the last output at the same steps."""

    def run(**options):
        return pipe(**call, **options, generator=torch.Generator().manual_seed(50), output_type="latent")[0]

    pipe.set_progress_bar_config(disable=True)
    reference = run()
    cache = enable_cache(pipe, DBCacheConfig(speedup=speedup))
    ours, skipped = run(), {decision.step for decision in cache.stats.decisions if decision.skipped}
    disable_cache(pipe)
    real_step, outputs = pipe.scheduler.step, []

    def reusing(output, *others, **options):
        outputs.append(outputs[-1] if len(outputs) in skipped else output)
        return real_step(outputs[-1], *others, **options)

    pipe.scheduler.step = reusing
    reuse = run()
    assert skipped
    return 20 * ((reuse - reference).norm() / (ours - reference).norm()).log10()


@pytest.mark.parametrize(
    ("schedule", "strength", "least"),
    [({"shift": 3.0}, 0.3, 12), ({"use_karras_sigmas": True}, 0.5, 12)],
)
def test_image_to_image_is_far_closer_than_plain_reuse(schedule, strength, least):
    pipe = flux_model.load_pipeline()
    packed = pipe(flux_model.PROMPTS[0], generator=torch.Generator().manual_seed(0), output_type="latent")[0]
    source = pipe._unpack_latents(packed, 32, 32, pipe.vae_scale_factor)
    pipe.vae.register_to_config(latent_channels=source.shape[1])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**schedule)
    edit = diffusers.FluxImg2ImgPipeline(**pipe.components | {"scheduler": scheduler})
    size = {"height": 32, "width": 32, "max_sequence_length": pipe.tokenizer.model_max_length}
    call = {"prompt": flux_model.PROMPTS[1], "image": source, "strength": strength, "num_inference_steps": 50}
    assert over_plain_reuse(edit, 3, **size, **call) > least


def test_heuns_last_correction_is_not_averaged_away():
    pipe = demo.load_pipeline()
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler(shift=5.0)
    assert over_plain_reuse(pipe, 2, prompt=demo.PROMPTS[0], num_inference_steps=20) > 0


def test_under_heun_the_plan_is_no_worse_than_an_even_one():
    pipe = demo.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler(shift=5.0)

    def clips(**settings):
        cache, generator = enable_cache(pipe, **settings), torch.Generator().manual_seed(50)
        return pipe(list(demo.PROMPTS[:2]), num_inference_steps=14, generator=generator).frames, cache.stats.plan

    (reference, _), (ours, plan) = clips(enabled=False), clips(speedup=3)
    # The second expert's first step computes in any plan, so the even one takes it for its nearest.
    switch = int((pipe.scheduler.timesteps >= 875).sum())
    even = torch.linspace(0, 26, plan.count("1")).round().tolist()
    even[min(range(1, len(even)), key=lambda index: abs(even[index] - switch))] = switch
    other, its_plan = clips(plan=[int(step in even) for step in range(27)])
    assert its_plan.count("1") == plan.count("1") == 9
    assert fmean(map(psnr, reference, ours)) > fmean(map(psnr, reference, other))


@pytest.mark.parametrize(("steps", "calls"), [(4, 3), (8, 6), (12, 6)])
def test_a_short_run_is_closer_than_fewer_steps(steps, calls, request):
    ours, fewer = pictures(DBCacheConfig(speedup=steps / calls), steps), pictures(None, calls)
    reference = pictures(None, steps)[:, None]
    lead = fmean(map(psnr, reference, ours[:, None])) - fmean(map(psnr, reference, fewer[:, None]))
    if steps == 4:
        falls_short(request, lead, 2.5, "this smooth model would rather skip step 1, which a large one cannot")
    assert lead > 0
