"""How close two pictures are. Frames are float arrays in [0, 1], shaped [height, width, channels]."""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

Array = NDArray[np.floating[Any]]

IDENTICAL = 100.0  # the PSNR of equal pictures: infinity fits neither JSON nor a mean
FLAT = (1 / 255) ** 2 / 12  # the energy of rounding to 8 bits: a picture with less detail than this counts as flat


class Score(BaseModel):
    psnr: float
    ssim: float
    worst_frame_psnr: float
    worst_frame_ssim: float
    flicker: float | None  # mean change of the error from frame to frame; None for one frame
    frames: int
    detail: float | None = None  # None in results that were stored before it was measured


def psnr(a: ArrayLike, b: ArrayLike) -> float:
    """PSNR in dB of two images or clips, from the mean squared error over all of them; at most 100."""
    a, b = _pair(a, b)
    return _decibels(float(np.mean((a - b) ** 2)))


def ssim(a: ArrayLike, b: ArrayLike) -> float:
    """SSIM (Wang et al., 2004) with a Gaussian window: the mean over channels, and over frames if any."""
    a, b = _pair(a, b)
    if a.ndim > 3:
        return float(np.mean([ssim(x, y) for x, y in zip(a, b, strict=True)]))
    mean_a = _blur(a)
    mean_b = _blur(b)
    product = mean_a * mean_b
    squares = mean_a**2 + mean_b**2
    covariance = _blur(a * b) - product
    variances = _blur(a * a + b * b) - squares
    c1 = 0.01**2
    c2 = 0.03**2
    return float(np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))


def detail(reference: ArrayLike, other: ArrayLike) -> float:
    """The energy of the finest octave of an image or clip, over the reference's: below 1 is blur, above 1 is noise."""
    reference, other = _pair(reference, other)
    return _detail_ratio(_finest_energy(reference), _finest_energy(other))


def score(reference: Iterable[ArrayLike], frames: Iterable[ArrayLike]) -> Score:
    """Score a clip one frame at a time, so that memory does not grow with its length."""
    squared = []
    similar = []
    changes = []
    reference_energies = []
    energies = []
    previous = None
    for index, (a, b) in enumerate(zip_longest(reference, frames)):
        if a is None or b is None:
            shorter = "first" if a is None else "second"
            raise ValueError(f"the lengths differ: the {shorter} ends after {index} frames, the other later")
        a, b = _pair(a, b)
        error = b - a
        squared.append(float(np.mean(error**2)))
        similar.append(ssim(a, b))
        reference_energies.append(_finest_energy(a))
        energies.append(_finest_energy(b))
        if previous is not None:
            changes.append(float(np.mean(np.abs(error - previous))))
        previous = error
    if not squared:
        raise ValueError("there are no frames to compare")
    return Score(
        psnr=_decibels(float(np.mean(squared))),
        ssim=float(np.mean(similar)),
        worst_frame_psnr=_decibels(max(squared)),
        worst_frame_ssim=min(similar),
        flicker=float(np.mean(changes)) if changes else None,
        frames=len(squared),
        detail=_detail_ratio(float(np.mean(reference_energies)), float(np.mean(energies))),
    )


def _pair(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    x = np.asarray(a)
    y = np.asarray(b)
    if x.shape != y.shape:
        raise ValueError(f"the sizes differ: {x.shape} against {y.shape}")
    if x.dtype.kind != "f" or y.dtype.kind != "f":
        raise ValueError(f"frames must be floats in [0, 1], not {x.dtype} and {y.dtype}: divide by 255")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("a frame holds NaN or infinity")
    return x.astype(np.float64, copy=False), y.astype(np.float64, copy=False)


def _decibels(squared_error: float) -> float:
    return min(IDENTICAL, -10 * math.log10(squared_error)) if squared_error else IDENTICAL


def _finest_energy(image: Array) -> float:
    """The mean square of the picture less its 2 x 2 block means, which is the finest level of a Haar pyramid."""
    if image.ndim < 2:
        raise ValueError(f"a picture needs a height and a width, but the shape is {image.shape}")
    means = image
    for axis in (0, 1) if image.ndim == 2 else (-3, -2):
        length = image.shape[axis]
        partners = np.minimum(np.arange(length) ^ 1, length - 1)  # an odd last row or column is paired with itself
        means = (means + means.take(partners, axis)) / 2
    return float(np.mean((image - means) ** 2))


def _detail_ratio(reference_energy: float, energy: float) -> float:
    """Two flat pictures score 1, and a flat reference gives a finite score."""
    return max(energy, FLAT) / max(reference_energy, FLAT)


def _blur(image: Array) -> Array:
    """The Gaussian mean of each whole 11 x 11 window; a smaller image gets a window that fits."""
    for axis in (0, 1):
        radius = min(5, (image.shape[axis] - 1) // 2)
        kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / 1.5) ** 2)
        windows = sliding_window_view(image, len(kernel), axis=axis)
        image = np.einsum("...k,k->...", windows, kernel / kernel.sum())
    return image
