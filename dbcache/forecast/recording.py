"""What calibration keeps of a run, on the CPU, and how a cached run missed the uncached one."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters.solver import Array
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Profile
from dbcache.forecast.corrector import Corrector
from dbcache.forecast.pilot import profiled_pilot
from dbcache.forecast.response import Answer, answer_of

_MOST_VALUES = 2**18  # of each tensor. Inner products need no more, and a 720p latent has five million


@dataclass(frozen=True)
class Miss:
    steering: Corrector
    answers: list[Answer]
    error: float  # the result's mean square

    def expected_by(self, profile: Profile) -> float:
        chart = profiled_pilot(self.steering.sampler, self.steering.switch, profile).chart
        return float(chart.errors(np.array([self.steering.computed]))[0]) + 1e-30


@dataclass
class Run:
    """A call's first loop: the sample and the clean prediction of each computed step, and the last sample."""

    config: DBCacheConfig
    steering: Any = None
    samples: dict[int, Array] = field(default_factory=dict)
    predictions: dict[int, Array] = field(default_factory=dict)
    result: Any = None

    def after_step(self, corrector: Corrector, step: int, result: Any) -> None:
        self.steering = self.steering or corrector
        if corrector is not self.steering:
            return
        if not corrector.active and step == 0:
            raise ValueError(
                f"calibrate cannot follow {type(corrector.schedule.scheduler).__name__}. Use a scheduler such as "
                "flow-matching Euler, UniPC, DPM-Solver or DDIM, or use speedup= without a profile"
            )
        if corrector.active and corrector.computed[-1:] == [step]:
            self.samples[step], self.predictions[step] = _values(corrector.known[0]), _values(corrector.known[-1])
        if step + 1 == corrector.schedule.steps:
            self.result = _values(result[0])

    def checked(self) -> "Run":
        if len(self.predictions) < self.steering.schedule.steps:
            raise ValueError("calibrate cannot follow how this pipeline uses its scheduler: use speedup= alone")
        if not np.isfinite(self._points()).all():
            raise ValueError("the model gave NaN or infinity without the cache: check its dtype and the calls")
        return self

    def gram(self) -> Array:
        points = self._points()
        return np.asarray(points @ points.T / points.shape[1])

    def miss_of(self, cached: "Run") -> Miss:
        sampler, answers = self.steering.sampler, []
        for earlier, (step, sample) in enumerate(cached.samples.items()):
            in_sample = (sample - self.samples[step]) / (sampler.signal + sampler.noise)[step]
            in_prediction = cached.predictions[step] - self.predictions[step]
            if step > earlier and in_sample.any():  # a step before it was skipped
                answers.append(answer_of(sampler.level[step], self._directions, in_sample, in_prediction))
        return Miss(cached.steering, answers, float(np.square(cached.result - self.result).mean()))

    def _points(self) -> Array:
        return np.array([self.samples[0], *self.predictions.values()], dtype=np.float64)

    @functools.cached_property
    def _directions(self) -> Array:
        return np.asarray(np.linalg.qr(self._points().T)[0].T)


def _values(tensor: Tensor) -> Array:
    """The tensor on the CPU, or the same random part of any tensor of its size."""
    values = tensor.flatten()
    if len(values) > _MOST_VALUES:
        picks = torch.randint(len(values), (_MOST_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[picks.to(values.device)]
    return np.array(values.float().cpu().numpy())
