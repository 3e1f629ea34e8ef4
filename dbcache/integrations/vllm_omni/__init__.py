"""The plugin for vLLM-Omni, which finds it through its entry point. See docs/vllm-omni.md.

vLLM-Omni loads it in every process, so it imports the diffusion stack only once the cache is asked for.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from dbcache import DBCacheConfig
from dbcache.config.keys import PEER_NAMES
from dbcache.integrations import common
from dbcache.integrations.vllm_omni.settings import BACKEND, STACK, logger, read_settings

TESTED = ("0.30.0",)
_CONFIG = STACK + "data:OmniDiffusionConfig"
_RUNNER_MODULE = STACK + "worker.diffusion_model_runner"
_RUNNER = _RUNNER_MODULE + ":DiffusionModelRunner"
_INTERNALS = (
    _CONFIG + ".__post_init__",
    _CONFIG + ".step_execution",
    _CONFIG + ".streaming_output",
    _RUNNER + ".execute_stepwise",
    _RUNNER + ".load_model",
    _RUNNER_MODULE + ":get_cache_backend",
    STACK + "distributed.parallel_state:get_cfg_group",
    STACK + "distributed.parallel_state:get_sp_group",
    STACK + "forward_context:ForwardContext.sp_original_seq_len",
    STACK + "forward_context:ForwardContext.sp_padding_size",
    STACK + "forward_context:get_forward_context",
    STACK + "models.interface:SupportsRequestScopedCacheDiT",
    STACK + "offloader.config:resolve_offload",
    STACK + "output_formatter:normalize_diffusion_postprocess_output",
    STACK + "registry:get_diffusion_post_process_func",
    STACK + "registry:_NO_CACHE_ACCELERATION",
    STACK + "request:OmniDiffusionRequest.is_dummy_run_request_id",
    STACK + "worker.request_batch:DiffusionRequestBatch.is_dummy_run",
    "vllm.distributed:get_tp_group",
    "cache_dit:steps_mask",
)


def register() -> None:
    """The entry point. It may be called any number of times."""
    if common.is_switched_on():
        common.require_internals("vllm-omni", TESTED, _INTERNALS)
    try:
        _wrap(_CONFIG, "__post_init__", _finish_config)
        if _RUNNER_MODULE in sys.modules:  # a worker, whose config was made in another process
            _hook_runner()
    except (ImportError, AttributeError) as error:
        logger.warning("--cache-backend dbcache is not available (%s). It was tested with vllm-omni %s", error, *TESTED)


def _hook_runner() -> None:
    _wrap(_RUNNER, "load_model", _load_model)


def _finish_config(finish: Callable[..., None], stack_config: Any, *args: Any, **kwargs: Any) -> None:
    given = stack_config.cache_config
    name = stack_config.cache_backend
    is_on = name == BACKEND or (name in (None, "none") and common.is_switched_on())
    # The stack's guards know a cache by its name, and what is unsafe under cache-dit is unsafe under dbcache.
    with common.replaced(stack_config, "cache_backend", "cache_dit") if is_on else nullcontext():
        finish(stack_config, *args, **kwargs)
    if not _is_asked_for(stack_config):
        return
    # Once the stack has filled in its defaults, a key that was given at its default value no longer shows.
    if stack_config.cache_backend == "cache_dit" or (isinstance(given, dict) and given.keys() & PEER_NAMES):
        stack_config.cache_config._extra_params["cache_type"] = "DBCache"
    _checked_settings(stack_config)  # here already, so that an error comes before any worker starts
    _hook_runner()


def _load_model(load: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    stack_config = runner.od_config
    # Loading changes the backend's name, and a runner may load again.
    stack_config.cache_backend = vars(runner).setdefault("_backend_asked_for", stack_config.cache_backend)
    if not _is_asked_for(stack_config):
        load(runner, *args, **kwargs)
        return
    from dbcache.integrations.vllm_omni import worker

    worker.load_with_cache(runner, functools.partial(load, runner, *args, **kwargs), _checked_settings(stack_config))


def _is_asked_for(stack_config: Any) -> bool:
    if getattr(stack_config, "cache_backend", None) == BACKEND:
        return True
    if not common.own_variables():
        return False
    if not common.is_switched_on():
        logger.info("dbcache steps aside, because its settings switch it off")
        return False
    return True


def _checked_settings(stack_config: Any) -> DBCacheConfig:
    common.require_internals("vllm-omni", TESTED, _INTERNALS)
    from dbcache.integrations.vllm_omni import worker

    config = read_settings(stack_config.cache_config)
    worker.check(stack_config, config)
    return config


def _wrap(owner_name: str, name: str, around: Callable[..., Any]) -> None:
    """Have `around(original, ...)` called in place of a function, however often this is asked."""
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)
    if getattr(original, "_dbcache", False):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["_dbcache"] = True
    setattr(owner, name, wrapper)
