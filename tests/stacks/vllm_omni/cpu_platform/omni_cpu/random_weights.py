"""A checkpoint that has this file needs no weights: the pipeline's own classes get seeded random ones as they load."""

import zlib
from pathlib import Path

import torch

MARKER = "random-weights"


def install():
    from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

    load = DiffusersPipelineLoader.load_weights
    if load.__module__ == __name__:
        return

    def load_or_draw(loader, model, **options):
        if Path(loader.od_config.model, MARKER).exists():
            randomize(model)
        else:
            load(loader, model, **options)

    DiffusersPipelineLoader.load_weights = load_or_draw


@torch.no_grad()
def randomize(model):
    """The stack leaves its weights uninitialized, so a norm's gain is known by its name and its one axis."""
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if weight.ndim > 1:
            weight.copy_(0.5 * weight.shape[1:].numel() ** -0.5 * values)
        else:
            weight.copy_(0.1 * values + name.endswith("weight"))
    for name, frequencies in model.named_buffers():
        if name.endswith("rope.inv_freq"):  # MiniMax-H3 keeps them in its checkpoint
            frequencies.copy_(100 ** -torch.linspace(0, 1, len(frequencies)))
    for module in model.modules():
        if type(module).__name__.endswith(("TimestepEmbedding", "TimestepEmbedder")):
            # Random weights on the fast sinusoids make a model jump between steps as no trained one does.
            waves = next(module.parameters()).unflatten(1, (2, -1))
            waves[..., : waves.shape[-1] * 3 // 4] = 0
