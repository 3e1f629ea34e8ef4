"""What users run into between and within requests, on real pipelines."""

import contextlib
import gc
import inspect
import json
import threading
import weakref

import pytest
import torch

from dbcache import DBCacheConfig, disable_cache, enable_cache
from subjects.builders import flux, generate, wan_i2v, wan_t2v, wan_ti2v
from subjects.weights import noise
from tests.support import ALWAYS, RULES, WAN_HIDDEN, blocks_run, each_rule, live_tensors, slow, timeline, warnings

each_pipeline = pytest.mark.parametrize("build", [wan_t2v, slow(wan_i2v), slow(wan_ti2v), flux])


@each_pipeline
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_threshold_zero_and_disabling_equal_the_plain_pipeline_and_caching_is_close(build, dtype):
    pipe, call = build()
    for model in (pipe.transformer, getattr(pipe, "transformer_2", None)):
        if model is not None:
            model.to(dtype)
    if build is flux:
        call = {name: value.to(dtype) if torch.is_tensor(value) else value for name, value in call.items()}
    plain = generate(pipe, call)
    enable_cache(pipe, DBCacheConfig(threshold=0))
    assert torch.equal(generate(pipe, call), plain)
    cache = enable_cache(pipe, ALWAYS)
    with blocks_run(pipe) as ran:
        cached = generate(pipe, call)
    assert len(ran) == cache.stats.blocks_run < 0.75 * cache.stats.blocks_total
    assert 0 < (cached - plain).float().norm() < 0.3 * plain.float().norm()
    disable_cache(pipe)
    assert torch.equal(generate(pipe, call), plain)


@each_rule
def test_a_request_of_another_kind_leaves_nothing_behind(config):
    pipe, a = wan_t2v()
    b = a | {
        "latents": noise(2, 16, 2, 4, 8),
        "prompt_embeds": noise(2, 3, 16),
        "num_inference_steps": 9,
        "guidance_scale": 1.0,
    }
    cache = enable_cache(pipe, config)
    first, stats = generate(pipe, a), cache.stats
    generate(pipe, b)
    assert cache.stats.steps == 9
    assert torch.equal(generate(pipe, a), first)
    assert cache.stats == stats


@each_rule
@pytest.mark.parametrize("death", [slow(RuntimeError), KeyboardInterrupt, "interrupt", "in a block"])
def test_the_request_after_one_that_died_equals_a_fresh_one(config, death):
    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    fresh = generate(pipe, call)
    before = live_tensors(WAN_HIDDEN)

    def fail(*_):
        raise RuntimeError

    def die(pipe, step, timestep, tensors):
        if step == 3 and death == "interrupt":
            pipe._interrupt = True
        elif step == 3 and death == "in a block":
            stack.enter_context(pipe.transformer_2.blocks[2].register_forward_hook(fail))
        elif step == 3:
            raise death
        return tensors

    with contextlib.ExitStack() as stack:
        if death != "interrupt":
            stack.enter_context(pytest.raises((RuntimeError, KeyboardInterrupt)))
        generate(pipe, call | {"callback_on_step_end": die})
    assert live_tensors(WAN_HIDDEN) == before
    assert torch.equal(generate(pipe, call), fresh)


@pytest.mark.parametrize("config", [*RULES.values(), DBCacheConfig(mask="110", mask_policy="static")])
def test_a_servers_warm_up_leaves_no_trace(config, caplog):
    pipe, call = wan_t2v()
    plain = generate(pipe, call | {"num_inference_steps": 1})
    cache = enable_cache(pipe, config)
    with blocks_run(pipe) as ran, torch.no_grad():
        assert torch.equal(generate(pipe, call | {"num_inference_steps": 1}), plain)
        for _ in range(5):
            pipe.transformer(call["latents"], torch.tensor([999]), call["prompt_embeds"])
    assert len(ran) == 4 * (2 + 5)
    assert not cache.stats.decisions
    assert not warnings(caplog)


@each_rule
def test_inference_mode_and_no_grad_may_alternate(config):
    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    with torch.inference_mode():
        first = generate(pipe, call)
    assert torch.equal(generate(pipe, call), first)


@pytest.mark.parametrize(
    ("changes", "experts"),
    [
        ({"transformer": None, "boundary_ratio": 1.0}, {"transformer_2"}),
        ({"transformer_2": None, "boundary_ratio": None}, {"transformer"}),
        ({"boundary_ratio": 0.0}, {"transformer"}),
        ({"boundary_ratio": 1.0}, {"transformer_2"}),
    ],
)
@each_rule
def test_an_expert_may_be_missing_or_idle(changes, experts, config):
    pipe, call = wan_t2v()
    pipe = type(pipe)(**pipe.components | changes)
    cache = enable_cache(pipe, config)
    with blocks_run(pipe) as ran:
        generate(pipe, call)
    assert {decision.expert for decision in cache.stats.decisions} == experts
    assert len(ran) <= 0.7 * 12 * 2 * 4


def test_two_hidden_tensors_a_branch_for_the_active_expert_alone_and_none_afterwards():
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, ALWAYS)
    before, held = live_tensors(WAN_HIDDEN), []

    def count(pipe, step, timestep, tensors):
        held.append(live_tensors(WAN_HIDDEN) - before)
        return tensors

    generate(pipe, call | {"callback_on_step_end": count})
    assert held == [4] * 11 + [0]  # the last are freed before the VAE needs the room
    assert cache.stats.bytes_held == 4 * 8 * 48 * 4


def test_the_second_expert_has_its_own_settings_and_shares_the_mask():
    pipe, call = wan_t2v()
    config = DBCacheConfig(mask="110010000101", mask_policy="static", secondary={"warmup": 2, "fn": 2})
    cache = enable_cache(pipe, config)
    with blocks_run(pipe) as ran:
        generate(pipe, call)
    assert timeline(cache.stats) == timeline(cache.stats, "uncond") == "110010" + "110101"
    assert len(ran) == 2 * (7 * 4 + 3 * 1 + 2 * 2)


def test_the_second_expert_may_have_a_mask_of_its_own():
    pipe, call = wan_t2v()
    config = DBCacheConfig(mask="110010000101", mask_policy="static", warmup=1, secondary={"mask": "100100"})
    cache = enable_cache(pipe, config)
    generate(pipe, call)
    assert timeline(cache.stats) == "110010" + "100100"
    with blocks_run(pipe) as ran, cache.override(secondary={"mask": "101"}):
        pytest.raises(ValueError, generate, pipe, call).match("3 steps, but the request has 6")
    assert not ran


def test_a_literal_mask_of_the_wrong_length_fails_before_any_block_runs():
    pipe, call = wan_t2v()
    enable_cache(pipe, DBCacheConfig(mask="1101"))
    with blocks_run(pipe) as ran, pytest.raises(ValueError, match="4 steps, but the request has 12"):
        generate(pipe, call)
    assert not ran


def test_a_distilled_run_skips_nothing_and_says_why(caplog):
    pipe, call = flux()
    cache = enable_cache(pipe, threshold=0.24)
    generate(pipe, call | {"num_inference_steps": 4})
    assert timeline(cache.stats) == "1111"
    assert "warm-up (3 calls)" in str(cache.stats)
    assert len(warnings(caplog)) == 1


def test_a_request_that_skips_nothing_warns_once_with_the_smallest_difference(caplog):
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, DBCacheConfig(threshold=1e-6))
    generate(pipe, call)
    smallest = min(d.difference for d in cache.stats.decisions if d.difference is not None)
    (warning,) = warnings(caplog)
    assert "not below threshold" in warning
    assert f"{smallest:.3g}" in warning


@each_rule
def test_a_latent_that_does_not_divide_into_patches_is_refused(config):
    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    with (
        blocks_run(pipe) as ran,
        pytest.raises(ValueError, match=r"2 x 4 x 135.*2 x 4 x 134 and 2 x 4 x 136"),
    ):
        generate(pipe, call | {"latents": noise(1, 16, 2, 4, 135)})
    assert not ran


@pytest.mark.parametrize("settings", [{"fn": 2, "bn": 2}, {"secondary": {"bn": 3}}])
def test_settings_that_leave_no_block_to_skip_are_refused_and_change_nothing(settings):
    pipe, call = wan_t2v()
    plain_class = type(pipe)
    with pytest.raises(ValueError, match="has 4 blocks"):
        enable_cache(pipe, settings)
    assert type(pipe) is plain_class
    cache = enable_cache(pipe, ALWAYS)
    cached = generate(pipe, call)
    with pytest.raises(ValueError, match="has 4 blocks"):
        enable_cache(pipe, settings)
    with pytest.raises(ValueError, match="has 4 blocks"), cache.override(**settings):
        pass
    assert torch.equal(generate(pipe, call), cached)


def test_enabling_twice_replaces_the_config_and_one_disabling_undoes_all():
    pipe, call = flux()
    classes = [type(obj) for obj in (pipe, pipe.scheduler, *pipe.transformer.modules())]
    signature = inspect.signature(pipe.__call__)
    enable_cache(pipe, DBCacheConfig(threshold=0))
    cache = enable_cache(pipe, ALWAYS)
    generate(pipe, call)
    assert timeline(cache.stats) == "110010010010"
    assert (type(pipe).__name__, inspect.signature(pipe.__call__)) == ("FluxPipeline", signature)
    disable_cache(pipe)
    disable_cache(pipe)
    assert [type(obj) for obj in (pipe, pipe.scheduler, *pipe.transformer.modules())] == classes


@each_rule
def test_disabling_one_pipeline_leaves_another_of_its_class_on(config):
    (one, call), (other, _) = flux(), flux()
    enable_cache(one, config)
    enable_cache(other, config)
    disable_cache(one)
    with blocks_run(one) as plain, blocks_run(other) as cached:
        generate(one, call)
        generate(other, call)
    assert len(cached) < len(plain) == 12 * 4


@each_rule
def test_the_handle_does_not_keep_the_transformer_alive(config):
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, config)
    generate(pipe, call)
    references = [weakref.ref(obj) for obj in (pipe, pipe.transformer, pipe.transformer_2.blocks[1])]
    del pipe
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert cache.stats.blocks_run


def test_an_override_holds_for_one_thread_and_one_block_of_code():
    pipe, call = flux()
    cache = enable_cache(pipe, ALWAYS)
    seen = []

    def elsewhere():
        generate(pipe, call)
        seen.append(timeline(cache.stats))

    with cache.override(enabled=False):
        generate(pipe, call)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert timeline(cache.stats) == "1" * 12
        with cache.override(enabled=True, max_consecutive=None):
            generate(pipe, call)
            assert timeline(cache.stats) == "11" + "0" * 10
    generate(pipe, call)
    assert seen == [timeline(cache.stats)] == ["110010010010"]


def test_the_environment_gives_the_settings_and_can_switch_any_config_off(monkeypatch, caplog):
    pipe, call = flux()
    monkeypatch.setenv("DBCACHE_THRESHOLD", "1")
    cache = enable_cache(pipe)
    generate(pipe, call)
    assert timeline(cache.stats) == "111100010001"
    monkeypatch.setenv("DBCACHE_ENABLED", "false")
    cache = enable_cache(pipe, ALWAYS)
    with blocks_run(pipe) as ran, cache.override(enabled=True):
        generate(pipe, call)
    assert len(ran) == 12 * 4
    assert "DBCACHE_ENABLED" in warnings(caplog)[0]


def test_stats_print_a_timeline_and_convert_to_json(caplog):
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, ALWAYS)
    generate(pipe, call)
    assert str(cache.stats).splitlines()[:4] == [
        "transformer cond      FW..L.",
        "transformer uncond    FW..L.",
        "transformer_2 cond          FW..L.",
        "transformer_2 uncond        FW..L.",
    ]
    stats = json.loads(json.dumps(cache.stats.to_dict()))
    assert (stats["blocks_run"], stats["blocks_total"]) == (12 * 4 + 12 * 1, 24 * 4)
    assert stats["decisions"][4] == {
        "step": 2,
        "expert": "transformer",
        "branch": "cond",
        "skipped": True,
        "reason": "below threshold",
        "difference": cache.stats.decisions[4].difference,
    }
    assert not warnings(caplog)
