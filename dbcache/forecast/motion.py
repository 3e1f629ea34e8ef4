"""How a model's clean predictions move from step to step: assumed for any model, or measured for one.

The starting sample and the predictions are points in a small space, with the inner products (the Gram matrix) that
the real tensors have on average. Any weighted sum of tensors can be tried out on the points instead.
"""

import numpy as np

from dbcache.forecast.sampler import Array, Sampler


def assumed_gram(sampler: Sampler, switch: int | None) -> Array:
    """For the starting sample, then each step's prediction. See "Without a profile" in docs/speedup.md."""
    level, steps = sampler.level, len(sampler.level)
    clock = np.log((1 - level + 0.07) / (level + 0.6))  # log-SNR, softened at both ends
    pace = np.exp(-0.5 * (clock + 2))  # the layout is settled early, in big moves; details come late
    moves = 0.4 * np.diff(clock) * (pace[1:] + pace[:-1]) / 2
    apart = np.abs(clock[:, None] - clock)
    summed = np.tri(steps, steps - 1, -1) * moves
    turning = summed @ np.exp(-apart[1:, 1:] / 0.6) @ summed.T  # a direction is kept for a while, which damps slopes
    # No model is quite smooth. One whose schedule starts short of pure noise, yet is given that, starts with a jolt.
    jolt = min(4 * (1 - level[0]), 0.3) * np.exp(-np.arange(steps) / 2)
    gram = np.diag([sampler.noise[0] ** 2, *(0.01 * pace + jolt) ** 2])
    gram[1:, 1:] += 0.3 + turning
    if switch is not None and 0 < switch < steps:  # each expert has a view of its own
        second = np.arange(steps) >= switch
        gram[1:, 1:] += (0.1 * pace[switch]) ** 2 * (second[:, None] == second) * np.exp(-apart / 3)
    return gram


def response(sampler: Sampler) -> tuple[Array, Array, Array]:
    """How a prediction answers an error in the sample, at each step.

    It follows a share of the error, scatters some into new directions, and keeps what was scattered before. An
    error counts against the signal that there is so far, which is why early ones grow.
    """
    level, scale = sampler.level, 1 / (sampler.signal + sampler.noise)
    signal = 1 - level
    follows = 0.7 * signal / (signal**2 + (level / 4) ** 2)
    scatters = 1.2 * level**0.6 / (signal + 0.03)
    keeps = 0.85 / (signal + 0.03 * level)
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


def blend_grams(measured: Array, assumed: Array, share: float) -> Array:
    """Add a share of the assumed motion, scaled to bend as much as the measured: a few prompts don't show it all."""
    bending = np.diff(np.eye(len(measured))[1:], 2, axis=0)
    bends = [
        np.einsum("ij,jk,ik->i", bending, gram, bending, optimize=True).clip(1e-12) for gram in (measured, assumed)
    ]
    scale = np.exp(np.log(bends[0] / bends[1]).mean()) if len(bending) else 1
    return np.asarray(measured + share * scale * assumed)


def points_of(gram: Array) -> Array:
    """Points with these inner products. Beyond 128 directions, the slightest are left out."""
    values, vectors = np.linalg.eigh(gram)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0)))[:, -128:])
