"""The forecast of skipped steps, and the payback of its error.

Tensors have a row for each sample. Whatever adapts does so for each row, and never waits for the device.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dbcache.forecast import constants
from dbcache.forecast.prior import Gap, Payback, Prior

Dot = Callable[[Tensor, Tensor], Tensor]
MOVES = 2  # in a forecast; a third gains nothing


def dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1, keepdim=True)


class Forecaster:
    """Call `predict` and `record` at each skipped step, and `update` at each computed one."""

    def __init__(self, prior: Prior, v: Tensor, dot: Dot = dot) -> None:
        """Starts from the first step's v. Where a row is sharded, `dot` adds up over the shards."""
        self.prior, self.v, self.dot = prior, v, dot
        self.misses: dict[Gap, Tensor] = {}  # of the forecast, at each gap's end
        self._last, self._anchored = 0, True  # `v` is that of the last computed step, and nothing has changed since
        self._gaps, self._moves = list[Gap](), list[Tensor]()
        self._trust = v.new_zeros(len(v), 1)
        self._fed = torch.zeros_like(v)  # the sum over the open gap of weight * (fed - v)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.v, self._fed, *self._moves))

    def predict(self, step: int) -> Tensor:
        """(4)"""
        if not self._moves:
            return self.v
        return self.v.addcmul(self._trust, mix(self._moves, self.prior.forecast(self._gaps, step, self._last)))

    def record(self, step: int, fed: Tensor) -> None:
        """Note the v that the solver took for a skipped step."""
        self._fed.add_(fed - self.v, alpha=self.prior.path.weight[step])

    def update(self, step: int, v: Tensor, share: Tensor | float = 1) -> Tensor | None:
        """Learn from a computed step, and leave in `self.v` what to step with. Returns the payback, a shift of x.

        `share` is how far the move since the last computed step is taken for the model's own.
        """
        gap, move, shift = (self._last, step), v - self.v, None
        if self._anchored:
            miss = v - self.predict(step)
            self.misses[gap] = self.dot(miss, miss).sqrt()
            self._trust = share * trust(move, self._moves[-1:], v, self.prior.top_move(gap), self.dot)
            self._gaps, self._moves = [*self._gaps, gap][-MOVES:], [*self._moves, share * move][-MOVES:]
        if step > self._last + 1 and self._anchored:
            shift, pull = pay_back(self._moves, self._fed, self.prior.payback(self._gaps), self._trust)
            shift, v = share * shift, v + pull.mul_(share)
            self._moves[-1] += pull
        elif step > self._last + 1:
            shift = float(self.prior.path.weight[self._last + 1 : step].sum()) * move - self._fed
        self.v, self._last, self._anchored = v, step, True
        self._fed.zero_()
        return shift

    def terms(self, x: Tensor, payback: Tensor | None) -> list[Tensor]:
        """(8) Those of a measured shift, at the step that has just been computed."""
        zero = self._fed  # no gap is open
        earlier, move = [zero, zero, *self._moves][-2:]
        return [x, self.v, move, earlier, self._trust * move, zero if payback is None else payback]

    def jump(self, step: int, v: Tensor) -> None:
        """From `step` on, v is another function: nothing is interpolated or extrapolated across that."""
        self.v, self._last, self._anchored = v, step - 1, False
        self._fed.zero_()
        if step != self.prior.path.switch:  # the next expert carries on in the same direction
            self._gaps, self._moves = [], []


def trust(move: Tensor, before: Sequence[Tensor], v: Tensor, top_move: float, dot: Dot) -> Tensor:
    """(5) Low for a model that turns back, or moves faster than a picture can form: it is overshooting."""
    moved, leeway = dot(move, move), constants.CONSTANTS.leeway
    calm = 1 / (1 + (moved / dot(v, v) / top_move**2).nan_to_num(0) ** 2)
    if not before:
        return calm
    cosine = (dot(move, *before) / (moved * dot(*before, *before)).sqrt()).nan_to_num(0)
    return calm * (cosine + leeway).clamp(-leeway, 1)


def pay_back(moves: Sequence[Tensor], fed: Tensor, payback: Payback, trust: Tensor) -> tuple[Tensor, Tensor]:
    """(6) and (7): the shift of x, and the change that it makes to the v that the model has just given."""
    dv_dx = payback.stiff - trust * payback.yielding
    # The model saw x before the shift, and its v is part of the shift: the two are solved together.
    shift = (mix(moves, payback.mix) - fed) / (1 - dv_dx * min(float(payback.mix[-1]), 0)).clamp(min=0.3)
    return shift, dv_dx * shift


def mix(moves: Sequence[Tensor], weights: ArrayLike) -> Tensor:
    first, *others = zip(moves, np.asarray(weights).tolist(), strict=True)
    total: Tensor = first[0] * first[1]
    for move, weight in others:
        total.add_(move, alpha=weight)
    return total
