"""Stored residuals, in buffers that are reused, and their forecast for a skipped step."""

import math
from collections.abc import Sequence

from torch import Tensor

from dbcache.adapters.distributed import local
from dbcache.kernels import combine

# cache-dit takes no difference at an expert's first three steps, and the same settings must give the same picture.
FIRST_SLOPE = 3


class History:
    """The last `depth` computed values of one tensor."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.steps: list[int] = []
        self.values: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(local(value).nbytes for value in self.values)

    def record(self, step: int, value: Tensor, less: Tensor | None = None) -> None:
        """Store `value - less` over the oldest entry."""
        if self.values and _layout(self.values[-1]) != _layout(value):
            self.steps = []
            self.values = []
        buffer = self.values.pop(0) if len(self.values) == self.depth else None
        if not value.is_floating_point():  # a mask or an index is kept, never mixed
            self.values = [value.clone()]
        elif less is None:
            self.values.append(combine([value], [1.0], buffer))
        else:
            self.values.append(combine([value, less.to(value.device)], [1.0, -1.0], buffer))
        self.steps = [*self.steps, step][-len(self.values) :]

    def forecast(self, step: int, plus: Tensor | None = None) -> Tensor:
        """A new tensor: the entries' forecast for `step`, and `plus`."""
        if not self.values[-1].is_floating_point():
            return self.values[-1].clone()
        weights = taylor_weights(self.steps, step)
        if plus is None:
            return combine(self.values, weights)
        return combine([*self.values, plus.to(self.values[0].device)], [*weights, 1.0])


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def taylor_weights(computed: Sequence[int], step: int) -> list[float]:
    """TaylorSeer (Liu et al., 2025): each computed step's weight in the forecast for `step`. One step gives reuse.

    The differences are linear in the values, so we keep the values, and a forecast is one weighted sum.
    Steps count from the expert's first.
    """
    differences: list[list[float]] = []
    for i, at in enumerate(computed):
        latest = [[float(i == j) for j in range(len(computed))]]
        for earlier in differences if at >= FIRST_SLOPE else ():
            gap = at - computed[i - 1]
            latest.append([(new - old) / gap for new, old in zip(latest[-1], earlier, strict=True)])
        differences = latest
    ahead = step - computed[-1]
    return [
        sum(difference[j] * ahead**order / math.factorial(order) for order, difference in enumerate(differences))
        for j in range(len(computed))
    ]
