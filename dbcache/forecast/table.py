"""The coefficients that a forecaster asks for. The `Prior` assumes them, and a profile adds a measured shift."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dbcache.forecast.path import Array, Path

Gap = tuple[int, int]  # two computed steps with none between them. Its move is the change of v


class Payback(NamedTuple):
    mix: Array  # of the moves: the sum over the last gap of weight * (v - v at its start)
    stiff: float  # dv/dx at the gap's end, if the model's x0 ignores a shift of x
    yielding: float  # by how much less it is for a smooth model, whose x0 follows


class Table(Protocol):
    path: Path

    def forecast(self, gaps: Sequence[Gap], step: int, last: int) -> Array:
        """v at `step` less v at the `last` computed one, as a mix of the moves over `gaps`."""

    def payback(self, gaps: Sequence[Gap]) -> Payback:
        """For the last of `gaps`."""

    def top_move(self, gap: Gap) -> float:
        """The move, relative to v, beyond which a model is taken to overshoot."""
