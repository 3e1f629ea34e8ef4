"""cache-dit's caching interface, translated to dbcache's. See docs/migrating.md.

import dbcache.integrations.cache_dit as cache_dit
"""

import weakref
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from enum import Enum
from itertools import groupby, takewhile
from typing import Any, NamedTuple, Self, TypeVar

from torch import nn

import dbcache
from dbcache.adapters.models import find_experts, find_stacks
from dbcache.masks import bins, fit_mask, presets
from dbcache.stats import Decision, logger

__all__ = [
    "BasicCacheConfig",
    "BlockAdapter",
    "CacheStats",
    "DBCacheConfig",
    "ForwardPattern",
    "ParamsModifier",
    "TaylorSeerCalibratorConfig",
    "disable_cache",
    "enable_cache",
    "refresh_context",
    "steps_mask",
    "summary",
]

# The models, by the start of their class's name, whose guidance cache-dit takes for a second call.
_SEPARATE_CFG = (
    "BooguImage",
    "Chroma",
    "ChronoEdit",
    "CogView4",
    "Cosmos",
    "GlmImage",
    "Helios",
    "HunyuanImage",
    "HunyuanVideo15",
    "JoyImage",
    "Kandinsky5",
    "Krea2",
    "LongCatImage",
    "OvisImage",
    "QwenImage",
    "SkyReelsV2",
    "Wan",
)
# cache-dit's presets from 10 to 15 steps.
_SHORT_BINS = {
    "slow": ((4, 2, 2, 2, 1), (1, 1, 1, 1)),
    "medium": ((4, 2, 1, 1, 1), (1, 1, 2, 2)),
    "fast": ((3, 1, 1, 1, 1), (1, 2, 2, 3)),
    "ultra": ((2, 1, 1, 1, 1), (1, 2, 3, 3)),
}
_ENDLESS = 10_000  # more steps than any request has
_Target = TypeVar("_Target")


class ForwardPattern(Enum):
    """Accepted and not read: dbcache observes what the blocks take and return."""

    Pattern_0 = 0
    Pattern_1 = 1
    Pattern_2 = 2
    Pattern_3 = 3
    Pattern_4 = 4
    Pattern_5 = 5


class _Options:
    """None means "leave as it is" in a modifier or a refresh."""

    def update(self, **changes: Any) -> Self:
        _refuse(type(self).__name__, {name: value for name, value in changes.items() if name not in vars(self)})
        vars(self).update({name: value for name, value in changes.items() if value is not None})
        return self

    def reset(self, **changes: Any) -> Self:
        """Keep only the named fields."""
        vars(self).update(dict.fromkeys(vars(self)))
        return self.update(**changes)


@dataclass(kw_only=True)
class DBCacheConfig(_Options):
    """cache-dit's fields and defaults. Those that dbcache lacks are refused unless they keep their default."""

    cache_type: Any = "DBCache"
    Fn_compute_blocks: int = 8
    Bn_compute_blocks: int = 0
    residual_diff_threshold: float = 0.08
    max_accumulated_residual_diff_threshold: float | None = None
    max_warmup_steps: int = 8
    warmup_interval: int = 1
    max_cached_steps: int = -1
    max_continuous_cached_steps: int = -1
    enable_separate_cfg: bool | None = None
    cfg_compute_first: bool = False
    cfg_diff_compute_separate: bool = True
    num_inference_steps: int | None = None
    steps_computation_mask: Sequence[int] | None = None
    steps_computation_policy: str = "dynamic"
    force_refresh_step_hint: int | None = None
    force_refresh_step_policy: str = "once"


BasicCacheConfig = DBCacheConfig


@dataclass(kw_only=True)
class TaylorSeerCalibratorConfig(_Options):
    enable_calibrator: bool = True
    enable_encoder_calibrator: bool = True
    calibrator_cache_type: str = "residual"
    taylorseer_order: int = 1


@dataclass
class ParamsModifier:
    """The settings that differ for one list of blocks. As in cache-dit, its calibrator needs a `cache_config`."""

    cache_config: DBCacheConfig | None = None
    calibrator_config: TaylorSeerCalibratorConfig | None = None


@dataclass
class BlockAdapter:
    """Names the transformers and their lists of blocks. Without a `pipe`, steps are counted by calls."""

    pipe: Any = None
    transformer: Any = None
    blocks: Any = None
    _: KW_ONLY
    params_modifiers: Any = None
    has_separate_cfg: bool = False
    # cache-dit needs these to swap the blocks for its own. dbcache leaves them in place.
    blocks_name: Any = None
    dummy_blocks_names: Any = None
    forward_pattern: Any = None
    check_forward_pattern: bool | None = None
    check_num_outputs: bool = False
    patch_functor: InitVar[Any] = None
    auto: InitVar[bool] = False

    def __post_init__(self, patch_functor: Any, auto: bool) -> None:
        _refuse("BlockAdapter", {"patch_functor": patch_functor, "auto": auto or None})


@dataclass
class CacheStats:
    """Of one list of blocks in the latest request. Steps count from its first, and `cfg_` is a step's second call."""

    cached_steps: list[int] = field(default_factory=list)
    residual_diffs: dict[str, float] = field(default_factory=dict)
    cfg_cached_steps: list[int] = field(default_factory=list)
    cfg_residual_diffs: dict[str, float] = field(default_factory=dict)
    accumulated_cached_steps: int = 0
    cfg_accumulated_cached_steps: int = 0
    accumulated_executed_steps: int = 0
    accumulated_transformer_executed_steps: int = 0


class _Context(NamedTuple):
    """cache-dit's unit: a list of blocks, with settings of its own."""

    blocks: list[nn.Module]
    config: DBCacheConfig
    calibrator: TaylorSeerCalibratorConfig | None = None

    def modified(self, config: Any, calibrator: Any) -> "_Context":
        return _Context(
            self.blocks,
            _laid_over(self.config, config, DBCacheConfig),
            _laid_over(self.calibrator, calibrator, TaylorSeerCalibratorConfig),
        )


class _Enabled(NamedTuple):
    target: weakref.ref[Any]  # the pipeline, or the bare model itself
    cache: dbcache.Cache
    expert: str  # the model's name in the stats
    contexts: list[_Context]


_enabled: weakref.WeakKeyDictionary[nn.Module, _Enabled] = weakref.WeakKeyDictionary()


def enable_cache(
    pipe_or_adapter: _Target,
    cache_config: DBCacheConfig | None = None,
    calibrator_config: TaylorSeerCalibratorConfig | None = None,
    params_modifiers: Any = None,
    **others: Any,
) -> _Target:
    """Cache a pipeline, a `BlockAdapter` or a bare transformer, and return it."""
    _refuse("enable_cache", others)
    adapter = pipe_or_adapter if isinstance(pipe_or_adapter, BlockAdapter) else _adapter_for(pipe_or_adapter)
    if adapter.params_modifiers and params_modifiers:
        raise ValueError("params_modifiers is given to both BlockAdapter and enable_cache: keep one")
    modifiers = iter(_flatten(adapter.params_modifiers or params_modifiers))
    base = _Context([], DBCacheConfig(enable_separate_cfg=adapter.has_separate_cfg))
    base = base.modified(cache_config, calibrator_config)
    contexts: dict[nn.Module, list[_Context]] = {}
    for model, blocks in _lists_of(adapter):
        context, modifier = base._replace(blocks=list(blocks)), next(modifiers, ParamsModifier())
        if not isinstance(modifier, ParamsModifier):
            raise TypeError(f"params_modifiers holds a {type(modifier).__name__}, but takes only ParamsModifier")
        if modifier.cache_config is not None:
            context = context.modified(modifier.cache_config, modifier.calibrator_config)
        contexts.setdefault(model, []).append(context)
    if adapter.pipe is None:
        _enable({model: {model: own} for model, own in contexts.items()})
    elif set(contexts) == set(find_experts(adapter.pipe).values()):
        _enable({adapter.pipe: contexts})
    else:
        raise ValueError(
            f"BlockAdapter's transformer= must be the pipeline's {' and '.join(find_experts(adapter.pipe))}. "
            "To cache other models, leave pipe= out and give num_inference_steps"
        )
    return pipe_or_adapter


def refresh_context(
    transformer: nn.Module,
    *,
    cache_config: DBCacheConfig | None = None,
    calibrator_config: TaylorSeerCalibratorConfig | None = None,
    verbose: bool = False,
    **changes: Any,
) -> None:
    """Begin a new request on a bare transformer. The changes, such as `num_inference_steps`, stay in force."""
    if changes and cache_config is not None:
        raise ValueError(f"refresh_context has {', '.join(changes)} beside cache_config: move them into it")
    cache_config = cache_config or DBCacheConfig().reset(**changes)
    enabled = _enabled.get(transformer)
    if enabled is None or enabled.target() is not transformer:
        logger.warning("refresh_context does nothing here: it is for a transformer that was enabled with no pipeline")
        return
    contexts = [context.modified(cache_config, calibrator_config) for context in enabled.contexts]
    _enable({transformer: {transformer: contexts}})
    if verbose:
        logger.info("refreshed: %s", _enabled[transformer].cache.config.to_python())


def disable_cache(pipe_or_adapter: Any) -> None:
    targets = [_enabled[model].target for model in _models_of(pipe_or_adapter) if model in _enabled]
    for model, enabled in list(_enabled.items()):
        if enabled.target in targets:
            dbcache.disable_cache(enabled.target())
            del _enabled[model]


def summary(adapter_or_others: Any, details: bool = False, logging: bool = True) -> list[CacheStats]:
    """One entry for each list of blocks that ran, then each transformer's last. `logging` prints the timeline."""
    enabled = [_enabled[model] for model in _models_of(adapter_or_others) if model in _enabled]
    of_lists, of_models = [], []
    for each in enabled:
        decisions: dict[str, list[Decision]] = {}
        for decision in each.cache.stats.decisions:
            if decision.expert.partition("[")[0] == each.expert:
                decisions.setdefault(decision.expert, []).append(decision)
        own = [_stats_of(made) for made in decisions.values()] or [CacheStats()]
        of_lists += own
        of_models.append(own[-1])
    for cache in dict.fromkeys(each.cache for each in enabled) if logging else ():
        print(cache.stats)
    return of_lists + of_models or [CacheStats()]


def steps_mask(
    compute_bins: Sequence[int] | None = None,
    cache_bins: Sequence[int] | None = None,
    total_steps: int | None = None,
    mask_policy: str = "medium",
) -> list[int]:
    """cache-dit's masks, also from 10 to 27 steps, where dbcache's presets differ."""
    if compute_bins is not None and cache_bins is not None:
        length = sum(compute_bins) + sum(cache_bins)
        if length < (total_steps or 0):
            raise ValueError(f"compute_bins and cache_bins cover {length} steps, but total_steps is {total_steps}")
        return list(map(int, bins.fit(compute_bins, cache_bins, length)[:total_steps]))
    if mask_policy not in presets.BINS:
        raise ValueError(f"mask_policy is {mask_policy!r}, but must be one of {', '.join(presets.BINS)}")
    if total_steps is None or total_steps < 1:
        raise ValueError(f"total_steps is {total_steps!r}, but a preset needs a whole number from 1")
    if not 10 <= total_steps < presets.STEPS:
        return list(map(int, fit_mask(mask_policy, total_steps)))
    compute, cache = (_SHORT_BINS if total_steps < 16 else presets.BINS)[mask_policy]
    return [*map(int, bins.trim(compute, cache, total_steps)[:-1]), 1]


def __getattr__(name: str) -> Any:
    raise AttributeError(f"dbcache does not have cache-dit's {name}. It has {', '.join(__all__)}")


def _adapter_for(target: Any) -> BlockAdapter:
    """As cache-dit's registry: a cache for each list of blocks, with two exceptions."""
    models = list(find_experts(target).values())
    name, lists = type(models[0]).__name__, [find_stacks(model) for model in models]
    if name.startswith("FluxTransformer") and not type(target).__name__.startswith("VisualCloze"):
        lists = [[[block for blocks in own for block in blocks]] for own in lists]
    elif name.startswith("AuraFlow"):
        lists = [own[-1:] for own in lists]
    return BlockAdapter(
        pipe=None if isinstance(target, nn.Module) else target,
        transformer=models,
        blocks=[[nn.ModuleList(blocks) for blocks in own] for own in lists],
        has_separate_cfg=name.startswith(_SEPARATE_CFG),
    )


def _lists_of(adapter: BlockAdapter) -> list[tuple[nn.Module, nn.ModuleList]]:
    """Each list of blocks with its transformer, in the order of the modifiers."""
    models = _flatten(adapter.transformer)
    nested = _flatten(adapter.blocks, depth=1) if len(models) > 1 else [adapter.blocks]
    lists = [_flatten(own) for own in nested]
    are_lists = all(own and all(isinstance(blocks, nn.ModuleList) for blocks in own) for own in lists)
    if len(models) != len(lists) or not are_lists:
        raise ValueError("BlockAdapter needs transformer=, and blocks= with one or more ModuleLists for each")
    return [(model, blocks) for model, own in zip(models, lists, strict=True) for blocks in own]


def _enable(targets: dict[Any, dict[nn.Module, list[_Context]]]) -> None:
    """One `dbcache.Cache` for each target. All settings are checked before the first is touched."""
    arguments = {target: _arguments(target, contexts) for target, contexts in targets.items()}
    for target, contexts in targets.items():
        for model in contexts:
            if model in _enabled and _enabled[model].target() is not target:
                disable_cache(model)
        cache = dbcache.enable_cache(target, each_list=True, **arguments[target])
        for name, model in find_experts(target).items():
            _enabled[model] = _Enabled(weakref.ref(target), cache, name, contexts[model])


def _arguments(target: Any, contexts: dict[nn.Module, list[_Context]]) -> dict[str, Any]:
    """What `dbcache.enable_cache` takes for these contexts."""
    cached = [context for model in find_experts(target).values() for context in _with_blocks_to_skip(contexts[model])]
    first, *later = (_settings(context) for context in cached)
    if any(settings != later[0] for settings in later):
        raise ValueError("params_modifiers may set the first list of blocks apart, but all later ones must be alike")
    arguments = {
        "config": dbcache.DBCacheConfig(**first, secondary=later[0] if later else first),
        "blocks": [context.blocks for context in cached],
    }
    if not isinstance(target, nn.Module):
        return arguments
    counts = {(each.config.num_inference_steps, bool(each.config.enable_separate_cfg)) for each in cached}
    if len(counts) > 1:
        raise ValueError("num_inference_steps and enable_separate_cfg must be the same for a transformer's lists")
    steps, separate_cfg = counts.pop()
    return arguments | {"steps": _ENDLESS if steps is None else steps, "calls_per_step": 2 if separate_cfg else 1}


def _with_blocks_to_skip(contexts: list[_Context]) -> list[_Context]:
    """cache-dit lets Fn and Bn fill a list, as its default does with FLUX.2's 8 double blocks. That list just runs."""
    kept = []
    for context in contexts:
        settings = _settings(context)
        if settings["fn"] + settings["bn"] != len(context.blocks):
            kept.append(context)
    return kept or contexts


def _settings(context: _Context) -> dict[str, Any]:
    """A context's settings, under dbcache's names."""
    keys = vars(context.config) | _forecast(context.calibrator)
    if (mask := context.config.steps_computation_mask) is not None:
        keys["steps_computation_mask"] = _endless_bins(mask)
    own = dbcache.DBCacheConfig(**keys)
    if mask is not None:
        own = own.replace(warmup=min(own.warmup, len(list(takewhile(bool, mask)))))
    return {name: value for name, value in own if name in own.model_fields_set} | {"mask": own.mask}


def _endless_bins(mask: Sequence[int]) -> str:
    """cache-dit cuts a mask that is too long, and reads zeros past the end of one that is too short."""
    if any(flag not in (0, 1) for flag in mask):
        raise ValueError(f"steps_computation_mask is {mask!r:.80}, but must be a list of 0 and 1, as from steps_mask")
    runs = [len(list(run)) for _, run in groupby([1, *map(int, mask[1:]), 0])]
    runs[-1] = _ENDLESS
    return "/".join(",".join(map(str, sizes)) for sizes in (runs[::2], runs[1::2]))


def _forecast(calibrator: TaylorSeerCalibratorConfig | None) -> dict[str, Any]:
    if calibrator is not None and bool(calibrator.enable_calibrator) != bool(calibrator.enable_encoder_calibrator):
        raise ValueError("enable_calibrator and enable_encoder_calibrator must be equal: one forecast serves both")
    if calibrator is None or not calibrator.enable_calibrator or calibrator.taylorseer_order == 0:
        return {"forecast": "reuse", "taylor_order": 1}
    keys = ("taylorseer_order", "calibrator_cache_type")
    return {"forecast": "taylor"} | {key: getattr(calibrator, key) for key in keys}


def _laid_over(below: Any, above: Any, kind: Any) -> Any:
    if above is None:
        return below
    if type(above) is not kind:
        given = f"{type(above).__module__}.{type(above).__name__}"
        raise TypeError(f"{given} is not supported: give a {kind.__name__} of {__name__}")
    return replace(above if below is None else below).update(**vars(above))


def _stats_of(decisions: list[Decision]) -> CacheStats:
    stats = CacheStats(accumulated_transformer_executed_steps=len(decisions))
    branches = (stats.cached_steps, stats.residual_diffs), (stats.cfg_cached_steps, stats.cfg_residual_diffs)
    for step, (_, calls) in enumerate(groupby(decisions, key=lambda decision: decision.step)):
        stats.accumulated_executed_steps += 1
        for call, (cached, differences) in zip(calls, branches, strict=False):
            if call.skipped:
                cached.append(step)
            if call.difference is not None:
                differences[str(step)] = call.difference
    stats.accumulated_cached_steps = len(stats.cached_steps)
    stats.cfg_accumulated_cached_steps = len(stats.cfg_cached_steps)
    return stats


def _models_of(target: Any) -> list[nn.Module]:
    return _flatten(target.transformer) if isinstance(target, BlockAdapter) else list(find_experts(target).values())


def _flatten(nested: Any, depth: int = 3) -> list[Any]:
    if depth and isinstance(nested, list | tuple):
        return [item for part in nested for item in _flatten(part, depth - 1)]
    return [] if nested is None else [nested]


def _refuse(owner: str, arguments: dict[str, Any]) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise TypeError(f"dbcache's {owner} does not support {', '.join(names)}: see docs/migrating.md")
