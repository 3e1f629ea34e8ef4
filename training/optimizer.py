"""Muon on the blocks' matrices and AdamW on the rest, in a form that a CUDA graph can hold."""

from collections import defaultdict

import torch
from torch import Tensor, nn

MUON_RATE, ADAM_RATE, MOMENTUM, DECAY = 4e-3, 1.5e-3, 0.95, 0.05


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards 1, by Muon's Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Optimizer:
    """Matrices of one shape are updated as one stack: these models are bound by kernel launches."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.stacks: dict[torch.Size, list[Tensor]] = defaultdict(list)
        rest = []
        for name, weight in model.named_parameters():
            (self.stacks[weight.shape] if "blocks." in name and weight.ndim == 2 else rest).append(weight)
        self.momenta = [torch.zeros(len(ws), *shape, device=device) for shape, ws in self.stacks.items()]
        self.rate = torch.zeros((), device=device)
        self.adam = torch.optim.AdamW(
            rest, self.rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True, capturable=self.rate.is_cuda
        )

    def set_rate(self, share: float) -> None:
        self.rate.fill_(ADAM_RATE * share)

    @torch.no_grad()
    def step(self) -> None:
        self.adam.step()
        for (shape, weights), momentum in zip(self.stacks.items(), self.momenta, strict=True):
            gradient = torch.stack([weight.grad for weight in weights])
            momentum.lerp_(gradient, 1 - MOMENTUM)
            update = orthogonalize(gradient.lerp(momentum, MOMENTUM)) * max(1, shape[0] / shape[1]) ** 0.5
            update = (update + DECAY * torch.stack(weights)) * (self.rate * (MUON_RATE / ADAM_RATE))
            torch._foreach_sub_(weights, update.contiguous().unbind())
