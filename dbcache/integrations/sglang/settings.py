"""SGLang's settings for cache-dit, in dbcache's."""

from enum import Enum, auto
from typing import Any

from dbcache.config import DBCacheConfig
from dbcache.config.rules import STEP_CACHE
from dbcache.integrations import common
from dbcache.integrations.sglang.stages import STAGE, find, is_warmup, log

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


class Wish(Enum):
    """What a request asks for."""

    NO_CACHE = auto()
    CACHE = auto()
    SGLANGS_MASK = auto()  # the steps that SGLang has chosen for MiniMax-H3's quality="high"


def wish_of(stage: Any, batch: Any) -> Wish:
    """As in SGLang, MiniMax-H3 has no cache if a request names a `quality` other than "high"."""
    params = batch.sampling_params
    if hasattr(stage, "_minimax_h3_quality"):
        stage._minimax_h3_quality = params.quality  # SGLang's settings for cache-dit follow it
        if params.quality == "high" and params.enable_cache_dit is not False:
            return Wish.SGLANGS_MASK
        if "quality" in getattr(params, "_explicit_fields", ()):
            return Wish.NO_CACHE
    # Some stages have further limits, which only concern a cache of blocks.
    return Wish.CACHE if find(STAGE)._cache_dit_requested_for_batch(stage, batch) else Wish.NO_CACHE


def request_config(own: DBCacheConfig, stage: Any, batch: Any, steps: int | tuple[int, int]) -> DBCacheConfig:
    """The request's `cache_dit_params`, over our variables, over SGLang's."""
    params, added = _split_params(batch.sampling_params.cache_dit_params)
    without_step_cache = dict.fromkeys((*STEP_CACHE, "profile")) if params else {}
    config = common.as_cache_dit(own.replace(**without_step_cache | added))
    if config.skips_steps:
        return config

    stage._cache_dit_request_overrides = params
    counts = steps if isinstance(steps, tuple) else (steps,)
    if is_warmup(batch):  # cache-dit has no mask for so few steps
        policy, first_mask, second_mask = "dynamic", None, None
    else:
        _, policy, first_mask, second_mask = stage._cache_dit_scm_masks(*counts)
    first = _rule_of(stage._build_cache_dit_config(counts[0], None, policy))
    first["mask"] = _joined(first_mask, second_mask)
    first["mask_policy"] = policy
    asked = _settings_in(params)
    ours = {name: getattr(config, name) for name in config.model_fields_set - asked - {"secondary"}}
    if len(counts) == 1:
        return DBCacheConfig(**first | ours, secondary=config.secondary)

    asked |= _settings_in(params.get("secondary") or {})
    second = _rule_of(stage._build_cache_dit_config(counts[1], None, policy, secondary=True))
    second = {name: value for name, value in second.items() if value != first[name] or name in asked}
    second |= {name: value for name, value in (config.secondary or {}).items() if name not in asked}
    if second_mask and 0 in second_mask and "mask" not in ours | second:  # cache-dit ends each expert's warm-up there
        second["warmup"] = min((first | ours | second)["warmup"], second_mask.index(0))
    return DBCacheConfig(**first | ours, secondary=second)


def _split_params(given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A request's `cache_dit_params`: those of SGLang, which checks them, and those that dbcache adds."""
    added = {}
    if isinstance(given, dict):
        added = {key: given[key] for key in _ADDED_KEYS if key in given}
        given = {key: value for key, value in given.items() if key not in added}
    params = find("cache.cache_dit_integration:resolve_cache_dit_request_overrides")(given)
    clashes = [key for key in STEP_CACHE if added.get(key) is not None]
    if params and clashes:
        raise ValueError(
            f"dbcache: {clashes[0]} plans the steps itself, so remove {', '.join(params)} from cache_dit_params"
        )
    return params, added


def _settings_in(params: dict[str, Any]) -> set[str]:
    return {_SETTING_OF[key] for key in params if key in _SETTING_OF}


def _joined(first: list[int] | None, second: list[int] | None) -> list[int] | str | None:
    """SGLang has a mask for each expert, and dbcache has one for the request."""
    if not first:
        return None
    return common.for_any_steps(first) if second is None else first + second


def _rule_of(theirs: Any) -> dict[str, Any]:
    if theirs.enable_dmd:
        log().warning_once("dbcache lacks the DMD forecaster, and uses taylor")
    forecast = "taylor" if theirs.enable_taylorseer or theirs.enable_dmd else "reuse"
    return {name: getattr(theirs, key) for key, name in _NUMBERS.items()} | {"forecast": forecast}
