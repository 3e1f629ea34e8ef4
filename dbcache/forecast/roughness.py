"""Reading how rough a request is, from the moves between its computed predictions."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dbcache.adapters.solver import Array, LinearSolver
from dbcache.forecast.motion import Roughness, assumed_gram, false_start

UNKNOWN_ROUGHNESS = Roughness(32.0, 32.0)  # that of strong guidance, and our guess for a large model
_CHOICES = np.exp2(np.arange(-1, 8))  # few, so that requests share their plans
# The assumed motion is that of the requests that are hardest to follow. A typical one moves less, and turns more.
_TYPICAL_SIZE, _TYPICAL_TURN = 0.62, 1.3
_FADING = 0.6  # of a move's say, with each later one


class Move(NamedTuple):
    """From one computed prediction to the next, as means over their values."""

    square: float
    product: float  # with the move before


def first_roughness(move: Move, level: Array) -> Roughness:
    """How fast the prediction sets off: the RMS of its first move, over the change in the noise level."""
    if not (math.isfinite(move.square) and level[0] - level[1] > 1e-6):
        return UNKNOWN_ROUGHNESS
    speed = math.sqrt(max(move.square, 0)) / (level[0] - level[1])
    rounded = math.exp2(round(math.log2(np.clip(speed, _CHOICES[0], _CHOICES[-1]))))
    return Roughness(rounded, rounded)


def revised_roughness(
    held: Roughness, sampler: LinearSolver, switch: int | None, computed: tuple[int, ...], moves: Sequence[Move]
) -> Roughness:
    """The roughness that foretells best how large the latest moves were, and how sharply they turned.

    `held` stays unless it is off by a factor of four: smaller changes are mostly chance.
    """
    squares, products = np.array(moves).T
    if not np.isfinite([squares, products]).all():
        return held
    says, expected = _expected(sampler, switch, held.first, computed)
    size, turn = (_sizes_and_turns(squares, products) - expected).transpose(1, 0, 2)
    scale = size @ says[0] / (says[0].sum() + 1)  # latents differ in scale, which is no roughness
    misfit = np.square(size - scale[:, None]) @ says[0] + scale**2 + 2 * np.square(turn) @ says[1]
    best = float(_CHOICES[np.argmin(misfit + 0.05 * np.sqrt(np.abs(np.log2(_CHOICES / held.first))))])
    return held._replace(lasting=best) if says.any() and not 1 / 4 < best / held.lasting < 4 else held


def measured_roughness(gram: Array, levels: Array, switch: int | None) -> Roughness:
    """That of a profile's runs, as a request that computed about 13 even steps would read it early on."""
    if switch == 1:
        return UNKNOWN_ROUGHNESS
    first = first_roughness(Move(*moves_of(gram, (0, 1))[0]), levels)
    computed = (0, *range(1, len(levels), max(len(levels) // 13, 1))[:5])
    moves = [Move(*row) for row in moves_of(gram, computed)]
    return revised_roughness(first, LinearSolver.flow(levels), switch, computed, moves)


def moves_of(gram: Array, computed: Sequence[int]) -> Array:
    """A row for each `Move` between these steps."""
    at = np.add(computed, 1)
    inner = np.diff(np.diff(gram[np.ix_(at, at)], axis=0), axis=1)
    return np.column_stack([inner.diagonal(), [0, *inner.diagonal(1)]])


@functools.lru_cache(maxsize=1024)
def _expected(
    sampler: LinearSolver, switch: int | None, first: float, computed: tuple[int, ...]
) -> tuple[Array, Array]:
    """The say of each move's size and turn, and their logarithms for each choice."""
    telling = np.array([start > 0 and not start < (switch or 0) <= end for start, end in pairwise(computed)])
    says = np.array([telling, telling & np.roll(telling, 1)]) * _FADING ** np.arange(len(telling))[::-1]
    start, expected = moves_of(_false_start(sampler), computed), []
    for lasting, gram in zip(_CHOICES, _assumed_grams(sampler, switch), strict=True):
        moves = _TYPICAL_SIZE**2 * moves_of(gram, computed) + max(first - lasting, 0) ** 2 * start
        expected.append(_sizes_and_turns(*moves.T) + np.log(np.array([[1], [_TYPICAL_TURN]])))
    return says, np.array(expected)


@functools.lru_cache(maxsize=8)
def _assumed_grams(sampler: LinearSolver, switch: int | None) -> list[Array]:
    return [assumed_gram(sampler, switch, Roughness(each, each)) for each in _CHOICES]


_false_start = functools.lru_cache(maxsize=8)(false_start)


def _sizes_and_turns(squares: Array, products: Array) -> Array:
    sizes = np.sqrt(np.maximum(squares, 1e-12))
    cosines = products / (sizes * np.append(1, sizes[:-1]))
    turns = np.arccos(np.clip(cosines, -1, 1 - 1e-6))
    return np.array([np.log(sizes), np.log(turns)])
