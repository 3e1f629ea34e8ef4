"""The kernels in plain torch operations: what the other forms must equal, and what runs where they cannot."""

from collections.abc import Sequence

import torch
from torch import Tensor


def probe(after: Tensor, before: Tensor, reference: Tensor) -> Tensor:
    wide = _arithmetic_dtype([after, before, reference])
    residual = (after.to(wide) - before.to(wide)).to(reference.dtype).to(wide)
    previous = reference.to(wide)
    return torch.stack([(residual - previous).abs().sum(), previous.abs().sum()]).float()


def combine(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor | None = None) -> Tensor:
    wide = _arithmetic_dtype(terms)
    total = terms[0].to(wide) * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = total.add(term, alpha=weight)
    return total.to(terms[0].dtype).contiguous() if out is None else out.copy_(total)


def _arithmetic_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
