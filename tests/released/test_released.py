"""What worked at commit 0d6ca6e still does. That commit wrote the fixtures, through record.py; never edit them.

Its config files are in tests/config/samples, and its results in tests/bench/results-v1.json, with their tests.
"""

import itertools
import json
import math

import diffusers
import pytest
import torch
from packaging.version import Version

from dbcache import DBCacheConfig, Profile, enable_cache
from dbcache.bench.results import Results
from dbcache.stats import Reason
from subjects.builders import wan_t2v
from tests.released import record
from tests.runs import run

# Rounding moves a part of the digest by about 1e-6. A test below shows that another setting moves it by far more.
TOLERANCE = 5e-6

# A branch takes the pipeline's name for it, or else a number. diffusers 0.44 began to name these pipelines' branches.
NAMED_IN_0_44 = {"flux_img2img": {"0": "cond"}, "flux_controlnet": {"0": "cond"}, "flux2": {"0": "inference"}}
RENAMED = NAMED_IN_0_44 if Version(diffusers.__version__).release >= (0, 44) else {}


def stored(name):
    return json.loads((record.FIXTURES / f"{name}.json").read_text())


@pytest.fixture(autouse=True)
def _beside_the_fixtures(monkeypatch):
    monkeypatch.chdir(record.FIXTURES)


def test_each_name_takes_the_calls_that_it_took():
    for name, then in stored("names"):
        now = record.parameters(name)
        assert (now is None) == (then is None), name
        for position, parameter in enumerate(then or ()):
            assert parameter in now, name
            assert "POSITIONAL" not in parameter[1] or now[position] == parameter, name
        added = [parameter for parameter in now or () if parameter not in then]
        assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added), name


def test_each_flag_means_what_it_meant():
    now, then = record.flags(), dict(stored("flags"))
    for name, flag in then.items():
        assert set(flag["choices"]) <= set(now[name]["choices"]), name
        assert now[name] | {"choices": flag["choices"]} == flag, name
    commands = {name.split()[0] for name in then}
    assert not [name for name in now.keys() - then if name.split()[0] in commands and now[name]["required"]]


def test_compare_prints_the_same_scores():
    now, then = record.compared(), dict(stored("compared"))
    assert {key: now[key] for key in then} == pytest.approx(then)


def test_the_reasons_keep_their_words():
    assert set(stored("reasons")) <= set(Reason)


def test_each_variable_gives_the_same_config():
    for variables, expression in stored("variables"):
        assert DBCacheConfig.from_env(variables).to_python() == expression != "DBCacheConfig()"


def test_each_key_gives_the_same_config_and_each_dump_loads():
    for given, then in stored("configs"):
        config = DBCacheConfig(**given)
        now = record.dumps(config)
        assert (now["python"], now["env"]) == (then["python"], then["env"])
        assert then["json"].items() <= now["json"].items()
        assert DBCacheConfig.model_validate_json(json.dumps(then["json"])) == config
        assert DBCacheConfig.from_env(then["env"]) == config
        assert eval(then["python"]) == config


@pytest.mark.parametrize(
    ("pipeline", "settings", "then"), [pytest.param(*case, id=f"{case[0]} {case[1]}") for case in stored("runs")]
)
def test_the_threshold_rule_decides_alike_and_gives_the_same_output(pipeline, settings, then):
    now = record.run(pipeline, settings or {"threshold": 0.24})  # the upgrade step in CHANGELOG.md
    assert now["digest"] == pytest.approx(then["digest"], rel=0, abs=TOLERANCE)
    now, then = now["stats"], then["stats"]
    assert now.keys() >= then.keys()
    for key in ("steps", "blocks_run", "blocks_total"):
        assert now[key] == then[key]
    for ours, theirs in zip(now["decisions"], then["decisions"], strict=True):
        difference = theirs["difference"] and pytest.approx(theirs["difference"], rel=1e-3)
        branch = RENAMED.get(pipeline, {}).get(theirs["branch"], theirs["branch"])
        assert {key: ours[key] for key in theirs} == theirs | {"difference": difference, "branch": branch}


def test_the_digests_tell_any_two_settings_apart():
    for (*first, one), (*second, other) in itertools.combinations(stored("runs"), 2):
        assert math.dist(one["digest"], other["digest"]) > 10 * TOLERANCE, (first, second)


@pytest.mark.parametrize("version", [1, 2])
def test_a_profile_opens_whole_saves_back_the_same_and_drives_a_run(version, tmp_path):
    path, then = f"profile-v{version}.json", stored(f"profile-v{version}")
    assert then["version"] == version
    Profile.load(path).save(tmp_path / path)
    assert json.loads((tmp_path / path).read_text()) == then

    pipe, call = wan_t2v()
    cache = enable_cache(pipe, DBCacheConfig(speedup=4, profile=path))
    profiled = run(pipe, call | record.PROFILED)
    assert profiled.blocks == cache.stats.blocks_total / 4 and profiled.output.isfinite().all()
    assert "profile_outdated" in cache.stats.note_codes
    with cache.override(profile=None):  # it was measured for another forecaster, and must do no harm
        assert torch.equal(run(pipe, call | record.PROFILED).output, profiled.output)


def test_stored_results_keep_their_figures():
    (row,) = Results.load("../../bench/results-v1.json").of("dbcache")
    assert row.name.startswith("warmup=0")
    assert (row.speed.loop_speedup.median, row.quality.psnr) == pytest.approx((0.932, 74.475), abs=1e-3)
