import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from dbcache.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, **environ):
        for key, value in environ.items():
            monkeypatch.setenv(key, str(value))
        monkeypatch.setattr(sys, "argv", ["dbcache", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return stop.value.code, [" ".join(line.split()) for line in out.splitlines()], err

    return run


def test_config_says_where_each_setting_came_from(run, tmp_path):
    path = tmp_path / "cache.yaml"
    path.write_text("bn: 2")
    environ = {"DBCACHE_CONFIG": path, "SGLANG_CACHE_DIT_SCM_PRESET": "medium", "DBCACHE_SECONDARY_WARMUP": 2}
    status, lines, _ = run("config", "--steps", "40", **environ)
    assert status == 0
    assert {
        "fn 1 default",
        f"bn 2 bn in {path}",
        "mask medium SGLANG_CACHE_DIT_SCM_PRESET",
        "secondary.warmup 2 DBCACHE_SECONDARY_WARMUP",
        "secondary.bn 2 the first expert",
        "1111111111001110000011100000111000110001",
    } <= set(lines)


def test_config_with_a_speedup_leaves_out_the_threshold_rule(run, profile_path):
    _, lines, _ = run("config", "--steps", "40", DBCACHE_SPEEDUP=3, DBCACHE_PROFILE=profile_path)
    assert {"speedup 3.0 DBCACHE_SPEEDUP", f"profile {profile_path} DBCACHE_PROFILE"} <= set(lines)
    assert not any(line.startswith("threshold") for line in lines)


@pytest.mark.parametrize(
    ("environ", "start"),
    [
        ({"DBCACHE_FN": "one"}, "dbcache: DBCACHE_FN is 'one'"),
        ({"DBCACHE_MASK": "101"}, "dbcache: mask has 3"),
    ],
)
def test_bad_input_is_one_line(environ, start, run):
    status, _, err = run("config", "--steps", "4", **environ)
    assert status == 2 and err.startswith(start) and err.count("\n") == 1


def test_version(run):
    assert run("--version")[:2] == (0, [f"dbcache {version('dbcache-dit')}"])


@pytest.mark.parametrize("argument", ["--help", "config"])
def test_light_commands_import_no_torch(argument):
    command = [sys.executable, "-m", "dbcache", argument]
    environ = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    report = subprocess.run(command, env=environ, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "dbcache.config" in imported and not imported & {"torch", "diffusers"}
