"""The runner, on tiny real pipelines. Their weights are random, so no test here judges quality."""

import inspect
import re
import sys

import accelerate
import numpy as np
import pytest
import torch
from diffusers import CacheMixin, FluxPipeline
from filelock import FileLock

from dbcache import DBCacheConfig, bench, enable_cache
from dbcache.bench import frontier, measure, peers, runner, store
from dbcache.bench.floor import Floor
from dbcache.bench.metrics import psnr
from dbcache.bench.pipelines import generate
from dbcache.bench.results import Results
from subjects import builders

HALF = {"mask": "111010101000", "mask_policy": "static", "warmup": 0, "max_consecutive": None}
ALWAYS = {"threshold": 1}

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def flux():
    return builders.flux()


@pytest.fixture
def no_fewer_steps(monkeypatch):
    monkeypatch.setattr(runner, "_factors", lambda rows: [])


@pytest.fixture
def generations(monkeypatch):
    """A list that grows by "count" or "clock" with each measured generation."""
    log = []
    for name in ("count", "clock"):
        real = getattr(measure, name)
        monkeypatch.setattr(measure, name, lambda *a, name=name, real=real: (log.append(name), real(*a))[1])
    return log


def state(pipe):
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    modules = [module for part in parts for module in part.modules()]
    hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules]
    owners = [(type(owner), set(vars(owner))) for owner in (pipe, pipe.scheduler, *modules)]
    children = [list(module._modules) for module in modules]
    return hooks, owners, children, dict(vars(type(pipe))), pipe._progress_bar_config


def test_a_small_saving_is_compared_with_as_few_steps(flux, tmp_path):
    pipe, call = flux
    results = bench.run(pipe, [call | {"num_inference_steps": 8}], [{"computed_steps": 6}], out=tmp_path, repeats=0)
    (fewer,) = results.of("fewer steps")
    assert fewer.quality.counted_speedup == pytest.approx(8 / 6)
    assert frontier.lead_over_peers(results, results.of("dbcache")[0]) is not None


def test_work_is_counted_and_summaries_follow_from_it(flux, tmp_path):
    pipe, call = flux
    results = bench.run(pipe, [call], [HALF, {"threshold": 0}], out=tmp_path, repeats=2)
    half, never = results.of("dbcache")
    # Six steps run the first block alone. Double and single blocks differ a little in size.
    assert half.quality.counted_speedup == pytest.approx(48 / 30, rel=0.03)
    assert half.quality.psnr < 100 and half.quality.cache_bytes > 0
    assert (never.status, never.quality.psnr, never.quality.counted_speedup) == ("skips nothing", 100, 1)
    assert eval(half.python) == DBCacheConfig.from_env(half.environment) == DBCacheConfig(**HALF)
    for timing, uncached in zip(half.timings, results.of("uncached")[0].timings, strict=True):
        assert (timing.uncached_loop, timing.steps) == (uncached.loop, 12)
        assert 0 < timing.loop == timing.stages["transformer"] < timing.total
    assert Results.load(tmp_path / "results.json") == results
    (fewer,) = results.of("fewer steps")  # at about the config's cost
    assert (fewer.name, fewer.quality.counted_speedup, fewer.timings[0].steps) == ("steps/1.5", 1.5, 8)


@pytest.mark.parametrize("argument", ["callback_on_step_end", "callback", None])
def test_steps_are_seen_whichever_callback_the_pipeline_takes(argument, monkeypatch):
    class WithoutCallbacks(FluxPipeline):
        def __call__(self, **call):
            return super().__call__(**call)

    pipe, call = builders.pixart() if argument == "callback" else builders.flux()
    seen = []
    if argument:
        call |= {argument: lambda *args: seen.append(args) or args[-1]}
    else:
        pipe.__class__ = WithoutCallbacks
    monkeypatch.setattr(measure, "generate", builders.generate)  # the tiny PixArt has no decoder
    _, work = measure.count(pipe, call)
    assert (work.steps, len(set(work.per_step)), len(seen)) == ({"transformer": 12}, 1, 12 if argument else 0)


def test_the_stopwatch_waits_for_the_device_that_it_is_given(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    measure.Stopwatch(torch.device("cuda:1"), "set-up").step()
    assert waited == [torch.device("cuda:1")] * 2


@pytest.mark.parametrize("build", [pytest.param(builders.wan_t2v, marks=pytest.mark.slow), builders.flux])
def test_every_peer_skips_work_and_leaves_no_trace(build, tmp_path, monkeypatch):
    pytest.importorskip("cache_dit")
    names = ("steps/3", "warmup=2 every=4 taylor=1", "threshold=0.4", "threshold=10 max_consecutive=2")
    names += ("warmup=1 span=lite interval=3", "warmup=1 span=blocks interval=3")
    names += ("retention=0.05 threshold=10 max_skip=2", "interval=2")
    settings = [setting for setting in peers.sweep() if setting.name in names]
    monkeypatch.setattr("dbcache.bench.runner.sweep", lambda quick: settings)
    pipe, call = build()
    generate(pipe, call)
    picture, before = generate(pipe, call), state(pipe)
    results = bench.run(pipe, [call], [ALWAYS], out=tmp_path, peers=True, repeats=0)
    assert state(pipe) == before
    assert np.array_equal(generate(pipe, call), picture)
    assert len(results.peers) == 8
    assert {row.status for row in results.rows} == {"ok"}
    assert [row.method for row in results.rows if row.quality.detail in (None, 1)] == ["uncached"]
    assert results.find("fewer steps", "steps/3").quality.counted_speedup == 3
    expected = {"flux": ("#.#..#..#..#", "#..#..#..#.#"), "wan_t2v": ("#.#..##.#..#", "#..#..#..#.#")}
    timelines = (results.of(method)[-1].timeline[:12] for method in ("TaylorSeer", "SeaCache"))
    assert tuple(timelines) == expected[build.__name__]
    assert results.of("MagCache")[0].timeline.startswith("#..#..#..#..")


def test_every_cache_of_diffusers_is_a_peer():
    shipped = set(re.findall(r"isinstance\(config, (\w+)Config\)", inspect.getsource(CacheMixin.enable_cache)))
    swept = {setting.method for setting in peers.sweep()}
    assert {name for name in shipped if not swept & {name, name.removesuffix("Cache")}} == {"TextKVCache"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["model offload", "sequential offload", "group offload", "compiled"])
def test_offloading_and_compilation_change_no_score(mode, tmp_path):
    def scores(pipe, call, out):
        results = bench.run(pipe, [call], [HALF], out=tmp_path / out, peers="quick", repeats=1, timed_peers=0)
        assert results.of("dbcache")[0].speed
        qualities = [row.quality for row in results.rows if not row.status.startswith("missing")]
        return results.hardware, [x for each in qualities for x in (each.counted_speedup, each.psnr)]

    pipe, call = builders.flux()
    if mode == "compiled":
        pipe.transformer.compile_repeated_blocks(backend="eager")
    elif mode == "group offload":
        pipe.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    elif mode == "model offload":
        pipe.enable_model_cpu_offload(device="cpu")
    else:
        for part in (pipe.transformer, pipe.vae):  # diffusers would pass "cpu:0", on which accelerate fails
            accelerate.cpu_offload(part, torch.device("cpu"))
    hardware, found = scores(pipe, call, "changed")
    assert found == pytest.approx(scores(*builders.flux(), "plain")[1], abs=0.01)
    assert ("compiled" in hardware) == (mode == "compiled")


def test_a_missing_peer_is_reported(flux, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cache_dit", None)
    results = bench.run(flux[0], [flux[1]], [], out=tmp_path, peers="quick", repeats=0)
    assert results.of("cache-dit")[0].status.startswith("missing")
    assert results.of("TaylorSeer")[0].status == "ok"
    assert "missing" in capsys.readouterr().out


def test_running_out_of_memory_loses_one_config_and_is_tried_again(flux, tmp_path):
    pipe, call = flux

    def fail_when_cached(*_):
        if hasattr(type(pipe), "_unhooked_class") and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError("out of memory")

    failed = []
    pipe.transformer.proj_out.register_forward_hook(fail_when_cached)
    first, second = bench.run(pipe, [call], [HALF, ALWAYS], out=tmp_path, repeats=1).of("dbcache")
    assert (first.status, first.holds(Floor(psnr=None, ssim=None))) == (
        "failed: OutOfMemoryError: out of memory",
        False,
    )
    assert second.status == "ok" and second.speed
    assert "out of memory" in (tmp_path / "report.html").read_text()
    assert bench.run(pipe, [call], [HALF], out=tmp_path, repeats=0).of("dbcache")[0].status == "ok"


def test_an_interrupted_run_resumes_at_the_next_call(flux, tmp_path, generations, no_fewer_steps):
    pipe, call = flux
    calls = [call, call | {"latents": None, "generator": torch.Generator().manual_seed(7)}]

    def interrupt(*_):
        if len(generations) == 4:
            raise KeyboardInterrupt

    before = (generate(pipe, call), state(pipe))[1]
    with pipe.transformer.proj_out.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        bench.run(pipe, calls, [HALF], out=tmp_path / "a", repeats=0)
    assert Results.load(tmp_path / "a/results.json").of("dbcache")[0].status == "not finished"
    generate(pipe, call)
    assert state(pipe) == before
    resumed = bench.run(pipe, calls, [HALF], out=tmp_path / "a", repeats=0)
    assert len(generations) == 5
    assert resumed.rows == bench.run(pipe, calls, [HALF], out=tmp_path / "b", repeats=0).rows


def test_only_what_is_new_or_asked_for_runs_again(tmp_path, generations, monkeypatch, no_fewer_steps):
    flux = builders.flux(layers=2)

    def work(configs, **options):
        generations.clear()
        bench.run(flux[0], [flux[1]], configs, out=tmp_path, repeats=1, **options)
        return generations.count("count"), generations.count("clock")

    assert work([HALF]) == (2, 2)
    assert work([HALF]) == (0, 0)
    assert work([HALF, ALWAYS]) == (1, 2)
    assert work([HALF, ALWAYS], redo=["timings"]) == (0, 3)
    assert work([HALF], redo=["dbcache"]) == (1, 2)
    monkeypatch.setattr(store, "code_digest", lambda: "edited")
    assert work([HALF]) == (1, 2)
    monkeypatch.setattr(store, "_describe_hardware", lambda _: {"cpu": "another"})
    assert work([HALF]) == (0, 2)
    next((tmp_path / "frames").glob("*.npy")).unlink()
    assert work([HALF]) == (1, 0)


@pytest.mark.parametrize("change", ["weights", "settings", "arguments", "was made with torch", "not a results"])
def test_other_results_are_set_aside(flux, tmp_path, change, capsys, monkeypatch, no_fewer_steps):
    pipe, call = flux
    bench.run(pipe, [call], [HALF], out=tmp_path, repeats=0)
    if change == "weights":
        pipe.transformer.proj_out.bias.data += 1
    elif change == "settings":
        pipe.scheduler.register_to_config(max_shift=2.0)
    elif change == "arguments":
        call = call | {"latents": call["latents"] + 1}
    elif change == "not a results":
        (tmp_path / "results.json").write_text('{"version": 3}')
    else:
        monkeypatch.setattr(store, "_versions", lambda: {"torch": "0"})
    old = (tmp_path / "results.json").read_bytes()
    assert not bench.run(pipe, [call], [], out=tmp_path, repeats=0).of("dbcache")
    assert change in capsys.readouterr().out
    assert (tmp_path / "results.1.json").read_bytes() == old


def test_bad_input_is_refused_before_any_generation(flux, tmp_path, generations, monkeypatch):
    pipe, call = flux

    def refused(message, calls=(call,), configs=(HALF,), **options):
        with pytest.raises(ValueError, match=message):
            bench.run(pipe, calls, configs, out=tmp_path, **options)

    refused("list of keyword arguments", calls=call)
    refused("num_frames", calls=[call, call | {"num_frames": 5}])
    refused("4 blocks", configs=[HALF, {"fn": 4}])
    refused("redo", redo=["everything"])
    with monkeypatch.context() as patch:
        patch.setenv("DBCACHE_ENABLED", "false")
        refused("DBCACHE_ENABLED")
    with FileLock(tmp_path / "frames" / ".lock"):
        refused("another run")
    enable_cache(pipe, DBCacheConfig())
    refused("must be uncached")
    assert not generations


@pytest.mark.slow
def test_the_perceptual_distance_grows_with_the_damage():
    from skimage.data import astronaut

    from dbcache.bench.perceptual import Perceptual

    distance, picture = Perceptual(), astronaut()[None, ::2, ::2] / 255
    noise = np.random.default_rng(0).normal(size=picture.shape)
    same, near, far = (distance(picture, (picture + size * noise).clip(0, 1)) for size in (0, 0.01, 0.3))
    assert same == pytest.approx(0, abs=1e-5)
    assert same < near < far / 3


@pytest.mark.slow
def test_a_shift_costs_more_psnr_than_noise_does_and_less_perceptual_distance():
    from skimage.data import astronaut

    from dbcache.bench.perceptual import Perceptual

    photograph = astronaut()[None] / 255
    picture, shifted = photograph[:, :, 2:], photograph[:, :, :-2]
    noisy = (picture + 0.05 * np.random.default_rng(0).normal(size=picture.shape)).clip(0, 1)
    distance = Perceptual()
    assert psnr(picture, shifted) < psnr(picture, noisy)
    assert distance(picture, shifted) < distance(picture, noisy)
