"""`DBCacheConfig`: making, changing and storing the settings."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, SerializationInfo, model_serializer, model_validator
from typing_extensions import Self

from dbcache.config.fields import RULE, SECONDARY, Fields, Setting, Settings, unquote
from dbcache.config.files import read_environment, read_file
from dbcache.config.findings import SpeedupFloor, StepFloor
from dbcache.config.keys import read_keys
from dbcache.config.merging import merged, without_secondary, without_step_cache
from dbcache.config.rules import (
    BUDGETS,
    FOR_THRESHOLD,
    MILD,
    STEP_CACHE,
    Rule,
    check_together,
    rule_of,
    threshold_settings,
)
from dbcache.config.variables import switched_off, variable_for


class DBCacheConfig(Fields):
    """A `speedup`, a number of `computed_steps`, or the threshold rule's settings. With none, a mild speedup.

        DBCacheConfig(speedup=3)
        DBCacheConfig(threshold=0.24, mask="medium", secondary={"warmup": 2})

    The names that cache-dit, vLLM-Omni and TensorRT-LLM use are accepted too. See docs/settings.md.
    """

    rule: Rule = Field(default=None, exclude=True, repr=False)  # the one that the settings have chosen
    _profile_path: str | None = None

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None) -> Self:
        """DBCACHE_* over SGLANG_CACHE_DIT_* over the DBCACHE_CONFIG file over the defaults."""
        return cls.from_settings(read_environment(os.environ if environ is None else environ))

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read a JSON, TOML, YAML or `.env` file of at most 64 KiB. The environment plays no part."""
        return cls.from_settings(read_file(path))

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        check_together(settings)  # here too, so that the error comes without pydantic's wrapping
        return cls.model_validate(settings)

    def replace(self, **changes: Any) -> Self:
        """A changed copy. It replaces `secondary` whole, and even a `warmup` alone chooses the threshold rule."""
        below = self._settings()
        above = read_keys(changes, fill_defaults=False)
        if "secondary" in changes:
            below = without_secondary(below)
        if threshold_settings(above) and rule_of(above) == "threshold":
            below = without_step_cache(below)
        return self.from_settings(merged(below, above))

    def overridden(self, changes: "Mapping[str, Any] | DBCacheConfig") -> Self:
        """A copy in which only what `changes` names, or was given there, differs."""
        if isinstance(changes, DBCacheConfig):
            return self.from_settings(merged(self._settings(), changes._settings()))
        clears_secondary = "secondary" in changes and changes["secondary"] is None
        below = without_secondary(self._settings()) if clears_secondary else self._settings()
        return self.from_settings(merged(below, read_keys(changes, fill_defaults=False)))

    def for_expert(self, index: int) -> Self:
        """The settings of one expert: all but the first have `secondary` applied."""
        return self.model_copy(update={**self.secondary, "secondary": None}) if index and self.secondary else self

    @property
    def skips_steps(self) -> bool:
        """Whether whole steps are skipped, by a budget or a `plan`. If not, the threshold rule skips blocks."""
        return self.has_budget or self.plan is not None

    @property
    def has_budget(self) -> bool:
        """Whether dbcache plans the steps, for a `speedup` or `computed_steps`."""
        return self.speedup is not None or self.computed_steps is not None

    @property
    def floor(self) -> StepFloor | SpeedupFloor | None:
        """The profile's, unless a speedup or a plan beside it waives that."""
        return self.profile.floor if self.profile is not None and self.rule == "floor" else None

    @property
    def forced_steps(self) -> int:
        """A `warmup` that was given beside a budget. Its default is the threshold rule's alone."""
        return self.warmup if self.has_budget and "warmup" in self.model_fields_set else 0

    @property
    def secondary_has_mask(self) -> bool:
        """Whether later experts have their own mask (or none), in place of a share of the request's."""
        return "mask" in (self.secondary or {})

    def to_python(self) -> str:
        """The expression that gives this config."""
        return f"DBCacheConfig({', '.join(f'{name}={value!r}' for name, value in _nest(self._changed()).items())})"

    def to_env(self) -> dict[str, str]:
        """The variables that give this config."""
        changed = self._changed().items()
        return {variable_for(name): value if isinstance(value, str) else str(value).lower() for name, value in changed}

    def _changed(self) -> dict[str, Any]:
        """What differs from the defaults. A profile that came from no file is called profile.json."""
        defaults = dict(Fields()) | {FOR_THRESHOLD: True} | ({} if self.rule else MILD)
        if self.forced_steps:
            del defaults["warmup"]
        changed = Settings(item for item in self._settings().items() if item[1].value != defaults.get(item[0], ...))
        values = {name: each.value for name, each in changed.items()}
        if self.profile:
            values["profile"] = self._profile_path or "profile.json"
        return values if self.skips_steps or rule_of(changed) else {"threshold": self.threshold} | values

    def _settings(self) -> Settings:
        values = {name: value for name, value in self if name in self.model_fields_set - {"secondary"}}
        values |= {SECONDARY + name: value for name, value in (self.secondary or {}).items()}
        values |= {FOR_THRESHOLD: True} if self.rule == "threshold" else {}
        given = values | {"profile": self._profile_path}
        return Settings((name, Setting(value, name, given[name])) for name, value in values.items())

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, build: Callable[[Any], Self]) -> Self:
        if isinstance(data, cls):
            return data
        settings = data if isinstance(data, Settings) else read_keys(data)
        check_together(settings)
        given = _nest({name: setting.value for name, setting in settings.items() if name != FOR_THRESHOLD})
        rule = rule_of(settings)
        if rule in (None, "floor"):
            given = {name: value for name, value in given.items() if name not in STEP_CACHE}  # those given as none
        implied = _implied_by(rule, given)
        config = build(implied | given)
        config.model_fields_set.difference_update(implied.keys() - given.keys())
        if config.profile is not None and isinstance(path := settings["profile"].given, str | os.PathLike):
            config._profile_path = unquote(os.fspath(path))
        return config

    @model_serializer(mode="wrap")
    def _dump(self, dump: Callable[[Self], dict[str, Any]], info: SerializationInfo) -> dict[str, Any]:
        """Only what loads again as the same rule."""
        unused = {name for name in RULE if self.skips_steps and not (name == "warmup" and self.forced_steps)}
        unused |= {name for name in ("plan", "computed_steps", "audit") if not getattr(self, name)}
        if self.min_steps == (0 if self.rule else MILD["min_steps"]):
            unused.add("min_steps")
        if self.rule in (None, "floor"):  # these would choose another
            unused |= {*BUDGETS, "payback"}
        values = dump(self)
        if (info.exclude_defaults or info.exclude_unset) and self.rule != "floor":
            needed = self.rule or "min_steps"  # even at its default value, or another config would load
            values.setdefault(needed, getattr(self, needed))
        return {name: value for name, value in values.items() if name not in unused}

    def __eq__(self, other: object) -> bool:
        """Wherever the profile lay."""
        return isinstance(other, DBCacheConfig) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash((self.speedup, self.computed_steps, self.plan, self.threshold))


def given_config(config: DBCacheConfig | Mapping[str, Any] | None, settings: Mapping[str, Any]) -> DBCacheConfig:
    """What a function's `config` and keywords ask for. With neither, what the environment does."""
    if config is None:
        return DBCacheConfig(**settings) if settings else DBCacheConfig.from_env()
    config = DBCacheConfig.model_validate(config)
    return config.overridden(settings) if settings else config


def unless_switched_off(config: DBCacheConfig) -> DBCacheConfig:
    return config.replace(enabled=False) if config.enabled and switched_off() else config


def _implied_by(rule: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values that follow from the rule, though nobody gave them."""
    if rule == "floor":
        budget = given["profile"].floor.budget
        if "computed_steps" in budget:
            budget["computed_steps"] = max(budget["computed_steps"], given.get("min_steps", 0))
        return {"rule": rule, **budget}
    return {"rule": rule, **(MILD if rule is None else {})}


def plain_values(config: DBCacheConfig) -> dict[str, Any]:
    """The settings that apply, ready for JSON. A profile is named, not spelled out."""
    profile = config.profile and (config._profile_path or repr(config.profile))
    values = config.model_dump(mode="json", exclude={"profile"})
    values |= {"speedup": config.speedup, "payback": config.payback, "profile": profile}
    return values | {name: getattr(config, name) for name in ("computed_steps", "min_steps") if getattr(config, name)}


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in flat.items() if not name.startswith(SECONDARY)}
    secondary = {name.removeprefix(SECONDARY): value for name, value in flat.items() if name not in values}
    return values | {"secondary": secondary} if secondary else values
