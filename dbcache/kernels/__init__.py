"""The cache's two tensor operations, each in three forms: Triton, CPU and a plain reference.

All tensors of a call have one shape, any strides, and any floating dtypes. Arithmetic is in fp32 (float64
if a tensor is), and no call waits for the device. A hidden tensor can be 774 MB, so the Triton and CPU forms read
each input once and make no temporary of its size. The tensors pick the form: see `_form_for`.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dbcache.kernels import cpu
from dbcache.kernels import reference as plain

__all__ = ["combine", "probe"]

_TUNED_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})


class _Form(Protocol):
    def probe(self, after: Tensor, before: Tensor, reference: Tensor) -> Tensor: ...
    def combine(self, terms: Sequence[Tensor], weights: Sequence[float], out: Tensor | None) -> Tensor: ...


def probe(after: Tensor, before: Tensor, reference: Tensor) -> Tensor:
    """Return `[sum |residual - reference|, sum |reference|]` in fp32, on the tensors' device.

    The residual is `after - before`, rounded as `combine` would store it in `reference`, so that unchanged
    input gives exactly 0.
    """
    return _form_for((after, before, reference)).probe(after, before, reference)


def combine(terms: Sequence[Tensor], weights: Sequence[float], out: Tensor | None = None) -> Tensor:
    """Return the sum of `weights[i] * terms[i]`, rounded once.

    `out` may be one of the terms, but must not overlap them in any other way. Without it, the result is a new
    contiguous tensor of the first term's dtype.
    """
    if not terms or len(terms) != len(weights):
        raise ValueError(f"combine needs a term, and a weight for each: got {len(terms)} and {len(weights)}")
    if out is None:
        return _form_for(terms).combine(terms, weights, None)
    if out.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():  # torch lets such a buffer be written nowhere else
            return combine(terms, weights, out)
    if not out.is_contiguous() and any(s == 0 and n > 1 for s, n in zip(out.stride(), out.shape, strict=True)):
        raise ValueError("combine cannot write into an expanded tensor: clone `out` first")
    return _form_for((*terms, out)).combine(terms, weights, out)


def _form_for(tensors: Sequence[Tensor]) -> _Form:
    first = tensors[0]
    shape = first.shape
    device = first.device
    tuned = first.numel() > 0
    for tensor in tensors:
        if tensor.shape != shape:
            raise ValueError(f"the tensors must have one shape: got {tuple(shape)} and {tuple(tensor.shape)}")
        if (
            type(tensor) is not Tensor
            or tensor.dtype not in _TUNED_DTYPES
            or tensor.device != device
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            tuned = False
    if tuned and first.is_cpu:
        return cpu
    return _gpu_form(device) if tuned and first.is_cuda else plain


@functools.cache
def _gpu_form(device: torch.device) -> _Form:
    try:
        from dbcache.kernels import gpu

        # An installed Triton can still be unusable: too old, no C compiler, or a card that it doesn't know.
        gpu.combine([torch.zeros(16, device=device)], [1.0], None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"dbcache cannot use Triton ({type(error).__name__}: {error}), so it uses plain operations, "
            "which are slower and need more memory. Install triton 3.3 or later, and a C compiler.",
            RuntimeWarning,
            stacklevel=1,
        )
        return plain
    return gpu
