"""vLLM-Omni's settings for a cache, in dbcache's."""

import functools
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from dbcache import DBCacheConfig
from dbcache.config.fields import Settings
from dbcache.config.keys import read_keys
from dbcache.config.merging import merged
from dbcache.integrations import common
from dbcache.masks import presets

BACKEND = "dbcache"
LOW_NOISE = {"warmup": 2, "max_cached": 20}  # what vLLM-Omni fixes for Wan2.2's second expert

GO_WITHOUT = "run without --cache-backend dbcache and the DBCACHE_ variables"
STACK = "vllm_omni.diffusion."
_READ_BY_MINIMAX_H3 = "minimax_h3_"  # the start of the keys in --cache-config that set up its own AdaLN cache

logger = logging.getLogger("vllm.dbcache")  # vLLM prints the loggers below its own
find = functools.cache(pkgutil.resolve_name)


def read_settings(cache_config: Any) -> DBCacheConfig:
    """The DBCACHE_ variables over `--cache-config`."""
    return DBCacheConfig.from_settings(merged(changed_settings(cache_config), common.own_settings()))


def changed_settings(cache_config: Any) -> Settings:
    """What one of the stack's cache configs changes from its defaults, which are ours too."""
    given = dict(vars(cache_config))
    extra = given.pop("_extra_params")
    defaults = vars(type(cache_config)())
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    ours = {name: value for name, value in extra.items() if not name.startswith(_READ_BY_MINIMAX_H3)}
    return read_keys(changed | ours)


def settings_of_request(server: DBCacheConfig, params: Any) -> DBCacheConfig:
    """The request's `extra_args["dbcache"]` over its `quality`, over the server's settings."""
    asked = (params.extra_args or {}).get(BACKEND) or {}
    if not isinstance(asked, Mapping):
        raise ValueError(f'dbcache: a request gave {asked!r}, but must give settings, such as {{"speedup": 2}}')
    if "cache_config" in asked:  # which could hide the next two
        raise ValueError('dbcache: a request cannot give cache_config. Give its settings directly, as {"speedup": 2}')
    if asked.get("profile") is not None:  # a client must not name files on the server
        raise ValueError("dbcache: a request cannot give a profile. Set DBCACHE_PROFILE on the server")
    if "audit" in asked:  # which would double its work
        raise ValueError("dbcache: a request cannot ask for an audit. Set DBCACHE_AUDIT on the server")
    if params.quality == "lossless":
        server = server.replace(enabled=False)
    return server.overridden(DBCacheConfig.model_validate(asked)) if asked else server


def guidance_of(params: Any, model: Any = None) -> dict[str, float]:
    """The scales that a request gave, under diffusers' names, so that a profile made there fits."""
    scales = {"guidance_scale": params.guidance_scale} if params.guidance_scale_provided else {}
    if params.guidance_scale_2 not in (None, params.guidance_scale):
        scales["guidance_scale_2"] = params.guidance_scale_2
    if params.true_cfg_scale is not None or getattr(model, "guidance_embeds", False):
        scales["true_cfg_scale"] = params.true_cfg_scale or 1.0
    return scales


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
