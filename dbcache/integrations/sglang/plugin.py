"""The plugin's hooks in SGLang. Each is given SGLang's own function first."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import dbcache
from dbcache.config import DBCacheConfig
from dbcache.integrations import common
from dbcache.integrations.sglang import stages
from dbcache.integrations.sglang.settings import request_config
from dbcache.integrations.sglang.stages import denoiser_in, find, is_warmup, log, marked_as_cached

SWITCH = "SGLANG_CACHE_DIT_ENABLED"
_MEND = "or set DBCACHE_ENABLED=false"
_LIMITED = "dbcache: the threshold rule is held to SGLang's limits for cache-dit. Set DBCACHE_SPEEDUP, which is not."
_REFUSED_ARGUMENTS = {
    "enable_breakable_cuda_graph": "a captured graph cannot skip steps. Remove --enable-breakable-cuda-graph",
    "cache_dit_config": "two caches cannot work together. Remove --cache-dit-config",
    "comfyui_mode": "ComfyUI runs the loop, so dbcache sees no request. Remove --comfyui-mode",
}


class Plugin:
    def __init__(self, own: DBCacheConfig) -> None:
        self._own, self._service = own, common.Service(lambda line: log().info(line))
        self._on_by_default = "enabled" in own.model_fields_set or not os.environ.get(SWITCH)
        # By its switch SGLang keeps clear of what breaks a cache of blocks. That costs FSDP and automatic offloading.
        self.sets_switch = self._on_by_default and not (own.skips_steps and own.rule)
        self._steps: Any = None  # of the loop that is about to run, or of each of its experts
        self._loops_seen, self._skips_blocks = 0, False

    def validate(self, validate: Callable[..., None], server_args: Any) -> None:
        try:
            validate(server_args)
        except ValueError as error:
            if not (self.sets_switch and "cache-dit" in str(error).lower()):
                raise
            raise ValueError(f"{_LIMITED} SGLang says: {str(error).partition('. ')[0]}") from None

    def start(self, build_pipeline: Callable[..., Any], server_args: Any) -> Any:
        if not server_args.is_arg_explicitly_set("enable_breakable_cuda_graph"):
            server_args.enable_breakable_cuda_graph = False  # SGLang may have chosen it, unaware of the cache
        for name, why in _REFUSED_ARGUMENTS.items():
            if getattr(server_args, name):
                raise ValueError(f"dbcache: {why}, {_MEND}")
        if server_args.pp_size > 1:
            raise ValueError(f"dbcache: pipeline parallelism is not supported. Remove --pp-size, {_MEND}")
        has_fsdp = server_args.is_arg_explicitly_set("use_fsdp_inference") and server_args.use_fsdp_inference
        if has_fsdp and os.environ.get(SWITCH) == "true":  # `sglang generate` validates before it loads plugins
            raise ValueError(f"{_LIMITED} Or remove --use-fsdp-inference")
        pipeline = build_pipeline(server_args)
        theirs = {name: text for name, text in os.environ.items() if name.startswith("SGLANG_CACHE_DIT_")}
        config = common.as_cache_dit(DBCacheConfig.from_env(theirs)).overridden(self._own)
        served = [each for each in map(denoiser_in, pipeline.stages) if each and stages.takes_shared_loop(type(each))]
        if not served and server_args.disagg_role in ("monolithic", "denoiser") and not server_args.stage_deployment:
            name = type(pipeline).__name__
            raise ValueError(f"dbcache: {name} has a denoising loop of its own. Use another model, {_MEND}")
        for stage in served:  # settings that its models cannot take must fail now, and not a request
            if (self._on_by_default or stage._cache_dit_requested()) and (experts := common.experts_of(stage)):
                dbcache.enable_cache(experts, config, each_list=_each_list(stage))
                dbcache.disable_cache(experts)
        self._service.announce(config)
        return pipeline

    def is_requested(self, requested: Callable[..., bool], stage: Any, batch: Any) -> bool:
        return (self._on_by_default and batch.sampling_params.enable_cache_dit is None) or requested(stage, batch)

    def may_batch(self, may: Callable[..., bool], stage: Any, *args: Any, **kwargs: Any) -> bool:
        """Only a cache of blocks needs the guidance branches in calls of their own."""
        with marked_as_cached(stage, stage._cache_dit_enabled and self._skips_blocks):
            return may(stage, *args, **kwargs)

    def watch_stage(self, call: Callable[..., Any], stage: Any, batch: Any, server_args: Any) -> Any:
        """Some stages leave the shared loop for some requests alone."""
        before, denoiser = self._loops_seen, denoiser_in(stage)
        result = call(stage, batch, server_args)
        if denoiser and self._loops_seen == before and denoiser._cache_dit_requested_for_batch(batch):
            log().warning("dbcache: this request ran UNCACHED, since %s ran a loop of its own", type(stage).__name__)
        return result

    def note_steps(self, _: Callable[..., Any], stage: Any, num_inference_steps: Any, batch: Any) -> None:
        self._steps = num_inference_steps

    def run_loop(
        self, loop: Callable[..., Any], stage: Any, ctx: Any, batch: Any, server_args: Any, **more: Any
    ) -> Any:
        steps, self._steps = self._steps or ctx.num_inference_steps, None  # some stages tell of none
        self._loops_seen += 1
        with marked_as_cached(stage):  # under its switch, SGLang puts compiling off until then
            for model in common.experts_of(stage):
                stage._maybe_torch_compile(model)
        calibrating = self._service.calibrates and not is_warmup(batch)
        # A warm-up is cached only so that the compiler meets the paths that requests will take.
        due = server_args.enable_torch_compile or not is_warmup(batch)
        if not (calibrating or (due and stage._cache_dit_requested_for_batch(batch))):
            dbcache.disable_cache(common.experts_of(stage))
            if not is_warmup(batch) and find(stages.STAGE)._cache_dit_requested_for_batch(stage, batch):
                log().warning("dbcache: this request ran UNCACHED, since %s allows it no cache", type(stage).__name__)
            elif not is_warmup(batch):
                log().info("dbcache: off for this request")
            return loop(stage, ctx, batch, server_args, **more)
        for other in ("enable_teacache", "enable_spectrum"):
            if getattr(batch, other):
                raise ValueError(
                    f"dbcache: two caches cannot work together. Remove {other}, or set enable_cache_dit=false"
                )

        cache = _enable(stage, batch, request_config(self._own, stage, batch, steps))
        self._skips_blocks = not (cache.config.skips_steps or calibrating)
        start = ctx.to_kwargs() if calibrating else {}
        scale = server_args.pipeline_config.get_classifier_free_guidance_scale(batch, batch.guidance_scale)
        guidance = scale if batch.do_classifier_free_guidance else None

        def generate() -> Any:
            for name, value in start.items():
                setattr(ctx, name, _fresh(value))
            request = cache.request(scheduler=ctx.scheduler, boundary=ctx.boundary_timestep, guidance=guidance)
            blocks = stages.whole_block_outputs(stage.transformer) if self._skips_blocks else nullcontext()
            with marked_as_cached(stage), blocks, request:
                return loop(stage, ctx, batch, server_args, **more)

        generators = common.generators_in([batch.generator, *start.values()])
        return generate() if is_warmup(batch) else self._service.run(cache, generate, generators)


def _enable(stage: Any, batch: Any, config: DBCacheConfig) -> "dbcache.Cache":
    kinds = ("sp", "tp", "cfg")
    tokens, weights, branches = (find(f"distributed.parallel_state:get_{kind}_group")().device_group for kind in kinds)
    return dbcache.enable_cache(
        common.experts_of(stage),
        config,
        each_list=_each_list(stage),
        group=[tokens, weights, branches] if stage._cache_dit_joint_cfg_decision() else [tokens, weights],
        guidance_group=branches,
        valid_tokens=stages.valid_tokens(stage.transformer, batch, tokens.rank(), tokens.size()),
    )


def _each_list(stage: Any) -> bool:
    return type(stage.transformer).__name__ != "FluxTransformer2DModel"  # as cache-dit's registry has it


def _fresh(value: Any) -> Any:
    """A copy of what a loop may write to."""
    if type(value) in (list, dict):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value
