"""The forecast of one output at skipped steps, and the payback of its error.

Each guidance branch has a history of its own, and all use the same coefficients. So the loop's guidance, whatever
its scale and its state, makes the guided forecast by itself. Tensors have a row for each sample.

x is the latent, and v = noise - x0 is its velocity. A move is the change of v between two computed steps. `trust` says
how far each sample's moves are extrapolated. Equations (1) to (7) are in docs/speedup.md, and (8) in docs/profiles.md.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from dbcache.forecast import constants
from dbcache.forecast.batch import Batch
from dbcache.forecast.path import Array, Path
from dbcache.forecast.payback import MOVES, GapPayback, mix, payback_over
from dbcache.forecast.prediction import Conversion
from dbcache.forecast.prior import Gap, Prior

BranchKey = tuple[str, str]  # an expert, and one of its guidance branches

AS_GIVEN = Conversion(to_x=1, from_x=0, from_output=1)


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


class ModelInput(NamedTuple):
    """One call, as far as it concerns one output."""

    branch: BranchKey
    step: int
    stage: int  # 0 at the step's own sigma. Some samplers make further calls within a step
    part: float  # of the way from the step's sigma to the next
    is_new: bool  # whether the branch is, or has other conditioning
    latent: Tensor | None  # None if no input has the output's layout


class Forecast(NamedTuple):
    output: Tensor  # as the model would give it
    v: Tensor


class Forecaster:
    """Call `open_computed_step` and then `update` for each branch, or at a skipped step `forecast` for each."""

    def __init__(self, prior: Prior, step: int) -> None:
        """`step` is the first that computes."""
        self.prior = prior
        self.batch = Batch()
        self.histories: dict[BranchKey, History] = {}
        self.gaps: list[Gap] = []  # over which the moves were made
        self.last_computed = step
        self._knows_prediction = False
        self._forecast: Array | None = None  # (4) from that step on: a row for each step, a column for each move
        self._payback: GapPayback | None = None  # None at a step where v has jumped
        self._paying = range(0)  # the steps whose outputs carry the shift
        self._rate = 0.0  # at which they carry it
        self._unpaid = 0.0  # the part of the earlier shift that was left at the last computed step

    def forecast(self, given: ModelInput, trust: Tensor | None) -> Forecast:
        """For a skipped call. There is no `trust` until the first step has been read, and the output is reused."""
        if trust is None:
            reused = self.histories[given.branch].v
            return Forecast(reused.clone(), reused)
        x = self.follow_latent(given)
        v = self.predict(given.branch, given.step, max(given.part, 0) if given.stage else 0, trust)
        return Forecast(self.to_output(given, x, v), v)

    def predict(self, branch: BranchKey, step: int, part: float, trust: Tensor) -> Tensor:
        """(4) The last computed v, plus its last moves as far as they are trusted, plus this step's payback.

        The call lies `part` of the way through its step. The result is a new tensor.
        """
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
            has_forecast = self.gaps and step > self.last_computed + 1
            weights = self._forecast_table()[1 : step - self.last_computed] if has_forecast else None
            self._payback = payback_over(gap, self.gaps, weights, self.prior, trust, share)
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

    def start_branch(self, branch: BranchKey, v: Tensor, first: BranchKey | None, shares_latent: Tensor | None) -> None:
        """For a branch that is new in mid-step. If it shares the `first` one's latent, it takes that one's payback.

        Guidance would magnify a payback that only the other branches have.
        """
        other = None if first is None else self.histories.get(first)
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

    def set_path(self, path: Path, size: int) -> None:
        """What the first step has shown still holds."""
        if self._knows_prediction:
            path = replace(path, prediction=self.prior.path.prediction, adds_noise=self.prior.path.adds_noise)
        self.prior = Prior(path, size)

    def conversion(self, step: int, sigma: float | None = None) -> Conversion:
        """Between the model's input and output, and x and v. By default, at the step's own sigma."""
        if not self._knows_prediction:
            return AS_GIVEN
        path = self.prior.path
        return path.prediction(step, path.sigma[step] if sigma is None else sigma)

    def conversion_of(self, given: ModelInput) -> Conversion:
        return self.conversion(given.step, self._sigma(given))

    def begin_converting(self, path: Path, batch: Batch, step: int) -> None:
        """The first `step` has shown what the model predicts. Until now, inputs and outputs were kept as given."""
        self.prior = Prior(path, self.prior.size)
        self.batch = batch
        self._knows_prediction = True
        conversion = self.conversion(step)
        for history in self.histories.values():
            latent = None if history.last_call is None else history.last_call.x
            history.v = conversion.v(latent, history.v)
            if latent is not None:
                history.last_call = LastCall(conversion.x(latent), history.v, path.sigma[step], conversion)

    @property
    def follows_latent(self) -> bool:
        """Whether the latent alone tells something of the next v."""
        path = self.prior.path
        return path.adds_noise or path.unknown_sampler or self.conversion(0).is_preconditioned

    def follow_latent(self, given: ModelInput) -> Tensor | None:
        """Move a branch's last v by what the latent alone tells of it. Returns x, if the next call will need it."""
        if given.latent is None or (self._knows_prediction and not self.follows_latent):
            return None
        conversion = self.conversion_of(given)
        x = conversion.x(given.latent)
        history = self.histories.get(given.branch)
        if not self._knows_prediction or given.is_new or history is None or history.last_call is None:
            return x
        last = history.last_call
        sigma = self._sigma(given)
        if self.prior.path.adds_noise:  # which is what Euler's method does not explain of x
            noise = (x - last.x).sub_(last.v, alpha=sigma - last.sigma).nan_to_num_(0, 0, 0)
            history.v = history.v.add(noise, alpha=(1 - constants.CONSTANTS.follows_noise) / max(sigma, 1e-3))
        else:  # the same output gives another v
            output = history.v.sub(last.x, alpha=last.conversion.from_x).div_(last.conversion.from_output)
            history.v = output.mul_(conversion.from_output).add_(x, alpha=conversion.from_x)
        return x

    def to_output(self, given: ModelInput, x: Tensor | None, v: Tensor) -> Tensor:
        """Convert the v that the loop is to get. `x` is what `follow_latent` returned."""
        conversion = self.conversion_of(given)
        if x is not None and (self._knows_prediction or not given.stage):
            self.histories[given.branch].last_call = LastCall(x, v, self._sigma(given), conversion)
        output = conversion.output(given.latent, v)
        return output.clone() if output is v and x is not None else output

    def _sigma(self, given: ModelInput) -> float:
        start, end = self.prior.path.sigma[given.step : given.step + 2]
        return float(start + given.part * (end - start))

    def _forecast_table(self) -> Array:
        if self._forecast is None:
            self._forecast = self.prior.forecast(
                self.gaps, range(self.last_computed, self.prior.path.steps + 1), self.last_computed
            )
        return self._forecast
