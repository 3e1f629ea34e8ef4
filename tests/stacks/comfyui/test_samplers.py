"""Every sampler of ComfyUI's, and of the k-diffusion package."""

import importlib
import importlib.util
import sys

import pytest
import torch

from dbcache import cached_denoiser
from subjects.comfyui import calls_of, comfy, sample
from tests.stacks.comfyui.support import NOISE, REPLICA, Behind, flow_model, psnr, with_node

pytestmark = pytest.mark.stack
UNCACHED = ("dpm_fast", "dpm_adaptive", "dpmpp_2m_sde", "dpmpp_2s_ancestral_cfg_pp")


@pytest.mark.parametrize("name", comfy.samplers.SAMPLER_NAMES)
def test_a_sampler_beats_fewer_steps_or_runs_uncached_and_is_named(name, caplog):
    model, start = flow_model(), NOISE[: 1 if name == "dpm_adaptive" else None]
    with calls_of(model) as uncached:
        reference = sample(model, start, 30, name)
    with calls_of(model) as calls, caplog.at_level("INFO", "dbcache"):
        result = sample(with_node(model), start, 30, name)
    assert f"made {len(calls)} model calls of {len(uncached)}" in caplog.text
    if any(part in name for part in UNCACHED):
        assert f"{name} runs uncached" in caplog.text
        torch.testing.assert_close(result, reference, rtol=0, atol=0, equal_nan=True)
    else:
        assert len(calls) <= len(uncached) / 2.5 and "uncached" not in caplog.text
        lead = psnr(result, reference) - psnr(sample(model, start, 12, name), reference)
        assert lead > (1.5 if name.startswith("dpmpp_sde") else 2)


@pytest.mark.parametrize("name", ["euler", "euler_ancestral", "heun", "dpmpp_sde", "uni_pc", "seeds_3", "sa_solver"])
def test_a_speedup_of_one_is_the_uncached_picture_bit_for_bit(name):
    model = flow_model()
    assert torch.equal(sample(with_node(model, 1.0), NOISE, 12, name), sample(model, NOISE, 12, name))


@pytest.mark.parametrize("scheduler", comfy.samplers.SCHEDULER_NAMES)
@pytest.mark.parametrize("name", ["euler", "er_sde"])
def test_every_schedule_is_followed_under_a_high_shift(scheduler, name):
    (model := flow_model()).model.model_sampling.set_parameters(shift=8.0)
    with calls_of(model) as calls:
        sample(with_node(model, 2.0), NOISE[:1], 50, name, scheduler=scheduler)
    assert 20 < len(calls) <= 25


def k_sampling():
    """Without the package's __init__, which imports what training needs."""
    if "k_diffusion" not in sys.modules:
        sys.modules["k_diffusion"] = importlib.util.module_from_spec(importlib.util.find_spec("k_diffusion"))
    return importlib.import_module("k_diffusion.sampling")


def k_sample(name, steps, wrap=lambda model, sigmas: model, **options):
    sampling, calls = k_sampling(), []
    sigmas = sampling.get_sigmas_karras(steps, 0.03, 14.6)

    def model(x, sigma):
        calls.append(level := float(sigma[0] / (1 + sigma[0])))
        return x * (1 - level) - level * REPLICA(x * (1 - level), 1000 * level)

    torch.manual_seed(0)
    levels = (0.03, 14.6, steps)[: 3 if name == "dpm_fast" else 2] if name in ("dpm_fast", "dpm_adaptive") else [sigmas]
    start = NOISE[:4].flatten(1)[:, None].repeat(1, 100, 1) * (1 + sigmas[0] ** 2).sqrt()  # as large as FLUX's
    result = getattr(sampling, f"sample_{name}")(wrap(model, sigmas), start, *levels, disable=True, **options)
    return result[:, 0], len(calls)


def at_speedup(model, sigmas):
    return cached_denoiser(model, sigmas, speedup=2.5)


@pytest.mark.parametrize(
    "name",
    [
        "euler",
        "euler_ancestral",
        "heun",
        "dpm_2",
        "dpm_2_ancestral",
        pytest.param("lms", marks=pytest.mark.xfail(strict=True, raises=Behind, reason="its order is too high")),
        "dpmpp_2s_ancestral",
        "dpmpp_sde",
        "dpmpp_2m",
    ],
)
def test_k_diffusions_samplers_beat_fewer_steps(name):
    (reference, uncached), (result, calls) = k_sample(name, 30), k_sample(name, 30, at_speedup)
    assert calls <= uncached / 2.5
    lead = psnr(result, reference) - psnr(k_sample(name, 12)[0], reference)
    assert lead > -1
    if lead <= 0:
        raise Behind(f"by {-lead:.1f} dB")


@pytest.mark.parametrize(("name", "options"), [("dpm_adaptive", {}), ("dpm_fast", {}), ("euler", {"s_churn": 3})])
def test_k_diffusions_samplers_that_leave_the_sigmas_run_uncached(name, options, caplog):
    assert torch.equal(k_sample(name, 30, at_speedup, **options)[0], k_sample(name, 30, **options)[0])
    assert "runs uncached" in caplog.text
