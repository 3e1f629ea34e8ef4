"""A list of sigmas as a user gives it, and the step that a sampler's call belongs to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dbcache.forecast.path import Array

NEAR = 1e-3  # of a sigma: samplers round it, and some move the first a little


def read_sigmas(sigmas: Any, flow: bool) -> Array:
    """Neighbours may be equal, as they are in bf16."""
    try:
        levels = np.array(sigmas.tolist() if isinstance(sigmas, Tensor) else [float(each) for each in sigmas])
    except (TypeError, ValueError):
        levels = np.zeros(0)
    is_list = levels.ndim == 1 and len(levels) > 1 and np.isfinite(levels).all()
    if not (is_list and (np.diff(levels) <= 0).all() and levels[0] > levels[-1]):
        raise ValueError("sigmas must be a falling list of noise levels: one for each step, and one for the end")
    if levels[-1] < 0 or (flow and levels[0] > 1 + NEAR):
        raise ValueError(
            f"sigmas run from {levels[0]:g} to {levels[-1]:g}, but lie from 0, and with flow=True up to 1. For a model "
            "that is no flow model, use dbcache.cached_denoiser with flow=False"
        )
    return levels.astype(np.float64)


def read_sigma_lists(sigmas: Any) -> tuple[Array, ...]:
    """A flow's sigmas, or a list of them for each of the model's outputs."""
    is_sequence = isinstance(sigmas, list | tuple) or getattr(sigmas, "ndim", 0) > 1
    is_nested = is_sequence and any(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in sigmas)
    lists = tuple(read_sigmas(each, flow=True).clip(max=1) for each in (sigmas if is_nested else [sigmas]))
    if len(lengths := {len(each) for each in lists}) > 1:
        raise ValueError(f"the lists in sigmas have the lengths {sorted(lengths)}, but must all have the same")
    return lists


def locate(sigma: float, sigmas: Sequence[float], step: int) -> tuple[int, bool]:
    """The step of a call that follows one in `step` (-1 at first), and whether the call keeps to the sigmas."""
    opens = step < 0
    if 0 <= step < len(sigmas) - 2:
        opens = sigma <= sigmas[step + 1] + min(NEAR * sigma, (sigmas[step] - sigmas[step + 1]) / 4)
    due, after = sigmas[step + opens : step + opens + 2]
    # Some samplers' second calls lie a little past the next sigma.
    passed = opens and due - sigma > max((due - after) / 4, NEAR * sigma)
    return step + opens, 0 < sigma <= due * (1 + NEAR) and not passed
