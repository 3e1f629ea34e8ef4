# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernels in Triton, for CUDA and ROCm. Triton infers the types in its functions, so they carry none.

Each program works on one ROWS x COLS tile of the last two axes. Tensors, strides and weights arrive as
tuples, so one kernel serves any number of terms and axes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dbcache.kernels.layout import merge_axes

TILE = 4096  # elements for each program
WARPS = 8
TRANSPOSED_COLS = 64


def probe(after: Tensor, before: Tensor, reference: Tensor) -> Tensor:
    programs, layout = _plan((after, before, reference))
    partial_sums = torch.empty((2, programs), dtype=torch.float32, device=after.device)
    with torch.cuda.device_of(after):
        _probe_kernel[(programs,)](partial_sums, **layout)
    return partial_sums.sum(1)  # atomic adds would come in another order, and so round otherwise, on each run


def combine(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor | None) -> Tensor:
    if out is None:
        out = torch.empty_like(terms[0], memory_format=torch.contiguous_format)
    programs, layout = _plan((out, *terms))
    with torch.cuda.device_of(out):
        # As floats, since Triton compiles anew for some values of an integer.
        _combine_kernel[(programs,)](tuple(map(float, weights)), **layout)
    return out


def _plan(tensors: tuple[Tensor, ...]) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the arguments that both kernels take."""
    sizes, strides = merge_axes(tensors)
    if len(sizes) == 1:
        sizes = (1, *sizes)
        strides = tuple((0, *steps) for steps in strides)
    transposed = any(steps[-1] > 1 for steps in strides)  # a square tile is read in runs either way
    cols = min(TRANSPOSED_COLS if transposed else TILE, 1 << (sizes[-1] - 1).bit_length())
    rows = TILE // cols
    programs = math.prod(sizes[:-2]) * math.ceil(sizes[-2] / rows) * math.ceil(sizes[-1] / cols)
    layout = {"tensors": tensors, "sizes": sizes, "strides": strides, "ROWS": rows, "COLS": cols}
    return programs, layout | {"num_warps": WARPS, "enable_fp_fusion": True}


@triton.jit
def _probe_kernel(partial_sums, tensors, sizes, strides, ROWS: tl.constexpr, COLS: tl.constexpr):
    after = _load(tensors[0], sizes, strides[0], ROWS, COLS)
    before = _load(tensors[1], sizes, strides[1], ROWS, COLS)
    reference = _load(tensors[2], sizes, strides[2], ROWS, COLS)
    residual = (after - before).to(tensors[2].dtype.element_ty).to(tl.float32)
    tl.store(partial_sums + tl.program_id(0), tl.sum(tl.abs(residual - reference)))
    tl.store(partial_sums + tl.num_programs(0) + tl.program_id(0), tl.sum(tl.abs(reference)))


@triton.jit
def _combine_kernel(weights, tensors, sizes, strides, ROWS: tl.constexpr, COLS: tl.constexpr):
    total = _load(tensors[1], sizes, strides[1], ROWS, COLS) * weights[0]
    for i in tl.static_range(1, len(weights)):
        total += _load(tensors[i + 1], sizes, strides[i + 1], ROWS, COLS) * weights[i]
    pointers, inside = _locate(tensors[0], sizes, strides[0], ROWS, COLS)
    tl.store(pointers, total.to(tensors[0].dtype.element_ty), mask=inside)


@triton.jit
def _load(tensor, sizes, strides, ROWS: tl.constexpr, COLS: tl.constexpr):
    pointers, inside = _locate(tensor, sizes, strides, ROWS, COLS)
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _locate(tensor, sizes, strides, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Return the pointers of this program's tile, and which lie in the tensor. Offsets have 64 bits."""
    ROW: tl.constexpr = len(sizes) - 2
    across = (sizes[ROW + 1] - 1) // COLS + 1
    down = (sizes[ROW] - 1) // ROWS + 1
    tile = tl.program_id(0)
    cols = (tile % across).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    rows = (tile // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    plane = tile // across // down
    for axis in tl.static_range(ROW):
        tensor += (plane % sizes[axis]).to(tl.int64) * strides[axis]
        plane //= sizes[axis]
    inside = (rows < sizes[ROW]) & (cols < sizes[ROW + 1])
    return tensor + rows * strides[ROW] + cols * strides[ROW + 1], inside
