"""Loops that start midway, call twice a step, take their own sigmas, or run several times in one call."""

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from subjects import builders, cases
from subjects.builders import flux, flux_img2img, generate, wan_t2v
from subjects.weights import noise
from tests.runs import Run, cached_run, each_rule, run
from tests.support import ALWAYS, Toy, blocks_run, sample, timeline

MASK = "110100100101"
STATIC = DBCacheConfig(mask=MASK, mask_policy="static", warmup=1)


def custom_sigmas():
    pipe, call = flux()
    return pipe, call | {"num_inference_steps": 50, "sigmas": [0.9**step for step in range(12)]}


def heun(scheduler=diffusers.FlowMatchHeunDiscreteScheduler):
    pipe, call = builders.sd3()
    pipe.scheduler = scheduler()
    return pipe, call


@pytest.mark.parametrize("build", [flux_img2img, custom_sigmas])
def test_the_mask_covers_the_steps_that_run(build):
    pipe, call = build()
    cache = enable_cache(pipe, STATIC)
    assert run(pipe, call).blocks == 6 * 4 + 6
    assert timeline(cache.stats) == MASK


@each_rule
@pytest.mark.parametrize(("build", "steps"), [(flux_img2img, 12), (custom_sigmas, 12), (heun, 23)])
def test_every_step_that_runs_is_seen_and_the_result_is_close(build, steps, config):
    pipe, call = build()
    plain = run(pipe, call)
    cache = enable_cache(pipe, config)
    cached = run(pipe, call)
    assert [decision.step for decision in cache.stats.decisions] == list(range(steps))
    assert cache.stats.steps == steps
    assert cached.blocks < 0.8 * plain.blocks
    assert (cached.output - plain.output).norm() < 0.15 * plain.output.norm()


@pytest.mark.parametrize("scheduler", ["FlowMatchHeunDiscrete", "HeunDiscrete", "KDPM2Discrete"])
def test_a_second_order_mask_has_a_digit_for_each_step_or_for_each_call(scheduler):
    model, scheduler = Toy(), getattr(diffusers, f"{scheduler}Scheduler")()
    calls = "".join(2 * digit for digit in MASK)[:-1]
    for mask in (MASK, calls):
        cache = enable_cache(model, STATIC.replace(mask=mask), scheduler=scheduler)
        with blocks_run(model) as ran:
            sample(model, scheduler, steps=12)
        assert timeline(cache.stats) == calls
        assert len(ran) == 11 * 4 + 12


class Chunked:
    """Makes three chunks in one call, each from the last."""

    def __init__(self, scheduler, rewind):
        self.transformer, self.scheduler, self.rewind = Toy(), scheduler(), rewind

    @torch.no_grad()
    def __call__(self):
        self.scheduler.set_timesteps(12)
        x = noise(1, 5, 8)
        for _ in range(3):
            self.rewind(self.scheduler)
            for t in self.scheduler.timesteps:
                x = self.scheduler.step(self.transformer(x, t), t, x).prev_sample
        return x


REWINDS = {
    "set_timesteps": (diffusers.FlowMatchEulerDiscreteScheduler, lambda scheduler: scheduler.set_timesteps(12)),
    "step index": (
        diffusers.FlowMatchEulerDiscreteScheduler,
        lambda scheduler: setattr(scheduler, "_step_index", None),
    ),
    "stateless": (diffusers.DDIMScheduler, lambda scheduler: None),
}


@each_rule
@pytest.mark.parametrize(("scheduler", "rewind"), REWINDS.values(), ids=REWINDS)
def test_each_loop_of_one_call_is_a_request(scheduler, rewind, config):
    pipe = Chunked(scheduler, rewind)
    enable_cache(pipe, config)
    with blocks_run(pipe) as ran:
        together = Run(pipe(), len(ran))
    x, blocks = noise(1, 5, 8), 0
    for _ in range(3):
        model, own = Toy(), scheduler()
        cache = enable_cache(model, config, scheduler=own)
        x, blocks = sample(model, own, x=x), blocks + cache.stats.blocks_run
    assert together == Run(x, blocks)
    assert blocks < 0.8 * 3 * 12 * 4


@each_rule
def test_a_long_video_whose_frames_step_their_own_schedulers(config):
    """SkyReels' diffusion forcing never steps the pipeline's scheduler, nor sets it anew for a chunk."""
    wan, call = wan_t2v()
    model, _ = cases.make("SkyReelsV2Transformer3DModel", in_channels=16, out_channels=16)
    pipe = diffusers.SkyReelsV2DiffusionForcingPipeline(None, None, model, wan.vae, wan.scheduler)
    pipe.set_progress_bar_config(disable=True)
    call |= {
        "prompt": None,
        "latents": None,
        "num_frames": 17,
        "base_num_frames": 9,
        "overlap_history": 5,
        "ar_step": 0,
    }
    plain = run(pipe, call)
    cache = enable_cache(pipe, config)
    cached = run(pipe, call)
    assert plain.blocks == 3 * cache.stats.blocks_total
    assert cached.blocks == 3 * cache.stats.blocks_run < 0.8 * plain.blocks
    assert (cached.output - plain.output).norm() < 0.3 * plain.output.norm()


@each_rule
def test_a_replaced_scheduler_or_transformer_is_followed(config):
    def replace(pipe, call):
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0)
        pipe.transformer = wan_t2v(layers=6)[0].transformer_2
        return pipe, call

    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    old = pipe.transformer
    generate(pipe, call)
    assert run(*replace(pipe, call)) == cached_run(lambda: replace(*wan_t2v()), config)
    assert type(old) is diffusers.WanTransformer3DModel


def test_a_replacement_that_the_settings_do_not_fit_is_refused():
    pipe, call = flux(layers=6)
    enable_cache(pipe, ALWAYS.replace(fn=4))
    pipe.transformer = flux()[0].transformer
    pytest.raises(ValueError, generate, pipe, call).match("has 4 blocks")


@each_rule
def test_neighbours_in_a_batch_change_nothing_but_the_decisions(config):
    """With rules that decide without looking, a sample is what it is alone."""
    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    batched = ("latents", "prompt_embeds", "negative_prompt_embeds")
    pair = {name: torch.cat([call[name], 3 * noise(*call[name].shape, seed=9)]) for name in batched}
    together = generate(pipe, call | pair)[:1]
    alone = generate(pipe, call)
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_probe_decides_once_for_a_whole_batch():
    model = Toy()
    cache = enable_cache(model, DBCacheConfig(threshold=0.1, warmup=1))
    for neighbour_moves, expected in ((False, "1000"), (True, "1111")):
        with cache.request(steps=4):
            for step in range(4):
                cache.step(step)
                model(torch.cat([noise(1, 5, 8), noise(1, 5, 8, seed=1 + step * neighbour_moves)]), torch.tensor(5.0))
        assert timeline(cache.stats) == expected
