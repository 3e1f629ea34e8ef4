"""A profile at work, and as a file that users keep."""

import json
import re
from pathlib import Path

import pytest
import torch

from dbcache import DBCacheConfig, Profile, calibrate, enable_cache
from dbcache.config.findings import FittedClock, SpeedupFloor, Tuning
from subjects import flux_model
from subjects.builders import flux, generate, wan_t2v
from subjects.pretrained import psnr
from subjects.weights import noise
from tests.support import ALWAYS, Toy, blocks_run, timeline

STORED = Path(__file__).parent / "profile-v2.json"


def calls_of(call, count, steps=16):
    shape = call["latents"].shape
    return [call | {"latents": noise(*shape, seed=10 + i), "num_inference_steps": steps} for i in range(count)]


@pytest.fixture(scope="module")
def wan():
    """With a plan that is sure to differ from the default."""
    pipe, call = wan_t2v()
    profile = calibrate(pipe, calls_of(call, 1), speedups=[3], progress=False)
    plan = "".join("01"[step in (0, 1, 2, profile.switch, 15)] for step in range(16))
    tuning = Tuning(speedup=3, plan=plan, mixes=5 * [[0.001] * 6], error_scale=1)
    return Profile(**profile.model_dump() | {"tunings": [tuning]}), tuning


def served(pipe, call, **settings):
    cache = enable_cache(pipe, DBCacheConfig(**settings))
    return generate(pipe, {"num_inference_steps": 16} | call), cache.stats


def test_a_profile_steers_a_request_that_fits_at_the_cost_of_the_default(wan):
    (pipe, call), (profile, tuning) = wan_t2v(), wan
    call = calls_of(call, 2)[1]
    with blocks_run(pipe) as ran:
        result, stats = served(pipe, call, speedup=3.2, profile=profile)
    plain, default = served(pipe, call, speedup=3.2)
    assert (stats.plan, stats.note_codes, len(ran)) == (tuning.plan, ["too_few_steps"], default.blocks_run)
    assert stats.bytes_held == default.bytes_held and stats.plan != default.plan
    assert torch.equal(served(pipe, call, plan=stats.plan, profile=profile)[0], result)
    assert torch.equal(served(pipe, call, computed_steps=5, profile=profile)[0], result)
    assert not torch.equal(served(pipe, call, plan=stats.plan)[0], result) and not torch.equal(plain, result)


@pytest.mark.parametrize(
    ("change", "scheduler", "settings", "said"),
    [
        ({"guidance_scale": 9.0}, {}, {}, "guidance from 2.7 to 3.3, not 9"),
        ({"guidance_scale": 1.0}, {}, {}, "guidance in several branches"),
        ({"latents": noise(1, 16, 2, 8, 8)}, {}, {}, "latent size from 436 to 588, not 2,048"),
        ({"num_inference_steps": 17}, {}, {}, "16 steps, not 17"),
        ({}, {"flow_shift": 1.5}, {}, "middle sigma"),
        ({}, {"solver_order": 1}, {}, "another solver"),
        ({}, {}, {"speedup": 2}, "made for speedup 3"),
        ({}, {}, {"warmup": 4}, "without warmup=4"),
    ],
)
def test_a_request_that_does_not_fit_runs_as_with_no_profile_and_is_told(wan, change, scheduler, settings, said):
    pipe, call = wan_t2v()
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **scheduler)
    call, settings = calls_of(call, 1)[0] | change, {"speedup": 3} | settings
    result, stats = served(pipe, call, profile=wan[0], **settings)
    assert torch.equal(result, served(pipe, call, **settings)[0])
    assert re.search(said, " ".join(stats.notes))


def test_a_clock_steers_any_step_count_and_speedup(wan):
    clock = FittedClock(onset=0.012, growth=2.9, detail=3, tail=0.1)
    profile = wan[0].model_copy(update={"clock": clock, "tunings": ()})
    pipe, call = wan_t2v()
    for steps, speedup in (24, 2), (31, 3), (50, 4):
        own = calls_of(call, 1, steps)[0]
        stats = served(pipe, own, speedup=speedup, profile=profile)[1]
        default = served(pipe, own, speedup=speedup)[1]
        assert stats.plan != default.plan and stats.blocks_run == default.blocks_run and not stats.notes
    for_few_steps = profile.model_copy(update={"clock": clock.model_copy(update={"most_computed_steps": 7})})
    stats = served(pipe, own, speedup=speedup, profile=for_few_steps)[1]
    assert stats.plan == default.plan and stats.note_codes == ["profile_speedup"]


def test_a_floor_of_version_4_stands_alone_and_other_requests_run_uncached(tmp_path, monkeypatch):
    stored = Profile.load(STORED.with_name("profile-v4.json"))
    floored = stored.model_copy(update={"floor": SpeedupFloor(speedup=3, limits="PSNR at least 30", samples=22)})
    floored.save(path := tmp_path / "profile.json")
    pipe, call = wan_t2v()
    assert served(pipe, call | {"num_inference_steps": 16}, profile=path)[1].plan == stored.tunings[0].plan
    other = call | {"num_inference_steps": 30}
    result, stats = served(pipe, other, profile=path)
    assert torch.equal(result, served(pipe, other, enabled=False)[0]) and stats.note_codes == ["outside_floor"]
    assert served(pipe, other, profile=path, speedup=3)[1].plan.count("1") == 10
    assert Profile.load(path).floor.promised_psnr == 30

    config = DBCacheConfig(profile=path)
    monkeypatch.setenv("DBCACHE_PROFILE", str(path))
    assert config.speedup == 3 and config != DBCacheConfig(profile=path, speedup=3)
    assert config == DBCacheConfig.from_env() == DBCacheConfig.from_env(config.to_env()) == eval(config.to_python())
    assert config == DBCacheConfig.model_validate(config.model_dump()) == config.replace(enabled=True)
    assert config == DBCacheConfig(threshold=0.1).replace(profile=path) == DBCacheConfig(fn=2).overridden(config)
    assert config.replace(profile=None) == DBCacheConfig() and config.replace(speedup=4).speedup == 4
    assert config.replace(threshold=0.1) == DBCacheConfig(threshold=0.1)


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
    profile = calibrate(pipe, calls_of(call, 2, steps), speedups=[2, 4, 9], progress=False)
    cache = enable_cache(pipe, DBCacheConfig(speedup=2, profile=profile))
    assert generate(pipe, call).isfinite().all()
    assert timeline(cache.stats).count("1") == steps // 2


def test_another_model_is_an_error_but_another_dtype_is_not(wan):
    config, (swapped, _) = DBCacheConfig(speedup=3, profile=wan[0]), wan_t2v()
    swapped.transformer, swapped.transformer_2 = swapped.transformer_2, swapped.transformer
    for pipe, why in [(flux()[0], "is a Flux"), (wan_t2v(layers=5)[0], "5 blocks"), (swapped, "other weights")]:
        with pytest.raises(ValueError, match=why):
            enable_cache(pipe, config)
    assert enable_cache(wan_t2v()[0].to(torch.bfloat16), config).config == config


def test_a_profile_is_small_json_and_comes_back_whole(wan, tmp_path, monkeypatch):
    wan[0].save(path := tmp_path / "wan.json")
    assert json.loads(path.read_text())["version"] == 5
    assert path.stat().st_size < 20_000
    monkeypatch.setenv("DBCACHE_SPEEDUP", "3")
    monkeypatch.setenv("DBCACHE_PROFILE", str(path))
    assert DBCacheConfig.from_env().profile == Profile.load(path) == wan[0]


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_stored_profile_of_each_version_still_opens_and_works(version):
    path = STORED.with_name(f"profile-v{version}.json")
    assert json.loads(Profile.load(path).model_dump_json()) == json.loads(path.read_text())
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, DBCacheConfig(speedup=4, profile=path))
    generate(pipe, call | {"num_inference_steps": 16})
    assert timeline(cache.stats).count("1") == 4


def test_a_stored_profile_of_version_5_still_steers_by_its_clock_and_its_floor():
    path = STORED.with_name("profile-v5.json")
    pipe, call = wan_t2v()
    call |= {"num_inference_steps": 22}
    stats = served(pipe, call, profile=path)[1]
    count = Profile.load(path).floor.computed_steps
    assert stats.plan.count("1") == count and not stats.notes
    assert stats.plan != served(pipe, call, computed_steps=count)[1].plan


@pytest.mark.parametrize("speedup", [3, 4])
def test_a_stored_profile_of_version_4_still_steers(speedup):
    (pipe, call), profile = wan_t2v(), Profile.load(STORED.with_name("profile-v4.json"))
    (tuning,) = (each for each in profile.tunings if each.speedup == speedup)
    call |= {"num_inference_steps": 16}
    result, stats = served(pipe, call, speedup=speedup, profile=profile)
    assert stats.plan == tuning.plan and not [code for code in stats.note_codes if code.startswith("profile")]
    assert torch.equal(result, served(pipe, call, plan=tuning.plan)[0]) == (not tuning.mixes)


def test_a_profile_that_release_0_1_made_for_a_trained_model_still_gains_by_its_plan_and_its_shifts():
    pipe, profile = flux_model.load_pipeline(), Profile.load(STORED.with_name("profile-v4-flux.json"))
    (tuning,) = (each for each in profile.tunings if each.mixes)

    def latents(**settings):
        enable_cache(pipe, settings)
        call = {"num_inference_steps": 28, "generator": torch.Generator().manual_seed(77), "output_type": "latent"}
        return pipe(list(flux_model.PROMPTS[:8]), **call)[0]

    reference = latents(enabled=False)
    ways = [{"speedup": tuning.speedup}, {"plan": tuning.plan}, {"speedup": tuning.speedup, "profile": profile}]
    default, planned, shifted = (float(psnr(latents(**each), reference).mean()) for each in ways)
    assert shifted > planned + 1 and shifted > default + 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "not a profile"),
        (lambda text: "[]", "not a profile"),
        (lambda text: text.replace('"version":2', '"version":6'), "newer dbcache"),
        (lambda text: text.replace('"version":2', '"version":4'), "version 4 has no key 'blend'"),
        (lambda text: text.replace('"blend":', '"floor":null,"blend":'), "version 2 has no key 'floor'"),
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
    for _ in range(2):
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
        for speedups in (3, [], [1], ["3"], [float("nan")]):
            pytest.raises(ValueError, calibrate, pipe, [call], speedups=speedups).match("speedups is")
        pytest.raises(ValueError, calibrate, pipe, [call], min_psnr=float("nan")).match("psnr")
    assert not ran
    with pytest.raises(TypeError, match="takes a pipeline"):
        calibrate(Toy(), [call])
