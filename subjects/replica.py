"""A denoiser with no weights, built to respond to caching as FLUX.1-dev is published to. It is a model of a model.

Its latent stands for the 8 octaves of a Haar pyramid over 16 x 128 x 128 values. In each octave, groups of 4 values
come from a mixture of narrow Gaussians, around a wiggly function of the octave above: an early wrong turn changes all
that follows. A cache sees only sums and inner products, so each octave is a sample of its values, scaled to the
octave's whole energy, and the pyramid is never put together.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import nn

VALUES = 16 * 128 * 128
COUNTS = (16, *(48 * 4**level for level in range(7)))  # of each octave, the coarsest first
SIZES = tuple(min(count, 384) for count in COUNTS)
GROUP, COMPONENTS, PARENTS = 4, 8, 16
# `python -m training.replica` fits these to the published figures.
FITTED = {
    "width": 0.135,
    "inherited": 0.648,
    "gain": 1.848,
    "jitter": 0.035,
    "rising": 1.705,
    "coarse": 1.118,
    "unit": 22.166,
}
# Factors on those.
KINDS = {
    "published": {},
    "rougher": {"width": 0.75, "gain": 1.1, "jitter": 1.33},
    "milder": {"width": 1.5, "inherited": 0.85, "gain": 0.85, "jitter": 0.5},
}


class Replica(nn.Module):
    """Predicts the flow's velocity. With `prompted=False`, the coarse octaves lack the prompt's share."""

    def __init__(self, seed, width, inherited, gain, jitter, rising, coarse, unit):
        """Each coarser octave has `rising` times the energy. `coarse` and `unit` say how a picture shows them."""
        super().__init__()
        self.blocks = nn.ModuleList([nn.Identity(), nn.Identity()])  # for the cache to count
        self.width, self.inherited, self.gain, self.jitter = width, inherited, gain, jitter
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape):
            return torch.randn(shape, generator=generator)

        rising = rising ** torch.arange(6.0, -1, -1)
        energy = torch.cat([2 / 3 * rising / rising.sum(), torch.tensor([1 / 3])])
        self.spreads = (energy * VALUES / torch.tensor(COUNTS)).sqrt().tolist()
        self.centres = [math.sqrt(1 - width**2) * draw(size // GROUP, COMPONENTS, GROUP) for size in SIZES]
        self.mixes = []  # each value's parents in the octave above
        for above, size in pairwise(SIZES):
            parents = torch.randint(above, (size, PARENTS), generator=generator)
            self.mixes.append(torch.zeros(size, above).scatter_add(1, parents, draw(size, PARENTS) / PARENTS**0.5))
        self.prompt = [draw(size // GROUP, COMPONENTS, 1) for size in SIZES]
        self.rates, self.phases = 60 * draw(sum(SIZES)), 9 * draw(sum(SIZES))
        sizes = torch.tensor(SIZES)
        self.scale = (torch.tensor(COUNTS) / sizes * sum(SIZES) / VALUES).sqrt().repeat_interleave(sizes)
        shown = coarse ** -torch.arange(float(len(SIZES)))
        per_octave = (shown / shown.sum() / unit / sizes).sqrt() / torch.tensor(self.spreads)
        self.per_value = per_octave.repeat_interleave(sizes) / self.scale

    def forward(self, x, timestep, prompted=True):
        for block in self.blocks:
            x = block(x)
        if x.ndim == 3:  # copies of one latent
            return self.forward(x[:, 0], timestep, prompted)[:, None].expand_as(x)
        sigma = float(timestep) / 1000
        alpha, x, estimates = 1 - sigma, x / self.scale, []
        for octave, part in enumerate(x.T.contiguous().split(SIZES)):  # the batch comes last, which is faster
            mean, spread = 0.0, self.spreads[octave]
            if octave:
                mixed = self.mixes[octave - 1] @ estimates[-1] / self.spreads[octave - 1]
                mean = spread * math.sqrt(2 * self.inherited) * torch.sin(self.gain * mixed)
                spread *= math.sqrt(1 - self.inherited)
            centres, variance = spread * self.centres[octave], (alpha * spread * self.width) ** 2 + sigma**2
            rest = (part - alpha * mean).unflatten(0, (-1, GROUP))
            logits = (centres @ rest - alpha / 2 * centres.square().sum(2, keepdim=True)) * (alpha / variance)
            logits += prompted * self.prompt[octave]
            odds = (logits - logits.amax(1, keepdim=True)).clamp(min=-30).exp()
            centre = centres.mT @ odds / odds.sum(1, keepdim=True)
            within = alpha * (spread * self.width) ** 2 / variance * (rest - alpha * centre)
            estimates.append(mean + (centre + within).flatten(0, 1))
        velocity = (x - torch.cat(estimates).T) / sigma
        return (velocity + self.jitter * math.sqrt(2) * torch.sin(self.rates * sigma + self.phases)) * self.scale

    def noise(self, samples, seed=0):
        return torch.randn(samples, sum(SIZES), generator=torch.Generator().manual_seed(seed)) * self.scale

    def psnr(self, result, reference):
        """For each sample."""
        return -10 * torch.log10(((result - reference) * self.per_value).square().sum(1))


class ReplicaPipeline:
    """Its latent holds the replica's values `copies` times over, so that it is as large as FLUX's."""

    def __init__(self, kind="published", seed=0, solver="Euler", copies=128, fitted=FITTED):
        values = {name: value * KINDS[kind].get(name, 1) for name, value in fitted.items()}
        self.transformer, self.copies = Replica(seed, **values), copies
        if solver == "Euler":
            self.scheduler = FlowMatchEulerDiscreteScheduler(shift=3.16)
        else:
            self.scheduler = UniPCMultistepScheduler(
                prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5
            )

    @torch.no_grad()
    def __call__(self, seed=0, samples=8, num_inference_steps=50, guidance_scale=1.0):
        x = self.transformer.noise(samples, seed)[:, None].repeat(1, self.copies, 1)
        for t in self.set_timesteps(num_inference_steps).timesteps:
            velocity = self.velocity(x, t, guidance_scale)
            x = self.scheduler.step(velocity, t, x).prev_sample
        return x

    def set_timesteps(self, steps):
        if isinstance(self.scheduler, FlowMatchEulerDiscreteScheduler):  # as FLUX's pipeline spaces them
            self.scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
        else:
            self.scheduler.set_timesteps(steps)
        return self.scheduler

    def velocity(self, x, t, guidance_scale):
        prompted = self.transformer(x, t)
        return (
            prompted if guidance_scale == 1 else self.transformer(x, t, prompted=False).lerp(prompted, guidance_scale)
        )

    def psnr(self, result, reference):
        return self.transformer.psnr(result[:, 0], reference[:, 0])

    def detail(self, result, reference):
        """The share of its energy that the worse of the two finest octaves keeps."""
        octaves = zip(result[:, 0].split(SIZES, 1)[-2:], reference[:, 0].split(SIZES, 1)[-2:], strict=True)
        return min(float(own.square().sum() / true.square().sum()) for own, true in octaves)
