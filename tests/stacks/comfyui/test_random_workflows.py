"""Seeded random samplers under seeded random guiders."""

import random

import pytest
import torch

from subjects import comfyui, flux_model
from subjects import comfyui_packs as packs
from subjects.comfyui import calls_of, comfy, sample_custom, sigmas_of
from subjects.weights import noise
from tests.stacks.comfyui.support import Behind, picture_psnr, warnings, with_node

pytestmark = pytest.mark.stack
MODEL = comfyui.flux()
GUIDERS = [comfy.samplers.CFGGuider, packs.DirectGuider, packs.SerialGuider, packs.BatchingGuider]


class Workflow:
    """It is drawn in shares of the run, so that it can run with any number of steps."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.seed = seed
        self.steps = draw.choice([20, 24, 30])
        self.speedup = draw.choice([1.5, 2.0, 2.0, 2.5])
        self.calls = [draw.randint(1, 3) for _ in range(draw.choice([1, 2, 5, 30]))]  # in equal parts of the run
        self.offset = draw.choice([0, draw.uniform(-0.05, -0.01), draw.uniform(-0.05, 0.02)])
        self.offset_range = draw.uniform(0.1, 0.4), draw.uniform(0.6, 1.0)
        self.reports = draw.choice(["first", "last", "last" if self.offset else "never"])
        self.end = draw.choice([1, draw.uniform(0.6, 0.9)])
        self.announces_end = draw.random() < 0.5
        self.guider = draw.choice(GUIDERS)
        self.cfg = draw.uniform(1.5, 3.5)

    def __call__(self, model, steps):
        low, high = self.offset_range
        stop = round(self.end * self.steps)
        sigmas = sigmas_of(model, self.steps)
        if steps != self.steps:  # fewer steps, to the same last sigma
            last = 1 - stop / self.steps
            sigmas = model.model.model_sampling.sigma(1000 * torch.linspace(1, last, round(self.end * steps) + 1))
        sampler = packs.runge_kutta(
            calls=lambda step: self.calls[step * len(self.calls) // steps],
            told=lambda step: 1 + self.offset * (low <= step / steps < high),
            reports=self.reports,
            **{"steps_to_run" if self.announces_end else "stop": stop},
        )
        conds = comfyui.flux_conditioning([flux_model.PROMPTS[self.seed % len(flux_model.PROMPTS)]])
        with calls_of(MODEL) as calls:
            start = noise(1, 1, 64, 48, seed=self.seed)
            output = sample_custom(model, start, sigmas, sampler, conds, self.cfg, self.guider).output
        return output * (1 - sigmas[-1]), len(calls)  # ComfyUI divides by that


# These stop early, tell the model other sigmas and take steps of the second order, where fewer steps do well too.
SHORT_OF_2_DB = pytest.mark.xfail(strict=True, raises=Behind)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=SHORT_OF_2_DB) if n in (14, 23, 27) else n for n in range(32)])
def test_it_holds_the_budget_and_leads_fewer_steps(seed, caplog):
    run = Workflow(seed)
    reference, uncached = run(MODEL, run.steps)
    result, calls = run(with_node(MODEL, run.speedup), run.steps)
    fewer, _ = run(MODEL, int(run.steps / run.speedup))
    allowed = uncached / run.speedup
    if run.end == 1 or run.announces_end:
        assert 0.85 * allowed <= calls <= allowed and not warnings(caplog)
    else:  # nothing told of the stop, so the plan was one for the whole schedule
        assert 0.8 * allowed <= calls <= 1.2 * allowed
        assert (calls > allowed) == any("stopped after" in each for each in warnings(caplog))
    lead = picture_psnr(result, reference) - picture_psnr(fewer, reference)
    assert lead > -3
    if lead < 2:
        raise Behind(f"the lead is {lead:.1f} dB")
