"""A denoising run in the terms of flow matching: x = (1 - sigma) x0 + sigma noise, and v = noise - x0."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from dbcache.forecast.prediction import Prediction, predicts_v

Array = NDArray[np.float64]
Steps = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Path:
    sigma: Array  # of each step, and at the end
    weight: Array  # of each step's v in the last x
    blur: Array  # by how much v magnifies an error of the model's output, at each sigma
    prediction: Prediction = predicts_v
    other_prediction: Prediction = predicts_v  # the next best guess
    switch: int | None = None  # the second expert's first step
    clips: bool = False  # whether the solver clips or thresholds x0
    adds_noise: bool = False
    unknown_sampler: bool = False  # if so, x may move otherwise than by these weights

    @property
    def steps(self) -> int:
        return len(self.weight)

    @classmethod
    def euler(cls, sigmas: ArrayLike) -> Self:
        sigma = np.asarray(sigmas, dtype=np.float64)
        return cls(sigma, np.diff(sigma), np.ones(len(sigma)))

    @classmethod
    def shifted(cls, steps: int, shift: float = 3) -> Self:
        """The usual schedule of a flow model."""
        even = np.linspace(1, 0, steps + 1)
        return cls.euler(shift * even / (1 + (shift - 1) * even))


def extrapolate_sigmas(seen: Sequence[float], steps: int, rounding: float) -> Array:
    """A whole schedule from its first two or more sigmas, which are right to within `rounding`.

    A shifted schedule has 1 / sigma = a + b / (end - step), where it would reach 0 at the step `end`. That is taken
    to be the run's own end, unless the sigmas rule it out, as those of a first expert or of Karras' schedule do.
    """
    known = np.array(seen).clip(1e-4, 1)
    last = len(known) - 1
    ends = np.append(steps, last + (steps - last) * np.geomspace(0.02, 50, 120))
    fitted_steps = np.unique(np.linspace(0, last, 12).round().astype(int))
    # One least-squares fit for each end. The weights make its errors those of sigma, and not of 1 / sigma.
    target = known[fitted_steps]
    basis = np.stack(np.broadcast_arrays(1.0, 1 / (ends[:, None] - fitted_steps)), -1) * target[:, None] ** 2
    fits = np.linalg.pinv(basis) @ target
    errors = np.abs((basis @ fits[..., None])[..., 0] - target).max(1)
    plausible = np.flatnonzero(errors <= max(rounding, errors.min()))
    best = plausible[np.abs(np.log(ends[plausible] / steps)).argmin()]

    a, b = fits[best]
    left = (ends[best] - np.arange(steps + 1)).clip(min=0)
    sigmas = left / (a * left + b).clip(min=1e-9)
    if np.abs(sigmas[: last + 1] - known).max() > rounding:  # no shifted schedule: go on from the last sigma
        sigmas = np.append(known, sigmas[last + 1 :] * known[-1] / max(sigmas[last], 1e-9))
    return np.minimum.accumulate(sigmas.clip(0, 1))
