"""The SGLang plugin's translations. tests/stacks/sglang runs it in the real thing."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from dbcache import DBCacheConfig
from dbcache.integrations import sglang as plugin
from dbcache.integrations.sglang import settings, stages
from dbcache.masks import fit_mask

WITH_FLOOR = Path(__file__).parents[1] / "forecast" / "profile-v5.json"
DEFAULTS = {
    "Fn_compute_blocks": 1,
    "Bn_compute_blocks": 0,
    "max_warmup_steps": 4,
    "residual_diff_threshold": 0.24,
    "max_continuous_cached_steps": 3,
    "enable_taylorseer": False,
    "taylorseer_order": 1,
    "enable_dmd": False,
}


class Stage:
    """Answers as SGLang's stage does for two experts, with `first` and `second` from its variables."""

    def __init__(self, first=None, second=None, masks=(None, None)):
        self.first, self.second, self.masks = first or {}, second or {}, masks

    def _cache_dit_scm_masks(self, *counts):
        return "preset", "dynamic", *self.masks

    def _build_cache_dit_config(self, steps, mask, policy, secondary=False):
        request = self._cache_dit_request_overrides
        second = self.second | request | request.get("secondary", {}) if secondary else request
        return SimpleNamespace(**DEFAULTS | self.first | second)


@pytest.fixture
def translate(monkeypatch):
    monkeypatch.setattr(settings, "find", lambda name: lambda params: params or {})  # SGLang's check of the keys

    def translate(stage, own=None, params=None, warmup=False, steps=(4, 3)):
        batch = SimpleNamespace(sampling_params=SimpleNamespace(cache_dit_params=params), is_warmup=warmup, extra={})
        return settings.request_config(DBCacheConfig(**own or {}), stage, batch, steps)

    return translate


def test_the_experts_masks_are_joined_and_each_ends_its_warm_up(translate):
    stage = Stage(masks=([1, 1, 0, 1], [1, 0, 1]))
    assert translate(stage) == DBCacheConfig(mask="1101101", secondary={"warmup": 1})
    assert translate(stage, own={"mask": "fast"}) == DBCacheConfig(mask="fast")
    assert translate(stage, own={"mask": "fast"}, params={"scm_preset": "slow"}).mask == "1101101"
    assert translate(stage, warmup=True).mask is None


def test_one_experts_mask_is_cut_where_fewer_steps_run(translate):
    assert fit_mask(translate(Stage(masks=([1, 1, 0, 1], None)), steps=4).mask, 3) == (True, True, False)


def test_the_request_beats_our_variables_which_beat_sglangs(translate):
    stage = Stage({"residual_diff_threshold": 0.1, "Fn_compute_blocks": 2}, {"Bn_compute_blocks": 1})
    own = {"threshold": 0.2, "secondary": {"warmup": 1}}
    assert translate(stage, own) == DBCacheConfig(threshold=0.2, fn=2, secondary={"bn": 1, "warmup": 1})
    config = translate(stage, own, {"residual_diff_threshold": 0.3, "max_warmup_steps": 5})
    assert [(each.threshold, each.warmup) for each in map(config.for_expert, (0, 1))] == [(0.3, 5)] * 2
    config = translate(stage, own, {"secondary": {"residual_diff_threshold": 0.1}})
    assert (config.threshold, config.for_expert(1).threshold) == (0.2, 0.1)


def test_a_speedup_and_the_rule_take_each_others_place(translate):
    stage = Stage({"Fn_compute_blocks": 2})
    assert translate(stage, {"speedup": 3}) == DBCacheConfig(speedup=3)
    assert translate(stage, {"threshold": 0.1}, {"speedup": 2}) == DBCacheConfig(speedup=2)
    assert translate(stage, {"speedup": 3}, {"scm_policy": "dynamic"}) == DBCacheConfig(fn=2)
    assert translate(stage, {"speedup": 3}, {"speedup": None, "payback": True}) == DBCacheConfig(fn=2, payback=True)
    with pytest.raises(ValueError, match="remove max_warmup_steps"):
        translate(stage, params={"speedup": 3, "max_warmup_steps": 2})


@pytest.mark.parametrize("limit", [{}, {"min_steps": 10}])
def test_a_floor_is_kept_unless_the_request_chooses_a_rule(translate, limit):
    stage = Stage({"Fn_compute_blocks": 2})
    own = {"profile": WITH_FLOOR} | limit
    kept = translate(stage, own)
    assert kept == DBCacheConfig(**own) and kept.floor is not None
    assert translate(stage, own, {"speedup": 2}) == DBCacheConfig(**own, speedup=2)
    assert translate(stage, own, {"scm_policy": "dynamic"}) == DBCacheConfig(fn=2)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((1, 16, 3, 6, 6), [7, 7, 7, 6]), ((1, 16, 4, 6, 6), [None] * 4), ((1, 5, 64), [2, 2, 1, 0])],
)
def test_padding_is_left_out(shape, expected):
    model = type("WanTransformer3DModel", (), {"patch_size": (1, 2, 2)})()
    packed = len(shape) == 3
    batch = SimpleNamespace(
        raw_latent_shape=shape, did_sp_shard_latents=packed, enable_sequence_shard=not packed, image_latent=None
    )
    assert [stages.valid_tokens(model, batch, rank, 4) for rank in range(4)] == expected


def test_without_our_variables_registering_does_nothing():
    script = "from dbcache.integrations.sglang import register; register(); import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "dbcache" in modules and not {"torch", "sglang"} & {*modules}


def test_switched_off_it_steps_aside_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("DBCACHE_ENABLED", "false")
    plugin.register()
    assert "DBCACHE_ENABLED is false" in caplog.text and "SGLANG_CACHE_DIT_ENABLED" not in os.environ


def test_a_bad_variable_gets_past_sglangs_catch_of_exceptions(monkeypatch):
    monkeypatch.setenv("DBCACHE_SPEEDUP", "fast")
    with pytest.raises(SystemExit, match="DBCACHE_SPEEDUP is 'fast'"):
        plugin.register()


@pytest.mark.skipif(find_spec("sglang") is not None, reason="tests/stacks/sglang tests this in SGLang")
def test_a_missing_registry_names_the_tested_version(monkeypatch):
    monkeypatch.setenv("DBCACHE_SPEEDUP", "3")
    with pytest.raises(SystemExit, match=r"tested with sglang 1\.0\.1"):
        plugin.register()


@pytest.mark.parametrize(("name", "value", "switch"), [("SPEEDUP", "3", ""), ("THRESHOLD", "0.2", "true")])
def test_only_the_threshold_rule_sets_the_switch_that_costs_offloading(name, value, switch, monkeypatch):
    added = []
    monkeypatch.setenv("SGLANG_CACHE_DIT_ENABLED", "")
    monkeypatch.setenv(f"DBCACHE_{name}", value)
    monkeypatch.setattr(plugin, "_add_hooks", added.append)
    plugin.register()
    assert os.environ["SGLANG_CACHE_DIT_ENABLED"] == switch
    batch = SimpleNamespace(sampling_params=SimpleNamespace(enable_cache_dit=None))
    assert added[0].is_requested(lambda *_: False, None, batch)
