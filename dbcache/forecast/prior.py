"""How v is assumed to move along a path, where nothing has been measured: a Gaussian process."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbcache.forecast import constants
from dbcache.forecast.path import Array, Path, Steps

Gap = tuple[int, int]  # two computed steps with none between them. Its move is the change of v

SMALL_LATENT = 9 * 32 * 32  # in values, as the bundled model's
LARGE_LATENT = 16 * 128 * 128  # as FLUX's at 1024 x 1024


class Clock(NamedTuple):
    """The few numbers that decide where a plan puts its steps. A profile has measured ones."""

    onset: float  # the share of signal at which the layout begins to settle
    growth: float  # the power of the signal by which an early error grows
    detail: float  # the weight of a late error, which blurs the picture, beside that of a grown one
    tail: float  # the sigma below which the clock stops speeding up


def default_clock(size: int) -> Clock:
    """A larger latent shows its layout through more noise, and so settles it sooner."""
    c = constants.CONSTANTS
    large = float(np.interp(np.log(max(size, 1)), np.log([SMALL_LATENT, LARGE_LATENT]), [0, 1]))
    return Clock(
        onset=c.small_onset ** (1 - large) * c.large_onset**large,
        growth=c.small_growth ** (1 - large) * c.large_growth**large,
        detail=(1 + c.large_detail) ** (large**2) - 1,  # it rises late, or plans would not get earlier with size
        tail=c.tail,
    )


class Prior:
    """The coefficients that a forecaster asks for. A profile adds a measured shift to what they give."""

    def __init__(self, path: Path, size: int = LARGE_LATENT, clock: Clock | None = None) -> None:
        clock = clock or default_clock(size)
        self.path = path
        self.size = size
        self.constants = c = constants.CONSTANTS
        self.onset = clock.onset * (c.clipped_onset if path.clips else 1)
        self.growth = clock.growth
        self.detail = clock.detail
        # (1) The clock. Each step adds a little, since a schedule's authors put steps where their model needs them.
        by_noise = np.log((1 - path.sigma + self.onset) / (path.sigma + clock.tail))
        self.tau: Array = by_noise + np.linspace(0, c.by_steps, len(path.sigma))

    def forecast(self, gaps: Sequence[Gap], steps: Sequence[int], origin: int) -> Array:
        """A row for each of `steps`: the best guess of v_step - v_origin, as a mix of the moves over `gaps`."""
        a, b = np.array(gaps).T
        gamma = self._variogram

        def covariance(start: Steps, end: Steps) -> Array:
            return gamma(a, end) + gamma(b, start) - gamma(a, start) - gamma(b, end)

        towards = covariance(np.array([origin]), np.array(steps, dtype=int))
        return np.asarray(np.linalg.solve(covariance(a, b), towards).T, dtype=np.float64)

    def dv_dx(self, step: int) -> tuple[float, float]:
        """(7) How v follows a shift of x if the model's x0 ignores it, and how much less it does in a smooth model."""
        sigma = max(float(self.path.sigma[step]), 1e-3)
        dx0_dx = self.constants.follows * (1 - sigma) / ((1 - sigma) ** 2 + 0.01)
        return 1 / sigma, dx0_dx / sigma

    def paying_steps(self, computed: int, next_computed: int) -> range:
        """The steps whose outputs carry the payback of a computed one: all before the model next sees x.

        In one step it would be a jolt, which clipping cuts off, and which magnifies an error in that step's weight.
        """
        weight = self.path.weight
        # A step that weighs next to nothing would need a huge output. Rounded sigmas make such steps.
        least = 0.2 * np.abs(weight[max(computed - 3, 0) : computed + 1]).mean()
        end = next_computed
        while end <= len(weight) and not -weight[computed:end].sum() > least:
            end += 1
        return range(computed, end) if end <= len(weight) else range(0)

    def top_move(self, gap: Gap) -> float:
        """The move, relative to v, beyond which a model is taken to overshoot."""
        # On the clock without its tail: fine detail goes on forming, however little it matters.
        a, b = gap
        sigma = self.path.sigma
        c = self.constants
        tail = np.log((sigma[a] + 1e-4) / (sigma[a] + c.tail) * (sigma[b] + c.tail) / (sigma[b] + 1e-4))
        return float(c.top_speed * (self.tau[b] - self.tau[a] + tail))

    def _variogram(self, i: Steps, j: Steps) -> Array:
        """(2) E|v_i - v_j|^2 / 2 for each pair, if dv/dtau is a Matern process of order 3/2."""
        c = self.constants
        blur = self.path.blur
        u = np.abs(self.tau[i, None] - self.tau[j]) / c.memory
        jitter = c.jitter**2 * (blur[i, None] ** 2 + blur[j] ** 2) / 2 * (i[:, None] != j)
        return np.asarray(c.memory**2 * (2 * u + u * np.exp(-u) + 3 * np.expm1(-u)) + jitter)
