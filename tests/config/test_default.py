"""With no rule chosen, a mild speedup. Whatever names the threshold rule selects that, at its usual defaults."""

import pytest

from dbcache import DBCacheConfig, enable_cache
from tests.support import Euler, Toy, blocks_run, sample, warnings


def calls(steps, *config, **settings):
    model, scheduler = Toy(), Euler()
    cache = enable_cache(model, *config, scheduler=scheduler, **settings)
    with blocks_run(model) as ran:
        sample(model, scheduler, steps)
    return len(ran) / 4, cache.stats


@pytest.mark.parametrize("config", [(), (DBCacheConfig(),), ({},), ({"enabled": True},)], ids=str)
@pytest.mark.parametrize(("steps", "computed"), [(4, 4), (8, 8), (12, 12), (20, 12), (28, 14), (50, 25)])
def test_the_default_halves_the_calls_but_leaves_few_steps_alone_and_says_so(config, steps, computed, caplog):
    ran, stats = calls(steps, *config)
    assert ran == computed
    assert ("few_steps" in stats.note_codes) == bool(warnings(caplog)) == (steps == computed)


def test_a_speedup_that_was_asked_for_holds_on_few_steps_too():
    assert calls(8, speedup=2)[0] == 4
    assert calls(8, speedup=2, min_steps=6)[0] == 6


@pytest.mark.parametrize(
    "settings",
    [{"threshold": 0.24}, {"warmup": 4}, {"fn": 1}, {"payback": False}, {"secondary": {}}, {"Fn_compute_blocks": 1}],
    ids=str,
)
def test_a_field_of_the_threshold_rule_selects_it_even_at_its_default_value(settings):
    config = DBCacheConfig(**settings)
    assert (config.speedup, config.threshold, config.warmup, config.max_consecutive) == (None, 0.24, 4, 3)
    stored = eval(config.to_python()), DBCacheConfig.from_env(config.to_env()), DBCacheConfig(**config.model_dump())
    assert [each.speedup for each in stored] == [None] * 3


@pytest.mark.parametrize(
    ("variables", "speedup"),
    [
        ({}, 2),
        ({"DBCACHE_ENABLED": "true"}, 2),
        ({"DBCACHE_WARMUP": "4"}, None),
        ({"SGLANG_CACHE_DIT_ENABLED": "true"}, None),
        ({"SGLANG_CACHE_DIT_ENABLED": "true", "DBCACHE_SPEEDUP": "3"}, 3),
    ],
    ids=str,
)
def test_variables_choose_the_rule(variables, speedup, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert enable_cache(Toy()).config.speedup == speedup


def test_the_default_is_stored_as_itself_and_gives_way_to_any_rule():
    config = DBCacheConfig()
    assert config == eval(config.to_python()) == DBCacheConfig.model_validate_json(config.model_dump_json())
    assert config.replace(speedup=3) == DBCacheConfig(speedup=3)
    cache = enable_cache(Toy())
    with cache.override(warmup=2):
        assert cache.config == DBCacheConfig(threshold=0.24, warmup=2)


@pytest.mark.parametrize("settings", [{}, {"min_steps": 0}, {"min_steps": 6}, {"enabled": True}], ids=str)
def test_a_stored_default_does_not_become_a_speedup_that_was_asked_for(settings):
    """Only the default skips nothing under a sampler that adds noise."""
    config = DBCacheConfig(**settings)
    loaded = DBCacheConfig.model_validate_json(config.model_dump_json())
    assert (loaded.rule, loaded.speedup, loaded.min_steps) == (None, 2, config.min_steps)
    assert loaded != DBCacheConfig(speedup=2, min_steps=config.min_steps)


def test_keywords_are_settings_and_change_a_config_beside_them(monkeypatch):
    monkeypatch.setenv("DBCACHE_THRESHOLD", "0.1")
    assert enable_cache(Toy(), speedup=3).config == DBCacheConfig(speedup=3)
    assert enable_cache(Toy(), DBCacheConfig(fn=2), bn=1).config == DBCacheConfig(fn=2, bn=1)
    pytest.raises(ValueError, enable_cache, Toy(), speed_up=3).match("the nearest name is speedup")
    pytest.raises(ValueError, enable_cache, Toy(), threshold=0.1, min_steps=4).match("min_steps limits a speedup")


@pytest.mark.parametrize("settings", [{}, {"threshold": 0.24}, {"cache_type": "DBCache"}, {"min_steps": 0}])
@pytest.mark.parametrize("brief", ["exclude_defaults", "exclude_unset"])
def test_a_brief_dump_keeps_its_rule(settings, brief):
    config = DBCacheConfig(**settings)
    assert DBCacheConfig.model_validate(config.model_dump(**{brief: True})) == config
