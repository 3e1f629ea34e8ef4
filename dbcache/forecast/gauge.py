"""The roughness of a running request, which all its ranks read together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup, local
from dbcache.adapters.solver import LinearSolver
from dbcache.forecast.motion import Roughness
from dbcache.forecast.roughness import Move, first_roughness, revised_roughness

_TELLING_SHARE = 7 / 8  # of the steps. Later moves are those of fine texture


class Gauge:
    def __init__(self, sampler: LinearSolver) -> None:
        self.roughness: Roughness | None = None
        self.has_news = True  # whether a step was computed since the last reading
        self._sampler = sampler
        self._moves: list[Move] = []

    def is_due(self, step: int) -> bool:
        """A reading is a collective, so this rests on steps alone: ranks with other sizes have other noise levels."""
        if self.roughness is None:
            return step >= 2
        return self.has_news and step <= _TELLING_SHARE * len(self._sampler.level)

    def read(
        self, predictions: Sequence[Tensor], computed: Sequence[int], switch: int | None, ranks: SyncGroup
    ) -> None:
        """Waits for the device. A rank with nothing to tell passes no predictions."""
        square, product, count = map(sum, zip(*ranks.gather(_sums(predictions)).values(), strict=True))
        self._moves.append(Move(square / count, product / count) if count else Move(math.nan, math.nan))
        self.has_news = False
        if self.roughness is None:
            self.roughness = first_roughness(self._moves[0], self._sampler.level)
        elif len(self._moves) + 1 == len(computed):
            self.roughness = revised_roughness(self.roughness, self._sampler, switch, tuple(computed), self._moves)


def _sums(predictions: Sequence[Tensor]) -> tuple[float, float, int]:
    """This rank's sums for the latest `Move`, and their number of values."""
    if not predictions or predictions[0].is_meta:
        return 0.0, 0.0, 0
    *earlier, before, latest = (local(each).flatten() for each in predictions[-3:])
    move, move_before = latest - before, before - (earlier[0] if earlier else before)
    square, product = torch.stack([move.square().sum(), move_before.mul_(move).sum()]).tolist()
    return square, product, len(move)
