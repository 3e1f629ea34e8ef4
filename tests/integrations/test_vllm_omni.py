"""The plugin's translations, without vLLM. tests/stacks/vllm_omni runs the real one."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import cache_dit
import pytest

from dbcache import DBCacheConfig
from dbcache.integrations import vllm_omni
from dbcache.integrations.common import tokens_of_rank
from dbcache.integrations.vllm_omni.settings import fit_to_experts, settings_of_request

WITH_FLOOR = str(Path(__file__).parents[1] / "forecast" / "profile-v5.json")
WITHOUT_FLOOR = str(Path(__file__).parents[1] / "released" / "fixtures" / "profile-v2.json")


@dataclass
class CacheConfig:
    """Like the stack's: it has a default for each of its names, and keeps other names apart."""

    residual_diff_threshold: float = 0.24
    max_warmup_steps: int = 4
    scm_steps_mask_policy: str | None = None
    mag_threshold: float = 0.24
    _extra_params: dict = field(default_factory=dict)


def their_mask(preset, steps):
    return "".join(map(str, cache_dit.steps_mask(mask_policy=preset, total_steps=steps)))


def fitted(steps, **settings):
    config = DBCacheConfig(**settings)
    return config.replace(**fit_to_experts(config, steps))


@pytest.mark.parametrize(
    ("given", "variables", "expected"),
    [
        ({}, {}, {}),
        ({"max_warmup_steps": 2, "_extra_params": {"threshold": 0.1}}, {}, {"warmup": 2, "threshold": 0.1}),
        ({"_extra_params": {"speedup": 3}}, {}, {"speedup": 3}),
        ({"max_warmup_steps": 2}, {"DBCACHE_THRESHOLD": "0.1"}, {"warmup": 2, "threshold": 0.1}),
        ({"scm_steps_mask_policy": "fast"}, {"DBCACHE_SPEEDUP": "2"}, {"speedup": 2}),
        ({}, {"SGLANG_CACHE_DIT_RDT": "0.5"}, {}),
        (
            {"_extra_params": {"speedup": 2}},
            {"DBCACHE_PROFILE": WITHOUT_FLOOR},
            {"speedup": 2, "profile": WITHOUT_FLOOR},
        ),
        (
            {"_extra_params": {"profile": WITHOUT_FLOOR}},
            {"DBCACHE_SPEEDUP": "2"},
            {"speedup": 2, "profile": WITHOUT_FLOOR},
        ),
        (
            {"_extra_params": {"speedup": 2}},
            {"DBCACHE_PROFILE": WITH_FLOOR, "DBCACHE_SPEEDUP": "none"},
            {"profile": WITH_FLOOR},
        ),
    ],
)
def test_settings(monkeypatch, given, variables, expected):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    assert vllm_omni.read_settings(CacheConfig(**given)) == DBCacheConfig(**expected)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"mag_threshold": 0.1}, "mag_threshold"),
        ({"_extra_params": {"treshold": 0.1}}, "treshold"),
        ({"residual_diff_threshold": 0.1, "_extra_params": {"speedup": 3}}, "residual_diff_threshold"),
    ],
)
def test_bad_settings_are_named(given, named):
    with pytest.raises(ValueError, match=named):
        vllm_omni.read_settings(CacheConfig(**given))


@pytest.mark.parametrize("asked", [{"profile": WITH_FLOOR}, {"audit": 1}, {"audit": 0}])
def test_a_request_can_neither_name_a_file_nor_change_the_audit(asked):
    for settings in (asked, {"cache_config": asked | {"speedup": 2}}):
        params = SimpleNamespace(extra_args={"dbcache": settings}, quality=None)
        with pytest.raises(ValueError, match="a request cannot"):
            settings_of_request(DBCacheConfig(speedup=3, audit=0.1), params)


def test_each_expert_gets_the_stacks_preset_for_its_own_steps():
    config = fitted([26, 14], mask="medium")
    assert config.mask == their_mask("medium", 26) + "1" * 14
    assert config.secondary == {"mask": their_mask("medium", 14), "warmup": 2, "max_cached": 20}


def test_an_expert_with_too_few_steps_has_no_mask():
    assert fitted([5, 35], mask="fast").mask is None
    assert fitted([35, 5], mask="fast").for_expert(1).mask is None


def test_the_second_experts_warm_up_ends_where_its_mask_first_skips():
    config = fitted([34, 6], mask="fast", secondary={"warmup": 5})
    assert config.secondary["warmup"] == their_mask("fast", 6).index("0") < 5


def test_what_the_user_spells_out_stays():
    config = fitted([4, 4], mask="11011011", secondary={"max_cached": 1})
    assert (config.mask, config.secondary) == ("11011011", {"warmup": 2, "max_cached": 1})
    assert fitted([26, 14], speedup=3) == DBCacheConfig(speedup=3)
    assert fitted([28]) == DBCacheConfig()


def test_padding_is_left_out():
    assert [tokens_of_rank(75, 1, rank, 2) for rank in range(2)] == [38, 37]
    assert [tokens_of_rank(5, 3, rank, 4) for rank in range(4)] == [2, 2, 1, 0]


def test_moved_internals_are_one_error(monkeypatch):
    """Here all of them are missing."""
    monkeypatch.setitem(sys.modules, "vllm_omni", None)
    vllm_omni.register()  # not asked for, so the stack must start
    monkeypatch.setenv("DBCACHE_ENABLED", "true")
    with pytest.raises(RuntimeError, match=r"tested with vllm-omni 0\.30\.0"):
        vllm_omni.register()


def test_the_plugin_imports_little():
    code = "import sys, dbcache.integrations.vllm_omni; assert not {'torch', 'dbcache.api'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
