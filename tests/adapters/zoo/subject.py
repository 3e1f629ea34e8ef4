"""Runs a model of the zoo with the cache, and works out without it what the cache must give."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.adapters.models import find_blocks
from subjects.cases import CASES, make
from subjects.weights import noise
from tests.adapters.zoo.census import DENOISERS
from tests.support import blocks_run

SKIP = DBCacheConfig(threshold=1, warmup=1, max_consecutive=None)


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def loop(model, config, calls):
    """Makes one call a step. Returns each call's output, the blocks that each ran, and the stats."""
    cache = enable_cache(model, config)
    outputs, counts = [], []
    try:
        with cache.request(steps=len(calls)):
            for step, call in enumerate(calls):
                cache.step(step)
                with blocks_run(model) as ran:
                    outputs.append(tensors(call()))
                counts.append(len(ran))
    finally:
        disable_cache(model)
    return outputs, counts, cache.stats


def assert_equal(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=1e-4, atol=2e-5)


def trace(model, call):
    """The tensors into and out of each block that an uncached call runs."""
    into, out_of = [], []

    def copies(value):
        return [tensor.clone() for tensor in tensors(value) if tensor.is_floating_point()]

    handles = []
    for block in find_blocks(model):
        before = block.register_forward_pre_hook(lambda _, *given: into.append(copies(given)), with_kwargs=True)
        handles += [before, block.register_forward_hook(lambda _, __, output: out_of.append(copies(output)))]
    call()
    for handle in handles:
        handle.remove()
    return into, out_of


def by_the_rule(model, old, new, fn=1, bn=0, text_first=True):
    """What `new` must give if it skips after `old` computed, worked out with plain hooks on the uncached model.

    The last middle block gives its old output, plus the change in what reached the first middle block.
    """
    (old_into, old_out_of), (new_into, _) = trace(model, old), trace(model, new)
    changes = [now - then for now, then in zip(new_into[fn], old_into[fn], strict=True)]
    changes = [change for change in changes if change.any()]
    stored = iter(old_out_of[-1 - bn])

    def forecast(_):
        output = next(stored)
        if alike := [change for change in changes if change.shape == output.shape]:
            return output + alike[0]
        if len(changes) == 1:
            return output  # a stream that the latent does not reach
        return output + torch.cat(changes[::-1] if text_first else changes, 1)  # the loop has joined the two

    last = find_blocks(model)[-1 - bn]
    with last.register_forward_hook(lambda _, __, output: tree_map_only(torch.Tensor, forecast, output)):
        return new()


class Subject:
    """A model, with a call of it and a call on a nearby latent."""

    def __init__(self, name, config=(), **inputs):
        if name not in DENOISERS:
            pytest.skip(f"this diffusers has no {name}")
        self.name = name
        self.model, call = make(name, **dict(config))
        latent = noise(*CASES[name].latent)
        self.old = functools.partial(call, latent, **inputs)
        self.new = functools.partial(call, latent + 0.3 * noise(*latent.shape, seed=9), **inputs)
        self.size = len(find_blocks(self.model))
