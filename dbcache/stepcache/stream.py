"""One output of the model over a request: a forecaster, and the observer that tells it how far to trust its moves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dbcache.forecast.batch import Batch
from dbcache.forecast.first_step import FirstStep, read_first_step
from dbcache.forecast.forecaster import BranchKey, Forecaster, History, ModelInput
from dbcache.forecast.observer import Observer
from dbcache.forecast.path import Path
from dbcache.forecast.prediction import predicts_v
from dbcache.forecast.prior import Prior
from dbcache.forecast.sketch import Sketcher
from dbcache.stepcache.recording import Recording


class Sketches(NamedTuple):
    """Of one step. All have the axes (kind, row, value), so that ranks can send them alike.

    A latent has one kind, and no rows if it is unknown.
    """

    before: Tensor  # the model's input at this step
    after: Tensor  # and at the next
    # The v that the loop got. At a computed step, v itself, its last move and a recording's terms follow.
    outputs: Tensor


class ComputedStep(NamedTuple):
    """What holds for every stream and branch of a computed step."""

    next_computed: int
    jumps: bool  # whether v is another function from here on
    share: Tensor | None = None  # a limit on how far the move that ends here is taken for the model's own
    mix: Sequence[float] = ()  # a profile's measured shift


class Stream:
    def __init__(self, prior: Prior, step: int, size: int, device: torch.device, recording: Recording | None) -> None:
        self.forecaster = Forecaster(prior, step)
        self.observer: Observer | None = None
        self.is_reused = False  # if so, skipped steps repeat its last output, and nothing is paid back
        self.least_share: Tensor | None = None  # of any gap with skipped steps
        self._recording = recording
        self._sketch = Sketcher(size, device)
        # Of the latest step:
        self._step = -1
        self._first_branch: BranchKey | None = None
        self._computed: ComputedStep | None = None
        self._share: Tensor | None = None
        self._latent: Tensor | None = None
        self._outputs: list[Tensor] = []

    @property
    def path(self) -> Path:
        return self.forecaster.prior.path

    @property
    def trust(self) -> Tensor | None:
        return None if self.observer is None else self.observer.trust

    def watch_skipped(self, call: ModelInput, v: Tensor) -> None:
        """Keep sketches of a skipped call, from which the next step learns how the loop has moved."""
        self._enter(call, None)
        if self.observer is not None:
            self._keep_sketches(call, v, ())

    def learn(self, call: ModelInput, output: Tensor, step: ComputedStep | None) -> Tensor | None:
        """From a computed call, of a computed `step` or of a skipped one. Gives the output to return, if it differs."""
        forecaster = self.forecaster
        latent = call.latent
        is_first = self._enter(call, step)
        is_new = call.is_new or call.branch not in forecaster.histories
        if is_first and step is not None:
            self._open_computed_step(call.step, step, jumps=step.jumps or is_new or self.is_reused)
        x = forecaster.follow_latent(call)
        v = forecaster.conversion_of(call).v(latent, output)
        updates_history = self._computed is not None and not call.stage
        # After a jump every branch starts afresh. Otherwise the others have a history, which a new one must match.
        joins_others = is_new and (not updates_history or self._share is not None)
        if joins_others:
            shares_latent = None if is_first else self._is_first_latent(latent)
            forecaster.start_branch(call.branch, v, self._first_branch, shares_latent)
        elif updates_history:
            forecaster.update(call.branch, v)
        history = forecaster.histories[call.branch]
        terms = self._terms(history) if updates_history else []
        mix = self._computed.mix if self._computed is not None and updates_history else ()
        if any(mix) and latent is not None and self.observer is not None:
            forecaster.add_measured_shift(
                call.branch, forecaster.conversion_of(call).x(latent), self.observer.trust, mix
            )
        returned = forecaster.with_shift(call.branch, call.step, v)
        self._keep_sketches(call, returned, terms)
        result = forecaster.to_output(call, x, returned)
        if history.shift is None:
            return None
        return result.clone() if result is history.v else result

    def payback_in(self, branches: Sequence[BranchKey]) -> Tensor | None:
        """How far the latest step's outputs lie from the model's own for the corrected x. None if they do not."""
        histories = [self.forecaster.histories[key] for key in branches if key in self.forecaster.histories]
        rate, unpaid = self.forecaster.paying(self._step)
        if not rate or all(each.shift is None for each in histories):
            return None
        conversion = self.forecaster.conversion(self._step)
        shifts = [torch.zeros_like(each.v) if each.shift is None else each.shift for each in histories]
        return torch.cat(shifts).mul_((rate + conversion.from_x * unpaid) / conversion.from_output)

    def take_sketches(self, next_latent: Tensor | None) -> Sketches | None:
        """Of the step that has just ended, if the stream had a part in it."""
        if not self._outputs:
            return None
        outputs = torch.cat(self._outputs, 1) if len(self._outputs) > 1 else self._outputs[0]
        self._outputs = []
        unknown = outputs[:1, :0]
        before = unknown if self._latent is None else self._latent[None]
        return Sketches(before, unknown if next_latent is None else self._sketch(next_latent)[None], outputs)

    def read_first_step(self, sketches: Sketches | None) -> FirstStep:
        """What the first step shows of the loop. With no `sketches`, all is taken to be as the host says."""
        if sketches is not None:
            before, after, outputs = (each[0] for each in sketches)
            if before.numel() and before.shape == after.shape and not before.is_meta:
                # This waits for the device, once. With a wrong prediction, the payback would do harm.
                on_host = torch.cat([before, after, outputs]).cpu().numpy().astype(np.float64)
                return read_first_step(self.path, self._step, *np.split(on_host, [len(before), 2 * len(before)]))
        return FirstStep(self.path, Batch(samples=len(next(iter(self.forecaster.histories.values())).v)))

    def begin(self, found: FirstStep, sketches: Sketches) -> Sketches:
        """Convert what is stored, and the first step's sketches, to x and v. A stream that does not fit is reused."""
        before, _, outputs = (each[0] for each in sketches)
        lacks_latent = bool(found.path.prediction(self._step, found.path.sigma[self._step]).from_x) and not len(before)
        self.is_reused = lacks_latent or not found.fits
        path = replace(found.path, prediction=predicts_v, adds_noise=False) if self.is_reused else found.path
        batch = found.batch
        self.forecaster.begin_converting(path, batch, self._step)
        latent = batch.by_branch(before)[0] if len(before) else outputs[: batch.samples]
        self.observer = Observer(latent)

        conversion = self.forecaster.conversion(self._step)
        latents = before[:1] if len(outputs) % max(len(before), 1) else before
        v = conversion.v(latents.repeat(len(outputs) // len(latents), 1) if len(latents) else None, outputs)
        return sketches._replace(outputs=torch.stack([v, v, *sketches.outputs[2:]])[: len(sketches.outputs)])

    def after_first_step(self, next_computed: int, mix: Sequence[float]) -> None:
        """A profile's shift for the first step is paid from the second, since only then is the profile known to fit."""
        if self.observer is None:
            return
        for branch, history in self.forecaster.histories.items():
            if history.last_call is not None and any(mix):
                self.forecaster.add_measured_shift(branch, history.last_call.x, self.observer.trust, mix)
            if not self.forecaster.follows_latent:
                history.last_call = None
        if any(mix):
            self.forecaster.pay_over(self._step + 1, next_computed)

    def observe(self, sketches: Sketches, next_step: int) -> None:
        """Learn from the step that has just ended."""
        observer = self.observer
        assert observer is not None
        step = self._step
        batch = self.forecaster.batch
        if any(each.shape[1] % batch.samples for each in sketches):  # the batch has changed, and not by guidance
            return
        returned, *terms = batch.by_branch(sketches.outputs)
        before, after = (batch.by_branch(each[0])[0] if each.numel() else None for each in sketches[:2])
        moves = next_step == step + 1 and self.path.sigma[next_step] < self.path.sigma[step]
        if moves and before is not None and after is not None:
            to_x = self.forecaster.conversion(next_step).to_x
            move = (after if to_x == 1 else after * to_x).sub(before, alpha=self.forecaster.conversion(step).to_x)
            observer.add_step(returned, move, after, self.path.sigma[next_step])
        if self._recording is not None and before is not None:
            self._record(self._recording, self.forecaster.conversion(step).x(before), returned, terms)
        if terms and self._share is not None:
            observer.learn(terms[0], terms[1], self.forecaster.prior.top_move(self.forecaster.gaps[-1]), self._share)
        elif terms and not self.forecaster.gaps:
            observer.forget_move()

    def _enter(self, call: ModelInput, computed: ComputedStep | None) -> bool:
        """Whether the call is the stream's first in its step."""
        if call.step == self._step:
            return False
        self._step = call.step
        self._first_branch = call.branch
        self._computed = computed
        self._share = None
        self._latent = None if call.latent is None else self._sketch(call.latent)
        return True

    def _is_first_latent(self, latent: Tensor | None) -> Tensor | None:
        """Whether it is that of the step's first call. The answer stays on the device."""
        if latent is None or self._latent is None or len(latent) != len(self._latent):
            return None
        return (self._sketch(latent) == self._latent).all()

    def _open_computed_step(self, index: int, step: ComputedStep, *, jumps: bool) -> None:
        if self.observer is None:
            return
        share = self.observer.end_gap()
        if not jumps:
            self._share = share if step.share is None else share * step.share
            if index > self.forecaster.last_computed + 1:
                self.least_share = share if self.least_share is None else self.least_share.minimum(share)
        self.forecaster.open_computed_step(index, step.next_computed, self.observer.trust, self._share)

    def _keep_sketches(self, call: ModelInput, v: Tensor, terms: Sequence[Tensor]) -> None:
        """Of the `v` that the loop gets."""
        if not call.stage:
            returned = self._sketch(v)
            self._outputs.append(torch.stack([returned, *terms]) if terms else returned[None])

    def _terms(self, history: History) -> list[Tensor]:
        """Sketches of v and of its last move. A recording also needs the move before, and the payback."""
        v = self._sketch(history.v)
        earlier, move = [None, None, *history.moves][-2:]
        wanted = [move, earlier, history.shift] if self._recording else [move]
        return [v, *(0 * v if each is None else self._sketch(each) for each in wanted)]

    def _record(self, recording: Recording, x: Tensor, returned: Tensor, terms: Sequence[Tensor]) -> None:
        observer = self.observer
        assert observer is not None
        recording.add_latent(x)
        if terms:
            v, move, earlier, payback = map(observer.guided, terms)
            recording.add_terms([x, v, move, earlier, observer.trust * move, payback])
        if self._step == self.path.steps - 1:  # no call sees the result, but any solver's last step is Euler's
            observer.end_gap()
            recording.add_latent(x.add(observer.guided(returned), alpha=self.path.sigma[-1] - self.path.sigma[-2]))
