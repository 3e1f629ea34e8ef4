"""A list of sigmas as a user gives it, and the step that a sampler's call belongs to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from dbcache.forecast.path import Array, Path
from dbcache.forecast.prediction import predicts_x0, predicts_x0_of_unscaled

NEAR = 1e-3  # of a sigma: samplers round it, and some move the first a little
SAME = 1e-5  # of a sigma: it was only converted to another dtype
OFFSETS = (0.6, 1.25)  # the sigma that a sampler may tell the model, over the step's own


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
            f"sigmas run from {levels[0]:g} to {levels[-1]:g}, but lie from 0, and for a flow model up to 1. For "
            "another model, use dbcache.cached_denoiser with flow=False"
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


def flow_sigma(sigma: Any, flow: bool) -> Any:
    """The noise levels of x = x0 + sigma noise, as those of a flow."""
    return sigma if flow else sigma / (1 + sigma)


def denoiser_path(sigmas: Array, flow: bool) -> Path:
    """Of a model that gives x0."""
    if flow:
        return replace(Path.euler(sigmas.clip(max=1)), prediction=predicts_x0)
    # v magnifies the error of a model that predicts noise, as those of this kind mostly do.
    path = Path.euler(flow_sigma(sigmas, flow))
    return replace(path, blur=1 + sigmas, prediction=predicts_x0_of_unscaled)


def locate(sigma: float, sigmas: Sequence[float], step: int) -> tuple[int, bool]:
    """The step of a call that follows one in `step` (-1 at first), and whether the call keeps to the sigmas."""
    opens = step < 0 or _reaches_next(sigma, sigmas, step)
    due, after = sigmas[step + opens : step + opens + 2]
    # Some samplers' second calls lie a little past the next sigma.
    passed = opens and due - sigma > max((due - after) / 4, NEAR * sigma)
    return step + opens, 0 < sigma <= due * (1 + NEAR) and not passed


def find_step(sigma: float, sigmas: Sequence[float], start: int = 0) -> int | None:
    """The first step from `start` on that has this very sigma."""
    return next((step for step in range(start, len(sigmas) - 1) if abs(sigmas[step] - sigma) <= SAME * sigma), None)


class SamplerTracker:
    """Where a sampler is that may tell the model other sigmas than its own.

    Its reports of progress keep the count. It makes one for each step, somewhere between that step's first call and
    the next step's.
    """

    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = sigmas
        self.step = -1
        self.stage = 0
        self.told = list(sigmas)  # at each step's first call
        self._reported = 0  # steps

    def report(self) -> None:
        self._reported += 1

    def move_to(self, sigma: float) -> bool:
        """For the sampler's next call. Returns whether that keeps near enough to the sigmas."""
        sigmas = self._sigmas
        lowest, highest = OFFSETS
        step = self._step_of(sigma)
        if step == self.step:
            self.stage += 1
            return lowest * sigmas[min(step + 2, len(sigmas) - 1)] < sigma <= highest * sigmas[step]
        self.step = step
        self.stage = 0
        self.told[step] = sigma
        return lowest * sigmas[step] < sigma <= max(highest * sigmas[step], sigmas[max(step - 1, 0)])

    def _step_of(self, sigma: float) -> int:
        sigmas = self._sigmas
        step = self.step
        last = len(sigmas) - 2
        if step < 0:
            return 0
        if step == last or 0 < self._reported <= step:
            return step
        if self._reported > step + 1:  # a step's first call was taken for a further one of the step before
            return min(self._reported, last)
        offset = self.told[step] / sigmas[step] - 1
        later = find_step(sigma, sigmas, step + 1) if abs(offset) <= NEAR else None
        if later is not None and sigmas[later] < sigmas[step]:  # it may have left steps out
            self._reported = later if self._reported else 0
            return later
        is_told_more = offset > NEAR or sigma > self.told[step] * (1 + NEAR)
        return step + (_reaches_next(sigma, sigmas, step) or (is_told_more and self._reported > 0))


def _reaches_next(sigma: float, sigmas: Sequence[float], step: int) -> bool:
    if step >= len(sigmas) - 2:
        return False
    return sigma <= sigmas[step + 1] + min(NEAR * sigma, (sigmas[step] - sigmas[step + 1]) / 4)
