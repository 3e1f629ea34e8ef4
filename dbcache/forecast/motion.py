"""How a model's clean predictions move from step to step: assumed for any model, or measured for one.

The starting sample and the predictions are points in a small space, with the inner products (the Gram matrix) that
the real tensors have on average. Any weighted sum of tensors can be tried out on the points instead.
"""

import numpy as np

from dbcache.forecast.sampler import Array, Sampler


def assumed_gram(sampler: Sampler, switch: int | None) -> Array:
    """For the starting sample, then each step's prediction. See "Without a profile" in docs/speedup.md."""
    level, steps = sampler.level, len(sampler.level)
    clock = np.log((1 - level + 0.04) / (level + 0.3))  # log-SNR, softened at both ends
    pace = 0.4 * np.exp(-0.7 * (clock + 2))  # the layout is settled early, in big moves; details come late
    moves = np.diff(clock) * (pace[1:] + pace[:-1]) / 2
    middle = (clock[1:] + clock[:-1]) / 2
    apart = np.abs(middle[:, None] - middle) / 0.7
    alike = 0.4 * np.exp(-apart) + 0.6 * (1 + 1.73 * apart) * np.exp(-1.73 * apart)
    summed = np.tri(steps, steps - 1, -1) * moves
    gram = np.zeros((steps + 1, steps + 1))
    gram[1:, 1:] = 0.3 + summed @ alike @ summed.T + np.diag((0.015 * pace) ** 2)
    if switch is not None and 0 < switch < steps:  # each expert has a view of its own
        second = np.arange(steps) >= switch
        fading = np.exp(-np.abs(clock[:, None] - clock) / 2.8)
        gram[1:, 1:] += (0.15 * pace[switch] / 0.4) ** 2 * (second[:, None] == second) * fading
    grain = 0.036 * (1 - level) / np.hypot(0.3 * (1 - level), level)  # fine detail is the starting noise, shaped
    start = np.concatenate([sampler.noise[:1], grain])
    return gram + np.outer(start, start)


def response(sampler: Sampler) -> tuple[Array, Array, Array]:
    """How a prediction answers an error in the sample, at each step.

    It follows a share of the error, scatters some into new directions, and keeps what was scattered before. An
    error counts against the signal that there is so far, which is why early ones grow.
    """
    level, scale = sampler.level, 1 / (sampler.signal + sampler.noise)
    signal = 1 - level
    follows = 0.7 * signal / (signal**2 + level**2)
    scatters = 0.4 * level**0.7 / (signal + 0.04)
    keeps = 0.8 / (signal + 0.04 * level)
    return scale * follows, scale * scatters, scale * keeps


def resample_gram(gram: Array, levels: Array, switch: int | None, sampler: Sampler, new_switch: int | None) -> Array:
    """A Gram matrix measured at `levels`, for another schedule. Experts are never interpolated into each other."""
    steps = len(sampler.level)
    mix = np.zeros((steps + 1, len(gram)))
    mix[0, 0] = 1
    parts = [(range(steps), range(len(levels)))]
    if switch and new_switch and switch < len(levels):
        parts = [(range(new_switch), range(switch)), (range(new_switch, steps), range(switch, len(levels)))]
    for new, old in parts:
        if np.array_equal(sampler.level[new], levels[old]):
            mix[np.add(new, 1), np.add(old, 1)] = 1
            continue
        for column, unit in zip(old, np.eye(len(old)), strict=True):
            mix[1:, column + 1][new] = np.interp(-sampler.level[new], -levels[old], unit)
    return mix @ gram @ mix.T


def points_of(gram: Array) -> Array:
    """Points with these inner products. Beyond 128 directions, the slightest are left out."""
    values, vectors = np.linalg.eigh(gram)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0)))[:, -128:])
