"""Calibration from end to end, on the small trained FLUX."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from dbcache import Calibration, Profile, calibrate, disable_cache, enable_cache
from dbcache.bench.metrics import psnr
from dbcache.calibration.trials import Call
from dbcache.cli import app
from dbcache.integrations.service import Service
from subjects import flux_model
from tests.support import blocks_run, warnings

STEPS = 8


@functools.cache
def load():
    pipe = flux_model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture
def pipe():
    yield load()
    disable_cache(load())


def call(seed, samples=4, steps=STEPS):
    prompts = [flux_model.PROMPTS[(seed * samples + row) % len(flux_model.PROMPTS)] for row in range(samples)]
    return {"prompt": prompts, "num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}


def scores(pipe, steps, **settings):
    def generate():
        return pipe(**call(99, 16, steps), output_type="np")[0]

    disable_cache(pipe)
    reference = generate()
    enable_cache(pipe, **settings)
    return np.array(list(map(psnr, reference, generate())))


def generations(pipe, work, steps=STEPS):
    """What `work` returns, and its cost in uncached calls."""
    with blocks_run(pipe) as ran:
        result = work()
    return result, len(ran) / (
        steps * len([*pipe.transformer.transformer_blocks, *pipe.transformer.single_transformer_blocks])
    )


def left_on_disk():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("dbcache/calibration/*"))


@pytest.mark.parametrize(("count", "steps", "speedup"), [(4, 8, 2), (1, 28, 4)], ids=["4 calls", "one batch"])
def test_a_profile_gains_on_unseen_samples_within_its_budget(pipe, count, steps, speedup, capsys):
    before, calls = left_on_disk(), [call(seed, 16 // count, steps) for seed in range(count)]
    profile, cost = generations(pipe, lambda: calibrate(pipe, calls, speedups=[speedup]), steps)
    assert 3 < cost / count <= 5
    assert f"at most the work of {5 * count} uncached" in capsys.readouterr().err
    tuned, default = scores(pipe, steps, speedup=speedup, profile=profile), scores(pipe, steps, speedup=speedup)
    assert tuned.mean() > default.mean() + 2 and tuned.min() > default.min()
    assert profile.tunings[0].samples == 8 and "circle" not in profile.model_dump_json()
    assert left_on_disk() == before


def test_a_second_speedup_costs_two_generations_and_no_trial_runs_twice(pipe, monkeypatch):
    runs, run = [], Call._run
    monkeypatch.setattr(
        Call, "_run", lambda self, config, noise: runs.append((self, config)) or run(self, config, noise)
    )
    calls = [call(seed, 1, 16) for seed in range(2)]
    _, one = generations(pipe, lambda: calibrate(pipe, calls, speedups=[3]), 16)
    _, two = generations(pipe, lambda: calibrate(pipe, calls, speedups=[3, 4]), 16)
    assert 2 < two - one <= 4 and one <= 10
    assert all(runs.count(each) == 1 for each in runs)


@pytest.mark.parametrize("floor", [{}, {"min_psnr": 25}])
def test_killed_anywhere_it_resumes_to_the_same_profile(pipe, floor):
    calls, before = [call(seed, 2) for seed in range(4)], left_on_disk()
    work = functools.partial(calibrate, pipe, calls, speedups=[2], progress=False, **floor)
    expected, whole = generations(pipe, work)
    passes = []

    def kill(*_):
        passes.append(1)
        if len(passes) == int(0.8 * whole * STEPS):
            raise KeyboardInterrupt

    with pipe.transformer.register_forward_pre_hook(kill), pytest.raises(KeyboardInterrupt):
        work()
    damaged = next(path for folder in left_on_disk() if folder not in before for path in folder.glob("*.npz"))
    damaged.write_bytes(damaged.read_bytes()[:99])
    profile, rest = generations(pipe, work)
    assert profile == expected and rest <= 0.2 * whole + 2.5  # the first steps, the killed trial and the damaged one
    assert left_on_disk() == before


def test_what_a_killed_run_left_does_not_serve_other_weights(monkeypatch):
    pipe, calls = flux_model.load_pipeline(), [call(seed, 2) for seed in range(2)]
    monkeypatch.setattr(Call, "discard", lambda self: None)
    _, first = generations(pipe, lambda: calibrate(pipe, calls, speedups=[2]))
    assert generations(pipe, lambda: calibrate(pipe, calls, speedups=[2]))[1] == 2 / STEPS
    with torch.no_grad():
        pipe.transformer.proj_out.weight *= 1.01
    assert generations(pipe, lambda: calibrate(pipe, calls, speedups=[2]))[1] > first / 2


def test_calls_that_repeat_or_differ_in_their_steps_are_left_out_and_named(pipe, caplog):
    profile = calibrate(pipe, [call(0, 1), call(0, 1), call(1, 1, 9)], speedups=[2])
    assert "too few calls" in profile.finding
    repeats, differs = warnings(caplog)
    assert "calls[1]" in repeats and "repeats" in repeats and "8 steps, not 9" in differs


def test_a_floor_gives_the_fastest_speedup_that_holds_and_says_how_sure_that_is(pipe):
    calls = [call(seed, 2, 12) for seed in range(6)]
    profile = calibrate(pipe, calls, speedups=[4, 1.5, 2, 3], min_psnr=40, progress=False)

    def worst(**settings):
        enable_cache(pipe, **settings)
        return [pipe(**call(seed, 2, 12), output_type="np")[0] for seed in (3, 4, 5)]

    uncached, missed = np.concatenate(worst(enabled=False)), profile.tunings[-1].speedup
    assert min(map(psnr, uncached, np.concatenate(worst(profile=profile)))) >= 40
    assert min(map(psnr, uncached, np.concatenate(worst(profile=profile, speedup=missed)))) < 40
    assert profile.floor.speedup == profile.tunings[-2].speedup < missed
    assert "all 6 unseen samples" in profile.finding and "68%" in profile.finding
    assert "needs 15 more calls" in profile.finding  # 11 of 21 calls, with 2 samples each


def test_requests_that_come_one_by_one_gain_too_within_the_budget(pipe):
    calibration = Calibration(enable_cache(pipe, enabled=False), speedups=[4])
    for seed in range(8):
        add = functools.partial(calibration.add, lambda seed=seed: pipe(**call(seed, 2, 28)))
        profile, cost = generations(pipe, add, 28)
        assert cost <= 5
    assert profile.tunings[0].samples == 8
    assert scores(pipe, 28, speedup=4, profile=profile).mean() > scores(pipe, 28, speedup=4).mean() + 2


def test_a_cancelled_request_leaves_nothing_and_a_late_change_gets_no_old_trial(pipe):
    calibration, runs = Calibration(enable_cache(pipe), speedups=[2]), []

    def cancelled():
        runs.append(pipe(**call(0, 1, 12)))
        if len(runs) == 4:
            raise KeyboardInterrupt

    pytest.raises(KeyboardInterrupt, calibration.add, cancelled)
    profile, first = generations(pipe, lambda: calibration.add(lambda: pipe(**call(77, 1))))
    assert len(profile.levels) == STEPS

    def cost(**more):
        restarted = Calibration(enable_cache(pipe), speedups=[2])
        return generations(pipe, lambda: restarted.add(lambda: pipe(**call(77, 1), **more)))[1]

    def late(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] * (1.01 if step == 5 else 1)}

    assert cost() == 2 and cost(callback_on_step_end=late) >= first > 2


def test_a_shared_generator_few_steps_and_a_cache_folder_that_cannot_be_written(pipe, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    shared = {"generator": torch.Generator().manual_seed(0)}
    profile = calibrate(pipe, [call(seed, 1) | shared for seed in range(4)], progress=False)
    (warning,) = warnings(caplog)
    assert "could not resume" in warning and [(each.speedup, each.samples) for each in profile.tunings] == [(2, 2)]
    assert calibrate(pipe, [call(seed, 1) for seed in range(2)], min_psnr=5).floor.speedup == 2.5


def test_a_lower_floor_after_a_miss_runs_no_trial_again(pipe):
    work = functools.partial(calibrate, pipe, [call(seed, 1) for seed in (50, 51)], speedups=[2])
    pytest.raises(ValueError, work, min_psnr=99).match("no speedup held")
    assert generations(pipe, lambda: work(min_psnr=5))[1] == 2 / STEPS


def test_a_request_that_draws_new_noise_each_time_is_refused(pipe):
    with pytest.raises(ValueError, match="other noise"):
        Calibration(enable_cache(pipe)).add(lambda: pipe("a red circle on sand", num_inference_steps=STEPS))


def test_a_server_keeps_the_profile_that_it_replaces_and_refuses_another_file(pipe, profile_path, monkeypatch):
    monkeypatch.setenv("DBCACHE_CALIBRATE", str(profile_path))
    old, service, cache = profile_path.read_bytes(), Service(print), enable_cache(pipe, speedup=2)
    for seed in range(8):
        assert profile_path.read_bytes() == old
        service.run(cache, lambda seed=seed: pipe(**call(seed, 1, 6)))
    assert [path.read_bytes() for path in profile_path.parent.glob("*.?.json")] == [old]
    assert [tuning.speedup for tuning in Profile.load(profile_path).tunings] == [2]
    profile_path.write_text("my notes")
    pytest.raises(ValueError, Service, print).match("other than a profile")


def command(tmp_path, *options):
    (prompts := tmp_path / "prompts.txt").write_text("a red circle on sand\na blue ring on grass\n", "utf-16")
    small = ["--steps", "6", "--frames", "1", "--arg", "guidance_scale=1", "--seeds", "0", "--prompts", str(prompts)]
    return CliRunner().invoke(app, ["calibrate", *small, *map(str, options)])


def test_the_command_loses_no_file_however_it_ends(tmp_path, profile_path):
    old = profile_path.read_bytes()
    missed = command(tmp_path, "--out", profile_path, "--min-psnr", 99)
    assert missed.exit_code == 1 and "no speedup held" in missed.output and profile_path.read_bytes() == old
    refused = command(tmp_path, "--out", tmp_path / "prompts.txt")
    assert "other than a profile" in str(refused.exception)
    assert "--speedups is" in str(command(tmp_path, "--speedups", "3,1").exception)
    held = command(tmp_path, "--out", profile_path, "--min-psnr", 5)
    assert held.exit_code == 0 and "speedup=2 is the fastest" in held.output and "more calls" in held.output
    assert Profile.load(profile_path).floor.speedup == 2 and (tmp_path / "Wan22.1.json").read_bytes() == old
    assert len(list(tmp_path.iterdir())) == 3
