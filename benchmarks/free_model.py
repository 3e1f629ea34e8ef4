"""A model whose blocks cost nothing, so that all the time of a step is its cache's own."""

import contextlib
import itertools

import cache_dit
import torch
from torch import Tensor, nn

import dbcache


class FreeBlock(nn.Module):
    """Takes what a Wan block takes, and returns in turn tensors that were made beforehand."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = itertools.cycle(outputs)
        self.calls = []

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor) -> Tensor:
        self.calls.append(None)  # cheaper than setting a module's attribute
        return next(self.outputs)


class FreeModel(nn.Module):
    """`changing` makes the first block's residual jump at each step, and otherwise it stays the same."""

    def __init__(self, tensors, changing=False, blocks=40):
        super().__init__()
        self.start, first, other_first, *later = tensors
        self.text = self.start.new_zeros(1, 7, self.start.shape[-1])
        self.stack = [FreeBlock([first, other_first] if changing else [first])]
        self.stack += [FreeBlock([later[index % 2]]) for index in range(blocks - 1)]
        self.blocks = nn.ModuleList(self.stack)

    def forward(self, hidden_states):
        for block in self.blocks:
            hidden_states = block(hidden_states, self.text)
        return hidden_states

    @property
    def computed_steps(self):
        return len(self.stack[-1].calls)


def activations(shape, dtype, device, count=5):
    """Distinct random tensors. Rolling one is much quicker on CPU than drawing each."""
    first = torch.randn(shape, device=device).to(dtype)
    return [first.roll(shift, 1) for shift in range(count)]


@contextlib.contextmanager
def under_dbcache(model, steps, warmup=1):
    """Give a function that runs the next step of one request."""
    config = dbcache.DBCacheConfig(threshold=0.24, warmup=warmup, max_consecutive=None)
    cache = dbcache.enable_cache(model, config, blocks=model.blocks)
    indices = iter(range(steps))

    def step():
        cache.step(next(indices))
        model(model.start)

    with cache.request(steps=steps):
        yield step
    dbcache.disable_cache(model)


@contextlib.contextmanager
def under_cache_dit(model, steps, warmup=1):
    """The same, with the same settings, under cache-dit."""
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1,
        residual_diff_threshold=0.24,
        max_warmup_steps=warmup,
        enable_separate_cfg=False,
        num_inference_steps=steps,
    )
    adapter = cache_dit.BlockAdapter(
        transformer=model, blocks=model.blocks, forward_pattern=cache_dit.ForwardPattern.Pattern_2
    )
    cache_dit.enable_cache(adapter, cache_config=config)
    try:
        yield lambda: model(model.start)
    finally:
        cache_dit.disable_cache(adapter)
