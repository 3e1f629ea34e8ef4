"""What cannot be cached is refused clearly, and stays as it was."""

import types

import cache_dit
import diffusers
import pytest
from diffusers import hooks

from dbcache import enable_cache
from subjects.builders import flux, generate
from tests.runs import cached_run, each_rule, run

TARGETS = {
    "a model's id": lambda: "black-forest-labs/FLUX.1-dev",
    "None": lambda: None,
    "a class": lambda: diffusers.FluxPipeline,
    "an empty list": list,
    "a holder": lambda: types.SimpleNamespace(transformer=flux()[0].transformer),
}


@each_rule
@pytest.mark.parametrize("make", TARGETS.values(), ids=TARGETS)
def test_what_is_no_denoiser_is_refused_with_the_form_for_a_bare_model(make, config):
    target = make()
    before = type(target)
    pytest.raises((TypeError, ValueError), enable_cache, target, config).match("scheduler=")
    assert type(target) is before


def built_in(name, **settings):
    def switch_on(pipe):
        if not hasattr(hooks, name):
            pytest.skip(f"this diffusers has no {name}")
        pipe.transformer.enable_cache(getattr(hooks, name)(**settings))

    return switch_on, lambda pipe: pipe.transformer.disable_cache()


OTHERS = {
    "cache-dit": (cache_dit.enable_cache, cache_dit.disable_cache),
    "FirstBlockCache": built_in("FirstBlockCacheConfig"),
    "TaylorSeer": built_in("TaylorSeerCacheConfig"),
    "SeaCache": built_in("SeaCacheConfig"),
}


@each_rule
@pytest.mark.parametrize("first", ["ours", "theirs"])
@pytest.mark.parametrize(("switch_on", "switch_off"), OTHERS.values(), ids=OTHERS)
def test_a_second_cache_is_refused_until_the_other_is_off(switch_on, switch_off, first, config):
    pipe, call = flux(layers=10)
    pipe.__class__ = type("FluxPipeline", (type(pipe),), {})  # cache-dit patches the class
    if first == "ours":
        enable_cache(pipe, config)
    switch_on(pipe)
    with pytest.raises(ValueError, match=r"already has a cache.*disable_cache"):
        generate(pipe, call) if first == "ours" else enable_cache(pipe, config)
    switch_off(pipe)
    enable_cache(pipe, config)
    assert run(pipe, call) == cached_run(lambda: flux(layers=10), config)


def test_a_cache_that_was_applied_as_hooks_is_refused_too():
    pipe, _ = flux()
    hooks.apply_first_block_cache(pipe.transformer, hooks.FirstBlockCacheConfig())
    pytest.raises(ValueError, enable_cache, pipe).match("already has a cache")
