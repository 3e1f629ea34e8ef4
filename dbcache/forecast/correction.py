"""The forecast of skipped steps, and the payback of its error. The equations are in docs/speedup.md.

Tensors are in fp32, with a row for each sample. Whatever adapts does so for each row, and never waits for the device.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters.solver import Array
from dbcache.forecast.prior import Prior

DEPTH = 3  # computed steps in a forecast; a fourth gains under 0.1 dB
# The ratios of squares between which a safeguard sets in. They are wide, so that a model's own turns pass.
JUMP = (6, 16)  # a move, over what the last one foretold
LOSS = (4, 8)  # the forecast's miss, over the move
DRIFT = (1, 2)  # the lesser of those two, over the miss of the reused output. It is at most 1 if the output is v
# The output's change at a computed step, over its change at a skipped one. Under the step cache a skipped output is a
# copy, so any change is the pipeline's own. Under the block cache the model's head still runs, and some is expected.
STALE_COPY, STALE_HEAD = (16, 64), (3, 8)
ERRATIC = (1, 1.5)  # the roughness. Under the block cache, changing outputs are preferred only if it is high too
LAG = (0.45, 0.7)  # how far a gap's given outputs lie from its interpolation, relatively, over the roughness


class Correction:
    def __init__(self, v: Tensor, output: Tensor, square: Callable[[Tensor], Tensor], copies: bool, is_v: bool) -> None:
        """Starts from the first step. `square` gives each row's sum of squares, over all its shards.

        `copies` says that skipped outputs are copies of computed ones, as under the step cache. `is_v` says that the
        output is v itself. Otherwise v holds a multiple of x, which hides how rough the output is.
        """
        self.computed, self.v, self.moves = [0], v, list[Tensor]()  # `moves` lead from one computed v to the next
        self.output, self._square, self._copies, self._is_v = output.clone(), square, copies, is_v
        self._given_sum, self._fed_sum = torch.zeros_like(v), torch.zeros_like(v)  # of weight * (v_j - v), over the gap
        # A number for each row:
        self._computed_change, self._skipped_change, self._pull = v.new_zeros(3, len(v), 1)
        self._pace = torch.full_like(self._pull, torch.inf)  # the square of the last move, over the prior's
        self._v_is_steady, self._given_lags = torch.ones_like(self._pace), torch.ones_like(self._pace)
        self._recent = v.new_zeros(2, len(v), 1)  # the misses and the moves, each halved at every computed step
        self.fell_back = torch.zeros_like(self._pull, dtype=torch.bool)
        self.misses: dict[tuple[int, int], Tensor] = {}  # by the two ends of each gap

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.v, self.output, *self.moves, self._given_sum, self._fed_sum))

    @property
    def _roughness(self) -> Tensor:
        """The forecast's recent misses, over the recent moves."""
        return self._recent[0] / self._recent[1]

    def skip(self, prior: Prior, step: int, given: Tensor, output: Tensor, weight: Array | None) -> Tensor:
        """The v to step with, in place of the `given` one."""
        self._skipped_change = self._skipped_change.maximum(self._change(given, output))
        trust = self._trust()
        fed = given.lerp(self._forecast(prior, step), trust)
        if weight is not None:
            self._given_sum.add_(given - self.v, alpha=weight[step])
            self._fed_sum.add_(fed - self.v, alpha=weight[step])
        self.fell_back |= trust < 0.5
        return fed

    def compute(
        self, prior: Prior, b: int, v: Tensor, output: Tensor, weight: Array | None, v_per_output: float
    ) -> Tensor | None:
        """Learn from the computed step `b`, and leave in `self.v` what to step with. Returns the payback to x."""
        a, change = self.computed[-1], self._change(v, output)
        if b != prior.switch:  # the change from one expert to the next says nothing of either
            self._computed_change = change
        move = v - self.v
        moved, missed = self._square(move), self._square(v - self._forecast(prior, b))
        pace = moved / float(prior.variogram([a], [b])[0, 0])
        reuse_missed = (abs(v_per_output) * change.sqrt() + self._pull) ** 2
        is_smooth, forecast_holds = 1 - _ramp(pace / self._pace, JUMP), 1 - _ramp(missed / moved, LOSS)
        self._v_is_steady = 1 - _ramp(moved.minimum(missed) / reuse_missed, DRIFT)
        self._recent = self._recent / 2 + torch.stack([missed, moved])

        self.computed, self.v = [*self.computed, b][-DEPTH:], v
        self.moves = [*self.moves, is_smooth * move][1 - DEPTH :]
        self._pull = torch.zeros_like(moved)
        shift = self._pay_back(prior, a, b, weight, is_smooth) if weight is not None and b > a + 1 else None
        self.moves = [forecast_holds * each for each in self.moves]
        self._pace = pace.masked_fill(moved == 0, torch.inf)
        self._skipped_change = self._skipped_change / 4  # so that trust returns some steps after a single change
        self.fell_back |= is_smooth * forecast_holds * self._v_is_steady < 0.5
        self.misses[a, b] = missed.sqrt()
        return shift

    def expect_jump(self) -> None:
        """Take the next move for a jump, whatever its size."""
        self._pace = torch.zeros_like(self._pace)

    def _forecast(self, prior: Prior, step: int) -> Tensor:
        return _mix(self.moves, prior.weights(self.computed, [step])[0], self.v)

    def _pay_back(self, prior: Prior, a: int, b: int, weight: Array, is_smooth: Tensor) -> Tensor:
        """Interpolate the gap, now that its end is known, and sum it as the solver would have."""
        mix = weight[a + 1 : b] @ (prior.weights(self.computed, range(a + 1, b)) + np.eye(len(self.moves))[-1])
        interpolated = _mix(self.moves, mix, torch.zeros_like(self.v))
        lag = self._square(self._given_sum - interpolated) / self._square(interpolated)
        self._given_lags = torch.where(self._skipped_change > 0, _ramp(lag / self._roughness.clamp(max=1), LAG), 1)
        trust = self._trust() * is_smooth
        shift = self._given_sum.lerp(interpolated, trust) - self._fed_sum
        self._given_sum.zero_()
        self._fed_sum.zero_()
        # The model saw x before the shift. With its x0 kept, v_b gains `dv_dx * shift`, which changes the shift by
        # `dshift_dv` times that. A solver's weights are negative, and the bound keeps the divisor from 0 if one is not.
        dv_dx, dshift_dv = 1 / max(float(prior.sigma[b]), 1e-3), min(float(mix[-1]), 0) * trust
        shift /= 1 - dv_dx * dshift_dv
        self.v = self.v.add(shift, alpha=dv_dx)
        self.moves[-1].add_(shift, alpha=dv_dx)
        self._pull = dv_dx * self._square(shift).sqrt()
        return shift

    def _change(self, given: Tensor, output: Tensor) -> Tensor:
        """The square of the output's change. An output of zeros, as CFG-Zero* starts with, teaches nothing."""
        last, self.output = self.output, output.clone()
        blank = self._square(last) == 0
        self.v = torch.where(blank, given, self.v)
        self._pace = self._pace.masked_fill(blank, torch.inf)
        return self._square(output - last) * ~blank

    def _trust(self) -> Tensor:
        """0 where the given outputs are the better guess: they keep up with the model, or change unforeseeably."""
        stand_still = _ramp(self._computed_change / self._skipped_change, STALE_COPY if self._copies else STALE_HEAD)
        foreseeable = torch.where(self._skipped_change > 0, stand_still, 1)
        if self._is_v and not self._copies:
            foreseeable = torch.maximum(foreseeable, 1 - _ramp(self._roughness, ERRATIC))
        return foreseeable * self._given_lags * self._v_is_steady


def estimate_error(prior: Prior, misses: Mapping[tuple[int, int], Array]) -> Array:
    """|result - uncached| for each row, from the misses at the computed steps. The last gap has the miss before it."""
    tau, span = prior.tau, -np.diff(prior.sigma, append=0)
    rates = [(a, b, miss / (tau[b] - tau[a])) for (a, b), miss in misses.items()]
    rates.append((rates[-1][1], len(span), rates[-1][2]))
    summed = sum(rate * (span[a:b] @ (tau[a:b] - tau[a])) for a, b, rate in rates)
    return np.asarray(prior.constants.error_scale * summed)


def _mix(moves: Sequence[Tensor], weights: Array, start: Tensor) -> Tensor:
    for move, weight in zip(moves, weights.tolist(), strict=True):
        start = start.add(move, alpha=weight)
    return start


def _ramp(ratio: Tensor, between: tuple[float, float]) -> Tensor:
    """0 up to the first value, and for 0 / 0; 1 from the second."""
    low, high = between
    return ((ratio - low) / (high - low)).nan_to_num(0).clamp(0, 1)
