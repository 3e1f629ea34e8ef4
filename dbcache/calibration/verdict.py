"""Judging settings by their errors, which are arrays with a value for each sample."""

from collections.abc import Sequence

import numpy as np

from dbcache.config.findings import FEWEST_TO_CHOOSE
from dbcache.forecast.path import Array

LEAST_GAIN = 0.3  # dB. It is also the loss that a winner is unlikely to exceed
USUAL_SPREAD = 3.0  # of gains between samples, in dB. It counts as one more sample, since a few may agree by chance
SURE = 2.0  # standard errors. A spread from a few samples is itself unsure, and two challengers have a chance each


def gains(error: Array, default: Array) -> Array:
    """In dB."""
    return np.asarray(20 * np.log10(default / error))


def merit(error: Array, default: Array, typical: float | None = None) -> float:
    """The mean gain in dB, but a sample that is 12 dB worse than the `typical` one counts double."""
    typical = typical or float(np.median(default))
    return float(np.mean(40 / np.log(10) * (np.sqrt(default) - np.sqrt(error)) / np.sqrt(typical)))


def winner(errors: Sequence[Array], default: Array) -> int | None:
    """The best of those that clearly do no harm, gain by `merit`, and gain more in the mean than the worst loses."""

    def wins(error: Array) -> bool:
        gain = gains(error, default)
        doubt = np.sqrt(np.square(gain - gain.mean()).sum() + USUAL_SPREAD**2) / len(gain)
        net = gain.mean() + min(gains(error.max(), default.max()).item(), 0)
        return bool(min(net, merit(error, default)) > LEAST_GAIN > SURE * doubt - gain.mean())

    winning = [index for index, error in enumerate(errors) if len(error) >= FEWEST_TO_CHOOSE and wins(error)]
    return max(winning, key=lambda index: merit(errors[index], default), default=None)
