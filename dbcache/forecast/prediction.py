"""What a model predicts, as a way to convert its input and output to x and v."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_SIGMA = 1e-5


class Conversion(NamedTuple):
    """x = to_x * the model's input, and v = from_x * x + from_output * the model's output."""

    to_x: float
    from_x: float
    from_output: float
    is_preconditioned: bool = False  # as a v-prediction is, which changes less from step to step than v

    def x(self, latent: Tensor) -> Tensor:
        return _scaled_copy(latent, self.to_x)

    def v(self, latent: Tensor | None, output: Tensor) -> Tensor:
        v = _scaled_copy(output, self.from_output)
        if self.from_x and latent is not None:
            v.add_(latent, alpha=self.from_x * self.to_x)
        return v

    def output(self, latent: Tensor | None, v: Tensor) -> Tensor:
        """It may be `v` itself."""
        if self.from_x and latent is not None:
            return v.sub(latent, alpha=self.from_x * self.to_x).div_(self.from_output)
        return v if self.from_output == 1 else v / self.from_output


Prediction = Callable[[int, float], Conversion]
"""Takes a call's step and its sigma."""


def predicts_v(step: int, sigma: float) -> Conversion:
    return Conversion(to_x=1, from_x=0, from_output=1)


def predicts_minus_v(step: int, sigma: float) -> Conversion:
    return Conversion(to_x=1, from_x=0, from_output=-1)


def predicts_x0(step: int, sigma: float) -> Conversion:
    sigma = max(sigma, LEAST_SIGMA)
    return Conversion(to_x=1, from_x=1 / sigma, from_output=-1 / sigma)


def predicts_x0_of_unscaled(step: int, sigma: float) -> Conversion:
    """For an input of x0 + s noise, as in k-diffusion. There sigma is s / (1 + s)."""
    return predicts_x0(step, sigma)._replace(to_x=1 - sigma)


def _scaled_copy(tensor: Tensor, factor: float) -> Tensor:
    """In float32 at least. Loops may reuse their buffers, so nothing of theirs is kept."""
    copy = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
    return copy if factor == 1 else copy.mul_(factor)
