"""Ranks that were given different things all raise, and can serve the next request."""

from contextlib import contextmanager

import pytest
import torch.distributed as dist
from diffusers.hooks import HookRegistry, ModelHook

from dbcache import enable_cache
from tests.adapters.ranks.runs import assert_as_alone, even, observe, run, telling_config, wan
from tests.adapters.ranks.world import on_ranks


@contextmanager
def _boundary(pipe, ratio):
    before = pipe.config.boundary_ratio
    pipe.register_to_config(boundary_ratio=ratio)
    yield
    pipe.register_to_config(boundary_ratio=before)


@contextmanager
def _another_cache(pipe):
    registry = HookRegistry.check_if_exists_or_initialize(pipe.transformer.blocks[1])
    registry.register_hook(ModelHook(), "fbc_block_hook")
    yield
    registry.remove_hook("fbc_block_hook")


# What rank 1 does differently: its surroundings, or its call.
CASES = {
    "threshold: rank 0 has 0.": lambda pipe, cache: (cache.override(threshold=0.5), {}),
    "mask: rank 0 has None, rank 1 has 101.": lambda pipe, cache: (cache.override(mask="101"), {}),
    "secondary: ": lambda pipe, cache: (cache.override(secondary={"warmup": 3}), {}),
    "enabled: rank 0 has True, rank 1 has False.": lambda pipe, cache: (cache.override(enabled=False), {}),
    "steps: rank 0 has 12, rank 1 has 9.": lambda pipe, cache: (cache.override(), {"num_inference_steps": 9}),
    "steps: rank 0 has 12, rank 1 has 1.": lambda pipe, cache: (cache.override(), {"num_inference_steps": 1}),
    "the second expert's first step: rank 0 has 6": lambda pipe, cache: (_boundary(pipe, 0.5), {}),
    "rank 1 has transformer already has a cache": lambda pipe, cache: (_another_cache(pipe), {}),
}


def _refusals(config):
    pipe, call = wan()
    cache = enable_cache(pipe, config)
    even(pipe)
    errors = {}
    for name, case in CASES.items():
        surroundings, changes = case(pipe, cache) if dist.get_rank() == 1 else (cache.override(), {})
        with surroundings, pytest.raises(ValueError) as error:
            pipe(**call | changes)
        errors[name] = str(error.value)
    with cache.override(mask="101"), pytest.raises(ValueError) as error:
        pipe(**call)
    return errors, str(error.value), observe(pipe, call, cache)


@pytest.fixture(scope="module")
def results():
    return on_ranks(2, _refusals, telling_config(wan))


@pytest.mark.parametrize("words", CASES)
def test_every_rank_raises_and_names_the_difference(results, words):
    (first, *_), (second, *_) = results
    assert first[words] == second[words]
    assert first[words].startswith("the ranks disagree on ")
    assert words in first[words]


def test_an_error_that_all_ranks_have_is_raised_as_it_is(results):
    with pytest.raises(ValueError) as alone:
        run(wan, {"mask": "101"})
    assert [error for _, error, _ in results] == [str(alone.value)] * 2


def test_the_next_request_is_right(results):
    assert_as_alone([after for *_, after in results], run(wan, telling_config(wan)))
