"""The forecast of skipped steps, and the payback of its error. The equations are in docs/speedup.md.

Tensors are in fp32, with a row for each sample. Whatever adapts does so for each row, and never waits for the device.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters.solver import Array
from dbcache.forecast.prior import Prior

DEPTH = 3  # computed steps in a forecast; a fourth gains under 0.1 dB
# The ratios of squares between which a safeguard sets in. They are wide, so that a model's own turns pass.
JUMP = (25, 100)  # a move, over what the last one foretold
LOSS = (4, 8)  # the forecast's miss, over that of reuse
# The output's change at a computed step, over its change at a skipped one. Under the step cache a skipped output is a
# copy, so any change is the pipeline's own. Under the block cache the model's head still runs, and some is expected.
STALE_COPY, STALE_HEAD = (16, 64), (3, 8)


class Correction:
    def __init__(self, v: Tensor, square: Callable[[Tensor], Tensor], stale: tuple[float, float]) -> None:
        """Starts from the first step's `v`. `square` gives each row's sum of squares, over all its shards."""
        self.computed, self.v, self.moves = [0], v, list[Tensor]()  # `moves` lead from one computed v to the next
        self._square, self._stale = square, stale
        self._given_sum, self._fed_sum = torch.zeros_like(v), torch.zeros_like(v)  # of weight * (v_j - v), over the gap
        self._pace = torch.full_like(v[:, :1], torch.inf)  # the square of the last move, over the prior's
        self._computed_change, self._skipped_change = torch.zeros_like(self._pace), torch.zeros_like(self._pace)
        self.fell_back = torch.zeros_like(self._pace, dtype=torch.bool)
        self.misses: list[tuple[int, int, Tensor]] = []  # for each gap: its two ends, and the size of the miss

    @property
    def tensors(self) -> list[Tensor]:
        return [self.v, *self.moves, self._given_sum, self._fed_sum]

    @property
    def trust(self) -> Tensor:
        """1 if skipped outputs stand still. 0 if they move as much as computed ones: they then know what we don't."""
        return torch.where(
            self._skipped_change > 0, _ramp(self._computed_change / self._skipped_change, self._stale), 1
        )

    def observe(self, given: Tensor, output: Tensor, last_output: Tensor, *, computed: bool) -> None:
        """Take in how the pipeline's output changed. One of zeros, as CFG-Zero* starts with, teaches nothing."""
        blank = self._square(last_output) == 0
        change = self._square(output - last_output) * ~blank
        self.v = torch.where(blank, given, self.v)
        self._pace = self._pace.masked_fill(blank, torch.inf)
        if computed:
            self._computed_change = change
        else:
            self._skipped_change = self._skipped_change.maximum(change)

    def skip(self, given: Tensor, forecast: Tensor, weight: float) -> Tensor:
        """The v to step with, in place of the `given` one."""
        trust = self.trust
        fed = given.lerp(forecast, trust)
        self._given_sum.add_(given - self.v, alpha=weight)
        self._fed_sum.add_(fed - self.v, alpha=weight)
        self.fell_back |= trust < 0.5
        return fed

    def forecast(self, prior: Prior, step: int) -> Tensor:
        return _mix(self.moves, prior.weights(self.computed, [step])[0], self.v)

    def compute(self, prior: Prior, b: int, v: Tensor, weight: Array | None) -> tuple[Tensor, Tensor | None]:
        """Learn from the computed step `b`. Returns the v to step with, and the shift of x that pays back."""
        a, trust, shift = self.computed[-1], self.trust, None
        move = v - self.v
        moved, missed = self._square(move), self._square(v - self.forecast(prior, b))
        pace = moved / float(prior.variogram([a], [b])[0, 0])
        is_smooth, forecast_holds = 1 - _ramp(pace / self._pace, JUMP), 1 - _ramp(missed / moved, LOSS)
        self.computed, self.moves = [*self.computed, b][-DEPTH:], [*self.moves, is_smooth * move][1 - DEPTH :]
        if weight is not None and b > a + 1:
            # Interpolate the gap, now that its end is known, and sum it as the solver would have.
            mix = weight[a + 1 : b] @ (prior.weights(self.computed, range(a + 1, b)) + np.eye(len(self.moves))[-1])
            shift = self._given_sum.lerp(_mix(self.moves, mix, torch.zeros_like(v)), trust) - self._fed_sum
            # The model saw x before that shift. Its x0 stays, so v moves, and with it the gap's end and the shift.
            gain, lever = 1 / max(float(prior.sigma[b]), 1e-3), min(float(mix[-1]), 0) * trust
            shift /= 1 - gain * lever
            v = v.add(shift, alpha=gain)
            self.moves[-1].add_(shift, alpha=gain)
        self.v, self._pace, self.moves = (
            v,
            pace.masked_fill(moved == 0, torch.inf),
            [forecast_holds * each for each in self.moves],
        )
        self._given_sum.zero_()
        self._fed_sum.zero_()
        self._skipped_change /= 4  # so that trust returns some steps after a single change
        self.fell_back |= is_smooth * forecast_holds < 0.5
        self.misses.append((a, b, missed.sqrt()))
        return v, shift


def estimate_error(prior: Prior, misses: Sequence[tuple[int, int, Array]]) -> Array:
    """|result - uncached| for each row, from the misses at the computed steps. The last gap has the miss before it."""
    tau, span = prior.tau, -np.diff(prior.sigma, append=0)
    rates = [(a, b, miss / (tau[b] - tau[a])) for a, b, miss in misses]
    rates.append((misses[-1][1], len(span), rates[-1][2]))
    return np.asarray(prior.c.error_scale * sum(rate * (span[a:b] @ (tau[a:b] - tau[a])) for a, b, rate in rates))


def _mix(moves: Sequence[Tensor], weights: Array, start: Tensor) -> Tensor:
    for move, weight in zip(moves, weights.tolist(), strict=True):
        start = start.add(move, alpha=weight)
    return start


def _ramp(ratio: Tensor, between: tuple[float, float]) -> Tensor:
    """0 up to the first value, and for 0 / 0; 1 from the second."""
    low, high = between
    return ((ratio - low) / (high - low)).nan_to_num(0).clamp(0, 1)
