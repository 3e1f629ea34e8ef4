"""The kernels in plain torch operations: what the other forms must equal, and what runs where they cannot."""

from collections.abc import Sequence

import torch
from torch import Tensor


def probe(after: Tensor, before: Tensor, reference: Tensor) -> Tensor:
    wide = _arithmetic_dtype([after, before, reference])
    residual = _weighted_sum([after.detach(), before.detach()], [1, -1], wide).to(reference.dtype)
    previous = reference.detach().to(after.device, wide)
    return torch.stack([(residual - previous).abs().sum(), previous.abs().sum()]).float()


def combine(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor | None) -> Tensor:
    if out is None:
        return _weighted_sum(terms, weights, _arithmetic_dtype(terms)).to(terms[0].dtype).contiguous()
    with torch.no_grad():  # a buffer outlives its step, and must not keep that step's graph
        return out.copy_(_weighted_sum(terms, weights, _arithmetic_dtype([*terms, out])))


def _weighted_sum(terms: Sequence[Tensor], weights: Sequence[float], dtype: torch.dtype) -> Tensor:
    total = terms[0].to(dtype) * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = total.add(term.to(total.device), alpha=weight)
    return total


def _arithmetic_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
