"""Scoring a trial's samples against the uncached ones."""

import math
from typing import NamedTuple

import numpy as np

from dbcache.adapters.pictures import Sample, are_finite, are_pictures, on_unit_scale, sample_psnr
from dbcache.bench import metrics
from dbcache.bench.floor import Floor
from dbcache.bench.perceptual import Perceptual
from dbcache.forecast.path import Array

NEEDS_PICTURES = (
    "a floor is checked on pictures, but the request gave none. It must return its images or videos, as PIL images, "
    "or as tensors or arrays with values from 0 to 1 or in uint8"
)
NOT_FINITE = "the uncached run gave NaN or infinity in its {}, so nothing can be compared with it: check {}"


class Score(NamedTuple):
    """Of one sample. What was not measured is as bad as can be."""

    psnr: float
    detail: float = 1
    ssim: float = -math.inf
    perceptual: float = math.inf


class Scorer:
    """It measures the PSNR and the detail, and whatever else the floor limits."""

    def __init__(self, floor: Floor) -> None:
        self.floor = floor
        self._distance = Perceptual() if floor.perceptual is not None else None

    def check_reference(self, reference: list[Sample]) -> None:
        if not are_finite(reference):
            raise ValueError(NOT_FINITE.format("pictures", "the VAE and its dtype"))
        if self.floor.limits and not are_pictures(reference):
            raise ValueError(NEEDS_PICTURES)

    def __call__(self, reference: list[Sample], samples: list[Sample]) -> Array:
        """A row for each sample, with the fields of a `Score`."""
        is_picture = are_pictures(reference)
        pairs = (on_unit_scale(*pair, is_picture=is_picture) for pair in zip(reference, samples, strict=True))
        return np.array([self._score(*pair) for pair in pairs])

    def _score(self, reference: Sample, sample: Sample) -> Score:
        psnr = sample_psnr(reference, sample)
        if sample.ndim < 3 or not are_finite([sample]):  # tokens have no neighbours to measure the detail by
            return Score(psnr)
        reference = _as_frames(reference)
        sample = _as_frames(sample)
        score = Score(psnr, detail=float(np.mean(list(map(metrics.detail, reference, sample)))))
        if self.floor.ssim is not None:
            score = score._replace(ssim=metrics.ssim(reference, sample))
        if self._distance is not None:
            score = score._replace(perceptual=self._distance(reference, sample))
        return score


def _as_frames(sample: Sample) -> Sample:
    """As frames, height, width and channels. torch's layouts have the channels before the height, or first."""
    if sample.shape[-1] > 4:
        colours = next((axis for axis in (-3, 0) if sample.shape[axis] == 3), -3)
        sample = np.moveaxis(sample, colours, -1)
    return sample.reshape(-1, *sample.shape[-3:])
