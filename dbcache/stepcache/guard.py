"""Telling the model's own moves from what the pipeline does to its outputs and latents. Only the former are forecast.

Each measure is a square for each sample, and each safeguard sets in over a ramp, with no wait for the device.
"""

import torch
from torch import Tensor

from dbcache.forecast.forecaster import Dot

# The output's change at a computed step, over its change at a skipped one. Under the step cache a skipped output is a
# copy, so any change is the pipeline's own. Under the block cache the model's head still runs, and some is expected.
STALE_COPY, STALE_HEAD = (16, 64), (1.5, 2)
EDIT = (1, 4)  # the move of v, over what an edit of the latent can explain


class Guard:
    def __init__(self, output: Tensor, dot: Dot, copies: bool) -> None:
        """`copies` says that skipped outputs are copies of computed ones, as under the step cache."""
        self._output, self._dot, self._stale = output.clone(), dot, STALE_COPY if copies else STALE_HEAD
        self._computed, self._skipped, self._moved = output.new_zeros(3, len(output), 1)
        self._drift = None if copies else torch.zeros_like(output)  # the change at the last step, if that was skipped
        self._edits: list[Tensor] = []  # since the last computed step
        self.fell_back = torch.zeros_like(self._skipped, dtype=torch.bool)

    @property
    def nbytes(self) -> int:
        return self._output.nbytes * (1 if self._drift is None else 2)

    def edit(self, change_of_v: Tensor) -> None:
        self._edits.append(self._square(change_of_v))

    def jump(self, output: Tensor) -> None:
        """A change that is known of is no disturbance."""
        self._output = output

    def skipped(self, output: Tensor) -> Tensor:
        """The forecast's share in this step. The pipeline's own output has the rest."""
        change = self._change(output)
        self._skipped = self._skipped.maximum(self._square(change))
        self._drift = None if self._drift is None else change
        return self._share()

    def computed(self, output: Tensor, move: Tensor) -> Tensor:
        """The model's own share in the move that ends here."""
        change = self._change(output)
        if self._drift is not None:  # what the head alone would have done is no news
            change.sub_(self._drift)
            self._drift.zero_()
        self._computed, self._moved = self._square(change), self._square(move)
        share = self._share()
        self._skipped, self._edits = self._skipped / 4, self._edits[-1:]  # trust returns some steps after a change
        return share

    def _change(self, output: Tensor) -> Tensor:
        last, self._output = self._output, output.clone()
        return output - last

    def _share(self) -> Tensor:
        share = _ramp(self._computed, self._skipped, self._stale)
        if self._edits:  # one that comes at every step, as in inpainting, is part of how the sample moves
            edits = torch.stack(self._edits)
            share *= _ramp(self._moved, (edits.amax(0) - 4 * edits.amin(0)).clamp(min=0), EDIT)
        self.fell_back |= share < 0.5
        return share

    def _square(self, rows: Tensor) -> Tensor:
        return self._dot(rows, rows)


def _ramp(own: Tensor, foreign: Tensor, between: tuple[float, float]) -> Tensor:
    """0 where their ratio is at most the first value. 1 from the second, and where nothing is foreign."""
    low, high = between
    return ((own / foreign - low) / (high - low)).nan_to_num(1).clamp(0, 1)
