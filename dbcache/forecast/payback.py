"""The payback at a computed step: the shift of x that undoes the error of the skipped steps before it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dbcache.forecast.path import Array
from dbcache.forecast.prior import Gap, Prior

MOVES = 2  # in a forecast; a third gains nothing


class GapPayback(NamedTuple):
    """What all branches share at a computed step. Each tensor has a row for each sample."""

    share: Tensor  # how far the new move is the model's own
    of_moves: list[Tensor]  # the shift of x as a mix of the earlier moves and the new one. Empty after no gap
    dv_dx: Tensor


def payback_over(
    gap: Gap, earlier: Sequence[Gap], forecast_weights: Array | None, prior: Prior, trust: Tensor, share: Tensor
) -> GapPayback:
    """(6) The gap as it can be interpolated now, less what was forecast for it.

    `forecast_weights` has a row for each skipped step, and a column for each `earlier` gap's move.
    """
    start, end = gap
    if_x0_stayed, x0_response = prior.dv_dx(end)
    dv_dx = if_x0_stayed - trust * x0_response
    if end == start + 1:
        return GapPayback(share, [], dv_dx)
    weight = prior.path.weight[start + 1 : end]
    interpolated = np.zeros(len(earlier) + 1)
    interpolated[-MOVES:] = weight @ prior.forecast([*earlier, gap][-MOVES:], range(start + 1, end), start)
    forecast = np.zeros(len(earlier) + 1)
    if forecast_weights is not None:
        forecast[:-1] = weight @ forecast_weights
    # The new v is part of the shift, and the shift changes it: the two are solved together.
    gain = share / (1 - dv_dx * min(float(interpolated[-1]), 0)).clamp(min=0.3)
    pairs = zip(interpolated.tolist(), forecast.tolist(), strict=True)
    return GapPayback(share, [gain * (better - trust * used) for better, used in pairs], dv_dx)


def mix(tensors: Sequence[Tensor], factors: Sequence[Tensor]) -> Tensor:
    total = tensors[0] * factors[0]
    for tensor, factor in zip(tensors[1:], factors[1:], strict=False):
        total.addcmul_(tensor, factor)
    return total
