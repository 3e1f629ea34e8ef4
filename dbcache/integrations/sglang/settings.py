"""SGLang's settings for cache-dit, in dbcache's."""

from typing import Any

from dbcache.config import DBCacheConfig
from dbcache.config.rules import STEP_CACHE
from dbcache.integrations import common
from dbcache.integrations.sglang.stages import find, is_warmup, log

# The keys of a request's `cache_dit_params`: SGLang's, by the setting that each gives, and those that we add.
_NUMBERS = {
    "Fn_compute_blocks": "fn",
    "Bn_compute_blocks": "bn",
    "max_warmup_steps": "warmup",
    "residual_diff_threshold": "threshold",
    "max_continuous_cached_steps": "max_consecutive",
    "taylorseer_order": "taylor_order",
}
_SETTING_OF = (
    _NUMBERS
    | dict.fromkeys(("enable_taylorseer", "enable_dmd"), "forecast")
    | dict.fromkeys(("scm_preset", "scm_compute_bins", "scm_cache_bins"), "mask")
    | {"scm_policy": "mask_policy"}
)
_ADDED_KEYS = (*STEP_CACHE, "payback")


def request_config(own: DBCacheConfig, stage: Any, batch: Any, steps: Any) -> DBCacheConfig:
    """The request's `cache_dit_params`, over our variables, over SGLang's."""
    params, added = batch.sampling_params.cache_dit_params, {}
    if isinstance(params, dict):
        added = {key: params[key] for key in _ADDED_KEYS if key in params}
        params = {key: value for key, value in params.items() if key not in added}
    params = find("cache.cache_dit_integration:resolve_cache_dit_request_overrides")(params)
    if params and (clashes := [key for key in STEP_CACHE if added.get(key) is not None]):
        raise ValueError(
            f"dbcache: {clashes[0]} plans the steps itself, so remove {', '.join(params)} from cache_dit_params"
        )
    config = common.as_cache_dit(own.replace(**(dict.fromkeys(STEP_CACHE) if params else {}) | added))
    if config.skips_steps:
        return config

    stage._cache_dit_request_overrides = params
    counts = [count for count in stage._cache_dit_step_counts(steps) if count is not None]
    # cache-dit has no mask for the few steps of a warm-up.
    _, policy, *masks = (None, "dynamic", None, None) if is_warmup(batch) else stage._cache_dit_scm_masks(*counts)
    first = _rule_of(stage._build_cache_dit_config(counts[0], None, policy))
    mask = masks[0] and (masks[0] + masks[1] if isinstance(steps, tuple) else common.for_any_steps(masks[0]))
    first |= {"mask": mask, "mask_policy": policy}
    asked = {_SETTING_OF[key] for key in params if key in _SETTING_OF}
    ours = {name: getattr(config, name) for name in config.model_fields_set - asked - {"secondary"}}
    if len(counts) == 1 or stage._cache_dit_secondary_uses_primary_config():
        return DBCacheConfig(**first | ours, secondary=config.secondary)

    asked |= {_SETTING_OF[key] for key in params.get("secondary") or () if key in _SETTING_OF}
    second = _rule_of(stage._build_cache_dit_config(counts[1], None, policy, secondary=True))
    second = {name: value for name, value in second.items() if value != first[name] or name in asked}
    second |= {name: value for name, value in (config.secondary or {}).items() if name not in asked}
    if masks[1] and 0 in masks[1] and "mask" not in ours | second:  # cache-dit ends each expert's warm-up there
        second["warmup"] = min((first | ours | second)["warmup"], masks[1].index(0))
    return DBCacheConfig(**first | ours, secondary=second)


def _rule_of(theirs: Any) -> dict[str, Any]:
    if theirs.enable_dmd:
        log().warning_once("dbcache lacks the DMD forecaster, and uses taylor")
    forecast = "taylor" if theirs.enable_taylorseer or theirs.enable_dmd else "reuse"
    return {name: getattr(theirs, key) for key, name in _NUMBERS.items()} | {"forecast": forecast}
