"""Seeded weights and inputs for small models."""

import torch


def noise(*shape, seed=0):
    """The same normal noise for the same shape and seed, without touching the global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def build(cls, seed=0, **config):
    """A model in which every weight matters: a fresh DiT has zero gates, which would hide its blocks."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = cls(**config).eval().requires_grad_(False)
        for weight in model.parameters():
            if bool((weight == 1).all()):  # a norm's gain
                weight.normal_(1, 0.1)
            else:
                weight.normal_(0, 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
    for module in model.modules():
        if type(module).__name__ in ("TimestepEmbedding", "TimestepEmbedder"):
            # Random weights on the fast sinusoids make a model jump between steps as no trained one does.
            waves = next(module.parameters()).unflatten(1, (2, -1))
            waves[..., : waves.shape[-1] * 3 // 4] = 0
    return model
