"""Each script runs under cache-dit and under our translation of it. The same blocks must run, to the same output."""

import gc
import subprocess
import sys
import weakref

import cache_dit as theirs
import pytest
import torch

import dbcache.integrations.cache_dit as ours
from dbcache.adapters.models import find_blocks, find_experts
from dbcache.integrations.cache_dit import enabling
from subjects import builders, cases
from subjects.builders import generate
from subjects.weights import noise
from tests.support import Toy, blocks_run

PRESETS = ("slow", "medium", "fast", "ultra")
QUICK = {"Fn_compute_blocks": 1, "max_warmup_steps": 2, "max_continuous_cached_steps": 3}
WAN, FLUX, LISTS = 0.007, 0.06, 0.04  # thresholds that some steps pass and others do not


def wan():
    return builders.wan_t2v(layers=3, heads=1)


def flux():
    return builders.flux(layers=6, heads=1)


def run(library, build, script):
    """A script enables the cache, and yields the changes to the call of each request."""
    pipe, call = build()
    blocks = [block for model in find_experts(pipe).values() for block in find_blocks(model)]
    requests = []
    try:
        with blocks_run(pipe, blocks) as ran:
            for changes in script(library, pipe):
                output = generate(pipe, call | changes)
                requests.append(([blocks.index(block) for block in ran], output))
                ran.clear()
    finally:
        library.disable_cache(pipe)
    return requests


def assert_same(got, expected):
    assert len(got) == len(expected) > 0
    for (our_blocks, our_output), (their_blocks, their_output) in zip(got, expected, strict=True):
        assert our_blocks == their_blocks
        torch.testing.assert_close(our_output, their_output, rtol=0, atol=1e-5)
        assert len({our_blocks.count(block) for block in set(our_blocks)}) > 1, "nothing was skipped"


def compare(build, script):
    assert_same(run(ours, build, script), run(theirs, build, script))


def assert_the_threshold_decided(library, target):
    stats = library.summary(target, logging=False)[0]
    assert 0 < len(stats.cached_steps) < len(stats.residual_diffs)


def config(library, threshold, **changes):
    return library.DBCacheConfig(**QUICK | {"residual_diff_threshold": threshold} | changes)


def modifier(library, calibrator=None, **changes):
    return library.ParamsModifier(cache_config=library.DBCacheConfig().reset(**changes), calibrator_config=calibrator)


def experts_adapter(library, pipe, /, **more):
    return library.BlockAdapter(
        transformer=[pipe.transformer, pipe.transformer_2],
        blocks=[pipe.transformer.blocks, pipe.transformer_2.blocks],
        forward_pattern=[library.ForwardPattern.Pattern_2] * 2,
        has_separate_cfg=True,
        **more,
    )


def test_wan_with_a_modifier_for_each_expert_and_its_summary():
    summaries = {}

    def script(library, pipe):
        taylor = library.TaylorSeerCalibratorConfig(taylorseer_order=2)
        modifiers = [
            library.ParamsModifier(calibrator_config=taylor),  # not applied, for want of a cache_config
            modifier(library, taylor, max_warmup_steps=4, max_cached_steps=3, residual_diff_threshold=0.6),
        ]
        assert library.enable_cache(pipe, cache_config=config(library, WAN), params_modifiers=modifiers) is pipe
        yield {"num_inference_steps": 16}
        assert_the_threshold_decided(library, pipe)
        summaries[library] = library.summary(pipe, logging=False)

    compare(wan, script)
    for got, expected in zip(summaries[ours], summaries[theirs], strict=True):
        for name, value in vars(got).items():
            assert value == pytest.approx(getattr(expected, name), rel=1e-3), name


@pytest.mark.parametrize(
    ("mask", "policy"),
    [([1, 1, 0, 1], "static"), ([1, 0, 0, 1, 0, 1, 0, 1] * 3, "dynamic"), ([0, 0, 1], "dynamic")],
    ids=["too short", "too long", "starts with 0"],
)
def test_each_expert_reads_the_mask_from_its_start_and_warms_up_until_its_first_0(mask, policy):
    def script(library, pipe):
        masked = {"steps_computation_mask": mask, "steps_computation_policy": policy, "max_warmup_steps": 4}
        library.enable_cache(pipe, cache_config=config(library, 0.9, **masked))
        yield {}

    compare(wan, script)


def test_an_adapter_with_a_pipe_and_a_mask_for_the_first_expert_alone():
    def script(library, pipe):
        first = modifier(library, steps_computation_mask=[1, 0, 1, 0, 0, 1], steps_computation_policy="static")
        adapter = experts_adapter(library, pipe, pipe=pipe, params_modifiers=[first, modifier(library)])
        assert library.enable_cache(adapter, cache_config=config(library, 0.9)) is adapter
        yield {}

    compare(wan, script)


def test_flux_has_one_cache_and_cache_dits_defaults():
    def script(library, pipe):
        library.enable_cache(pipe)
        yield {"num_inference_steps": 14}
        assert_the_threshold_decided(library, pipe)

    compare(lambda: builders.flux(layers=10, heads=1), script)


def test_flux_with_a_preset_and_taylorseer_over_two_requests():
    def script(library, pipe):
        mask = library.steps_mask(mask_policy="fast", total_steps=12)
        settings = config(library, FLUX, Bn_compute_blocks=1, steps_computation_mask=mask)
        library.enable_cache(pipe, settings, library.TaylorSeerCalibratorConfig(), parallelism_config=None)
        yield {}
        yield {"num_inference_steps": 15}

    compare(flux, script)


@pytest.mark.parametrize("build", [builders.flux2, builders.hunyuan_video])
def test_a_cache_for_each_list(build):
    def script(library, pipe):
        settings = config(library, LISTS, enable_separate_cfg=build is builders.hunyuan_video)
        modifiers = [modifier(library), modifier(library, max_warmup_steps=4, max_continuous_cached_steps=2)]
        library.enable_cache(pipe, settings, library.TaylorSeerCalibratorConfig(), modifiers)
        yield {}
        assert_the_threshold_decided(library, pipe)

    compare(build, script)


def test_a_list_that_fn_fills_just_runs():
    def script(library, pipe):
        modifiers = [modifier(library, Fn_compute_blocks=3)]
        library.enable_cache(pipe, config(library, 0.9), params_modifiers=modifiers)
        yield {}

    compare(builders.flux2, script)


@pytest.mark.parametrize("with_pipe", [True, False])
@pytest.mark.parametrize("form", ["lists", "nested", "concatenated"])
def test_adapters(form, with_pipe):
    def script(library, pipe):
        model, pattern = pipe.transformer, library.ForwardPattern.Pattern_1
        double, single = model.transformer_blocks, model.single_transformer_blocks
        modifiers = [modifier(library, max_warmup_steps=3), modifier(library, max_continuous_cached_steps=1)]
        arguments = {
            "lists": {"transformer": model, "blocks": [double, single], "forward_pattern": [pattern] * 2},
            "nested": {"transformer": [model], "blocks": [[double, single]], "forward_pattern": [[pattern] * 2]},
            "concatenated": {
                "transformer": model,
                "blocks": double + single,
                "blocks_name": "transformer_blocks",
                "dummy_blocks_names": ["single_transformer_blocks"],
                "forward_pattern": pattern,
            },
        }[form]
        modifiers = {"lists": modifiers, "nested": [modifiers], "concatenated": modifiers[0]}[form]
        adapter = library.BlockAdapter(pipe=pipe if with_pipe else None, params_modifiers=modifiers, **arguments)
        library.enable_cache(adapter, cache_config=config(library, FLUX, num_inference_steps=12))
        yield {}
        library.disable_cache(adapter)

    compare(flux, script)


def test_bare_experts_refreshed_for_each_request_as_in_the_serving_stacks():
    def script(library, pipe):
        modifiers = [modifier(library), modifier(library, max_warmup_steps=1, max_cached_steps=2)]
        adapter = experts_adapter(library, pipe, params_modifiers=modifiers)
        library.enable_cache(adapter, config(library, 0.9), library.TaylorSeerCalibratorConfig())
        experts = pipe.transformer, pipe.transformer_2
        for expert in experts:
            library.refresh_context(expert, num_inference_steps=4, verbose=True)
        yield {"num_inference_steps": 8}
        for expert in experts:
            mask = library.steps_mask(mask_policy="fast", total_steps=6)
            masked = library.DBCacheConfig().reset(num_inference_steps=6, steps_computation_mask=mask)
            library.refresh_context(expert, cache_config=masked)
        yield {}
        for expert in experts:  # the mask stays
            library.refresh_context(expert, num_inference_steps=5)
        yield {"num_inference_steps": 10}
        library.disable_cache(adapter)

    compare(wan, script)


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_a_bare_transformer_with_and_without_separate_cfg(guidance):
    def script(library, pipe):
        separate = None if guidance > 1 else False  # Wan's default is True
        settings = config(library, WAN, num_inference_steps=8, enable_separate_cfg=separate)
        library.enable_cache(pipe.transformer, cache_config=settings)
        yield {"num_inference_steps": 8, "guidance_scale": guidance}
        library.refresh_context(pipe.transformer, num_inference_steps=6, residual_diff_threshold=0.9)
        yield {"num_inference_steps": 6, "guidance_scale": guidance}

    compare(one_expert, script)


def one_expert():
    pipe, call = wan()
    pipe.transformer_2 = None
    pipe.register_to_config(boundary_ratio=None)
    return pipe, call


@pytest.mark.parametrize("steps", [6, None])
def test_without_a_refresh_we_begin_afresh_where_cache_dit_carries_state_over(steps):
    def script(library, pipe):
        library.enable_cache(pipe.transformer, cache_config=config(library, 1.0, num_inference_steps=steps))
        yield from [{"num_inference_steps": 6}] * 2

    (first, second), (their_first, their_second) = run(ours, flux, script), run(theirs, flux, script)
    assert_same([first, second], [their_first] * 2)
    assert their_second[0] != their_first[0]


@pytest.mark.slow
def test_the_lists_and_the_guidance_of_each_model_are_those_of_cache_dits_registry():
    names = [name for name in cases.CASES if theirs.BlockAdapterRegister.is_supported(type(name, (), {})())]
    differing = {}
    for name in names:
        model, _ = cases.make(name)
        try:
            expected = theirs.BlockAdapterRegister.get_adapter(model, skip_post_init=True)
        except (AssertionError, AttributeError):  # a namesake of a model that it supports
            continue
        got = enabling._adapter_for(model)
        lists = [[list(blocks) for blocks in enabling._flatten(each.blocks)] for each in (got, expected)]
        differing[name] = lists[0] != lists[1] or got.has_separate_cfg != expected.has_separate_cfg
    assert len(differing) > 30
    assert [name for name in differing if differing[name]] == []


@pytest.mark.parametrize("preset", PRESETS)
def test_presets(preset):
    for steps in range(1, 121):
        mask = ours.steps_mask(mask_policy=preset, total_steps=steps)
        if steps in (1, 2, 3, 5, 7):
            pytest.raises(AssertionError, theirs.steps_mask, mask_policy=preset, total_steps=steps)
            assert len(mask) == steps and mask[0] == mask[-1] == 1
        else:
            assert mask == theirs.steps_mask(mask_policy=preset, total_steps=steps), steps


@pytest.mark.parametrize("total", [None, 5, 10])
@pytest.mark.parametrize("sizes", [([3, 2, 1], [1, 3]), ([2], [3, 5]), ([4, 1, 1, 2], [2])])
def test_bins(sizes, total):
    assert ours.steps_mask(*sizes, total) == theirs.steps_mask(*sizes, total)


def test_the_defaults_are_cache_dits():
    assert vars(ours.DBCacheConfig()) == vars(theirs.DBCacheConfig()) | {"cache_type": "DBCache"}
    assert vars(ours.TaylorSeerCalibratorConfig()).items() <= vars(theirs.TaylorSeerCalibratorConfig()).items()


def three_lists(model):
    blocks = [model.blocks[start : start + 2] for start in (0, 2, 4)]
    return ours.BlockAdapter(transformer=model, blocks=blocks)


TAYLOR = ours.TaylorSeerCalibratorConfig
REFUSED = {
    "parallelism_config": lambda model: ours.enable_cache(model, parallelism_config=object()),
    "DBPruneConfig": lambda model: ours.enable_cache(model, theirs.DBPruneConfig()),
    "DMDCalibratorConfig": lambda model: ours.enable_cache(model, config(ours, 1), theirs.DMDCalibratorConfig()),
    "FoCaCalibratorConfig": lambda model: ours.FoCaCalibratorConfig,
    "cache_type": lambda model: ours.enable_cache(model, config(ours, 1, cache_type="DBPrune")),
    "force_refresh_step_hint": lambda model: ours.refresh_context(model, force_refresh_step_hint=1),
    "enable_dmd": lambda model: ours.refresh_context(model, enable_dmd=True),
    "max_warmup_steps": lambda model: ours.refresh_context(model, cache_config=config(ours, 1), max_warmup_steps=1),
    "steps_computation_mask": lambda model: ours.refresh_context(model, steps_computation_mask="fast"),
    "enable_encoder_calibrator": lambda model: ours.enable_cache(model, None, TAYLOR(enable_encoder_calibrator=False)),
    "calibrator_cache_type": lambda model: ours.enable_cache(model, None, TAYLOR(calibrator_cache_type="other")),
    "patch_functor": lambda model: ours.BlockAdapter(transformer=model, patch_functor=object()),
    "auto": lambda model: ours.BlockAdapter(auto=True),
    "blocks=": lambda model: ours.enable_cache(ours.BlockAdapter(transformer=model)),
    "fn=8": lambda model: ours.enable_cache(model),
    "params_modifiers": lambda model: ours.enable_cache(
        three_lists(model), config(ours, 1), params_modifiers=[modifier(ours), modifier(ours, max_warmup_steps=7)]
    ),
    "num_inference_steps": lambda model: ours.enable_cache(
        three_lists(model), config(ours, 1), params_modifiers=[modifier(ours, num_inference_steps=7)]
    ),
    "total_steps": lambda model: ours.steps_mask([1], [1], 3),
    "mask_policy": lambda model: ours.steps_mask(total_steps=8, mask_policy="quick"),
}


@torch.no_grad()
def blocks_in_a_loop(model, steps=6):
    with blocks_run(model) as ran:
        for timestep in torch.linspace(1000, 1, steps):
            model(noise(1, 5, 8), timestep)
    return len(ran)


@pytest.mark.parametrize("name", REFUSED)
def test_what_we_do_not_do_is_named_and_changes_nothing(name):
    model = ours.enable_cache(Toy(layers=6), config(ours, 1, num_inference_steps=6))
    with pytest.raises((TypeError, ValueError, AttributeError), match=name):
        REFUSED[name](model)
    assert blocks_in_a_loop(model) == 3 * 6 + 3


def test_an_adapter_with_a_pipe_must_name_all_its_experts():
    pipe, _ = wan()
    adapter = ours.BlockAdapter(pipe, pipe.transformer, pipe.transformer.blocks)
    pytest.raises(ValueError, ours.enable_cache, adapter, config(ours, 1)).match("transformer and transformer_2")


def test_disabling_restores_the_model_and_a_refresh_then_warns(caplog, capsys):
    model = ours.enable_cache(Toy(layers=6), config(ours, 1, num_inference_steps=6))
    blocks_in_a_loop(model)
    assert ours.summary(model)[-1].cached_steps == [2, 3, 4]
    assert "21 of 36 blocks ran" in capsys.readouterr().out
    ours.disable_cache(model)
    ours.refresh_context(model, num_inference_steps=6)
    assert "refresh_context does nothing" in caplog.text
    assert blocks_in_a_loop(model) == 36
    assert ours.summary(model) == [ours.CacheStats()]


@pytest.mark.slow
def test_the_model_is_not_kept_alive():
    block = weakref.ref(ours.enable_cache(Toy(), config(ours, 1)).blocks[0])
    gc.collect()  # the model
    gc.collect()  # what was kept for it
    assert block() is None


@pytest.mark.slow
def test_cache_dit_need_not_be_installed():
    script = "import sys; sys.modules['cache_dit'] = None; from dbcache.integrations.cache_dit import *; enable_cache"
    subprocess.run([sys.executable, "-c", script], check=True)
