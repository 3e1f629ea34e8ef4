"""cache-dit's YAML files and dictionaries, as its own classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dbcache.config.files import MAX_BYTES
from dbcache.files import read_text
from dbcache.integrations.cache_dit.masks import steps_mask
from dbcache.integrations.cache_dit.options import DBCacheConfig, TaylorSeerCalibratorConfig, refuse

Source = str | Path | Mapping[str, Any]
_OTHER_SECTIONS = ("parallelism_config", "attention_backend", "quantize_config")


def load_options(path_or_dict: Source, reset: bool = False) -> dict[str, Any]:
    """The keywords for `enable_cache`. With `reset`, what the source does not name is None."""
    given = path_or_dict if isinstance(path_or_dict, Mapping) else yaml.safe_load(read_text(path_or_dict, MAX_BYTES))
    data = _mapping(given, path_or_dict)
    refuse("load_configs", {name: data.pop(name, None) for name in _OTHER_SECTIONS})
    if "cache_config" in data:
        refuse("load_configs", {name: value for name, value in data.items() if name != "cache_config"})
        data = _mapping(data["cache_config"], path_or_dict)
    if isinstance(preset := data.get("steps_computation_mask"), str):
        data["steps_computation_mask"] = steps_mask(total_steps=data.get("num_inference_steps"), mask_policy=preset)
    forecasts = data.pop("enable_taylorseer", False)
    order = data.pop("taylorseer_order", 1)
    cache_type = data.pop("taylorseer_cache_type", "residual")
    data.pop("enable_encoder_taylorseer", None)  # one forecast serves both streams
    refuse("load_configs", {name: data.pop(name, None) or None for name in ("enable_dmd", "enable_foca")})
    options: dict[str, Any] = {"cache_config": (DBCacheConfig().reset() if reset else DBCacheConfig()).update(**data)}
    if forecasts:
        options["calibrator_config"] = TaylorSeerCalibratorConfig(
            taylorseer_order=order, calibrator_cache_type=cache_type
        )
    return options


def load_configs(path_or_dict: Source, return_dict: bool = True, *, reset: bool = False) -> Any:
    configs = dict.fromkeys(("cache_config", "calibrator_config", *_OTHER_SECTIONS)) | load_options(path_or_dict, reset)
    return configs if return_dict else tuple(configs.values())


def _mapping(data: Any, source: Source) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise ValueError(f"{source} must hold cache-dit's settings by name, such as max_warmup_steps: 4")
    return dict(data)
