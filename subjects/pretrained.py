"""google/ddpm-cifar10-32 (Ho et al., 2020) under several schedulers, and recast as a flow model."""

import functools

import diffusers
import numpy as np
import torch
from torch import nn

from dbcache.demo import PRETRAINED
from subjects.weights import noise

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SHIFT = 3.0  # as FLUX and SD3 have it


@functools.cache
def load_pipeline():
    """Downloads 140 MB the first time."""
    pipe = diffusers.DDIMPipeline.from_pretrained(PRETRAINED)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_shipped(name, **changes):
    """A scheduler with the checkpoint's own config."""
    return getattr(diffusers, f"{name}Scheduler").from_config(load_pipeline().scheduler.config, **changes)


SCHEDULERS = {
    "DDIM, as shipped": lambda **more: as_shipped("DDIM", **more),
    "DDIM, unclipped": lambda **more: as_shipped("DDIM", clip_sample=False, **more),
    "DPM-Solver++": lambda **more: as_shipped("DPMSolverMultistep", **{"timestep_spacing": "linspace"} | more),
    "flow, Euler": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT),
    "flow, UniPC": lambda: diffusers.UniPCMultistepScheduler(**FLOW, flow_shift=SHIFT),
    "DDPM, which adds noise": lambda **more: as_shipped("DDPM", **more),
}


class AsFlow(nn.Module):
    """For x = (1 - sigma) x0 + sigma noise: calls the UNet at the same ratio of noise to signal, and returns v."""

    def __init__(self, unet, alphas_cumprod):
        super().__init__()
        self.unet, self.log_ratios = unet, ((1 - alphas_cumprod) / alphas_cumprod).double().log().numpy() / 2

    def forward(self, x, timestep, return_dict=False):
        sigma = min(float(timestep) / 1000, 1 / (1 + np.exp(-self.log_ratios[-1])))
        own = np.interp(np.log(sigma / (1 - sigma)), self.log_ratios, np.arange(len(self.log_ratios)))
        epsilon = self.unet(x / np.hypot(sigma, 1 - sigma), torch.tensor(own, dtype=torch.float32)).sample
        return ((epsilon - x) / (1 - sigma),)


class Sampler:
    """A pipeline around any scheduler. diffusers' own for this model allow DDIM and DDPM alone."""

    def __init__(self, scheduler):
        pipe = load_pipeline()
        is_flow = scheduler.config.get("prediction_type", "flow_prediction") == "flow_prediction"
        self.unet = AsFlow(pipe.unet, pipe.scheduler.alphas_cumprod) if is_flow else pipe.unet
        self.scheduler = scheduler

    @torch.no_grad()
    @torch.random.fork_rng(devices=[])
    def __call__(self, seed=0, samples=8, num_inference_steps=50, computed=None):
        """Pictures from -1 to 1. With `computed`, the other steps reuse the last output."""
        torch.manual_seed(seed + 1)
        x = noise(samples, 3, 32, 32, seed=seed)
        self.scheduler.set_timesteps(num_inference_steps)
        for step, t in enumerate(self.scheduler.timesteps):
            if computed is None or step in computed:
                (output,) = self.unet(x, t, return_dict=False)
            x = self.scheduler.step(output, t, x).prev_sample
        return x


def psnr(result, reference):
    """For each sample of pictures from -1 to 1."""
    return -10 * torch.log10((result.clamp(-1, 1) - reference.clamp(-1, 1)).flatten(1).square().mean(1) / 4)
