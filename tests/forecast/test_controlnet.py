"""A pipeline's ControlNet is skipped with its model, unless its signal or its scale changes."""

import pytest
import torch

from dbcache import enable_cache
from dbcache.stepcache.controlnet import ControlNet
from subjects import pipelines
from subjects.builders import flux_controlnet, generate
from subjects.weights import noise
from tests.adapters.pipelines.reference import outcome
from tests.support import Euler, Toy, blocks_run, slow


@pytest.mark.parametrize(
    "name", ["Flux", "StableDiffusion3", slow("HunyuanDiT"), slow("QwenImage"), slow("Sana"), slow("ZImage")]
)
def test_it_runs_as_often_as_the_model_and_the_result_is_as_if_it_always_ran(name, monkeypatch):
    pipe, call = pipelines.make(f"{name}ControlNetPipeline")
    enable_cache(pipe, speedup=3)
    with blocks_run(None, [pipe.controlnet]) as ran:
        ours = outcome(pipe, call)
    monkeypatch.setattr(ControlNet, "can_skip", lambda self, key: False)
    with blocks_run(None, [pipe.controlnet]) as always:
        assert outcome(pipe, call) == ours
    assert 3 * len(ran) == len(always)


def test_its_signals_are_neither_copied_nor_read():
    pipe, call = flux_controlnet()
    cache = enable_cache(pipe, speedup=2)
    generate(pipe, call)
    assert cache.stats.bytes_held <= 4 * call["latents"].nbytes


class Control(torch.nn.Module):
    calls = 0

    def forward(self, x, timestep, image, scale):
        self.calls += 1
        return [scale * (image + 0.1 * x)]


class Controlled(Toy):
    def forward(self, x, timestep, signals, prompt):
        self.seen.append((float(timestep), signals[0].clone()))
        return super().forward(x, timestep) + signals.pop() + prompt


class Pipeline:
    def __init__(self):
        self.transformer, self.controlnet, self.scheduler = Controlled(), Control(), Euler()

    @torch.no_grad()
    def __call__(self, at, change, scales_outside=False):
        """Returns the signal that each step should have."""
        self.transformer.seen, due = [], {}
        self.scheduler.set_timesteps(12)
        x = noise(1, 5, 8)
        for step, t in enumerate(self.scheduler.timesteps):
            now = {"image": noise(1, 5, 8, seed=1), "scale": 1.0, "prompt": 0.0} | (change if step >= at else {})
            signals = self.controlnet(x, t, now["image"], 1.0 if scales_outside else now["scale"])
            signals = [now["scale"] * signals[0]] if scales_outside else signals
            due[float(t)] = now["scale"] * (now["image"] + 0.1 * x)
            x = self.scheduler.step(self.transformer(x, t, signals, now["prompt"]), t, x).prev_sample
        return due


@pytest.mark.parametrize("change", [{"scale": 0.5}, {"image": noise(1, 5, 8, seed=2)}, {"prompt": 1.0}], ids=list)
def test_a_change_computes_with_that_steps_own_signal(change):
    pipe = Pipeline()
    cache = enable_cache(pipe, plan="110000000100")
    due = pipe(5, change)
    assert cache.stats.plan.startswith("110001") and pipe.controlnet.calls == cache.stats.plan.count("1") <= 5
    for timestep, signal in pipe.transformer.seen:
        torch.testing.assert_close(signal, due[timestep])


def test_where_the_pipeline_works_on_the_signal_the_controlnet_always_runs():
    pipe = Pipeline()
    cache = enable_cache(pipe, plan="110000000100")
    pipe(5, {"scale": 0.0}, scales_outside=True)
    assert (pipe.controlnet.calls, cache.stats.plan) == (12, "110001100100")  # step 6 starts the forecast anew
