"""Reading what a request returns as an array for each sample, and comparing two of those."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dbcache.adapters.distributed import local

Sample = NDArray[np.float32]

IDENTICAL = 100.0  # the PSNR of equal pictures: infinity fits neither JSON nor a mean
_OVERSHOOT = 0.25  # by which a decoder's pictures may leave [0, 1] before they are clipped


def read_samples(result: Any) -> list[Sample]:
    """Copies on the host. `result` is a batch of tensors, arrays or PIL images, or a pipeline's output."""
    while isinstance(result, Mapping | tuple) and result:
        result = next(iter(result.values() if isinstance(result, Mapping) else result))
    if isinstance(result, list) and result:
        return [_as_array(each) for each in result]
    if hasattr(result, "getbands"):  # one PIL image
        return [_as_array(result)]
    return list(_as_array(result))


def are_pictures(samples: list[Sample]) -> bool:
    """Whether they lie in [0, 1], as no latent does."""
    return all(each.ndim > 1 and each.min() >= -_OVERSHOOT and each.max() <= 1 + _OVERSHOOT for each in samples)


def are_finite(samples: list[Sample]) -> bool:
    return all(np.isfinite(each).all() for each in samples)


def on_unit_scale(reference: Sample, other: Sample, *, is_picture: bool) -> tuple[Sample, Sample]:
    """Pictures are clipped. Anything else is divided by the span of the reference's values."""
    if is_picture:
        return reference.clip(0, 1), other.clip(0, 1)
    span = float(np.ptp(reference)) or 1
    return reference / span, other / span


def sample_psnr(reference: Sample, other: Sample) -> float:
    """In dB, from 0 to 100. A sample that holds NaN scores 0."""
    if reference.shape != other.shape:
        raise ValueError(f"the two runs gave results of different shapes: {reference.shape} and {other.shape}")
    error = float(np.mean(np.square(reference - other), dtype=np.float64))
    if not math.isfinite(error):
        return 0.0
    return min(max(-10 * math.log10(error), 0.0), IDENTICAL) if error else IDENTICAL


def _as_array(value: Any) -> Sample:
    if isinstance(value, list | tuple) and value:
        return np.stack([_as_array(each) for each in value])
    if isinstance(value, Tensor):
        tensor = local(value).detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    elif not (isinstance(value, np.ndarray) or hasattr(value, "getbands")):
        raise TypeError(f"the result is a {type(value).__name__}, but must be tensors, arrays or PIL images")
    array = np.asarray(value)
    return np.array(array / np.float32(255) if array.dtype == np.uint8 else array, dtype=np.float32)
