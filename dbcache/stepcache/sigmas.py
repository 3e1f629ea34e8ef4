"""A sampler's sigmas, and the step that each of its calls belongs to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dbcache.forecast.path import Array

NEAR = 1e-3  # of a sigma: samplers round it, and some move the first a little


def read_sigmas(sigmas: Any, flow: bool) -> Array:
    levels = np.array(sigmas.tolist() if isinstance(sigmas, Tensor) else sigmas, dtype=np.float64)
    if levels.ndim != 1 or len(levels) < 2 or not (np.isfinite(levels).all() and (np.diff(levels) < 0).all()):
        raise ValueError("sigmas must be a falling list of noise levels: one for each step, and one for the end")
    if levels[-1] < 0 or (flow and levels[0] > 1 + NEAR):
        raise ValueError(f"sigmas run from {levels[0]:g} to {levels[-1]:g}, but lie from 0, and with flow=True up to 1")
    return levels


def locate(sigma: float, sigmas: Sequence[float], step: int) -> tuple[int, bool]:
    """The step of a call that follows one in `step` (-1 at first), and whether the call keeps to the sigmas."""
    opens = step < 0
    if 0 <= step < len(sigmas) - 2:
        opens = sigma <= sigmas[step + 1] + min(NEAR * sigma, (sigmas[step] - sigmas[step + 1]) / 4)
    due, after = sigmas[step + opens : step + opens + 2]
    # Some samplers' second calls lie a little past the next sigma.
    passed = opens and due - sigma > max((due - after) / 4, NEAR * sigma)
    return step + opens, 0 < sigma <= due * (1 + NEAR) and not passed
