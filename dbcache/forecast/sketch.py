"""A sketch is a fixed selection of each sample's values. Whatever adapts to a run is measured on sketches alone."""

import functools
import math
from itertools import count

import torch
from torch import Tensor

WIDTH = 8192  # a cosine between two sketches is then right to about 0.02
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread most evenly


class Sketcher:
    def __init__(self, size: int, device: torch.device) -> None:
        """For samples of `size` values."""
        self._size = size
        self._device = device

    def __call__(self, rows: Tensor) -> Tensor:
        """A new tensor, in float32. A value that is not finite counts as 0."""
        rows = rows.to(self._device)
        chosen = rows.clone() if self._size <= WIDTH else rows.index_select(1, self._positions)
        return chosen.float().nan_to_num_(0, 0, 0)

    @functools.cached_property
    def _positions(self) -> Tensor:
        """A stride that shares no factor with any axis meets every channel, row and column alike."""
        stride = next(each for each in count(int(_GOLDEN * self._size)) if math.gcd(each, self._size) == 1)
        return (torch.arange(WIDTH, device=self._device) * stride % self._size).sort().values


def dot(one: Tensor, other: Tensor) -> Tensor:
    """Not a matrix product, which autocast or TF32 would round."""
    return (one * other).sum(-1, keepdim=True)
