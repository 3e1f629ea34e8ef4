"""`cached_denoiser` under samplers written by hand. tests/stacks/comfyui has those of k-diffusion and ComfyUI."""

import gc
import subprocess
import sys
import weakref
from itertools import pairwise

import pytest
import torch

from dbcache import cached_denoiser, enable_cache
from subjects.replica import ReplicaPipeline
from tests.support import warnings

PIPE = ReplicaPipeline("milder", copies=1)
SIGMAS, NOISE = PIPE.set_timesteps(30).sigmas, PIPE.transformer.noise(8)


class Model:
    def __init__(self):
        self.sigmas = []

    def __call__(self, x, sigma, prompted=True, **_):
        self.sigmas.append(level := float(sigma.flatten()[0]))
        return x - level * PIPE.transformer(x, 1000 * level, prompted)


def euler(model, x=NOISE, sigmas=SIGMAS, extra=lambda step: {}):
    for step, (sigma, after) in enumerate(pairwise(sigmas)):
        x = x + (after - sigma) * (x - model(x, sigma, **extra(step))) / sigma
    return x


def heun(model, x=NOISE, sigmas=SIGMAS):
    for sigma, after in pairwise(sigmas):
        v = (x - model(x, sigma)) / sigma
        if after > 0:
            guess = x + (after - sigma) * v
            v = (v + (guess - model(guess, after)) / after) / 2
        x = x + (after - sigma) * v
    return x


def cached(model=None, sigmas=SIGMAS, **settings):
    return cached_denoiser(model or Model(), sigmas, flow=True, **settings)


def psnr(result, reference):
    return float(PIPE.transformer.psnr(result, reference).mean())


@pytest.mark.parametrize("speedup", [2, 3, 4])
def test_euler_by_hand_gives_what_a_diffusers_scheduler_gives(speedup):
    pipe, model = ReplicaPipeline("milder", copies=1), Model()
    reference, cache = euler(Model()), enable_cache(pipe, speedup=speedup)
    theirs, denoiser = pipe(num_inference_steps=30)[:, 0], cached(model, speedup=speedup)
    assert psnr(euler(denoiser), reference) == pytest.approx(psnr(theirs, reference), abs=0.1)
    assert denoiser.stats.plan == cache.stats.plan and denoiser.stats.completed
    assert denoiser.stats.note_codes == (["too_few_steps"] if 30 // speedup < 8 else [])
    assert len(model.sigmas) == denoiser.stats.blocks_run == 30 // speedup


def test_the_two_forms_of_one_model_give_one_picture():
    flow = SIGMAS[1:].double()
    sigmas, start = flow / (1 - flow), NOISE.double()

    def exploding(x, sigma):
        return Model()((x / (1 + sigma)).float(), sigma / (1 + sigma)).double()

    plan, reference = "110100100100010001000010000" + "01", euler(Model(), NOISE, flow.float())
    ours = euler(cached_denoiser(exploding, sigmas, plan=plan), start * (1 + sigmas[0]), sigmas).float()
    same = euler(cached(sigmas=flow, plan=plan), NOISE, flow.float())
    assert psnr(ours, reference) == pytest.approx(psnr(same, reference), abs=1.5)


@pytest.mark.parametrize("sampler", [euler, heun])
@pytest.mark.parametrize("settings", [{"speedup": 1}, {"enabled": False}, {"plan": "1" * 30}], ids=str)
def test_with_nothing_to_skip_it_is_the_uncached_run_bit_for_bit(sampler, settings):
    assert torch.equal(sampler(cached(**settings)), sampler(Model()))


@pytest.mark.parametrize("speedup", [1.3, 2, 3, 5])
@pytest.mark.parametrize("end", [31, 20], ids=["whole", "a part"])
def test_two_calls_a_step_hold_the_budget_and_beat_fewer_steps(speedup, end):
    model, plain, sigmas = Model(), Model(), SIGMAS[:end]
    reference, denoiser = heun(plain, sigmas=sigmas), cached(model, sigmas, speedup=speedup)
    result = heun(denoiser, sigmas=sigmas)
    assert len(plain.sigmas) / speedup - 3 < len(model.sigmas) <= len(plain.sigmas) / speedup
    fewer = sigmas[torch.linspace(0, end - 1, int((end - 1) / speedup) + 1).round().long()]
    assert psnr(result, reference) > psnr(heun(Model(), sigmas=fewer), reference)
    assert denoiser.stats.note_codes == (["too_few_steps"] if denoiser.stats.plan.count("1") < 8 else [])


@pytest.mark.parametrize("long_steps", [range(4), range(0, 30, 3), range(15)], ids=str)
def test_a_sampler_that_varies_its_calls_has_the_budget_spread_over_the_run(long_steps):
    def varying(model):
        x = NOISE
        for step, (sigma, after) in enumerate(pairwise(SIGMAS)):
            v = (x - model(x, sigma)) / sigma
            for part in (1 / 3, 1 / 2) if step in long_steps else ():
                level = sigma + part * (after - sigma)
                guess = x + (level - sigma) * v
                v = (guess - model(guess, level)) / level
            x = x + (after - sigma) * v

    varying(denoiser := cached(model := Model(), speedup=2))
    assert denoiser.stats.blocks_total / 2 - 2 <= len(model.sigmas) <= denoiser.stats.blocks_total / 2
    assert "00000" not in denoiser.stats.plan and not denoiser.stats.notes


def test_the_second_expert_and_a_new_prompt_compute_their_first_steps():
    denoiser = cached(speedup=3, boundary=float(SIGMAS[12]))
    euler(denoiser, extra=lambda step: {"prompted": step < 22, "text": torch.ones(3)})
    plain = cached(speedup=3)
    euler(plain)
    assert [run.stats.plan[13] + run.stats.plan[22] for run in (denoiser, plain)] == ["11", "00"]
    assert denoiser.stats.blocks_run == 10


@pytest.mark.parametrize(("shift", "dtype"), [(40, torch.float32), (3, torch.bfloat16), (12, torch.float16)])
def test_sigmas_that_lie_close_or_are_rounded_are_followed(shift, dtype):
    even = torch.linspace(1, 0, 101)
    denoiser = cached(sigmas=(sigmas := shift * even / (1 + (shift - 1) * even)), speedup=4)
    euler(lambda x, sigma: denoiser(x, sigma.to(dtype)), NOISE[:1], sigmas)
    assert (denoiser.stats.blocks_run, denoiser.stats.notes) == (25, [])


def guided_outside(model):
    return euler(lambda x, sigma: model(x, sigma, prompted=False).lerp(model(x, sigma, prompted=True), 2))


def tiled(model):
    return euler(lambda x, sigma: torch.cat([model(tile, sigma) for tile in x.chunk(2)]))


def on_other_sigmas(model):
    return euler(model, sigmas=SIGMAS[::3])


def with_gradients(model):
    return euler(model, NOISE.clone().requires_grad_())


@pytest.mark.parametrize("run", [guided_outside, tiled, on_other_sigmas, with_gradients])
def test_what_cannot_be_followed_runs_uncached_and_says_so(run, caplog):
    assert torch.equal(run(cached(speedup=3)), run(Model()))
    (warning,) = warnings(caplog)
    assert "runs uncached" in warning


def test_a_second_run_gets_nothing_of_the_first(caplog):
    euler(denoiser := cached(speedup=3))
    assert torch.equal(euler(denoiser, -NOISE), euler(Model(), -NOISE)) and "anew for each run" in caplog.text


def test_a_sample_is_the_same_alone_and_in_a_batch_and_keeps_its_dtype():
    torch.testing.assert_close(euler(cached(speedup=3), NOISE[:1]), euler(cached(speedup=3))[:1], atol=1e-2, rtol=0)
    half = cached(lambda x, sigma: Model()(x.float(), sigma).bfloat16(), speedup=3)
    assert euler(half, NOISE.bfloat16()).dtype == torch.bfloat16


def test_it_has_the_models_attributes_and_its_tensors_go_with_it():
    euler(denoiser := cached(model := Model(), speedup=3))
    assert denoiser.sigmas is model.sigmas and denoiser.stats.bytes_held <= 7 * NOISE.nbytes
    gone = weakref.ref(denoiser)
    del denoiser
    gc.collect()
    assert gone() is None


def test_the_environment_gives_the_settings_and_can_switch_it_off(monkeypatch):
    monkeypatch.setenv("DBCACHE_SPEEDUP", "3")
    euler(denoiser := cached())
    monkeypatch.setenv("DBCACHE_ENABLED", "false")
    euler(off := cached(speedup=3))
    assert (denoiser.stats.blocks_run, off.stats.blocks_run) == (10, 30)


@pytest.mark.parametrize(
    ("sigmas", "settings", "said"),
    [
        ([1], {}, "falling list"),
        ([0, 0.5, 1], {}, "falling list"),
        ([1, float("nan"), 0], {}, "falling list"),
        ([14, 1, 0], {}, "for a flow model up to 1"),
        (SIGMAS, {"threshold": 0.2}, "not the threshold rule"),
        (SIGMAS, {"plan": "101"}, "plan has 3 steps"),
        (torch.linspace(1, 0, 3000), {}, "at most 2,000"),
    ],
)
def test_bad_input_is_named_before_any_call(sigmas, settings, said):
    pytest.raises(ValueError, cached, sigmas=sigmas, **settings).match(said)


def test_neither_it_nor_comfyuis_nodes_need_diffusers():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['diffusers', 'transformers', 'typer', 'matplotlib']))"
    run = "import torch, dbcache, dbcache.integrations.comfyui; s = torch.linspace(1, 0, 9)"
    run += "; m = dbcache.cached_denoiser(torch.mul, s, speedup=2); [m(torch.ones(1, 4), each) for each in s[:-1]]"
    done = subprocess.run([sys.executable, "-c", f"{hidden}; {run}; print(m.stats.blocks_run)"], capture_output=True)
    assert done.stdout.strip() == b"4", done.stderr
