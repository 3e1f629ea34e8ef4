"""Judging a setting against the default, by the PSNR and the detail of the same samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbcache.calibration.scores import Score
from dbcache.config.findings import Gain
from dbcache.forecast.path import Array

FEWEST_SAMPLES = 2
LEAST_GAIN = 0.3  # dB. It is also the loss that a winner is unlikely to exceed
USUAL_SPREAD = 3.0  # of gains between samples, in dB. It counts as one more sample, since a few may agree by chance
SURE = 2.0  # standard errors. A spread from a few samples is itself unsure
# PSNR favours blur, so each dB by which the detail is off counts as several of PSNR, beyond what nobody can see.
DETAIL_WEIGHT = 3.0
UNSEEN_DETAIL = 0.2  # dB, or 5%


class Pair(NamedTuple):
    """One sample under a setting and under the default, with a score for each speedup that it ran at."""

    own: Sequence[Score]
    default: Sequence[Score]


def quality(score: Score) -> float:
    """In dB."""
    return score.psnr - DETAIL_WEIGHT * max(abs(10 * float(np.log10(score.detail))) - UNSEEN_DETAIL, 0)


def quality_gains(pairs: Sequence[Pair]) -> Array:
    return np.array([np.mean(list(map(quality, own))) - np.mean(list(map(quality, default))) for own, default in pairs])


def gain_of(pairs: Sequence[Pair]) -> Gain:
    """In PSNR alone."""
    own = np.array([np.mean([score.psnr for score in pair.own]) for pair in pairs])
    default = np.array([np.mean([score.psnr for score in pair.default]) for pair in pairs])
    return Gain(
        samples=len(pairs),
        gain=round(float(np.mean(own - default)), 2),
        worst_gain=round(float(own.min() - default.min()), 2),
    )


def wins(pairs: Sequence[Pair]) -> bool:
    """Whether it clearly does no harm, and gains more in the mean than the worst sample loses."""
    if len(pairs) < FEWEST_SAMPLES:
        return False
    gains = quality_gains(pairs)
    in_psnr = gain_of(pairs)
    mean = min(float(gains.mean()), in_psnr.gain)
    standard_error = np.sqrt(np.square(gains - gains.mean()).sum() + USUAL_SPREAD**2) / len(gains)
    return bool(mean + min(in_psnr.worst_gain, 0) > LEAST_GAIN and mean - SURE * standard_error > -LEAST_GAIN)
