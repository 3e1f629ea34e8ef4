"""How a model's clean predictions move from step to step: assumed from its roughness, or measured.

The starting sample and the predictions are points in a small space, with the inner products (the Gram matrix) that
the real tensors have on average. Any weighted sum of tensors can be tried out on the points instead.
"""

from typing import NamedTuple

import numpy as np

from dbcache.adapters.solver import Array, LinearSolver

_LEAST_OVERSHOOT = 0.02


class Roughness(NamedTuple):
    """How fast the prediction sets off, and how much of that lasts. The rest was a false start."""

    first: float
    lasting: float


def assumed_gram(sampler: LinearSolver, switch: int | None, roughness: Roughness, overshoot: float = 0) -> Array:
    """For the starting sample, then each step's prediction. See "Without a profile" in docs/speedup.md.

    `overshoot` is how much larger the first prediction's mean square is than the last's, as a share of that.
    """
    level, steps, rough = sampler.level, len(sampler.level), roughness.lasting / 5
    # A prediction that sets off fast settles its layout soon: in this clock, each part takes about as long.
    soon = 0.14 * rough**-0.6
    clock = np.log((1 - level + soon) / (level + 2.5))
    middle = (clock[1:] + clock[:-1]) / 2
    layout = 2.7 * rough**0.55 * np.exp(-1.5 * (middle - np.log(soon / 3.5)))
    details = 0.07 * rough ** (0.3 - 0.23 * middle)
    to_go = np.tri(steps - 1, steps).T * np.diff(clock) * np.hypot(layout, details)  # each one's moves until the end
    # A direction is kept for a while, which damps slopes. Then it reverses, as what guidance overdid is taken back.
    apart = np.abs(middle[:, None] - middle) / (0.4 * rough**-0.12)
    reverses = np.clip(0.57 + 0.1 * np.log(rough), 0, 1)
    alike = 0.2 * np.exp(-apart / 2) + 0.8 * (1 + apart - reverses * apart**2) * np.exp(-apart)
    gram = np.diag([sampler.noise[0] ** 2, *np.zeros(steps)])
    moves = to_go @ alike @ to_go.T
    gram[1:, 1:] += moves + max(moves[0, 0] / max(overshoot, _LEAST_OVERSHOOT), 1)  # the finished picture is in all
    if switch is not None and 0 < switch < steps:  # each expert has a view of its own
        second = np.arange(steps) >= switch
        view = (second[:, None] == second) * np.exp(-np.abs(clock[:, None] - clock) / 3)
        gram[1:, 1:] += (0.05 * rough**0.7) ** 2 * view
    mix, path = np.eye(steps + 1), sampler.or_euler().path
    assert path is not None
    for step, share in enumerate(unfiltered(level)):
        mix[step + 1] += share * (path[step] @ mix / max(sampler.signal[step], 1e-3) - mix[step + 1])
    gram = mix @ gram @ mix.T + np.diag([0, *_jitter(sampler, roughness) ** 2])
    return np.asarray(gram + max(roughness.first - roughness.lasting, 0) ** 2 * false_start(sampler))


def false_start(sampler: LinearSolver) -> Array:
    """The motion of one unit of roughness that doesn't last.

    A small error in the noise that a model sees is a large one in its clean prediction while there is little signal.
    It shrinks as the signal grows, and keeps its direction for long.
    """
    level = np.maximum(sampler.level, 1e-9)
    size = level / np.maximum(1 - level, 0.006)
    size /= size[0]
    apart = np.abs(np.log(size[:, None] / size)) / 6
    size *= -np.diff(level[:2]).sum() / max(-np.diff(size[:2]).sum(), 0.2)
    return np.pad(np.outer(size, size) * (1 + apart) * np.exp(-apart), (1, 0))


def _jitter(sampler: LinearSolver, roughness: Roughness) -> Array:
    """The part of each prediction that no other one foretells: no model's output is quite smooth."""
    level = sampler.level
    jitter = 3e-4 + 1.2e-3 * (roughness.lasting / 5) ** 0.7 * np.abs(sampler.from_output)
    if sampler.ends_on_a_repeat:
        jitter[-1] += 0.05  # the two last predictions differ by a large correction, so they must not be averaged
    # A model starts with a jolt if the signal that it expects is missing, or is a picture that it would not draw.
    if sampler.starts_from_noise:
        jolt = min(4 * (1 - level[0]), 0.3)
    else:
        fast_move = max(roughness.first - 1, 0) * -np.diff(level[:2]).sum()
        jolt = min(4 * (1 - level[0]), 1) * min(3 * fast_move, 0.7)
    return np.asarray(jitter + jolt * np.exp(-np.arange(len(level)) / 2))


def unfiltered(level: Array) -> Array:
    """The share of the sample that passes for clean as it is: a faint noise cannot be told from fine texture."""
    texture = (0.01 * (1 - level)) ** 2
    return np.asarray(texture / (texture + level**2))


def resample_gram(
    gram: Array, levels: Array, switch: int | None, sampler: LinearSolver, new_switch: int | None
) -> Array:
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


def bending_of(gram: Array) -> float:
    """The typical square of the predictions' second difference."""
    bend = np.diff(np.eye(len(gram))[1:], 2, axis=0)
    return float(np.exp(np.log((bend @ gram * bend).sum(1).clip(1e-12)).mean())) if len(bend) else 1.0


def blend_grams(measured: Array, assumed: Array, share: float) -> Array:
    """Add a share of the assumed motion, scaled to bend as much as the measured: a few prompts don't show it all."""
    return measured + share * bending_of(measured) / bending_of(assumed) * assumed


def points_of(gram: Array) -> Array:
    """Points with these inner products. Beyond 128 directions, the slightest are left out."""
    values, vectors = np.linalg.eigh(gram)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0)))[:, -128:])
