"""`speedup=` on a model that others trained, for the table in docs/speedup.md. It downloads 143 MB.

python -m benchmarks.outside

The model is the CIFAR-10 one of Ho, Jain and Abbeel (2020), under the Apache 2.0 licence. It is a U-Net, which
`speedup=` cannot tell from a transformer of one block.
"""

from functools import partial
from statistics import mean

import diffusers
import numpy as np
import torch

from benchmarks.ablation import Reuse
from benchmarks.pages import DOCS, markdown, rewrite
from benchmarks.suite import FIRST_SEED
from dbcache import DBCacheConfig, calibrate
from dbcache.api import target_of
from dbcache.bench.metrics import psnr
from dbcache.calibration import run_with
from dbcache.engine.steering import Steering

MODEL = "google/ddpm-cifar10-32"
STEPS, SPEEDUPS = 40, (3, 4)
SEEDS = range(FIRST_SEED, FIRST_SEED + 8)
SCHEDULERS = {
    "DPM-Solver, noise": diffusers.DPMSolverMultistepScheduler,
    "DDIM, noise": partial(diffusers.DDIMScheduler, clip_sample=False, timestep_spacing="trailing"),
    "Euler, flow": partial(diffusers.FlowMatchEulerDiscreteScheduler, shift=3.0),
}


class OneBlock(torch.nn.Module):
    """Predicts the noise, as it was trained to, or the flow that follows from it."""

    def __init__(self, unet, flow):
        super().__init__()
        self.blocks, self.flow = torch.nn.ModuleList([unet]), flow
        alphas = diffusers.DDPMScheduler().alphas_cumprod.double().numpy()
        self.noise_to_signal = np.sqrt(1 / alphas - 1)  # at each of its timesteps

    def forward(self, hidden_states, timestep):
        if not self.flow:
            return self.blocks[0](hidden_states, timestep).sample
        noise = float(timestep) / 1000
        signal = max(1 - noise, noise / self.noise_to_signal[-1])
        own_timestep = np.interp(np.log(noise / signal), np.log(self.noise_to_signal), np.arange(1000))
        gaussian = self.blocks[0](hidden_states / np.hypot(signal, noise), torch.tensor(own_timestep)).sample
        return gaussian - (hidden_states - noise * gaussian) / signal


class Pipeline:
    def __init__(self, unet, scheduler):
        self.transformer, self.scheduler = OneBlock(unet, "prediction_type" not in scheduler.config), scheduler

    @torch.no_grad()
    def __call__(self, seed, steps=STEPS):
        sample = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        self.scheduler.set_timesteps(steps)
        for timestep in self.scheduler.timesteps:
            sample = self.scheduler.step(self.transformer(sample, timestep), timestep, sample).prev_sample
        return (sample / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy()


def measure(pipe):
    """For each speedup, each method's mean PSNR."""
    uncached = [pipe(seed) for seed in SEEDS]
    profile = calibrate(pipe, [{"seed": seed} for seed in range(4)], progress=False)

    def cached(steering, **settings):
        return [run_with(target_of(pipe), {"seed": seed}, DBCacheConfig(**settings), steering) for seed in SEEDS]

    for speedup in SPEEDUPS:
        pictures = {
            "fewer steps": [pipe(seed, STEPS // speedup) for seed in SEEDS],
            "plain reuse": cached(Reuse, speedup=speedup),
            "`speedup=` alone": cached(Steering, speedup=speedup),
            "with a profile": cached(Steering, speedup=speedup, profile=profile),
        }
        yield speedup, {method: f"{mean(map(psnr, uncached, each)):.1f}" for method, each in pictures.items()}


def main():
    unet, table = diffusers.UNet2DModel.from_pretrained(MODEL).to(memory_format=torch.channels_last), []
    for name, make in SCHEDULERS.items():
        for speedup, scores in measure(Pipeline(unet, make())):
            table.append({"Scheduler, prediction": name, "speedup": f"{speedup}x"} | scores)
            print(*table[-1].values(), sep=" | ", flush=True)
    rewrite(DOCS / "speedup.md", {"outside": markdown(table)})


if __name__ == "__main__":
    main()
