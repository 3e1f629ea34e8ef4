"""The SGLang plugin: with a DBCACHE_ variable set, dbcache takes cache-dit's place. See docs/sglang.md.

SGLang calls `register` in each of its processes, before they may import its runtime, so that is looked up late.
"""

import logging
import math
import multiprocessing
import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dbcache
from dbcache.config import DBCacheConfig
from dbcache.integrations import common

TESTED = ("1.0.1",)
_RUNTIME = "sglang.multimodal_gen.runtime."
_STAGE = "pipelines_core.stages.denoising:DenoisingStage"
_HOOKS = {
    "pipelines_core:build_pipeline": "start",
    "pipelines_core.stages.base:PipelineStage.__call__": "watch_stage",
    _STAGE + "._cache_dit_requested": "is_requested",
    _STAGE + "._maybe_enable_cache_dit": "prepare",
    _STAGE + "._run_denoising_loop": "run_loop",
}
_ALSO_USED = (
    *(f"distributed.parallel_state:get_{kind}_group" for kind in ("sp", "tp", "cfg")),
    "cache.cache_dit_integration:resolve_cache_dit_request_overrides",
    "server_args.server_args:ServerArgs.is_arg_explicitly_set",
    "utils.logging_utils:init_logger",
    "pipelines_core.stages.denoising:DenoisingContext.to_kwargs",
    _STAGE + "._build_cache_dit_config",
    _STAGE + "._cache_dit_joint_cfg_decision",
    _STAGE + "._cache_dit_requested_for_batch",
    _STAGE + "._cache_dit_scm_masks",
    _STAGE + "._cache_dit_secondary_uses_primary_config",
    _STAGE + "._cache_dit_step_counts",
    _STAGE + "._maybe_torch_compile",
)
_SWITCH = "SGLANG_CACHE_DIT_ENABLED"
_MEND = "or set DBCACHE_ENABLED=false"
_REFUSED_ARGUMENTS = {
    "enable_breakable_cuda_graph": "a captured graph cannot skip steps. Remove --enable-breakable-cuda-graph",
    "cache_dit_config": "two caches cannot work together. Remove --cache-dit-config",
    "comfyui_mode": "ComfyUI runs the loop, so dbcache sees no request. Remove --comfyui-mode",
}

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
_ADDED_KEYS = ("speedup", "plan", "payback")

logger = logging.getLogger(__name__)


def register() -> None:
    """The entry point. SGLang logs a plugin's `Exception` and goes on without it, but it stops at a `SystemExit`."""
    if not common.own_variables():
        return
    try:
        own = common.own_config()
        if not own.enabled:
            if multiprocessing.parent_process() is None:
                logger.warning("dbcache leaves SGLang as it is, because DBCACHE_ENABLED is false")
            return
        _add_hooks(Plugin(own))
    except (ValueError, RuntimeError) as error:
        raise SystemExit(f"dbcache: {error}") from None
    # SGLang reads this to keep clear of what breaks a cache of blocks. It costs FSDP and automatic offloading.
    if _on_by_default(own) and not _skips_steps(own):
        os.environ[_SWITCH] = "true"


def _on_by_default(own: DBCacheConfig) -> bool:
    return "enabled" in own.model_fields_set or not os.environ.get(_SWITCH)


def _skips_steps(own: DBCacheConfig) -> bool:
    return own.skips_steps and own.rule is not None


def _add_hooks(plugin: "Plugin") -> None:
    _require("platforms.plugins:HookRegistry.apply_hooks", "platforms.plugins:HookType.AROUND")
    registry, around = _find("platforms.plugins:HookRegistry"), _find("platforms.plugins:HookType.AROUND")
    for target, method in _HOOKS.items():
        registry.register(_RUNTIME + target.replace(":", "."), getattr(plugin, method), around)
    apply_hooks = registry.apply_hooks

    def check_and_apply_hooks() -> None:
        _require(*_HOOKS, *_ALSO_USED)  # the registry would only log a target that is gone
        apply_hooks()

    registry.apply_hooks = check_and_apply_hooks


class Plugin:
    """The hooks. Each is given SGLang's own function first."""

    def __init__(self, own: DBCacheConfig) -> None:
        self._own, self._on_by_default = own, _on_by_default(own)
        self._service = common.Service(lambda line: _log().info(line))
        self._steps: Any = None  # of the loop that is about to run, or of each of its experts
        self._loops_seen = 0

    def start(self, build_pipeline: Callable[..., Any], server_args: Any) -> Any:
        if not server_args.is_arg_explicitly_set("enable_breakable_cuda_graph"):
            server_args.enable_breakable_cuda_graph = False  # SGLang may have chosen it, unaware of the cache
        for name, why in _REFUSED_ARGUMENTS.items():
            if getattr(server_args, name):
                raise ValueError(f"dbcache: {why}, {_MEND}")
        if server_args.pp_size > 1:
            raise ValueError(f"dbcache: pipeline parallelism is not supported. Remove --pp-size, {_MEND}")
        pipeline = build_pipeline(server_args)
        denoises = server_args.disagg_role in ("monolithic", "denoiser") and not server_args.stage_deployment
        if denoises and not any(map(_denoiser_in, pipeline.stages)):
            name = type(pipeline).__name__
            raise ValueError(f"dbcache: {name} has a denoising loop of its own. Use another model, {_MEND}")
        theirs = {name: text for name, text in os.environ.items() if name.startswith("SGLANG_CACHE_DIT_")}
        self._service.announce(common.lay_over(common.as_cache_dit(DBCacheConfig.from_env(theirs)), self._own))
        return pipeline

    def is_requested(self, requested: Callable[..., bool], stage: Any) -> bool:
        return self._on_by_default or requested(stage)

    def watch_stage(self, call: Callable[..., Any], stage: Any, batch: Any, server_args: Any) -> Any:
        """Only running a stage tells whether it takes the shared loop: some do so for some requests alone."""
        before, denoiser = self._loops_seen, _denoiser_in(stage)
        result = call(stage, batch, server_args)
        if denoiser and self._loops_seen == before and denoiser._cache_dit_requested_for_batch(batch):
            _log().warning("dbcache: this request ran UNCACHED, since %s ran a loop of its own", type(stage).__name__)
        return result

    def prepare(self, _: Callable[..., Any], stage: Any, num_inference_steps: Any, batch: Any) -> None:
        self._steps = num_inference_steps
        with _marked_as_cached(stage):  # SGLang puts compiling off until then
            for model in _experts(stage):
                stage._maybe_torch_compile(model)

    def run_loop(
        self, loop: Callable[..., Any], stage: Any, ctx: Any, batch: Any, server_args: Any, **more: Any
    ) -> Any:
        self._loops_seen += 1
        calibrating = self._service.calibrates and not _is_warmup(batch)
        # A warm-up is cached only so that the compiler meets the paths that requests will take.
        due = server_args.enable_torch_compile or not _is_warmup(batch)
        if not (calibrating or (due and stage._cache_dit_requested_for_batch(batch))):
            dbcache.disable_cache(_experts(stage))
            if not _is_warmup(batch):
                _log().info("dbcache: off for this request")
            return loop(stage, ctx, batch, server_args, **more)
        for other in ("enable_teacache", "enable_spectrum"):
            if getattr(batch, other):
                raise ValueError(
                    f"dbcache: two caches cannot work together. Remove {other}, or set enable_cache_dit=false"
                )

        config = request_config(self._own, stage, batch, self._steps)
        # Ranks that run different guidance branches must agree wherever they steer the latents that they share.
        steers = config.skips_steps or config.payback or calibrating
        kinds = ["sp", "tp", "cfg"] if steers or stage._cache_dit_joint_cfg_decision() else ["sp", "tp"]
        groups = [_find(f"distributed.parallel_state:get_{kind}_group")() for kind in kinds]
        valid = valid_tokens(stage.transformer, batch, groups[0].rank_in_group, groups[0].world_size)
        if config.payback and groups[2].rank_in_group > 0 and not stage._cache_dit_joint_cfg_decision():
            valid = 0  # the first branch decides for all, as on one rank
        cache = dbcache.enable_cache(
            _experts(stage),
            config,
            each_list=type(stage.transformer).__name__ != "FluxTransformer2DModel",  # as cache-dit's registry has it
            group=[group.device_group for group in groups],
            valid_tokens=valid,
        )
        start = ctx.to_kwargs() if calibrating else {}
        scale = server_args.pipeline_config.get_classifier_free_guidance_scale(batch, batch.guidance_scale)
        guidance = scale if batch.do_classifier_free_guidance else None

        def generate() -> Any:
            for name, value in start.items():
                setattr(ctx, name, _fresh(value))
            request = cache.request(scheduler=ctx.scheduler, boundary=ctx.boundary_timestep, guidance=guidance)
            with _marked_as_cached(stage), request:
                return loop(stage, ctx, batch, server_args, **more)

        return generate() if _is_warmup(batch) else self._service.run(cache, generate)


def request_config(own: DBCacheConfig, stage: Any, batch: Any, steps: Any) -> DBCacheConfig:
    """The request's `cache_dit_params`, over our variables, over SGLang's."""
    params, added = batch.sampling_params.cache_dit_params, {}
    if isinstance(params, dict):
        added = {key: params[key] for key in _ADDED_KEYS if key in params}
        params = {key: value for key, value in params.items() if key not in added}
    params = _find("cache.cache_dit_integration:resolve_cache_dit_request_overrides")(params)
    if params and (clashes := [key for key in ("speedup", "plan") if added.get(key) is not None]):
        raise ValueError(
            f"dbcache: {clashes[0]} plans the steps itself, so remove {', '.join(params)} from cache_dit_params"
        )
    config = common.as_cache_dit(own.replace(**({"speedup": None, "plan": None} if params else {}) | added))
    if config.skips_steps:
        return config

    stage._cache_dit_request_overrides = params
    counts = [count for count in stage._cache_dit_step_counts(steps) if count is not None]
    # cache-dit has no mask for the few steps of a warm-up.
    _, policy, *masks = (None, "dynamic", None, None) if _is_warmup(batch) else stage._cache_dit_scm_masks(*counts)
    first = _rule_of(stage._build_cache_dit_config(counts[0], None, policy))
    first |= {"mask": masks[0] + masks[1] if masks[0] and isinstance(steps, tuple) else masks[0], "mask_policy": policy}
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


def valid_tokens(model: Any, batch: Any, rank: int, ranks: int) -> int | None:
    """How many of this rank's tokens are real, where SGLang pads the sequence's end to split it evenly."""
    shape = batch.raw_latent_shape
    if batch.did_sp_shard_latents and len(shape) == 3 and batch.image_latent is None:
        tokens = shape[1]
    elif batch.enable_sequence_shard and type(model).__name__ == "WanTransformer3DModel":
        tokens = math.prod(length // patch for length, patch in zip(shape[2:], model.patch_size, strict=True))
    else:
        return None
    share = math.ceil(tokens / ranks)
    return int(min(max(tokens - rank * share, 0), share)) if tokens % ranks else None


def _rule_of(theirs: Any) -> dict[str, Any]:
    if theirs.enable_dmd:
        _log().warning_once("dbcache lacks the DMD forecaster, and uses taylor")
    forecast = "taylor" if theirs.enable_taylorseer or theirs.enable_dmd else "reuse"
    return {name: getattr(theirs, key) for key, name in _NUMBERS.items()} | {"forecast": forecast}


@contextmanager
def _marked_as_cached(stage: Any) -> Iterator[None]:
    """SGLang then keeps the guidance branches apart. Outside the shared loop, the mark would send it to cache-dit."""
    stage._cache_dit_enabled = True
    try:
        yield
    finally:
        stage._cache_dit_enabled = False


def _denoiser_in(stage: Any) -> Any:
    stage = getattr(stage, "standard_stage", stage)  # behind the router for progressive resolution
    return stage if isinstance(stage, _find(_STAGE)) else None


def _is_warmup(batch: Any) -> bool:
    """With compilation, a server follows its warm-up with a request of its own that passes for a real one."""
    return bool(batch.is_warmup or batch.extra.get("server_internal_prewarm"))


def _experts(stage: Any) -> list[Any]:
    return [model for model in (stage.transformer, stage.transformer_2) if model is not None]


def _fresh(value: Any) -> Any:
    """A copy of what a loop may write to."""
    if type(value) in (list, dict):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value


def _require(*names: str) -> None:
    common.require_internals("sglang", TESTED, [_RUNTIME + name for name in names])


def _find(name: str) -> Any:
    return pkgutil.resolve_name(_RUNTIME + name)


def _log() -> Any:
    """SGLang's kind of logger, whose `info` speaks on one rank alone."""
    return _find("utils.logging_utils:init_logger")(__name__)
