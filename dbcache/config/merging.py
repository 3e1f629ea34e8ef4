"""Laying settings over others. This one rule serves keywords, overrides, `replace` and the serving stacks."""

from dbcache.config.fields import SECONDARY, Settings
from dbcache.config.rules import BUDGETS, FOR_THRESHOLD, STEP_CACHE, Rule, has_floor, rule_of, threshold_settings


def merged(below: Settings, above: Settings) -> Settings:
    """Whatever `above` names wins. If it chooses another rule, the settings that only fit the old one are dropped."""
    dropped = _settings_to_drop(below, above)
    return Settings({name: setting for name, setting in below.items() if name not in dropped} | above)


def without_secondary(settings: Settings) -> Settings:
    return Settings({name: setting for name, setting in settings.items() if not name.startswith(SECONDARY)})


def without_step_cache(settings: Settings) -> Settings:
    dropped = _step_cache_settings(rule_of(settings))
    return Settings({name: setting for name, setting in settings.items() if name not in dropped})


def _settings_to_drop(below: Settings, above: Settings) -> set[str]:
    old = rule_of(below)
    new = rule_of(above)
    if new in STEP_CACHE:
        shared = _step_cache_settings(old) & _step_cache_settings(new)
        return {*threshold_settings(below), *STEP_CACHE, "min_steps"} - (shared - set(STEP_CACHE))
    if new == "floor" and old not in STEP_CACHE:
        return {*threshold_settings(below), FOR_THRESHOLD, "payback"}
    tunes_threshold = set(threshold_settings(above)) - ({"warmup"} if old in (*BUDGETS, "floor") else set())
    if tunes_threshold or (old == "floor" and "profile" in above):
        return _step_cache_settings(old)
    if old in STEP_CACHE and old in above:  # it is cleared, so a floor that it waived holds again
        return _step_cache_settings(old) - ({"profile"} if has_floor(below) else set())
    return set()


def _step_cache_settings(rule: Rule) -> set[str]:
    """Those that have a meaning for the step cache under this rule."""
    names = {*STEP_CACHE, "profile"}
    if rule in BUDGETS:
        names.add("warmup")
    if rule in ("speedup", "floor", None):
        names.add("min_steps")
    return names
