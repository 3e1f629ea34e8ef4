"""vLLM-Omni's settings for a cache, in dbcache's."""

import functools
import logging
import pkgutil
from collections.abc import Sequence
from typing import Any

from dbcache import DBCacheConfig
from dbcache.integrations import common
from dbcache.masks import presets

BACKEND = "dbcache"
LOW_NOISE = {"warmup": 2, "max_cached": 20}  # what vLLM-Omni fixes for Wan2.2's second expert

GO_WITHOUT = "run without --cache-backend dbcache and the DBCACHE_ variables"
STACK = "vllm_omni.diffusion."

logger = logging.getLogger("vllm.dbcache")  # vLLM prints the loggers below its own
find = functools.cache(pkgutil.resolve_name)


def read_settings(cache_config: Any) -> DBCacheConfig:
    """The DBCACHE_ variables over `--cache-config`, whose defaults are ours too."""
    given = dict(vars(cache_config))
    extra, defaults = given.pop("_extra_params"), vars(type(cache_config)())
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    return DBCacheConfig.model_validate(changed | extra).overridden(common.own_config())


def fit_to_experts(config: DBCacheConfig, steps: Sequence[int]) -> dict[str, Any]:
    """The changes that make the threshold rule vLLM-Omni's, for experts that run these numbers of steps."""
    if config.skips_steps:
        return {}
    changes: dict[str, Any] = {}
    if config.mask in presets.BINS:
        mask = _preset_mask(config.mask, steps[0])
        # With one expert, fewer steps may run than were asked for, as in image-to-image.
        changes["mask"] = mask and (mask + "1" * steps[1] if len(steps) > 1 else common.for_any_steps(mask))
    if len(steps) > 1:
        secondary = changes["secondary"] = LOW_NOISE | dict(config.secondary or {})
        if (preset := secondary.get("mask", config.mask)) in presets.BINS:
            mask = secondary["mask"] = _preset_mask(preset, steps[1])
            if mask and "0" in mask:
                secondary["warmup"] = min(secondary["warmup"], mask.index("0"))
    return changes


def _preset_mask(preset: str, steps: int) -> str | None:
    if steps < 8 and steps not in (4, 6):
        return None  # cache-dit has no preset this short, and vLLM-Omni goes without
    return "".join(map(str, find("cache_dit:steps_mask")(mask_policy=preset, total_steps=steps)))
