"""What a loop does with the model's outputs, read from how the latent moves. Nothing here waits for the device.

Tensors are sketches with a row for each sample. Those of outputs have a first axis for the guidance branches.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dbcache.forecast import constants
from dbcache.forecast.sketch import dot

LEAST_MOVE = 0.1  # of v. An edit that moves it by much less does no harm
EDIT_RATIO = 3  # a usual move's energy over an edit's, from which the edit does not matter
STEADY = 4  # what the outputs leave unexplained is an edit if it is this many times as much as in other steps
RIDGE = 1e-4
MOST_STEPS = 64  # that are kept of one gap


class Step(NamedTuple):
    dx: Tensor  # how x moved
    returned: Tensor  # the v of each branch, as the loop got it
    returned_before: Tensor  # at the step before
    sigma: float  # after the step


class Observer:
    def __init__(self, first_latent: Tensor) -> None:
        self._first_latent = first_latent
        self.trust = first_latent.new_ones(len(first_latent), 1)
        self._is_stepped = torch.ones_like(first_latent, dtype=torch.bool)  # reference tokens are not
        self._steps: list[Step] = []  # since the last computed one
        self._returned: Tensor | None = None  # at the latest step
        self._unexplained: list[Tensor] = []  # of the step before those
        self._guidance: Tensor | None = None  # the weight of each branch
        self._last_v_move: Tensor | None = None  # of the guided v, between the last two computed steps
        self._usual_energy = torch.zeros_like(self.trust)  # of such a move

    def add_step(self, returned: Tensor, dx: Tensor, latent: Tensor, sigma: float) -> None:
        """The outputs that the loop got, how x moved, and the model's input and its sigma after the step."""
        if self._returned is None or self._returned.shape != returned.shape:
            self._steps = []
            self._returned = returned
        self._steps = [*self._steps[-MOST_STEPS:], Step(dx, returned, self._returned, sigma)]
        self._returned = returned
        self._is_stepped = latent != self._first_latent

    def end_gap(self) -> Tensor:
        """How far the gap that ends now was the model's own doing: 1 if wholly, and 0 if the latent was edited."""
        steps = self._steps
        self._steps = []
        if not steps:
            return torch.ones_like(self.trust)
        self._guidance, unexplained = self._explain(steps)
        energies = [each / max(step.sigma, 1e-3) ** 2 for each, step in zip(unexplained, steps, strict=True)]
        least, most = torch.stack([*self._unexplained, *energies]).aminmax(dim=0)
        self._unexplained = energies[-1:]
        # What comes at every step, such as inpainting, noise or rounding, is part of how the latent moves.
        edit = (most - STEADY * least).clamp_(min=0)
        usual = LEAST_MOVE**2 * dot(steps[0].returned[0], steps[0].returned[0]) + self._usual_energy
        return (usual / (EDIT_RATIO * edit)).nan_to_num_(1).clamp_(max=1)

    def guided(self, branches: Tensor) -> Tensor:
        """The branches, weighted as the loop weights them."""
        guidance = self._guidance
        if guidance is None or len(guidance) != len(branches):
            guidance = self._explain(self._steps[-1:])[0] if self._steps else None
        if guidance is None or len(guidance) != len(branches) or len(branches) == 1:
            return branches[0] * self._is_stepped
        return (guidance * branches).sum(0) * self._is_stepped

    def learn(self, v: Tensor, move: Tensor, top_move: float, share: Tensor) -> None:
        """Set the trust, from each branch's v at a computed step and its move since the one before."""
        move = self.guided(move)
        self.trust = share * trust(move, self._last_v_move, self.guided(v), top_move)
        self._last_v_move = move
        self._usual_energy = self._usual_energy.lerp(dot(move, move), share**2)

    def forget_move(self) -> None:
        self._last_v_move = None

    def _explain(self, steps: list[Step]) -> tuple[Tensor, Tensor]:
        """Regress each move of x on that step's outputs. Gives the last step's guidance, and each residual's energy.

        Their change since the step before is a regressor too, for multistep solvers and for guidance with momentum.
        """
        branches = len(steps[0].returned)
        dx = torch.stack([step.dx for step in steps])  # step, sample, value
        returned = torch.stack([step.returned for step in steps], 1)  # branch, step, sample, value
        change = returned - torch.stack([step.returned_before for step in steps], 1)
        # Branches are nearly parallel, so the first and the others' differences from it make a better basis.
        basis = torch.cat([returned[:1], returned[1:] - returned[0], change[:1], change[1:] - change[0]]).mul_(
            self._is_stepped
        )
        gram = torch.stack([dot(basis, each)[..., 0] for each in basis]).permute(2, 3, 0, 1)
        gram.diagonal(dim1=2, dim2=3).mul_(1 + RIDGE).add_(1e-20)
        solved = torch.linalg.solve_ex(gram, dot(basis, dx).permute(1, 2, 0, 3)).result
        weights = solved.permute(2, 0, 1, 3).nan_to_num(0, 0, 0)
        residual = dx - (weights * basis).sum(0)
        guidance = (weights[:branches, -1] / weights[0, -1]).nan_to_num_(0, 0, 0)
        guidance[0] = 1 - guidance[1:].sum(0)
        return guidance, dot(residual, residual)


def trust(move: Tensor, move_before: Tensor | None, v: Tensor, top_move: float) -> Tensor:
    """(5) Low for a model that turns back, or moves faster than a picture can form: it is overshooting."""
    energy = dot(move, move)
    calm = 1 / (1 + (energy / dot(v, v) / top_move**2).nan_to_num(0) ** 2)
    if move_before is None:
        return calm
    leeway = constants.CONSTANTS.leeway
    cosine = (dot(move, move_before) / energy.sqrt() / dot(move_before, move_before).sqrt()).nan_to_num(0)
    return calm * (cosine + leeway).clamp(-leeway, 1)
