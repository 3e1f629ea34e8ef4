"""The plugin's hooks in SGLang. Each is given SGLang's own function first."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dbcache.config import DBCacheConfig
from dbcache.integrations import common
from dbcache.integrations.service import Service
from dbcache.integrations.sglang.stages import STAGE, as_denoising_stage, behind_router, find, log

if TYPE_CHECKING:
    from dbcache.integrations.sglang.worker import Worker

SWITCH = "SGLANG_CACHE_DIT_ENABLED"
_OR_SWITCH_OFF = "or set DBCACHE_ENABLED=false"
_LIMITED = "dbcache: the threshold rule is held to SGLang's limits for cache-dit. Set DBCACHE_SPEEDUP, which is not."
_REFUSED_ARGUMENTS = {
    "enable_breakable_cuda_graph": "a captured graph cannot skip steps. Remove --enable-breakable-cuda-graph",
    "cache_dit_config": "two caches cannot work together. Remove --cache-dit-config (DBCACHE_CONFIG reads its file)",
    "comfyui_mode": "ComfyUI runs the loop, so dbcache sees no request. Remove --comfyui-mode",
}


class Plugin:
    def __init__(self, own: DBCacheConfig) -> None:
        self._own = own
        self._service = Service(lambda line: log().info(line))
        self._on_by_default = "enabled" in own.model_fields_set or not os.environ.get(SWITCH)
        # By its switch SGLang keeps clear of what breaks a cache of blocks. That costs FSDP and automatic offloading.
        self.sets_switch = self._on_by_default and not (own.skips_steps and own.rule)

    @functools.cached_property
    def _worker(self) -> "Worker":
        from dbcache.integrations.sglang.worker import Worker  # it imports torch

        return Worker(self._own, self._service)

    def validate(self, validate: Callable[..., None], server_args: Any) -> None:
        try:
            validate(server_args)
        except ValueError as error:
            if not (self.sets_switch and "cache-dit" in str(error).lower()):
                raise
            raise ValueError(f"{_LIMITED} SGLang says: {str(error).partition('. ')[0]}") from None

    def start(self, build_pipeline: Callable[..., Any], server_args: Any) -> Any:
        _check_arguments(server_args)
        pipeline = build_pipeline(server_args)
        if not getattr(pipeline, "post_init_called", True):  # with --backend diffusers, it has no stages until then
            pipeline.post_init()
        theirs = {name: text for name, text in os.environ.items() if name.startswith("SGLANG_CACHE_DIT_")}
        config = common.as_cache_dit(DBCacheConfig.from_env(theirs)).overridden(self._own)
        stages = [behind_router(stage) for stage in pipeline.stages]
        served = [stage for stage in stages if self._worker.serves(stage)]
        if not served and server_args.disagg_role in ("monolithic", "denoiser") and not server_args.stage_deployment:
            raise ValueError(
                f"dbcache: {type(pipeline).__name__} has a denoising loop that dbcache does not serve (see "
                f"docs/sglang-models.md). Use another model, {_OR_SWITCH_OFF}"
            )
        for stage in served:
            self._worker.hook(stage, stages[stages.index(stage) + 1 :])
            if self._on_by_default or as_denoising_stage(stage)._cache_dit_requested():
                self._worker.check(stage, config)
        self._service.announce(config)
        return pipeline

    def is_requested(self, requested: Callable[..., bool], stage: Any, batch: Any) -> bool:
        return (self._on_by_default and batch.sampling_params.enable_cache_dit is None) or requested(stage, batch)

    def note_steps(self, _: Callable[..., Any], stage: Any, num_inference_steps: Any, batch: Any) -> None:
        """In place of mounting cache-dit."""
        self._worker.note_steps(stage, num_inference_steps, batch)

    def watch_stage(self, call: Callable[..., Any], stage: Any, batch: Any, server_args: Any) -> Any:
        """Some stages leave their usual loop for some requests alone."""
        denoiser = behind_router(stage)
        loops_before = self._worker.loops_seen
        try:
            result = call(stage, batch, server_args)
        finally:
            self._worker.forget_steps()
        ran_another_loop = isinstance(denoiser, find(STAGE)) and self._worker.loops_seen == loops_before
        if ran_another_loop and denoiser._cache_dit_requested_for_batch(batch):
            log().warning("dbcache: this request ran UNCACHED, since %s ran a loop of its own", type(stage).__name__)
        return result


def _check_arguments(server_args: Any) -> None:
    if not server_args.is_arg_explicitly_set("enable_breakable_cuda_graph"):
        server_args.enable_breakable_cuda_graph = False  # SGLang may have chosen it, unaware of the cache
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(server_args, name):
            raise ValueError(f"dbcache: {why}, {_OR_SWITCH_OFF}")
    if server_args.pp_size > 1:
        raise ValueError(f"dbcache: pipeline parallelism is not supported. Remove --pp-size, {_OR_SWITCH_OFF}")
    has_fsdp = server_args.is_arg_explicitly_set("use_fsdp_inference") and server_args.use_fsdp_inference
    if has_fsdp and os.environ.get(SWITCH) == "true":  # `sglang generate` validates before it loads plugins
        raise ValueError(f"{_LIMITED} Or remove --use-fsdp-inference")
