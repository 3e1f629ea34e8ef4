"""The simplest way to walk through several tensors of one shape together."""

from collections.abc import Sequence

from torch import Tensor

Axes = tuple[int, ...]


def merge_axes(tensors: Sequence[Tensor]) -> tuple[Axes, tuple[Axes, ...]]:
    """Return the fewest sizes, and each tensor's strides along them, that pair up the same elements.

    Axes come in the first tensor's memory order, so tensors that are transposed alike merge into one run.
    """
    axes = zip(tensors[0].shape, zip(*(tensor.stride() for tensor in tensors), strict=True), strict=True)
    merged: list[tuple[int, Axes]] = []
    for size, strides in sorted((axis for axis in axes if axis[0] != 1), key=lambda axis: -axis[1][0]):
        if merged and merged[-1][1] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    sizes, by_axis = zip(*merged or [(1, (1,) * len(tensors))], strict=True)
    return sizes, tuple(zip(*by_axis, strict=True))
