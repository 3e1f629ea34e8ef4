"""For a loop that reads its scheduler's sigmas but takes the steps itself: the payback, through each call's output.

Guidance and the step are weighted sums of those outputs. A skipped one is reused, not forecast: one branch alone looks
calm where the guided v overshoots.
"""

from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.tensors import fill, tensors_of
from dbcache.forecast.forecaster import MOVES, pay_back
from dbcache.forecast.prior import Gap, Prior


class OutputPayback:
    """Of one guidance branch, from its output at `step` on. Each of its tensors, as for audio, is paid back apart."""

    def __init__(self, step: int) -> None:
        self._last, self._gaps, self._moves = step, list[Gap](), list[list[Tensor]]()

    @property
    def nbytes(self) -> int:
        return sum(move.nbytes for moves in self._moves for move in moves)

    def update(self, prior: Prior, step: int, stored: Any, output: Any) -> tuple[Any, Any]:
        """From the output that was reused and a computed one: what to step with now, and what to reuse from here."""
        gap, self._last, weight = (self._last, step), step, float(prior.path.weight[step])
        outputs, earlier = tensors_of(output), tensors_of(stored)
        if not all(tensor.is_floating_point() for tensor in outputs):
            return output, output
        self._gaps = [*self._gaps, gap][-MOVES:]
        self._moves = [*self._moves, [v.float() - old for v, old in zip(outputs, earlier, strict=True)]][-MOVES:]
        if step == gap[0] + 1 or not weight:
            return output, output
        paid, kept, payback = [], [], prior.payback(self._gaps)
        for v, *moves in zip(outputs, *self._moves, strict=True):
            shift, pull = pay_back(moves, torch.zeros(()), payback, torch.zeros(()))
            moves[-1] += pull
            kept.append((v + pull).to(v.dtype))
            paid.append((v + pull + shift / weight).to(v.dtype))
        return fill(output, paid), fill(output, kept)
