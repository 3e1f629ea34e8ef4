"""A denoising run in the terms of flow matching: x = (1 - sigma) x0 + sigma noise, and v = noise - x0."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

Array = NDArray[np.float64]
Steps = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Path:
    sigma: Array  # of each step, and at the end
    weight: Array  # of each step's v in the last x
    blur: Array  # by how much each step's v magnifies an error of the model's output
    switch: int | None = None  # the second expert's first step
    clips: bool = False  # whether the solver clips or thresholds x0
    adds_noise: bool = False

    @classmethod
    def euler(cls, sigmas: ArrayLike) -> Self:
        sigma = np.asarray(sigmas, dtype=np.float64)
        return cls(sigma, np.diff(sigma), np.ones(len(sigma)))

    @classmethod
    def shifted(cls, steps: int, shift: float = 3) -> Self:
        """The usual schedule of a flow model."""
        even = np.linspace(1, 0, steps + 1)
        return cls.euler(shift * even / (1 + (shift - 1) * even))
