"""A scheduler's arithmetic over one request, as plain numbers."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class LinearSolver:
    """At each step, `sample = signal * clean + noise * gaussian`, and the model's output predicts

        clean = from_sample * sample + from_output * output

    Row k of `path` gives the sample before step k as a weighted sum of the starting sample and each step's clean
    prediction. There is none if the scheduler adds noise, or clips.
    """

    signal: Array
    noise: Array
    from_sample: Array
    from_output: Array
    path: Array | None = None
    stochastic: bool = False
    begins_late: bool = False  # the scheduler's first steps are left out

    @classmethod
    def flow(cls, sigma: Array) -> Self:
        return cls(1 - sigma, sigma, np.ones_like(sigma), -sigma)

    @property
    def level(self) -> Array:
        """The share of noise, from 1 to 0: flow matching's sigma, for any kind of scheduler."""
        return self.noise / (self.signal + self.noise)

    @property
    def starts_from_noise(self) -> bool:
        """Or else from a picture with noise added, as in image-to-image."""
        return not self.begins_late and bool(self.level[0] > 0.85)

    @property
    def ends_on_a_repeat(self) -> bool:
        """As Heun's does, which predicts twice at each level."""
        return len(set(self.level[-2:])) == 1

    def or_euler(self) -> Self:
        """For planning where the true path is not linear: that of a first-order solver over the same levels."""
        if self.path is not None:
            return self
        signal, noise = np.append(self.signal, 1), np.append(self.noise, 0)
        path = np.eye(len(noise))
        for step in range(len(self.noise)):
            kept = noise[step + 1] / max(noise[step], 1e-9)
            path[step + 1] = kept * path[step] + (signal[step + 1] - kept * signal[step]) * path[step + 1]
        return replace(self, path=path)


@functools.lru_cache(maxsize=64)
def typical_sampler(steps: int) -> LinearSolver:
    """For planning where nothing is known: flow matching with a shift of 3."""
    even = np.linspace(1, 0, steps, endpoint=False)
    return LinearSolver.flow(3 * even / (1 + 2 * even))
