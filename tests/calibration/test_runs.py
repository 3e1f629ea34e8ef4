"""Calibration from end to end, on small trained models."""

import functools
import re
import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from dbcache import Calibration, Profile, calibrate, disable_cache, enable_cache
from dbcache.adapters.replay import copy_arguments
from dbcache.bench.metrics import psnr
from dbcache.calibration.store import Store
from dbcache.cli import app
from dbcache.integrations.service import Service
from subjects.traffic import TiledWan, mixed_requests
from tests.calibration.support import STEPS, call, generations, left_on_disk, new_pipeline, scores
from tests.support import warnings


def test_requests_of_one_schedule_get_shifts_within_the_budget(pipe, capsys):
    before = left_on_disk()
    profile, cost = generations(pipe, lambda: calibrate(pipe, [call(seed, 2) for seed in range(8)]))
    assert 2 < cost / 8 <= 4 and "at most the work of 32 uncached" in capsys.readouterr().err
    (tuning,) = profile.tunings
    tuned = scores(pipe, STEPS, speedup=2, profile=profile)
    assert tuned.mean() > scores(pipe, STEPS, speedup=2).mean() + 4
    assert tuned.mean() > scores(pipe, STEPS, plan=tuning.plan).mean() + 0.5
    assert tuning.samples == 8 and "circle" not in profile.model_dump_json()
    assert left_on_disk() == before


@pytest.mark.slow
def test_where_the_default_plan_is_wrong_16_mixed_requests_gain_3_db_on_fresh_ones():
    pipe = TiledWan()
    profile = calibrate(pipe, mixed_requests(16, 100), progress=False)
    fresh = mixed_requests(8, 500)
    references = [pipe(**copy_arguments(each))[0] for each in fresh]

    def mean_psnr(**settings):
        enable_cache(pipe, **settings)
        return np.mean(list(map(psnr, references, (pipe(**copy_arguments(each))[0] for each in fresh))))

    assert mean_psnr(speedup=2.5, profile=profile) > mean_psnr(speedup=2.5) + 3


@pytest.mark.parametrize("options", [{"speedups": [1.5, 2, 3, 4, 5, 6]}, {"min_psnr": 30}])
def test_no_request_costs_more_than_four_generations_whatever_is_asked(pipe, options):
    _, cost = generations(pipe, lambda: calibrate(pipe, [call(seed, 1, 12) for seed in range(4)], **options), 12)
    assert 2 * 4 < cost <= 4 * 4


def test_the_announced_time_follows_the_models_speed(pipe, capsys, monkeypatch):
    """On a clock that moves by a minute in each call of the model, and by a fifth of that in decoding."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    decode = pipe.vae.decode

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(pipe.vae, "decode", lambda *args, **kwargs: spend(12) or decode(*args, **kwargs))
    with pipe.transformer.register_forward_pre_hook(lambda *_: spend(60)):
        calibrate(pipe, [call(seed, 1, 10 + 3 * seed) for seed in range(4)], min_psnr=35)
    hours, minutes = re.search(r"will take about (\d+):(\d+)", capsys.readouterr().err).groups()
    assert 0.5 < (3600 * int(hours) + 60 * int(minutes)) / now[0] < 2


@pytest.mark.parametrize("floor", [{}, {"min_psnr": 25}])
def test_killed_anywhere_it_resumes_to_the_same_profile(pipe, floor):
    before = left_on_disk()
    work = functools.partial(calibrate, pipe, [call(seed) for seed in range(6)], progress=False, **floor)
    expected, whole = generations(pipe, work)
    passes = []

    def kill(*_):
        passes.append(1)
        if len(passes) == int(whole * STEPS) - 2:
            raise KeyboardInterrupt

    with pipe.transformer.register_forward_pre_hook(kill), pytest.raises(KeyboardInterrupt):
        work()
    damaged = next(path for folder in left_on_disk() - before for path in folder.glob("*.npz"))
    damaged.write_bytes(damaged.read_bytes()[:99])
    profile, rest = generations(pipe, work)
    assert profile == expected and rest <= 6 * 2 / STEPS + 3.75 + 2 < whole  # the probes, the killed and the damaged
    assert left_on_disk() == before


def test_what_a_killed_run_left_serves_no_other_weights_and_no_late_callback(monkeypatch):
    pipe = new_pipeline()
    monkeypatch.setattr(Store, "discard", lambda self, request: None)

    def cost(**more):
        return generations(pipe, lambda: calibrate(pipe, [call(seed) | more for seed in (60, 61)]))[1]

    def late(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] * (1.01 if step == 5 else 1)}

    assert cost() > 4 and cost() == 2 * 2 / STEPS and cost(callback_on_step_end=late) > 4
    with torch.no_grad():
        pipe.transformer.proj_out.weight *= 1.01
    assert cost() > 4


def test_a_repeated_request_is_named_and_the_advice_is_true(pipe, caplog):
    profile = calibrate(pipe, [call(0), call(0), call(1, 1, 9)])
    (repeats,) = warnings(caplog)
    assert "calls[1]" in repeats and profile.requests == 2 and "give 8 or more" in profile.finding
    assert "give" not in profile.model_copy(update={"requests": 16}).finding


def test_requests_that_come_one_by_one_gain_too_and_are_reported_once(pipe):
    reports = []
    calibration = Calibration(enable_cache(pipe, enabled=False, on_request=reports.append), speedups=[4])
    for seed, steps in enumerate([20, 28, 24, 30]):
        add = functools.partial(calibration.add, functools.partial(pipe, **call(seed, 4, steps)))
        profile, cost = generations(pipe, add, steps)
        assert cost <= 4
    assert [stats.blocks_run == stats.blocks_total for stats in reports] == [True] * 4
    assert scores(pipe, 27, speedup=3, profile=profile).mean() > scores(pipe, 27, speedup=3).mean() + 2


def test_a_cancelled_request_leaves_nothing(pipe):
    calibration = Calibration(enable_cache(pipe), speedups=[2])
    runs = []

    def cancelled():
        runs.append(pipe(**call(0, 1, 12)))
        if len(runs) == 3:
            raise KeyboardInterrupt

    pytest.raises(KeyboardInterrupt, calibration.add, cancelled)
    profile = calibration.add(lambda: pipe(**call(77)))
    assert (profile.requests, len(profile.levels)) == (1, STEPS)


def test_a_shared_generator_and_a_cache_folder_that_cannot_be_written(pipe, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    shared = {"generator": torch.Generator().manual_seed(0)}
    profile = calibrate(pipe, [call(0) | shared for _ in range(3)], progress=False)
    (warning,) = warnings(caplog)
    assert "could not resume" in warning and profile.requests == 3


def test_a_request_with_no_seed_gets_its_own_noise_and_one_that_torch_does_not_draw_is_refused(pipe):
    results = []
    request = call(0) | {"generator": None}
    torch.manual_seed(3)
    expected = pipe(**request)[0]
    state = torch.get_rng_state()
    torch.manual_seed(3)
    calibration = Calibration(enable_cache(pipe))
    calibration.add(lambda: results.append(pipe(**request)[0]))
    assert np.array_equal(results[-1], expected) and torch.equal(torch.get_rng_state(), state)
    normal = np.random.default_rng(0).normal
    with pytest.raises(ValueError, match="other noise"):
        calibration.add(lambda: pipe(**request, latents=torch.tensor(normal(size=(1, 64, 48)), dtype=torch.float32)))


def test_a_server_keeps_the_profile_that_it_replaces_and_refuses_another_file(pipe, profile_path, monkeypatch):
    monkeypatch.setenv("DBCACHE_CALIBRATE", str(profile_path))
    old = profile_path.read_bytes()
    service = Service(print)
    for seed in range(8):
        assert profile_path.read_bytes() == old
        service.run(enable_cache(pipe, speedup=2), lambda seed=seed: pipe(**call(seed, 1, 6)))
        disable_cache(pipe)  # as a stack does for a stage that it leaves uncached
    assert [path.read_bytes() for path in profile_path.parent.glob("*.?.json")] == [old]
    assert Profile.load(profile_path).requests == 8
    profile_path.write_text("my notes")
    pytest.raises(ValueError, Service, print).match("other than a profile")


@pytest.mark.parametrize("fault", ["one step", "a trial", "the file"])
def test_a_calibration_that_fails_never_fails_the_request(pipe, tmp_path, monkeypatch, fault):
    (tmp_path / "profiles").mkdir()
    monkeypatch.setenv("DBCACHE_CALIBRATE", str(tmp_path / "profiles" / "profile.json"))
    lines = []
    service = Service(lines.append)
    steps = 1 if fault == "one step" else STEPS
    expected = pipe(**call(70, 1, steps))[0]
    cache = enable_cache(pipe, speedup=2)
    request = call(70, 1, steps)
    if fault == "the file":
        (tmp_path / "profiles").rmdir()

    def generate():
        result = pipe(**request)[0]
        if fault == "a trial" and cache.config.profile:
            raise torch.OutOfMemoryError("out of memory")
        return result

    assert np.array_equal(service.run(cache, generate), expected)
    assert "its calibration failed" in lines[-1]


def command(tmp_path, *options):
    table = "prompt,steps,frames\na red circle on sand,6,1\na blue ring on grass,7,1\n"
    (tmp_path / "prompts.csv").write_text(table, "utf-16")
    small = ["--arg", "guidance_scale=1", "--prompts", str(tmp_path / "prompts.csv")]
    return CliRunner().invoke(app, ["calibrate", *small, *map(str, options)])


def test_the_command_loses_no_file_however_it_ends(tmp_path, profile_path):
    old = profile_path.read_bytes()
    missed = command(tmp_path, "--out", profile_path, "--min-psnr", 99)
    assert missed.exit_code == 1 and "no speedup held" in missed.output and profile_path.read_bytes() == old
    refused = command(tmp_path, "--out", tmp_path / "prompts.csv")
    assert "other than a profile" in str(refused.exception)
    assert "--speedups is" in str(command(tmp_path, "--speedups", "3,1").exception)
    held = command(tmp_path, "--out", profile_path, "--min-psnr", 5)
    assert held.exit_code == 0 and "3 computed steps are the fewest" in held.output and "22 samples" in held.output
    assert "steps from 6 to 8" in held.output and Profile.load(profile_path).requests == 2  # no row counts twice
    assert Profile.load(profile_path).floor.computed_steps == 3 and (tmp_path / "Wan22.1.json").read_bytes() == old
    assert len(list(tmp_path.iterdir())) == 3
