"""The step cache on each kind of scheduler, with a denoiser that is exact for a known distribution."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn

from dbcache import DBCacheConfig, enable_cache
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.solver import measure_solver
from subjects.weights import noise
from tests.forecast.support import falls_short, gain
from tests.support import timeline, warnings

BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
V = BETAS | {"prediction_type": "v_prediction"}
NOISY, CLIPS = "stochastic_scheduler", "clipping_scheduler"  # the notes of the threshold rule's payback
SCHEDULERS = [
    ("FlowMatchEulerDiscrete", {"shift": 3.0}, {}, None),
    ("FlowMatchHeunDiscrete", {"shift": 3.0}, {}, None),
    ("UniPCMultistep", FLOW, {}, None),
    ("UniPCMultistep", BETAS, {}, None),
    ("DPMSolverMultistep", FLOW, {}, None),
    ("DPMSolverMultistep", BETAS, {}, None),
    ("DPMSolverMultistep", V, {}, None),
    ("DDIM", BETAS | {"clip_sample": False}, {}, None),
    ("DDIM", V | {"clip_sample": False}, {}, None),
    ("DDIM", BETAS, {}, CLIPS),
    ("DDIM", BETAS | {"clip_sample": False}, {"eta": 1.0}, NOISY),
    ("DDPM", BETAS, {}, NOISY),
    ("DPMSolverMultistep", BETAS | {"algorithm_type": "sde-dpmsolver++"}, {}, NOISY),
    ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}, {}, NOISY),
]


class Exact(nn.Module):
    """Each value is drawn from two Gaussians, at +mean and -mean, with a picture's spectrum of scales."""

    def __init__(self, config):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Identity(), nn.Identity()])
        self.mean, self.spread = 0.3 * noise(1, 1, 32, 32).abs(), 0.05 / torch.linspace(0.04, 1, 32) ** 0.8
        self.kind = config.get("prediction_type", "flow_prediction")
        self.shares = None if self.kind == "flow_prediction" else diffusers.DDIMScheduler(**BETAS).alphas_cumprod

    def forward(self, x, timestep, prompt=1.0):
        for block in self.blocks:
            x = block(x)
        signal = 1 - timestep / 1000 if self.shares is None else self.shares[timestep].sqrt()
        sigma = 1 - signal if self.shares is None else (1 - signal**2).sqrt()
        variance = (signal * self.spread) ** 2 + sigma**2
        centre = prompt * self.mean * torch.tanh(signal * prompt * self.mean * x / variance)
        clean = centre + signal * self.spread**2 / variance * (x - signal * centre)
        epsilon = (x - signal * clean) / sigma
        outputs = {"epsilon": epsilon, "v_prediction": signal * epsilon - sigma * clean}
        return outputs.get(self.kind, epsilon - clean)


@torch.no_grad()
def run(model, scheduler, options, computed=None):
    """With `computed`, a timeline, the other steps reuse the last output."""
    samples = 16 if getattr(scheduler, "config", {}).get("stochastic_sampling") else 1  # one alone would be chance
    x, generator = (
        noise(samples, 1, 32, 32, seed=1),
        torch.manual_seed(2),
    )  # the global one: some schedulers ignore ours
    options = options | {"generator": generator} if "UniPC" not in type(scheduler).__name__ else options
    scheduler.set_timesteps(30)
    for step, t in enumerate(scheduler.timesteps):
        if computed is None or computed[step] == "1":
            output = model(x, t)
        x = scheduler.step(output, t, x, **options).prev_sample
    return x


@pytest.mark.parametrize(("name", "config", "options", "limit"), SCHEDULERS, ids=lambda value: str(value)[-40:])
@pytest.mark.parametrize("speedup", [2, 3, 4])
def test_it_beats_plain_reuse_of_the_same_steps_and_draws_the_same_noise(
    name, config, options, limit, speedup, request
):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**config)
    model, plain = Exact(scheduler.config), Exact(scheduler.config)
    reference, drawn = run(plain, scheduler, options), torch.get_rng_state()
    cache = enable_cache(model, DBCacheConfig(speedup=speedup), scheduler=scheduler)
    ours, stats = run(model, scheduler, options), cache.stats
    assert torch.equal(torch.get_rng_state(), drawn)
    reuse = run(plain, type(scheduler)(**config), options, timeline(stats))
    assert stats.note_codes == ["adds_noise"] * (limit == NOISY) + ["too_few_steps"] * (stats.plan.count("1") < 8)
    with cache.override(threshold=0.24, payback=True):
        run(model, scheduler, options)
    assert {NOISY, CLIPS} & set(cache.stats.note_codes) == {limit} - {None}
    if (name, config.get("prediction_type"), speedup) == ("DDIM", "v_prediction", 4):
        falls_short(request, gain(ours, reuse, reference), 1, "over the long last gaps, reusing v suits this toy")
    assert gain(ours, reuse, reference) > 0


class Own:
    """It has timesteps, but no sigmas and no config."""

    def set_timesteps(self, steps):
        self.timesteps = torch.linspace(1000, 1000 / steps, steps)

    def step(self, output, t, x, generator):
        return diffusers.schedulers.scheduling_utils.SchedulerOutput(x - output / len(self.timesteps))


def test_a_scheduler_with_no_sigmas_is_followed_by_its_timesteps():
    model, scheduler = Exact({}), Own()
    cache = enable_cache(model, DBCacheConfig(speedup=3), scheduler=scheduler)
    ours = run(model, scheduler, {})
    assert gain(ours, run(Exact({}), Own(), {}, timeline(cache.stats)), run(Exact({}), Own(), {})) > 3
    assert cache.stats.note_codes == ["unknown_scheduler"]


class OtherNames:
    """Adams-Bashforth of order 2, with its arguments in another order and a bare tensor for a result."""

    def set_timesteps(self, steps):
        self.sigmas = torch.linspace(1, 0, steps + 1)
        self.timesteps = 1000 * self.sigmas[:-1]
        self.before = None

    def step(self, latents, t, noise_pred):
        slope = noise_pred if self.before is None else 1.5 * noise_pred - 0.5 * self.before
        self.before = noise_pred
        return latents - slope / len(self.timesteps)


def test_a_scheduler_is_measured_whatever_its_parameters_are_called():
    scheduler = OtherNames()
    scheduler.set_timesteps(10)
    path, failure = measure_solver(Schedule(10, lambda: scheduler))
    assert failure is None and scheduler.before is None
    assert path.weight == pytest.approx([-0.05, *[-0.1] * 8, -0.15], abs=1e-6)


def test_a_trial_that_raises_is_named_with_its_cause_and_the_forecast_goes_on(caplog):
    class OnlyWhole(diffusers.FlowMatchEulerDiscreteScheduler):
        def step(self, model_output, timestep, sample, generator=None):
            if sample.shape[-2:] != (32, 32):
                raise RuntimeError("this kernel needs a whole picture")
            return super().step(model_output, timestep, sample)

    results = []
    for scheduler in (OnlyWhole(), diffusers.FlowMatchEulerDiscreteScheduler()):
        enable_cache(model := Exact({}), speedup=3, scheduler=scheduler)
        results.append(run(model, scheduler, {}))
    (warning,) = warnings(caplog)
    assert "OnlyWhole" in warning and "this kernel needs a whole picture" in warning
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "config", "options", "limit"), [each for each in SCHEDULERS if each[3] == NOISY])
def test_under_added_noise_the_default_is_the_uncached_run_and_says_why(name, config, options, limit, caplog):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**config)
    model = Exact(scheduler.config)
    reference = run(model, scheduler, options)
    enable_cache(model, scheduler=scheduler)
    assert torch.equal(run(model, scheduler, options), reference)
    (warning,) = warnings(caplog)
    assert "adds noise" in warning


@pytest.mark.parametrize("name", ["FlowMatchEulerDiscrete", "DDPM", "LCM"])
def test_a_trial_leaves_the_global_generator_alone_even_for_a_moment(name):
    """Other threads draw from it meanwhile."""
    states = []

    class Watched(getattr(diffusers, f"{name}Scheduler")):
        def step(self, model_output, timestep, sample):
            result = super().step(model_output, timestep, sample + torch.randn_like(sample))
            states.append(torch.get_rng_state())
            return result

    scheduler = Watched()
    scheduler.set_timesteps(7)
    before = torch.get_rng_state()
    assert measure_solver(Schedule(7, lambda: scheduler)).path.adds_noise
    assert len(states) == 7 and all(torch.equal(state, before) for state in states)


def test_measuring_a_scheduler_draws_no_random_numbers_and_leaves_it_as_it_was():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    scheduler.set_timesteps(17)
    state = torch.get_rng_state()
    assert measure_solver(Schedule(17, lambda: scheduler)).path.adds_noise
    assert torch.equal(torch.get_rng_state(), state)
    assert scheduler.step_index is None


def test_a_config_may_be_a_plain_object():
    class Euler:
        config = SimpleNamespace(num_train_timesteps=1000)
        sigmas = torch.linspace(1, 0, 9)
        timesteps = 1000 * sigmas[:-1]

        def step(self, model_output, timestep, sample, return_dict=False):
            return (sample - model_output / 8,)

    assert measure_solver(Schedule(8, Euler)).failure is None
