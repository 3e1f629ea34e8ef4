"""Runs that show whether a plan blurs: the replica, and the small FLUX under the plan for a large latent."""

import functools
from contextlib import ExitStack
from statistics import fmean
from typing import NamedTuple
from unittest import mock

import diffusers
import numpy as np
import torch

from dbcache import disable_cache, enable_cache
from dbcache.bench.metrics import detail, psnr
from dbcache.forecast import prior
from subjects import flux_model
from subjects.replica import ReplicaPipeline

LEAST_DETAIL_AT_2X = 0.9


class Score(NamedTuple):
    psnr: float
    detail: float


class Subject:
    """It gives a `generate(steps)` and a `score(result)` against its own uncached run."""

    def __init__(self, steps):
        self.steps = steps
        self.reference = self.generate(steps)

    @functools.cache  # noqa: B019 (a few subjects live as long as the process)
    def fewer_steps(self, calls):
        return self.score(self.generate(calls))

    def cached(self, calls):
        enable_cache(self.pipe, computed_steps=calls)
        result = self.generate(self.steps)
        disable_cache(self.pipe)
        return self.score(result)

    def shortfall(self, calls, score):
        """By how much a score has less detail than fewer steps keep, or than is asked at 2x."""
        least = max(min(self.fewer_steps(calls).detail, 1), LEAST_DETAIL_AT_2X * (2 * calls >= self.steps))
        return max(least - score.detail, 0)


class Replica(Subject):
    def __init__(self, steps, seed, samples=6):
        self.pipe = ReplicaPipeline("published", seed)
        self.generate = lambda steps: self.pipe(seed, samples, steps)
        super().__init__(steps)

    def score(self, result):
        return Score(float(self.pipe.psnr(result, self.reference).mean()), self.pipe.detail(result, self.reference))


class SmallFlux(Subject):
    def __init__(self, steps, seed, prompts=flux_model.PROMPTS[:6], *, karras=False, as_large=True):
        self.pipe = flux_model.load_pipeline()
        self.pipe.set_progress_bar_config(disable=True)
        if karras:
            self.pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        self._seed = seed
        self._prompts = list(prompts)
        self._karras = karras
        self._as_large = as_large
        super().__init__(steps)

    def generate(self, steps):
        call = {"sigmas": karras_sigmas(steps)} if self._karras else {"num_inference_steps": steps}
        with mock.patch.multiple(prior, SMALL_LATENT=1, LARGE_LATENT=2) if self._as_large else ExitStack():
            return self.pipe(
                self._prompts, **call, generator=torch.Generator().manual_seed(self._seed), output_type="np"
            )[0]

    def score(self, result):
        return Score(fmean(map(psnr, self.reference, result)), fmean(map(detail, self.reference, result)))


def karras_sigmas(steps):
    """From 80 to 0.002 (Karras et al., 2022), in the terms of a flow."""
    unscaled = np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), steps) ** 7
    return list(unscaled / (1 + unscaled))
