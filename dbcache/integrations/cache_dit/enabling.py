"""cache-dit's functions: each list of blocks that it would cache becomes a part of one `dbcache.Cache`."""

import functools
import weakref
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

import dbcache
from dbcache.adapters.models import find_experts, find_stacks
from dbcache.integrations.cache_dit.options import (
    BlockAdapter,
    Context,
    DBCacheConfig,
    ParamsModifier,
    TaylorSeerCalibratorConfig,
    refuse,
    settings_of,
)
from dbcache.integrations.cache_dit.stats import CacheStats, stats_of
from dbcache.integrations.cache_dit.step_cache import CountedExperts, step_cache_config
from dbcache.integrations.common import ENDLESS
from dbcache.stats import Decision, Stats, logger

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
_Target = TypeVar("_Target")


class _Enabled(NamedTuple):
    target: weakref.ref[Any]  # the pipeline, or the bare model itself
    cache: dbcache.Cache
    expert: str  # the model's name in the stats
    contexts: list[Context]
    paths: list[list[str]]  # of each context's blocks, since a stack may replace them by compiled ones
    step_cache: CountedExperts | None = None  # in place of the contexts


_enabled: weakref.WeakKeyDictionary[nn.Module, _Enabled] = weakref.WeakKeyDictionary()


def enable_cache(
    pipe_or_adapter: _Target,
    cache_config: DBCacheConfig | None = None,
    calibrator_config: TaylorSeerCalibratorConfig | None = None,
    params_modifiers: Any = None,
    **others: Any,
) -> _Target:
    """Cache a pipeline, a `BlockAdapter` or a bare transformer, and return it."""
    refuse("enable_cache", others)
    adapter = pipe_or_adapter if isinstance(pipe_or_adapter, BlockAdapter) else _adapter_for(pipe_or_adapter)
    if adapter.params_modifiers and params_modifiers:
        raise ValueError("params_modifiers is given to both BlockAdapter and enable_cache: keep one")
    modifiers = iter(_flatten(adapter.params_modifiers or params_modifiers))
    base = Context([], DBCacheConfig(enable_separate_cfg=adapter.has_separate_cfg))
    base = base.modified(cache_config, calibrator_config)
    contexts: dict[nn.Module, list[Context]] = {}
    for model, blocks in _lists_of(adapter):
        context = base._replace(blocks=list(blocks))
        modifier = next(modifiers, ParamsModifier())
        if not isinstance(modifier, ParamsModifier):
            raise TypeError(f"params_modifiers holds a {type(modifier).__name__}, but takes only ParamsModifier")
        if modifier.cache_config is not None:
            context = context.modified(modifier.cache_config, modifier.calibrator_config)
        contexts.setdefault(model, []).append(context)
    own = step_cache_config()
    if own is not None and (adapter.pipe is None or set(contexts) == set(find_experts(adapter.pipe).values())):
        _enable_step_cache(own, adapter.pipe, contexts)
    elif adapter.pipe is None:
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
    if enabled.step_cache is not None:
        enabled.step_cache.refresh(transformer, cache_config)
    else:
        _refresh(transformer, cache_config, calibrator_config)
    if verbose:
        logger.info("refreshed: %s", _enabled[transformer].cache.config.to_python())


def disable_cache(pipe_or_adapter: Any) -> None:
    caches = [_enabled[model].cache for model in _models_of(pipe_or_adapter) if model in _enabled]
    for model, enabled in list(_enabled.items()):
        if enabled.cache in caches:
            dbcache.disable_cache(enabled.target())
            del _enabled[model]


def summary(adapter_or_others: Any, details: bool = False, logging: bool = True) -> list[CacheStats]:
    """One entry for each list of blocks that ran, then each transformer's last. `logging` prints the timeline."""
    enabled = [_enabled[model] for model in _models_of(adapter_or_others) if model in _enabled]
    of_lists = []
    of_models = []
    for each in enabled:
        decisions: dict[str, list[Decision]] = {}
        for decision in each.cache.stats.decisions:
            if decision.expert.partition("[")[0] == each.expert:
                decisions.setdefault(decision.expert, []).append(decision)
        own = [stats_of(made) for made in decisions.values()] or [CacheStats()]
        of_lists += own
        of_models.append(own[-1])
    for cache in dict.fromkeys(each.cache for each in enabled) if logging else ():
        print(cache.stats)
    return of_lists + of_models or [CacheStats()]


def _refresh(model: nn.Module, config: Any = None, calibrator: Any = None, *, hinted: bool = True) -> None:
    contexts = [
        context.modified(config, calibrator)._replace(blocks=list(map(model.get_submodule, paths)))
        for context, paths in zip(_enabled[model].contexts, _enabled[model].paths, strict=True)
    ]
    _enable({model: {model: contexts}}, hinted=hinted)


def _after_the_hint(model: weakref.ref[nn.Module], stats: Stats) -> None:
    """Under the policy "once", the hint is spent until the next `refresh_context`."""
    if stats.completed and (alive := model()) is not None and alive in _enabled:
        _refresh(alive, hinted=False)


def _adapter_for(target: Any) -> BlockAdapter:
    """As cache-dit's registry: a cache for each list of blocks, with two exceptions."""
    models = list(find_experts(target).values())
    name = type(models[0]).__name__
    lists = [find_stacks(model) for model in models]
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


def _enable(targets: dict[Any, dict[nn.Module, list[Context]]], *, hinted: bool = True) -> None:
    """One `dbcache.Cache` for each target. All settings are checked before the first is touched."""
    arguments = {target: _arguments(target, contexts, hinted) for target, contexts in targets.items()}
    for target, contexts in targets.items():
        for model in contexts:
            if model in _enabled and _enabled[model].target() is not target:
                disable_cache(model)
        cache = dbcache.enable_cache(target, each_list=True, **arguments[target])
        for name, model in find_experts(target).items():
            names = {block: path for path, block in model.named_modules()}
            paths = [[names[block] for block in context.blocks] for context in contexts[model]]
            _enabled[model] = _Enabled(weakref.ref(target), cache, name, contexts[model], paths)


def _enable_step_cache(config: dbcache.DBCacheConfig, pipe: Any, contexts: dict[nn.Module, list[Context]]) -> None:
    """One cache serves all the models, since its forecast runs on from one expert to the next."""
    for model in contexts:
        disable_cache(model)
    experts = None if pipe is not None else CountedExperts(config, contexts)
    cache = dbcache.enable_cache(pipe, config) if experts is None else experts.cache
    for name, model in find_experts(list(contexts) if pipe is None else pipe).items():
        _enabled[model] = _Enabled(weakref.ref(model if pipe is None else pipe), cache, name, [], [], experts)
    logger.info("dbcache takes cache-dit's place, with %s", config.to_python())


def _arguments(target: Any, contexts: dict[nn.Module, list[Context]], hinted: bool) -> dict[str, Any]:
    """What `dbcache.enable_cache` takes for these contexts."""
    cached = [context for model in find_experts(target).values() for context in _with_blocks_to_skip(contexts[model])]
    first, *later = (settings_of(context) for context in cached)
    if any(settings != later[0] for settings in later):
        raise ValueError("params_modifiers may set the first list of blocks apart, but all later ones must be alike")
    arguments = {
        "config": dbcache.DBCacheConfig(**first, secondary=later[0] if later else first),
        "blocks": [context.blocks for context in cached],
    }
    clocks = {_clock_of(each.config, hinted) for each in cached}
    if not isinstance(target, nn.Module):
        refuse("enable_cache on a pipeline", {"force_refresh_step_hint": cached[0].config.force_refresh_step_hint})
        return arguments
    if len(clocks) > 1:
        raise ValueError("num_inference_steps and enable_separate_cfg must be the same for a transformer's lists")
    steps, calls, once = clocks.pop()
    return arguments | {
        "steps": steps,
        "calls_per_step": calls,
        "on_request": functools.partial(_after_the_hint, weakref.ref(target)) if once else None,
        # Nothing tells how a stack has sharded a bare model, so all ranks decide together, as under cache-dit.
        "group": dist.group.WORLD if dist.is_available() and dist.is_initialized() else None,
    }


def _clock_of(config: DBCacheConfig, hinted: bool) -> tuple[int, int, bool]:
    """The steps after which the cache begins afresh, the calls of a step, and whether a hint gives them only once."""
    steps = config.num_inference_steps or ENDLESS
    calls = 2 if config.enable_separate_cfg else 1
    hint = config.force_refresh_step_hint
    if not hinted or hint is None or hint >= steps * calls:
        return steps, calls, False
    if hint % calls or hint < 2 * calls:
        raise ValueError(f"force_refresh_step_hint is {hint}, but must be the calls of two or more whole steps")
    return hint // calls, calls, config.force_refresh_step_policy == "once"


def _with_blocks_to_skip(contexts: list[Context]) -> list[Context]:
    """cache-dit lets Fn and Bn fill a list, as its default does with FLUX.2's 8 double blocks. That list just runs."""
    kept = []
    for context in contexts:
        settings = settings_of(context)
        if settings["fn"] + settings["bn"] != len(context.blocks):
            kept.append(context)
    return kept or contexts


def _models_of(target: Any) -> list[nn.Module]:
    return _flatten(target.transformer) if isinstance(target, BlockAdapter) else list(find_experts(target).values())


def _flatten(nested: Any, depth: int = 3) -> list[Any]:
    if depth and isinstance(nested, list | tuple):
        return [item for part in nested for item in _flatten(part, depth - 1)]
    return [] if nested is None else [nested]
