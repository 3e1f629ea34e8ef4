"""What a service learns of each request, from `cache.stats` and `on_request`."""

import asyncio
import contextlib
import json
import re
import threading
import time
from pathlib import Path

import pytest
import torch

import dbcache
from dbcache import DBCacheConfig, disable_cache, enable_cache
from subjects.builders import STEPS, flux, generate
from subjects.weights import noise
from tests.support import ALWAYS, Toy, blocks_run, cached, each_rule, sample


class Crash(Exception):
    pass


def crash(*_, **__):
    raise Crash


def watched(config=ALWAYS):
    """`reports` holds what the callback saw at the time, so a later change to the stats cannot mend it."""
    (pipe, call), reports = flux(), []
    cache = enable_cache(pipe, config, on_request=lambda stats: reports.append(stats.to_dict()))
    return pipe, call, cache, reports


def at_step(step, action):
    def callback(pipe, index, timestep, tensors):
        if index == step:
            action(pipe)
        return tensors

    return {"callback_on_step_end": callback}


@each_rule
def test_a_request_is_reported_once_with_its_final_stats(config):
    pipe, call, cache, reports = watched(config)
    with blocks_run(pipe) as ran:
        generate(pipe, call)
    (report,) = reports
    assert report == cache.stats.to_dict() == json.loads(json.dumps(report))
    assert report["completed"] is True
    assert report["blocks_run"] == len(ran) < report["blocks_total"]
    assert DBCacheConfig.model_validate(report["config"]) == config


# How a request fails, and how many steps it has begun by then.
FAILURES = {
    "before the first step": (lambda pipe, patch: patch.setattr(pipe, "encode_prompt", crash), 0),
    "in the first call": (lambda pipe, patch: patch.setattr(pipe.transformer.x_embedder, "forward", crash), 0),
    "mid-loop": (lambda *_: at_step(4, crash), 5),
    "after the last step": (lambda *_: at_step(STEPS - 1, crash), STEPS),
    "in the decoder": (lambda pipe, patch: patch.setattr(pipe.vae, "decode", crash) or {"output_type": "np"}, STEPS),
    "interrupted": (lambda *_: at_step(4, lambda pipe: setattr(pipe, "_interrupt", True)), 5),
}


@each_rule
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_request_is_reported_as_such_and_replaces_the_last_ones_stats(config, failure, monkeypatch):
    pipe, call, cache, reports = watched(config)
    generate(pipe, call)
    healthy, (arrange, begun) = cache.stats, FAILURES[failure]
    with monkeypatch.context() as patch:
        changes = arrange(pipe, patch) or {}
        with contextlib.nullcontext() if failure == "interrupted" else pytest.raises(Crash):
            generate(pipe, call | changes)
    assert [report["completed"] for report in reports] == [True, False]
    assert healthy.completed
    assert reports[1] == cache.stats.to_dict()
    assert reports[1]["config"] == healthy.config
    assert len(cache.stats.decisions) == begun
    assert re.search("NOT COMPLETED|failed", str(cache.stats))
    assert "NOT COMPLETED" in cache.stats.summary
    generate(pipe, call)
    assert cache.stats == healthy
    assert len(reports) == 3


def test_a_refused_setting_is_a_failed_request_that_shows_the_setting():
    pipe, call, cache, reports = watched()
    generate(pipe, call)
    with cache.override(mask="101"), pytest.raises(ValueError, match="mask has 3"):
        generate(pipe, call)
    assert [(report["completed"], report["config"]["mask"]) for report in reports] == [(True, None), (False, "101")]
    assert not cache.stats.completed


def test_a_warm_up_of_one_step_is_no_request_but_one_with_the_cache_off_is():
    pipe, call, cache, reports = watched()
    generate(pipe, call | {"num_inference_steps": 1})
    assert reports == []
    with cache.override(enabled=False):
        generate(pipe, call)
    (report,) = reports
    assert report["completed"]
    assert report["config"]["enabled"] is False
    assert report["blocks_run"] == report["blocks_total"] > 0


def test_seconds_covers_the_loop_and_not_what_comes_before_or_after(monkeypatch):
    pipe, call, cache, _ = watched()
    now = [0.0]

    def pass_time(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    encode = pipe.encode_prompt
    monkeypatch.setattr(pipe, "encode_prompt", lambda **given: pass_time(100) or encode(**given))
    pipe.transformer.register_forward_pre_hook(lambda *_: pass_time(1))
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: pass_time(1000))
    generate(pipe, call | {"output_type": "np"})
    assert now == [1100 + STEPS]
    assert cache.stats.seconds == STEPS


@each_rule
@pytest.mark.parametrize("end", ["the next loop", "disabling", "enabling again"])
@torch.no_grad()
def test_an_abandoned_loop_is_reported_once_it_is_known_to_be_over(config, end):
    reports = []
    model, scheduler, cache = cached(config, on_request=lambda stats: reports.append(stats.completed))
    sample(model, scheduler)
    assert reports == [True]
    scheduler.set_timesteps(STEPS)
    x = noise(1, 5, 8)
    for t in scheduler.timesteps[:5]:
        x = scheduler.step(model(x, t), t, x).prev_sample
    assert not cache.stats.completed
    if end == "the next loop":
        scheduler.set_timesteps(STEPS)
    elif end == "disabling":
        disable_cache(model)
    else:
        enable_cache(model, config, scheduler=scheduler)
    assert reports == [True, False]


@torch.no_grad()
def marked_loop(model, cache, steps, stop=None):
    x = noise(1, 5, 8)
    for step in range(stop or steps):
        cache.step(step)
        x = x - model(x, torch.tensor(1000.0 * (1 - step / steps))) / steps
        yield x


@each_rule
def test_a_marked_request_is_completed_only_if_its_last_step_ran_and_its_block_ended_well(config):
    model, reports = Toy(), []
    cache = enable_cache(model, config, on_request=lambda stats: reports.append(stats.completed))
    for stop, then in [(STEPS, list), (5, list), (STEPS, crash)]:
        with contextlib.suppress(Crash), cache.request(steps=STEPS):
            then(list(marked_loop(model, cache, STEPS, stop)))
    assert reports == [True, False, False]


def test_a_callback_that_raises_is_logged_and_neither_fails_a_request_nor_hides_its_error(caplog):
    pipe, call, _, _ = watched()
    expected = generate(pipe, call)
    cache = enable_cache(pipe, ALWAYS, on_request=lambda stats: 1 / 0)
    assert torch.equal(generate(pipe, call), expected)
    assert cache.stats.completed
    with pytest.raises(Crash):
        generate(pipe, call | at_step(3, crash))
    assert [record.exc_info[0] for record in caplog.records if "on_request" in record.message] == [
        ZeroDivisionError
    ] * 2


def test_the_callback_runs_in_the_requests_thread_where_cache_stats_is_what_it_is_given():
    seen = []
    model, scheduler, cache = cached(
        on_request=lambda stats: seen.append((threading.current_thread(), cache.stats is stats))
    )
    thread = threading.Thread(target=sample, args=(model, scheduler))
    thread.start()
    thread.join()
    assert seen == [(thread, True)]


@pytest.mark.parametrize("callback", ["print", asyncio.sleep], ids=["no function", "never awaited"])
def test_a_callback_that_could_not_run_is_refused(callback):
    model = Toy()
    with pytest.raises(TypeError, match="on_request is"):
        enable_cache(model, ALWAYS, on_request=callback)
    assert type(model) is Toy


def test_each_note_has_a_code_beside_it():
    model, scheduler, cache = cached(DBCacheConfig(threshold=1e-9))
    sample(model, scheduler)
    assert cache.stats.to_dict()["note_codes"] == ["nothing_skipped"]
    assert [note[:19] for note in cache.stats.notes] == ["nothing was skipped"]


def test_the_troubleshooting_page_lists_every_code():
    package = Path(dbcache.__file__).parent
    source = "".join(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    codes = set(re.findall(r'\bNote\(\s*"(\w+)"', source))
    page = (package.parent / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    assert "nothing_skipped" in codes
    assert {code for code in codes if f"`{code}`" not in page} == set()


def test_two_tasks_on_one_thread_each_have_their_own_settings_request_and_stats():
    model = Toy()
    cache = enable_cache(model, ALWAYS)

    async def serve(steps, **changes):
        with cache.override(**changes), cache.request(steps=steps):
            for x in marked_loop(model, cache, steps):  # noqa: B007  (the last is the result)
                await asyncio.sleep(0)
        await asyncio.sleep(0)
        return x, cache.stats

    async def together():
        return await asyncio.gather(serve(10, warmup=4), serve(11, speedup=2))

    alone = asyncio.run(serve(10, warmup=4)), asyncio.run(serve(11, speedup=2))
    for (output, stats), (expected, its_stats) in zip(asyncio.run(together()), alone, strict=True):
        assert torch.equal(output, expected)
        assert stats == its_stats
        assert stats.blocks_run < stats.blocks_total


def test_two_tasks_that_call_one_pipeline_each_read_their_own_stats():
    pipe, call, cache, _ = watched()

    async def serve(steps):
        generate(pipe, call | {"num_inference_steps": steps})
        await asyncio.sleep(0)
        return cache.stats.steps

    async def together():
        return await asyncio.gather(serve(5), serve(7))

    assert asyncio.run(together()) == [5, 7]
