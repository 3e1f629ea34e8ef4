"""Dictionaries of settings, under our names or those of cache-dit, vLLM-Omni and TensorRT-LLM."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter

from dbcache.config.fields import FIELDS, PEERS, RULE, SECONDARY, Setting, Settings, read, read_taylorseer, suggest
from dbcache.config.rules import FOR_THRESHOLD, STEP_CACHE

PEER_NAMES = {key: name for name, peers in PEERS.items() for key in peers.keys.split()}
OBSERVED = ("enable_separate_cfg", "num_inference_steps")
# Peer keys that we don't honour, with the defaults at which that makes no difference. Null is one too.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "cache_type": ("DBCache",),
    "cache_backend": ("cache_dit",),
    "cfg_compute_first": (False,),
    "cfg_diff_compute_separate": (True,),
    "max_accumulated_residual_diff_threshold": (),
    "force_refresh_step_hint": (),
    "force_refresh_step_policy": ("once",),
    "l1_hidden_states_diff_threshold": (),
    "important_condition_threshold": (0.0,),
    "downsample_factor": (1,),
    "enable_encoder_taylorseer": (False, True),  # the default differs between files and code
    "taylorseer_cache_type": ("residual",),
    "calibrator_cache_type": ("residual",),
    "enable_foca": (False,),
    "enable_dmd": (False,),
    "dmd_history": (6,),
    "dmd_rank": (0,),
    "dmd_ridge": (1e-8,),
    "dmd_svd_precision": ("medium",),
    "rel_l1_thresh": (0.2,),
    "coefficients": (),
    "parallelism_config": (),
    "quantize_config": (),
    "attention_backend": (),
}
CACHE_DIT_DEFAULTS = {"fn": 8, "threshold": 0.08, "warmup": 8, "max_consecutive": None}


def read_keys(data: Any, source: str = "", *, fill_defaults: bool = True) -> Settings:
    """The settings in a dictionary or a config object. `source` is the file that it came from.

    With `fill_defaults`, keys that cache-dit's `cache_config` section leaves out take cache-dit's defaults.
    """
    keys = _as_dict(data, source or "a config")
    where = f" in {source}" if source else ""
    if "cache_config" not in keys:
        return _read(keys.items(), "", where)
    section = _as_dict(keys.pop("cache_config"), f"cache_config{where}")
    settings = _read([*keys.items(), *section.items()], "", where)
    settings[FOR_THRESHOLD] = Setting(True, f"cache_config{where}", section)
    # The serving stacks use this section's name too, with their own defaults. They name the backend.
    if fill_defaults and "cache_backend" not in keys | section and not settings.keys() & STEP_CACHE:
        for name, value in CACHE_DIT_DEFAULTS.items():
            settings.setdefault(name, Setting(value, f"cache-dit's default {name}{where}", value))
    return settings


def _as_dict(data: Any, origin: str) -> dict[Any, Any]:
    if isinstance(data, BaseModel):
        return {name: value for name, value in data if name in data.model_fields_set}
    if is_dataclass(data) and not isinstance(data, type):
        # A peer's config class also has fields for its other caches, which don't count until they are set.
        defaults = {
            each.name: each.default if each.default_factory is MISSING else each.default_factory()
            for each in fields(data)
            if each.name not in (*FIELDS, *PEER_NAMES, *UNSUPPORTED)
        }
        return {key: value for key, value in vars(data).items() if key not in defaults or value != defaults[key]}
    if isinstance(data, Mapping):
        return dict(data)
    raise ValueError(f"{origin} must be a dictionary of settings, but is {data!r:.80}")


def _read(items: Iterable[tuple[Any, Any]], expert: str, where: str) -> Settings:
    settings = Settings()
    for key, given in items:
        origin = f"{expert}{key}{where}"
        name = PEER_NAMES.get(key, key)
        if key not in FIELDS and (key != "secondary" or given is not None):
            settings[FOR_THRESHOLD] = Setting(True, origin, given)
        # The peers write null for "not given". A null limit, though, is no limit.
        unset = given is None and key in (*PEER_NAMES, *UNSUPPORTED, "secondary") and name != "max_consecutive"
        if unset or key in OBSERVED:
            continue
        if key in UNSUPPORTED:
            if not any(_same(given, default) for default in UNSUPPORTED[key]):
                raise ValueError(f"{origin} is {given!r:.80}, which dbcache does not support: remove it")
        elif name not in (*FIELDS, "secondary"):
            known = [*FIELDS, "secondary", *PEER_NAMES, *OBSERVED]
            raise ValueError(f"{origin} is not a setting: {suggest(str(key), known)}")
        elif expert and name not in RULE:
            raise ValueError(f"{origin} holds for the whole request: move it out of secondary")
        elif name == "secondary":
            settings |= _read(_as_dict(given, origin).items(), SECONDARY, where)
        else:
            setting = read_taylorseer(origin, given) if key == "enable_taylorseer" else read(name, origin, given)
            first = settings.setdefault(expert + name, setting)
            if first.value != setting.value:
                raise ValueError(f"{first.origin} is {first.given!r} and {origin} is {given!r}: keep one")
    return settings


def _same(given: Any, default: Any) -> bool:
    """Values from YAML arrive as text."""
    try:
        if isinstance(default, str):
            return str(given).lower() == default.lower()
        return bool(TypeAdapter(type(default)).validate_python(given) == default)
    except ValueError:
        return False
