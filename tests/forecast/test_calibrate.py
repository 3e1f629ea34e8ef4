"""Calibration, and the profile as a file that users keep."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from dbcache import DBCacheConfig, Profile, calibrate, enable_cache
from dbcache.calibration import fit
from dbcache.cli import app
from subjects.builders import flux, generate, wan_t2v
from subjects.weights import noise
from tests.support import ALWAYS, Toy, blocks_run, timeline, warnings

STORED = Path(__file__).parent / "profile-v2.json"


def calls_of(call, count):
    shape = call["latents"].shape
    return [call | {"latents": noise(*shape, seed=10 + i), "num_inference_steps": 16} for i in range(count)]


@pytest.fixture(scope="module")
def wan():
    pipe, call = wan_t2v()
    with blocks_run(pipe) as ran:
        profile = calibrate(pipe, calls_of(call, 4), progress=False)
    return profile, len(ran) / (16 * 2 * 4)


def test_four_calls_cost_at_most_twelve_generations(wan):
    assert 4 < wan[1] <= 12


def test_a_profile_serves_any_speedup_and_a_nearby_step_count(wan, caplog):
    pipe, call = wan_t2v()
    for steps, speedup in [(16, 3), (16, 2.2), (20, 3)]:
        cache = enable_cache(pipe, {"speedup": speedup, "profile": wan[0]})
        generate(pipe, call | {"num_inference_steps": steps})
        assert timeline(cache.stats).count("1") == int(steps / speedup)
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"guidance_scale": 9.0}, "guidance_scale .*, not 9"),
        ({"latents": noise(1, 16, 2, 8, 8)}, "512 values, not 2,048"),
    ],
)
def test_other_guidance_or_another_size_is_a_warning(wan, change, said, caplog):
    pipe, call = wan_t2v()
    enable_cache(pipe, DBCacheConfig(speedup=3, profile=wan[0]))
    generate(pipe, call | change)
    (warning,) = warnings(caplog)
    assert re.search(said, warning)


def errors(*gains):
    """Calls whose third onset is better by these dB, and whose estimates are half the truth."""
    true = [np.array([1, 2, 10 ** (-gain / 20)])[:, None, None] * np.array([[0.1], [0.3]]) for gain in gains]
    return [np.array([each, each / 2]) for each in true]


@pytest.mark.parametrize(
    ("gains", "later"), [((3, 4, 3, 4), 3), ((3, -1, 3, 0), 1), ((9, 1, -5, 1), 1), ((0.3,) * 4, 1), ((9,), 1)]
)
def test_another_plan_is_kept_only_if_it_clearly_wins_on_calls_that_did_not_choose_it(gains, later):
    fitted = fit(errors(*gains))
    assert (fitted["later"], fitted["gain"]) == (later, 4 if later == 3 else 0)
    assert (fitted["error_scale"], fitted["error_power"]) == pytest.approx((2, 1))


def test_a_huge_bad_profile_is_refused_at_its_first_fault(tmp_path):
    data = json.loads(STORED.read_text())
    for change, why in ({"levels": ["x"] * 300_000}, "levels"), (dict.fromkeys(map(str, range(300_000))), "keys"):
        (path := tmp_path / "bad.json").write_text(json.dumps(data | change))
        pytest.raises(ValueError, Profile.load, path).match(f"not a profile.*{why}")
    assert pytest.raises(ValueError, Profile.model_validate, data | {"levels": ["x"] * 999}).value.error_count() == 1


@pytest.mark.parametrize("steps", [2, 4, 5])
def test_a_schedule_with_little_or_nothing_to_skip_can_be_calibrated(steps):
    pipe, call = flux()
    call |= {"num_inference_steps": steps}
    cache = enable_cache(pipe, DBCacheConfig(speedup=2, profile=calibrate(pipe, [call], progress=False)))
    assert generate(pipe, call).isfinite().all()
    assert timeline(cache.stats).count("1") == steps // 2


def test_a_distant_schedule_is_a_warning(wan, caplog):
    pipe, call = wan_t2v()
    enable_cache(pipe, DBCacheConfig(speedup=3, profile=wan[0]))
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=1.5)
    assert generate(pipe, call).isfinite().all()
    (warning,) = warnings(caplog)
    assert "far from this one" in warning


def test_another_model_is_an_error_but_another_dtype_is_not(wan):
    config, (swapped, _) = DBCacheConfig(speedup=3, profile=wan[0]), wan_t2v()
    swapped.transformer, swapped.transformer_2 = swapped.transformer_2, swapped.transformer
    for pipe, why in [(flux()[0], "is a Flux"), (wan_t2v(layers=5)[0], "5 blocks"), (swapped, "other weights")]:
        with pytest.raises(ValueError, match=why):
            enable_cache(pipe, config)
    assert enable_cache(wan_t2v()[0].to(torch.bfloat16), config).config == config


def test_a_profile_is_small_json_and_comes_back_whole(wan, tmp_path, monkeypatch):
    wan[0].save(path := tmp_path / "wan.json")
    assert json.loads(path.read_text())["version"] == 3
    assert path.stat().st_size < 20_000
    monkeypatch.setenv("DBCACHE_SPEEDUP", "3")
    monkeypatch.setenv("DBCACHE_PROFILE", str(path))
    assert DBCacheConfig.from_env().profile == Profile.load(path) == wan[0]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_profile_of_each_version_still_opens_and_works(version):
    path = STORED.with_name(f"profile-v{version}.json")
    assert json.loads(Profile.load(path).model_dump_json()) == json.loads(path.read_text())
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, DBCacheConfig(speedup=4, profile=path))
    generate(pipe, call | {"num_inference_steps": 16})
    assert timeline(cache.stats).count("1") == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "not a profile"),
        (lambda text: "[]", "not a profile"),
        (lambda text: text.replace('"version":2', '"version":4'), "newer dbcache"),
        (lambda text: text.replace('"version":2', '"version":1'), "the others have none"),
        (lambda text: text.replace('"follows":[', '"follows":[1,'), "16 values in follows"),
        (lambda text: text.replace('"growth":', '"growth":-1'), "response.growth"),
        (lambda text: text.replace('"gram":[[', '"gram":[[1,'), "17 rows and columns"),
        (lambda text: text.replace('"levels":[', '"levels":[NaN,'), "levels.0"),
        (lambda text: text.replace('"switch":', '"switch":9'), "don't fit together"),
    ],
)
def test_a_damaged_profile_is_named(change, message, tmp_path):
    (path := tmp_path / "bad.json").write_text(change(STORED.read_text()))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        Profile.load(path)


@pytest.mark.parametrize("source", ["generator", "generators", "latents", "no seed"])
def test_each_call_is_replayed_with_the_same_noise(source):
    pipe, call = flux()
    generator = torch.Generator().manual_seed(5)
    states = generator.get_state(), torch.get_rng_state()
    call |= {
        "generator": {"latents": None, "generator": generator},
        "generators": {"latents": None, "generator": [generator]},
        "latents": {},
        "no seed": {"latents": None},
    }[source]
    starts = []
    pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: starts.append(kwargs["hidden_states"].clone()) if kwargs["timestep"] == 1 else None,
        with_kwargs=True,
    )
    calibrate(pipe, [call], progress=False)
    assert len(starts) > 1
    assert all(torch.equal(start, starts[0]) for start in starts)
    assert all(map(torch.equal, states, (generator.get_state(), torch.get_rng_state())))


def test_a_cache_that_is_on_plays_no_part_and_stays_on():
    pipe, call = flux()
    expected = calibrate(pipe, [call], progress=False)
    cache = enable_cache(pipe, ALWAYS)
    assert calibrate(pipe, [call], progress=False) == expected
    generate(pipe, call)
    assert timeline(cache.stats) == "110010010010"


def test_bad_calls_fail_before_any_work():
    pipe, call = flux()
    with blocks_run(pipe) as ran:
        for calls, message in [
            ([], "list of"),
            (call, "list of"),
            (["a cat"], "list of"),
            ([call, {"steps": 3}], r"\[1\]"),
        ]:
            with pytest.raises(ValueError, match=message):
                calibrate(pipe, calls)
    assert not ran
    with pytest.raises(TypeError, match="takes a pipeline"):
        calibrate(Toy(), [call])


@pytest.mark.parametrize(("floor", "status"), [("20", 0), ("99", 1)])
def test_the_command_writes_a_profile_and_finds_the_fastest_setting_that_holds_a_floor(floor, status, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red circle on sand\na blue ring on grass\n", "utf-16")
    out = tmp_path / "my profile.json"
    options = ["--steps", "10", "--frames", "1", "--arg", "guidance_scale=1", "--min-psnr", floor]
    result = CliRunner().invoke(app, ["calibrate", "--prompts", str(prompts), "--out", str(out), *options])
    assert result.exit_code == status, result.output
    assert "circle" not in out.read_text()
    assert len(Profile.load(out).levels) == 10
    assert "1 fitted, and scored on 1 not fitted" in result.output
    rows = re.findall(r"^ ([\d.]+) +\S+ \((\S+)\) +\S+ \((\S+)\)", result.output.split("SSIM")[0], re.M)
    holding = [float(speedup) for speedup, *worst in rows if max(map(float, worst)) >= float(floor)]
    assert len(rows) > 1
    assert list(map(float, re.findall(r"DBCACHE_SPEEDUP=(\S+)", result.output))) == holding[-1:]


def test_trials_that_are_all_too_short_for_an_estimate_leave_it_as_it_is():
    pipe, call = flux()
    profile = calibrate(pipe, [call | {"num_inference_steps": 4}], progress=False)
    assert (profile.error_scale, profile.error_power) == (1, 1)


def test_trials_too_short_for_an_estimate_do_not_skew_it():
    pipe, call = flux()
    call |= {"num_inference_steps": 8}
    reference = generate(pipe, call)
    cache = enable_cache(pipe, DBCacheConfig(speedup=1.33, profile=calibrate(pipe, [call], progress=False)))
    true = (generate(pipe, call) - reference).norm() / reference.norm()
    assert true / 5 < cache.stats.estimated_error[0] < 5 * true
