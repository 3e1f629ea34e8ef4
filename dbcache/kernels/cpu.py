"""The kernels for CPU: torch's own vector loops, over tiles that stay in the processor's cache.

Eager operations on a hidden-size tensor spend most of their time on the page faults of their temporaries.
Here each input is read from memory once, and the temporaries are one tile large.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dbcache.kernels.layout import merge_axes

TILE_PER_THREAD = 1 << 18  # elements: fewer cost Python time, and more fall out of the cache
MAX_TILE = 1 << 21
HUGE_PAGES_FROM = 1 << 22  # bytes: numpy asks for huge pages from this size on

# Gives a temporary for (its role, shape, dtype). One call's tiles share theirs.
Scratch = Callable[[str, torch.Size, torch.dtype], Tensor]


def probe(after: Tensor, before: Tensor, reference: Tensor) -> Tensor:
    tensors = (after, before, reference)
    if after.numel() <= TILE_PER_THREAD:
        return torch.stack(_probe_tile(after, before, reference, _temporary))
    scratch = functools.cache(_temporary)
    sums = [part.item() for a, b, r in _tiles(tensors) for part in _probe_tile(a, b, r, scratch)]
    return torch.tensor([sum(sums[0::2]), sum(sums[1::2])], dtype=torch.float32, device="cpu")


def combine(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor | None) -> Tensor:
    if out is None:
        out = _allocate_like(terms[0])
    if out.numel() <= TILE_PER_THREAD or _is_one_operation(terms, weights, out):
        return _combine_tile(terms, weights, out, _temporary)
    scratch = functools.cache(_temporary)
    for *term_tiles, out_tile in _tiles((*terms, out)):
        _combine_tile(term_tiles, weights, out_tile, scratch)
    return out


def _probe_tile(after: Tensor, before: Tensor, reference: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
    residual = _combine_tile((after, before), (1, -1), scratch("residual", after.shape, reference.dtype), scratch)
    work = _widen(residual, "total", scratch)
    previous = _widen(reference, "term", scratch)
    change = work.sub_(previous).abs_().sum()
    return change, torch.abs(previous, out=work).sum()


def _combine_tile(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor, scratch: Scratch) -> Tensor:
    if len(terms) == 1 and weights[0] == 1:
        return out.copy_(terms[0])
    if _is_one_operation(terms, weights, out):
        return torch.add(terms[0], terms[1], alpha=weights[1], out=out)
    total = scratch("total", out.shape, torch.float32).copy_(terms[0])
    if weights[0] != 1:
        total.mul_(weights[0])
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total.add_(_widen(term, "term", scratch), alpha=weight)
    return out.copy_(total)


def _is_one_operation(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor) -> bool:
    """Whether `torch.add` suits: it copies to change a dtype, transposes slowly, and rounds its weight."""
    return (
        len(terms) == 2
        and terms[0].dtype == terms[1].dtype == out.dtype
        and terms[0].stride()[-1:] == terms[1].stride()[-1:] == out.stride()[-1:]
        and weights[0] == 1
        and (abs(weights[1]) == 1 or out.dtype == torch.float32)
    )


def _widen(tile: Tensor, role: str, scratch: Scratch) -> Tensor:
    return tile if tile.dtype == torch.float32 else scratch(role, tile.shape, torch.float32).copy_(tile)


def _temporary(role: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _tiles(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Cut the tensors alike into nearly square tiles, which suit a mix of plain and transposed ones."""
    sizes, strides = merge_axes(tensors)
    tile = list(sizes)
    while math.prod(tile) > min(TILE_PER_THREAD * torch.get_num_threads(), MAX_TILE):
        longest = tile.index(max(tile))
        tile[longest] = (tile[longest] + 1) // 2
    pieces = [[tensor.as_strided(sizes, steps)] for tensor, steps in zip(tensors, strides, strict=True)]
    for axis, length in enumerate(tile):
        pieces = [[part for piece in own for part in torch.split(piece, length, axis)] for own in pieces]
    return zip(*pieces, strict=True)


def _allocate_like(tensor: Tensor) -> Tensor:
    """A new contiguous tensor. A large one lies on huge pages, whose first touch costs several times less."""
    size = tensor.nbytes
    if size < HUGE_PAGES_FROM:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # torch's alignment, on which the rounding of a later matmul can depend
    return torch.from_numpy(memory[start : start + size]).view(tensor.dtype).view(tensor.shape)
