"""`DBCacheConfig`: checking, changing and storing the settings."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import SerializationInfo, model_serializer, model_validator

from dbcache.config.environment import read_environment, switched_off
from dbcache.config.fields import (
    FOR_THRESHOLD,
    MILD,
    RULE,
    SECONDARY,
    STEP_CACHE,
    Fields,
    Settings,
    check_together,
    chooses_a_rule,
    floor_speedup,
    rule_settings,
)
from dbcache.config.files import read_file
from dbcache.config.keys import read_keys
from dbcache.config.values import Setting, unquote
from dbcache.config.variables import variable_for


class DBCacheConfig(Fields):
    """Either a `speedup` to reach, or the settings of the threshold rule. With neither, a mild speedup.

        DBCacheConfig(speedup=3)
        DBCacheConfig(threshold=0.24, mask="medium", secondary={"warmup": 2})

    The names that cache-dit, vLLM-Omni and TensorRT-LLM use are accepted too. See docs/settings.md.
    """

    _profile_path: str | None = None

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None) -> Self:
        """DBCACHE_* over SGLANG_CACHE_DIT_* over the DBCACHE_CONFIG file over the defaults."""
        return cls._from_settings(read_environment(environ))

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read a JSON, TOML, YAML or `.env` file of at most 64 KiB. The environment plays no part."""
        return cls._from_settings(read_file(path))

    def replace(self, **changes: Any) -> Self:
        """A changed copy. Asking for a speedup drops the threshold rule's settings, and the reverse."""
        new, kept = read_keys(changes, fill_defaults=False), self._settings()
        dropped = [name for name in kept if name.startswith(SECONDARY) and "secondary" in changes]
        if chosen := [name for name in STEP_CACHE if name in new and new[name].value is not None]:
            stays = ["warmup", "min_steps"] if self.speedup is not None and chosen == ["speedup"] else []
            dropped += [name for name in (*rule_settings(kept), *STEP_CACHE, "min_steps") if name not in stays]
        elif floor_speedup(new):
            dropped += [*rule_settings(kept), FOR_THRESHOLD, "payback"]
        elif rule_settings(new) or any(name in new and getattr(self, name) is not None for name in STEP_CACHE):
            dropped += [*STEP_CACHE, "min_steps", "profile", *(["warmup"] if self.skips_steps else [])]
        return self._from_settings(Settings({name: kept[name] for name in kept if name not in dropped} | new))

    def for_expert(self, index: int) -> Self:
        """The settings of one expert: all but the first have `secondary` applied."""
        if index == 0 or not self.secondary:
            return self
        return self.model_copy(update={**self.secondary, "secondary": None})

    @property
    def skips_steps(self) -> bool:
        """Whether whole steps are skipped, by `speedup` or `plan`. If not, the threshold rule skips blocks."""
        return self.speedup is not None or self.plan is not None

    @property
    def rule_was_chosen(self) -> bool:
        """False for the mild default, which gives way to any other settings."""
        return chooses_a_rule(self._settings())

    @property
    def follows_floor(self) -> bool:
        """Whether the speedup is the profile's: the fastest that held its floor."""
        return self.profile is not None and not self.plan and "speedup" not in self.model_fields_set

    @property
    def forced_steps(self) -> int:
        """A `warmup` that was given beside `speedup`. Its default is the threshold rule's alone."""
        return self.warmup if self.speedup is not None and "warmup" in self.model_fields_set else 0

    @property
    def secondary_has_mask(self) -> bool:
        """Whether later experts have their own mask (or none), in place of a share of the request's."""
        return "mask" in (self.secondary or {})

    def to_python(self) -> str:
        """The expression that gives this config."""
        values = _nest(self._changed())
        return f"DBCacheConfig({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def to_env(self) -> dict[str, str]:
        """The variables that give this config."""
        return {
            variable_for(name): value if isinstance(value, str) else str(value).lower()
            for name, value in self._changed().items()
        }

    def _changed(self) -> dict[str, Any]:
        """What differs from the defaults. A profile that came from no file is called profile.json."""
        fields = type(self).model_fields
        defaults = {name: field.default for name, field in fields.items()} | {FOR_THRESHOLD: True}
        if self.forced_steps:
            del defaults["warmup"]
        if not self.rule_was_chosen:
            defaults |= MILD
        changed = Settings(
            item for item in self._settings().items() if (item[0], item[1].value) not in defaults.items()
        )
        values = {
            name: each.given or "profile.json" if name == "profile" else each.value for name, each in changed.items()
        }
        return values if self.skips_steps or chooses_a_rule(changed) else {"threshold": self.threshold} | values

    def _settings(self) -> Settings:
        given = self.model_fields_set - {"secondary"}
        values = {name: value for name, value in self if name in given}
        values |= {SECONDARY + name: value for name, value in (self.secondary or {}).items()}
        values |= {} if self.skips_steps else {FOR_THRESHOLD: True}
        return Settings(
            (name, Setting(value, name, self._profile_path if name == "profile" else value))
            for name, value in values.items()
        )

    @classmethod
    def _from_settings(cls, settings: Settings) -> Self:
        check_together(settings)  # here too, so that the error comes without pydantic's wrapping
        return cls.model_validate(settings)

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, build: Callable[[Any], Self]) -> Self:
        if isinstance(data, cls):
            return data
        settings = data if isinstance(data, Settings) else read_keys(data)
        check_together(settings)
        config = build(_nest({name: setting.value for name, setting in settings.items() if name != FOR_THRESHOLD}))
        if not chooses_a_rule(settings):  # past `model_fields_set`, since nobody gave these
            config.model_fields_set.difference_update(STEP_CACHE)
            config.__dict__.update({name: value for name, value in MILD.items() if name not in config.model_fields_set})
        if speedup := floor_speedup(settings):
            config.model_fields_set.difference_update(STEP_CACHE)
            config.__dict__["speedup"] = speedup
        if config.profile is not None and isinstance(path := settings["profile"].given, str | os.PathLike):
            config._profile_path = unquote(os.fspath(path))
        if config.secondary:
            config.__dict__["secondary"] = _ReadOnly(config.secondary)
        return config

    @model_serializer(mode="wrap")
    def _dump(self, dump: Callable[[Self], dict[str, Any]], info: SerializationInfo) -> dict[str, Any]:
        """Beside a speedup the threshold rule's defaults mean nothing, and would not load again."""
        unused = [name for name in RULE if self.skips_steps and not (name == "warmup" and self.forced_steps)]
        unused += [name for name in ("plan", "min_steps") if not getattr(self, name)]
        values = {name: value for name, value in dump(self).items() if name not in unused}
        if self.follows_floor:
            return {name: value for name, value in values.items() if name not in ("speedup", "payback")}
        if (info.exclude_defaults or info.exclude_unset) and (self.rule_was_chosen or not self.min_steps):
            rule = "plan" if self.plan else "speedup" if self.speedup else "threshold"
            values.setdefault(rule, getattr(self, rule))  # or it would load as the default rule
        return values

    def __eq__(self, other: object) -> bool:
        """Wherever the profile lay."""
        return isinstance(other, DBCacheConfig) and self._values() == other._values() and self.profile == other.profile

    def __hash__(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[Any, ...]:
        values = (value for name, value in self if name != "profile" and not (name == "warmup" and self.skips_steps))
        return *values, self.forced_steps, self.follows_floor


def given_config(config: DBCacheConfig | Mapping[str, Any] | None, settings: Mapping[str, Any]) -> DBCacheConfig:
    """What a function's `config` and keywords ask for. With neither, what the environment does."""
    if config is None:
        return DBCacheConfig(**settings) if settings else DBCacheConfig.from_env()
    config = DBCacheConfig.model_validate(config)
    return overridden(config, settings) if settings else config


def unless_switched_off(config: DBCacheConfig) -> DBCacheConfig:
    return config.replace(enabled=False) if config.enabled and switched_off() else config


def overridden(config: DBCacheConfig, changes: Mapping[str, Any]) -> DBCacheConfig:
    """As `replace`, but only what is named changes: within `secondary` too, and a `warmup` beside `speedup`."""
    keeps_speedup = config.speedup is not None and config.rule_was_chosen
    if keeps_speedup and rule_settings(new := read_keys(changes, fill_defaults=False)) == ["warmup"]:
        changes = changes if new.keys() & STEP_CACHE else {"speedup": config.speedup, **changes}
    if config.secondary and changes.get("secondary") is not None:
        settings = read_keys({"secondary": changes["secondary"]})
        named = {name.removeprefix(SECONDARY): settings[name].value for name in settings if name != FOR_THRESHOLD}
        changes = {**changes, "secondary": {**config.secondary, **named}}
    return config.replace(**changes)


def plain_values(config: DBCacheConfig) -> dict[str, Any]:
    """The settings that apply, ready for JSON. A profile is named, not spelled out."""
    profile = config.profile and (config._profile_path or repr(config.profile))
    return config.model_dump(mode="json", exclude={"profile"}) | {"speedup": config.speedup, "profile": profile}


class _ReadOnly(dict[str, Any]):
    """A dictionary that is as frozen as the config that holds it, and still pickles."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a DBCacheConfig is frozen: use config.replace(secondary=...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReadOnly, (dict(self),)


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in flat.items() if not name.startswith(SECONDARY)}
    secondary = {name.removeprefix(SECONDARY): value for name, value in flat.items() if name not in values}
    return values | {"secondary": secondary} if secondary else values
