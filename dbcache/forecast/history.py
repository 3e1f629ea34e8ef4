"""The last few computed values of one tensor, in buffers that are reused."""

from collections.abc import Sequence

from torch import Tensor

from dbcache.kernels import combine


class History:
    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.steps: list[int] = []
        self.values: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    def record(self, step: int, value: Tensor, less: Tensor | None = None) -> None:
        """Store `value - less` over the oldest entry."""
        if self.values and _layout(self.values[-1]) != _layout(value):
            self.steps, self.values = [], []
        buffer = self.values.pop(0) if len(self.values) == self.depth else None
        if not value.is_floating_point():  # a mask or an index is kept, never mixed
            self.values = [value.clone()]
        elif less is None:
            self.values.append(combine([value], [1.0], buffer))
        else:
            self.values.append(combine([value, less.to(value.device)], [1.0, -1.0], buffer))
        self.steps = [*self.steps, step][-len(self.values) :]

    def forecast(self, weights: Sequence[float], plus: Tensor | None = None) -> Tensor:
        """A new tensor: the weighted sum of the entries, and `plus`."""
        if not self.values[-1].is_floating_point():
            return self.values[-1].clone()
        if plus is None:
            return combine(self.values, weights)
        return combine([*self.values, plus.to(self.values[0].device)], [*weights, 1.0])


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
