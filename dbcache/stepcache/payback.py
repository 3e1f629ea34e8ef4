"""`payback=True`: the threshold rule decides which steps to skip, and the step cache's forecast replaces them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call
from dbcache.forecast.batch import Batch
from dbcache.forecast.sketch import Sketcher
from dbcache.stats import Note
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.outputs import Outputs
from dbcache.stepcache.ranks import Ranks
from dbcache.stepcache.stream import ComputedStep

# The output's change at a computed step, over its change at a skipped one, in energy. Over this range the forecast
# takes over from the block cache's own output.
BLOCKS_MATTER = (1.5, 2)

_NOT_LINEAR = "the scheduler adds noise or clips, so the threshold rule's errors are not paid back"


class ThresholdPayback:
    def __init__(self, loop: Loop, ranks: SyncGroup, note: Callable[[Note], None]) -> None:
        self.outputs = Outputs(loop, ranks, None, note)
        self._note = note
        self._outer_layers = OuterLayers(self.outputs.ranks)
        self._is_on = True
        self._steps = 0  # that have opened
        self._jumps = False
        self._computed: ComputedStep | None = None
        self._share: Tensor | None = None  # the forecast's weight. None before a step's first call has returned

    def open_step(self, call: Call, loop: Loop) -> None:
        self.outputs.set_loop(loop)
        self._jumps = call.is_new or (call.after_change and self._computed is None)
        if self._steps:
            self._jumps = self.outputs.open_step(call, (), is_new_plan=False, changed=self._jumps).changed
        if self._steps == 1:
            self.outputs.after_first_step(call.step, ())
        self._steps += 1
        self._share = None
        path = self.outputs.path
        if self.outputs.problem is not None:
            self._note(Note("plain_reuse", f"nothing is paid back, since {self.outputs.problem}"))
        elif path.adds_noise or path.clips:
            self._note(Note("clipping_scheduler" if path.clips else "stochastic_scheduler", _NOT_LINEAR, False))
        self._is_on = self._steps == 1 or not (self.outputs.problem or path.adds_noise or path.clips)

    def correct(self, call: Call, output: Any, *, skipped: bool) -> Any:
        """Takes the block cache's output."""
        if not self._is_on:
            return output
        if self._share is None:
            rows = self.outputs.rows_of(call, output)
            if rows is None:
                return output
            self._share = self._outer_layers.share(rows, self.outputs.batch, skipped=skipped, jumps=self._jumps)
            computes = self._jumps or not skipped
            self._computed = ComputedStep(call.step + 1, self._jumps, self._share) if computes else None
        if self._computed is not None or call.is_new or call.key not in self.outputs.stored:
            return self.outputs.learn(call, output, self._computed)
        return self.outputs.blend(call, output, self._share)


class OuterLayers:
    """Under the block cache a model's first and last layers still run.

    Where they make most of the output's change, the block cache's own output is better than a forecast.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sketch: Sketcher | None = None
        self._output: Tensor | None = None
        self._drift: Tensor | float = 0  # the change at the last step, if that was skipped
        self._computed: Tensor | float = 0  # the energy of the change at the last computed step
        self._skipped: Tensor | float = 0  # and at skipped ones

    def share(self, rows: Tensor, batch: Batch, *, skipped: bool, jumps: bool) -> Tensor:
        """The forecast's weight in the blend, for each sample. It is read from each step's first output."""
        if self._sketch is None or jumps:
            self._sketch = Sketcher(rows.shape[1], rows.device)
            self._output = None
            self._drift = 0
        sketch = self._sketch(rows)
        change = sketch - (sketch if self._output is None else self._output)
        self._output = sketch
        if skipped:
            self._skipped = self._energy(change, batch).clamp(min=self._skipped)
            self._drift = change
        elif not jumps:
            change = change - self._drift  # what these layers alone would have done does not count
            self._computed = self._energy(change, batch)
            self._drift = 0
        low, high = BLOCKS_MATTER
        ratio = (sketch.new_zeros(1, 1) + self._computed) / self._skipped
        if not skipped:
            self._skipped = self._skipped / 4
        return torch.clamp(((ratio - low) / (high - low)).nan_to_num(1), 0, 1)

    def _energy(self, change: Tensor, batch: Batch) -> Tensor:
        of_rows = change.square().sum(1, keepdim=True)
        if len(of_rows) % batch.samples:  # the batch has changed, and not by guidance
            return self._ranks.of_first_branch(of_rows.sum(0, keepdim=True))
        return self._ranks.of_first_branch(batch.by_branch(of_rows).sum(0))
