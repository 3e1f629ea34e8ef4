"""The audit: a share of the requests runs twice, and the caller cannot tell."""

import json
import logging
import threading

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist

from dbcache import DBCacheConfig, calibrate, disable_cache, enable_cache
from dbcache.adapters.replay import Replay
from dbcache.bench.metrics import psnr
from dbcache.engine import audit
from subjects import builders
from tests.adapters.ranks.runs import even
from tests.adapters.ranks.world import on_ranks
from tests.calibration.support import call, generations, new_pipeline
from tests.support import ALWAYS, Toy, warnings


@pytest.mark.parametrize("output_type", ["np", "pt", "pil"])
def test_the_caller_gets_the_uncached_result_and_the_stats_the_cached_ones_psnr(pipe, output_type, caplog):
    caplog.set_level(logging.INFO, "dbcache")
    reference = pipe(**call(0, 2, 16))[0]
    expected = pipe(**call(0, 2, 16) | {"output_type": output_type})[0]
    reports = []
    cache = enable_cache(pipe, speedup=4, on_request=reports.append)
    true_psnr = list(map(psnr, reference, pipe(**call(0, 2, 16))[0]))
    with cache.override(audit=1):
        result, cost = generations(pipe, lambda: pipe(**call(0, 2, 16) | {"output_type": output_type})[0], 16)
    assert np.array_equal(np.asarray(result), np.asarray(expected)) and cost == 1.25
    assert [stats.audited_psnr for stats in reports] == [None, pytest.approx(true_psnr, abs=0.2)]
    assert cache.stats is reports[1] and reports[1].plan == reports[0].plan
    assert f"audited PSNR {reports[1].audited_psnr[0]:.1f}, " in caplog.text
    assert json.loads(json.dumps(cache.stats.to_dict()))["audited_psnr"] == reports[1].audited_psnr


def test_a_request_in_which_nothing_was_skipped_has_no_psnr(pipe):
    cache = enable_cache(pipe, computed_steps=8, audit=1)
    pipe(**call(0, 1, 8))
    assert cache.stats.completed and cache.stats.audited_psnr is None and not cache.stats.notes


def noisy_loop(cache, model, generator=None):
    """It draws its first latent, and noise at each step."""
    scheduler = diffusers.DDPMScheduler(clip_sample=False)
    scheduler.set_timesteps(6)
    x = torch.randn(2, 5, 8, generator=generator)
    with torch.no_grad(), cache.request(scheduler=scheduler):
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t), t, x, generator=generator).prev_sample
    return x


def test_the_share_that_is_asked_for_is_audited_whatever_is_seeded(monkeypatch):
    monkeypatch.setenv("DBCACHE_AUDIT", "0.25")
    model = Toy()
    cache = enable_cache(model)
    runs = []
    for _ in range(2000):
        torch.manual_seed(0)
        cache.audited(lambda: runs.append(1))
    assert 380 < len(runs) - 2000 < 620  # six standard deviations
    assert DBCacheConfig().audit == 0 and DBCacheConfig(audit=0.02).speedup == 2
    pytest.raises(ValueError, DBCacheConfig, audit=2).match("audit is 2, but must be a share")


@pytest.mark.parametrize("source", ["a generator", "the global one"])
def test_a_generator_moves_on_exactly_as_without_the_audit(pipe, source):
    def two_requests():
        generator = torch.manual_seed(5) if source == "the global one" else torch.Generator().manual_seed(5)
        given = {"generator": None if source == "the global one" else generator}
        return [pipe(**call(0) | given)[0] for _ in range(2)], generator.get_state()

    expected, state = two_requests()
    cache = enable_cache(pipe, computed_steps=6, audit=1)
    results, audited_state = two_requests()
    assert np.array_equal(results, expected) and torch.equal(state, audited_state)
    assert 35 < cache.stats.audited_psnr[0] < 100  # other noise would give 15


def test_another_thread_that_draws_meanwhile_never_sees_a_number_twice(pipe):
    numbers = []

    def draw_in_another_thread(*_):
        thread = threading.Thread(target=lambda: numbers.append(torch.rand((), dtype=torch.float64).item()))
        thread.start()
        thread.join()

    cache = enable_cache(pipe, computed_steps=6, audit=1)
    hooks = [part.register_forward_pre_hook(draw_in_another_thread) for part in (pipe.text_encoder, pipe.transformer)]
    try:
        pipe(**call(0) | {"generator": None})
        calibrate(pipe, [call(0) | {"generator": None}], progress=False)
    finally:
        for hook in hooks:
            hook.remove()
    assert len(set(numbers)) == len(numbers) > 16 and cache.stats.audited_psnr[0] > 35


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn_like(torch.empty(3), dtype=torch.float64),
        lambda: torch.randint_like(torch.empty(9), 3, 99),
        lambda: torch.empty(3).uniform_(),
        lambda: torch.randperm(9),
        lambda: torch.distributions.Normal(torch.zeros(3), 1).sample(),
    ],
)
def test_each_kind_of_draw_is_replayed_and_a_seed_stands_for_the_global_generator(draw):
    torch.manual_seed(7)
    expected = [draw(), draw()]
    state = torch.get_rng_state()
    replay = Replay(seed=7)
    for _ in range(2):
        assert all(map(torch.equal, replay.run(lambda: [draw(), draw()]), expected))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("config", [ALWAYS, DBCacheConfig(speedup=2)])
def test_an_own_loop_is_audited_through_the_handle_and_told_if_it_is_not(config):
    model = Toy()
    expected = noisy_loop(enable_cache(model, enabled=False), model, torch.Generator().manual_seed(1))
    cache = enable_cache(model, config, audit=1)
    generator = torch.Generator().manual_seed(1)
    assert torch.equal(cache.audited(lambda: noisy_loop(cache, model, generator)), expected)
    assert len(cache.stats.audited_psnr) == 2 and "audit_unavailable" not in cache.stats.note_codes
    noisy_loop(cache, model)
    assert cache.stats.audited_psnr is None and "audit_unavailable" in cache.stats.note_codes


def test_a_replay_that_fails_is_a_note_and_a_request_that_fails_is_reported_once(pipe):
    expected = pipe(**call(0))[0]
    reports = []
    enable_cache(pipe, computed_steps=4, audit=1, on_request=reports.append)
    steps = []

    def fail_at(count):
        def callback(pipe, step, timestep, tensors):
            steps.append(step)
            if len(steps) == count:
                raise torch.OutOfMemoryError("no room")
            return {}

        steps.clear()
        return pipe(**call(0), callback_on_step_end=callback)[0]

    assert np.array_equal(fail_at(10), expected)
    pytest.raises(torch.OutOfMemoryError, fail_at, 3)
    assert [(each.completed, each.note_codes) for each in reports] == [(True, ["audit_failed"]), (False, [])]
    assert "no room" in reports[0].notes[0] and reports[0].audited_psnr is None


def test_an_interrupted_request_does_not_run_again(pipe):
    def interrupt(pipe, step, timestep, tensors):
        pipe._interrupt = True
        return {}

    cache = enable_cache(pipe, computed_steps=4, audit=1)
    assert generations(pipe, lambda: pipe(**call(0), callback_on_step_end=interrupt), 1)[1] == 1
    assert cache.stats.audited_psnr is None and not cache.stats.completed


def test_audits_warn_once_a_floor_no_longer_holds_and_not_of_a_single_miss(pipe, caplog, monkeypatch):
    monkeypatch.setattr(audit, "_misses", {})
    profile = calibrate(pipe, [call(0, 22, 6)], min_psnr=12, progress=False)
    cache = enable_cache(pipe, profile=profile, audit=1)
    pipe(**call(1, 3, 6))
    assert min(cache.stats.audited_psnr) > 12 and not cache.stats.notes

    too_high = profile.model_copy(update={"floor": profile.floor.model_copy(update={"promised_psnr": 70})})
    enable_cache(pipe, profile=too_high, audit=1)
    pipe(**call(2, 1, 6))
    assert cache.stats.note_codes == ["floor_missed"] and not warnings(caplog)
    disable_cache(pipe)  # a server may enable it anew for each request
    cache = enable_cache(pipe, profile=too_high, audit=1)
    pipe(**call(3, 2, 6))
    assert "floor_broken" in cache.stats.note_codes and "3 of the last 3 audited samples" in warnings(caplog)[0]
    pipe(**call(3, 1, 6) | {"output_type": "latent"})
    assert cache.stats.note_codes == ["audit_of_latents"]


def test_an_audit_compiles_nothing_anew():
    pipe, request = builders.flux(layers=2)
    graphs = []
    pipe.transformer.compile_repeated_blocks(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    cache = enable_cache(pipe, speedup=2)
    try:
        pipe(**request)
        before = len(graphs)
        with cache.override(audit=1):
            pipe(**request)
    finally:
        torch.compiler.reset()
    assert len(graphs) == before > 0 and cache.stats.audited_psnr


def test_a_decoder_that_is_compiled_whole_is_audited_too():
    pipe = new_pipeline()
    pipe.vae.decode = torch.compile(pipe.vae.decode, backend="eager", fullgraph=True)
    try:
        expected = pipe(**call(0))[0]
        cache = enable_cache(pipe, computed_steps=4, audit=1)
        assert np.array_equal(pipe(**call(0))[0], expected) and cache.stats.audited_psnr
    finally:
        torch.compiler.reset()


def test_a_cache_within_anothers_request_keeps_its_own_audit_and_reports(pipe):
    model = Toy()
    outer = enable_cache(model, speedup=2)
    reports = []
    enable_cache(pipe, computed_steps=4, audit=1, on_request=reports.append)
    outer.audited(lambda: pipe(**call(0)))
    assert [len(stats.audited_psnr) for stats in reports] == [1]


def _audited_requests():
    pipe, request = builders.flux(layers=2)
    if dist.is_initialized():
        even(pipe)
    cache = enable_cache(pipe, speedup=2, audit=0.5 if dist.is_initialized() else 1)
    found = []
    while not any(found) or (dist.is_initialized() and all(found)):
        pipe(**request)
        found.append(cache.stats.audited_psnr)
    return found


def test_ranks_audit_the_same_requests_and_find_what_one_process_does():
    first, second = on_ranks(2, _audited_requests)
    assert first == second
    assert next(filter(None, first)) == pytest.approx(_audited_requests()[0], abs=0.1)
