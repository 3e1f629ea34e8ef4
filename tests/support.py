"""Watching a cache from outside, without trusting its stats."""

import gc
import logging
from contextlib import contextmanager

import diffusers
import pytest
import torch
from torch import nn

from dbcache import DBCacheConfig, enable_cache
from dbcache.adapters.models import find_blocks, find_experts
from subjects.weights import noise

# Random weights change much from step to step, so mechanics are tested with a rule that always skips.
ALWAYS = DBCacheConfig(threshold=1, warmup=2, max_consecutive=2)
RULES = {"threshold": ALWAYS, "payback": ALWAYS.replace(payback=True), "speedup": DBCacheConfig(speedup=2)}
each_rule = pytest.mark.parametrize("config", RULES.values(), ids=RULES)
WAN_HIDDEN = (1, 8, 48)
Euler = diffusers.FlowMatchEulerDiscreteScheduler


def slow(*values, **options):
    """A case of a test that only the long run takes."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "dbcache" and r.levelno >= logging.WARNING]


@contextmanager
def blocks_run(target, blocks=None):
    """Yields a list that grows by one entry for each block whose `forward` runs."""
    ran = []
    if blocks is None:
        blocks = [block for model in find_experts(target).values() for block in find_blocks(model)]
    handles = [block.register_forward_pre_hook(lambda block, _: ran.append(block)) for block in blocks]
    try:
        yield ran
    finally:
        for handle in handles:
            handle.remove()


def timeline(stats, branch=None):
    """One digit a call of the branch (by default the first): 1 computed, 0 skipped."""
    branch = branch or stats.decisions[0].branch
    return "".join("0" if decision.skipped else "1" for decision in stats.decisions if decision.branch == branch)


def live_tensors(shape):
    """How many tensors of this shape exist in the process."""
    gc.collect()
    tensors = (obj for obj in gc.get_objects() if type(obj) is torch.Tensor and not obj.is_meta)
    return len({tensor.data_ptr() for tensor in tensors if tensor.shape == shape})


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x, time):
        return x + 0.3 * torch.tanh(self.linear(x) + time)


class Toy(nn.Module):
    """A denoiser that is no diffusers class. Its input is [batch, tokens, width]."""

    def __init__(self, block=Block, layers=4, width=8, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.blocks = nn.ModuleList(block(width) for _ in range(layers))

    def forward(self, x, timestep):
        hidden = x * 1.0
        for block in self.blocks:
            hidden = block(hidden, timestep / 1000)
        return hidden - 0.5 * x


@torch.no_grad()
def sample(model, scheduler, steps=12, x=None, begin=0):
    """A user's own loop."""
    x = noise(1, 5, 8) if x is None else x
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps[begin:]:
        x = scheduler.step(model(x, t), t, x).prev_sample
    return x


def cached(config=ALWAYS, model=None, scheduler=Euler, **options):
    """A bare model with the cache on, its scheduler, and the cache."""
    model, scheduler = model or Toy(), scheduler()
    return model, scheduler, enable_cache(model, config, scheduler=scheduler, **options)
