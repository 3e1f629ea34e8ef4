"""The forecast of one output at skipped steps, and the payback of its error.

Each guidance branch has a history of its own, and all use the same coefficients. So the loop's guidance, whatever
its scale and its state, makes the guided forecast by itself. Tensors have a row for each sample.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dbcache.forecast import constants
from dbcache.forecast.batch import Batch
from dbcache.forecast.path import Array
from dbcache.forecast.prediction import Conversion
from dbcache.forecast.prior import Gap, Prior

BranchKey = tuple[str, str]  # an expert, and one of its guidance branches

MOVES = 2  # in a forecast; a third gains nothing


class LastCall(NamedTuple):
    x: Tensor
    v: Tensor  # as the loop got it
    sigma: float
    conversion: Conversion


@dataclass
class History:
    """Of one branch."""

    v: Tensor  # at the last computed step
    moves: list[Tensor] = field(default_factory=list)  # of v between the last computed steps, the latest last
    shift: Tensor | None = None  # of x: the payback that is under way
    last_call: LastCall | None = None  # only where v must follow the latent

    @property
    def tensors(self) -> list[Tensor]:
        held = [self.v, *self.moves, self.shift, *(self.last_call or ())]
        return [each for each in held if isinstance(each, Tensor)]


class GapPayback(NamedTuple):
    """What all branches share at a computed step."""

    share: Tensor  # how far the new move is the model's own
    of_moves: list[Tensor]  # the shift of x as a mix of the earlier moves and the new one. Empty after no gap
    dv_dx: Tensor


class Forecaster:
    """Call `open_computed_step` and then `update` for each branch, or at a skipped step `predict` for each."""

    def __init__(self, prior: Prior, step: int) -> None:
        """`step` is the first that computes."""
        self.prior = prior
        self.batch = Batch()
        self.histories: dict[BranchKey, History] = {}
        self.gaps: list[Gap] = []  # over which the moves were made
        self.last_computed = step
        self._forecast: Array | None = None  # (4) from that step on: a row for each step, a column for each move
        self._payback: GapPayback | None = None  # None at a step where v has jumped
        self._paying = range(0)  # the steps whose outputs carry the shift
        self._rate = 0.0  # at which they carry it
        self._unpaid = 0.0  # the part of the earlier shift that was left at the last computed step

    def predict(self, branch: BranchKey, step: int, part: float, trust: Tensor) -> Tensor:
        """(4) The v for a skipped call, `part` of the way through its step. It is a new tensor."""
        history = self.histories[branch]
        if not history.moves:
            v = self.with_shift(branch, step, history.v)
            return v.clone() if v is history.v else v
        here, after = self._forecast_table()[step - self.last_computed :][:2]
        weights = (here + part * (after - here)).tolist()
        factor = self.batch.for_rows(trust, history.v)
        v = history.v.addcmul(factor, history.moves[-1], value=weights[-1])
        for move, weight in zip(history.moves[-2::-1], weights[-2::-1], strict=False):
            v.addcmul_(factor, move, value=weight)
        return v if history.shift is None or step not in self._paying else v.add_(history.shift, alpha=self._rate)

    def with_shift(self, branch: BranchKey, step: int, v: Tensor) -> Tensor:
        """`v` with this step's part of the payback. Where that is nothing, `v` itself."""
        shift = self.histories[branch].shift
        return v if shift is None or step not in self._paying else v.add(shift, alpha=self._rate)

    def paying(self, step: int) -> tuple[float, float]:
        """The rate at which this step's v carries the shift, and the part of the shift that x still lacks."""
        if step not in self._paying:
            return 0, 0
        return self._rate, self._rate * float(self.prior.path.weight[step : self._paying.stop].sum())

    def open_computed_step(self, step: int, next_computed: int, trust: Tensor, share: Tensor | None) -> None:
        """With no `share`, v has jumped: nothing is interpolated or extrapolated across this gap."""
        weight = self.prior.path.weight
        gap = (self.last_computed, step)
        paid = weight[self._paying.start : min(self._paying.stop, step)].sum() * self._rate
        self._unpaid = 0.0 if abs(1 - paid) < 1e-6 else float(1 - paid)
        self._payback = None
        if share is not None:
            self._payback = self._payback_over(gap, trust, share)
            self.gaps = [*self.gaps, gap][-MOVES:]
        elif step != self.prior.path.switch:  # the next expert carries on in the same direction
            self.gaps = []
        self.last_computed = step
        self._forecast = None
        self.pay_over(step, next_computed)

    def pay_over(self, step: int, next_computed: int) -> None:
        """Have the outputs from `step` on carry each branch's shift."""
        self._paying = self.prior.paying_steps(step, next_computed)
        self._rate = 1 / float(self.prior.path.weight[self._paying].sum()) if self._paying else 0.0

    def update(self, branch: BranchKey, v: Tensor) -> None:
        """Learn from a branch's computed v, which this takes over and may change."""
        history = self.histories.get(branch)
        payback = self._payback
        if history is None or history.v.shape != v.shape:
            self.histories[branch] = History(v)
            return
        if payback is None:
            self.histories[branch] = History(v, [move.to(v.device) for move in history.moves if self.gaps])
            return
        move = (v - history.v).nan_to_num_(0, 0, 0).mul_(self.batch.for_rows(payback.share, v))
        moves = [*history.moves, move]
        shift = history.shift * self._unpaid if history.shift is not None and self._unpaid else None
        if payback.of_moves:
            new = mix(moves[::-1], [self.batch.for_rows(each, v) for each in payback.of_moves[::-1]])
            shift = new if shift is None else new.add_(shift)
        if shift is not None:  # (7) The model saw x before the shift.
            v.addcmul_(self.batch.for_rows(payback.dv_dx, v), shift)
            move.addcmul_(self.batch.for_rows(payback.dv_dx, v), shift)
        self.histories[branch] = History(v, moves[-MOVES:], shift)

    def start_branch(self, branch: BranchKey, v: Tensor, first: BranchKey, shares_latent: Tensor | None) -> None:
        """For a branch that is new in mid-step. If it shares the `first` one's latent, it takes that one's payback.

        Guidance would magnify a payback that only the other branches have.
        """
        other = self.histories.get(first)
        history = self.histories[branch] = History(v)
        if shares_latent is not None and other is not None and (other.v.shape, other.v.device) == (v.shape, v.device):
            shares_latent = shares_latent.to(v.device)
            history.moves = [move * shares_latent for move in other.moves]
            history.shift = None if other.shift is None else other.shift * shares_latent

    def add_measured_shift(self, branch: BranchKey, x: Tensor, trust: Tensor, mix: Sequence[float]) -> None:
        """(8) Add to a branch's payback what calibration found to be missing from it."""
        history = self.histories[branch]
        of_x, of_v, of_move, of_earlier, of_trusted_move, of_payback = mix
        shift = (x * of_x).add_(history.v.nan_to_num(0, 0, 0), alpha=of_v)
        if history.moves:
            shift.addcmul_(history.moves[-1], of_move + of_trusted_move * self.batch.for_rows(trust, x))
        if len(history.moves) > 1:
            shift.add_(history.moves[-2], alpha=of_earlier)
        if history.shift is not None:
            shift.add_(history.shift, alpha=1 + of_payback)
        history.shift = shift

    def rename(self, names: Mapping[BranchKey, BranchKey]) -> None:
        """Other branches are dropped."""
        self.histories = {names[branch]: history for branch, history in self.histories.items() if branch in names}

    def follow_latent(self, branch: BranchKey, x: Tensor, sigma: float, conversion: Conversion) -> None:
        """Move a branch's last v by what the latent alone tells of it. Its moves are what is left beyond that."""
        history = self.histories[branch]
        if (last := history.last_call) is None:
            return
        if self.prior.path.adds_noise:  # which is what Euler's method does not explain of x
            noise = (x - last.x).sub_(last.v, alpha=sigma - last.sigma).nan_to_num_(0, 0, 0)
            history.v = history.v.add(noise, alpha=(1 - constants.CONSTANTS.follows_noise) / max(sigma, 1e-3))
        else:  # the same output gives another v
            output = history.v.sub(last.x, alpha=last.conversion.from_x).div_(last.conversion.from_output)
            history.v = output.mul_(conversion.from_output).add_(x, alpha=conversion.from_x)

    def _forecast_table(self) -> Array:
        if self._forecast is None:
            self._forecast = self.prior.forecast(
                self.gaps, range(self.last_computed, self.prior.path.steps + 1), self.last_computed
            )
        return self._forecast

    def _payback_over(self, gap: Gap, trust: Tensor, share: Tensor) -> GapPayback:
        """(6) The gap as it can be interpolated now, less what was forecast for it."""
        start, end = gap
        stiffness, yielding = self.prior.dv_dx(end)
        dv_dx = stiffness - trust * yielding
        if end == start + 1:
            return GapPayback(share, [], dv_dx)
        weight = self.prior.path.weight[start + 1 : end]
        interpolated = np.zeros(len(self.gaps) + 1)
        interpolated[-MOVES:] = weight @ self.prior.forecast([*self.gaps, gap][-MOVES:], range(start + 1, end), start)
        forecast = np.zeros(len(self.gaps) + 1)
        if self.gaps:
            forecast[:-1] = weight @ self._forecast_table()[1 : end - start]
        # The new v is part of the shift, and the shift changes it: the two are solved together.
        gain = share / (1 - dv_dx * min(float(interpolated[-1]), 0)).clamp(min=0.3)
        pairs = zip(interpolated.tolist(), forecast.tolist(), strict=True)
        return GapPayback(share, [gain * (true - trust * fed) for true, fed in pairs], dv_dx)


def mix(tensors: Sequence[Tensor], factors: Sequence[Tensor]) -> Tensor:
    total = tensors[0] * factors[0]
    for tensor, factor in zip(tensors[1:], factors[1:], strict=False):
        total.addcmul_(tensor, factor)
    return total
