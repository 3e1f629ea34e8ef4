"""How v, the model's output as a flow's velocity, is assumed to move: a Gaussian process. See docs/speedup.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dbcache.adapters.solver import Array
from dbcache.forecast import constants
from dbcache.forecast.constants import Constants

LARGE_LATENT = 16 * 64 * 64  # the values of a picture of 512 x 512
SMALL_LATENT = 3 * 32 * 32  # the smallest that the constants were fitted on
GUIDANCE = (4, 12)  # the range of scales that is told apart. `guided_onset` holds at the first


@dataclass(frozen=True, eq=False)
class Prior:
    sigma: Array
    switch: int | None  # the second expert's first step
    constants: Constants

    @classmethod
    def of(
        cls, sigma: Array, switch: int | None, size: int = LARGE_LATENT, scale: float | None = None, later: float = 1
    ) -> Self:
        """A larger latent shows its layout through more noise, and settles it sooner. So does a guidance `scale`."""
        c = constants.CONSTANTS
        smaller = LARGE_LATENT / min(max(size, SMALL_LATENT), LARGE_LATENT)
        strength = 0 if scale is None else (float(np.clip(scale, *GUIDANCE)) - 1) / (GUIDANCE[0] - 1)
        onset = later * c.onset * smaller**c.small_latent * c.guided_onset**strength
        return cls(sigma, switch, c._replace(onset=onset, memory=c.memory * (c.guided_memory if strength else 1)))

    @cached_property
    def tau(self) -> Array:
        """The time in which v moves at an even pace: at each step, and at the end.

        Each step adds a little, since a schedule's authors put their steps where their model needs them.
        """
        sigma, c = np.append(self.sigma, 0), self.constants
        by_noise = np.log((1 - sigma + c.onset) / (sigma + c.tail))
        return np.asarray(by_noise + np.linspace(0, c.by_steps, len(sigma)))

    def variogram(self, first: Sequence[int], second: Sequence[int]) -> Array:
        """gamma(i, j) = E|v_i - v_j|^2 / 2, if dv/dtau is a Matern process of order 3/2."""
        i, j = np.array(first)[:, None], np.array(second)[None]
        c = self.constants
        u = np.abs(self.tau[i] - self.tau[j]) / c.memory
        smooth = c.memory**2 * (2 * u - 3 + (3 + u) * np.exp(-u))
        other_expert = (i >= (self.switch or 0)) != (j >= (self.switch or 0))
        return np.asarray(smooth + c.jitter**2 * (i != j) + c.switch_jump**2 * other_expert)

    def weights(self, computed: Sequence[int], steps: Sequence[int]) -> Array:
        """A row for each of `steps`: the best guess of v_step - v_last, in the moves between the `computed` steps."""
        moves = np.diff(np.eye(len(computed)), axis=0)
        among = moves @ self.variogram(computed, computed) @ moves.T
        towards = moves @ (self.variogram(computed, steps) - self.variogram(computed, computed[-1:]))
        return np.asarray(np.linalg.solve(among, towards).T, dtype=np.float64)
