"""The plugin for vLLM-Omni, which finds it through its entry point. See docs/vllm-omni.md.

vLLM-Omni loads it in every process, so it imports the diffusion stack only once the cache is asked for.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dbcache import DBCacheConfig
from dbcache.config.keys import PEER_NAMES
from dbcache.integrations import common
from dbcache.integrations.vllm_omni import pipelines
from dbcache.integrations.vllm_omni.requests import CachedForward
from dbcache.integrations.vllm_omni.settings import BACKEND, GO_WITHOUT, STACK, find, logger, read_settings

TESTED = ("0.30.0",)
_CONFIG = STACK + "data:OmniDiffusionConfig"
_RUNNER_MODULE = STACK + "worker.diffusion_model_runner"
_RUNNER = _RUNNER_MODULE + ":DiffusionModelRunner"
_INTERNALS = (
    _CONFIG + ".__post_init__",
    _CONFIG + ".step_execution",
    _CONFIG + ".streaming_output",
    _RUNNER + ".load_model",
    _RUNNER_MODULE + ":get_cache_backend",
    STACK + "distributed.parallel_state:get_cfg_group",
    STACK + "distributed.parallel_state:get_sp_group",
    STACK + "forward_context:ForwardContext.sp_original_seq_len",
    STACK + "forward_context:ForwardContext.sp_padding_size",
    STACK + "forward_context:get_forward_context",
    STACK + "models.interface:SupportsRequestScopedCacheDiT",
    STACK + "registry:_NO_CACHE_ACCELERATION",
    STACK + "worker.request_batch:DiffusionRequestBatch.is_dummy_run",
    "vllm.distributed:get_tp_group",
    "cache_dit:steps_mask",
)


def register() -> None:
    """The entry point. It may be called any number of times."""
    if common.own_variables() and common.own_config().enabled:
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
    with _checked_as_cache_dit(stack_config):
        finish(stack_config, *args, **kwargs)
    if _settings_if_asked(stack_config) is None:  # asked here, so that an error comes before any worker starts
        return
    # Once the stack has filled in its defaults, a key that was given at its default value no longer shows.
    if stack_config.cache_backend == "cache_dit" or (isinstance(given, dict) and given.keys() & PEER_NAMES):
        stack_config.cache_config._extra_params["cache_type"] = "DBCache"


@contextmanager
def _checked_as_cache_dit(stack_config: Any) -> Iterator[None]:
    """The stack's guards know a cache by its name, and what is unsafe under cache-dit is unsafe under dbcache."""
    name = stack_config.cache_backend
    is_on = name == BACKEND or (name in (None, "none") and common.own_variables() and common.own_config().enabled)
    stack_config.cache_backend = "cache_dit" if is_on else name
    try:
        yield
    finally:
        if is_on:
            stack_config.cache_backend = name


def _load_model(load: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    config = _settings_if_asked(runner.od_config)
    if config is None:
        load(runner, *args, **kwargs)
        return
    asked = vars(runner).setdefault("_backend_asked_for", runner.od_config.cache_backend)  # a runner may load again
    runner.od_config.cache_backend = BACKEND
    # The runner is given no backend: one would hear of a request's start, but not of its end or its settings.
    no_backend = common.replaced(find(_RUNNER_MODULE), "get_cache_backend", lambda *_: None)
    with _checked_as_cache_dit(runner.od_config), no_backend:
        load(runner, *args, **kwargs)
    if runner.pipeline is not None:
        _refuse(type(runner.pipeline).__name__, pipelines.why_not_loaded(runner.pipeline))
        runner.pipeline.forward = CachedForward(runner.pipeline, config, for_cache_dit=asked == "cache_dit")


def _settings_if_asked(stack_config: Any) -> DBCacheConfig | None:
    backend = getattr(stack_config, "cache_backend", None) or "none"
    if backend != BACKEND and not common.own_variables():
        return None
    if backend != BACKEND and not common.own_config().enabled:
        logger.info("dbcache steps aside, because its settings switch it off")
        return None
    common.require_internals("vllm-omni", TESTED, _INTERNALS)
    parallel = stack_config.parallel_config
    refused = {
        f"--cache-backend {backend}": backend not in (BACKEND, "cache_dit", "none"),
        "step execution or streaming output": stack_config.step_execution or stack_config.streaming_output,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
    }
    for what, is_on in refused.items():
        if is_on:
            raise ValueError(f"dbcache cannot run with {what}. Drop that, or {GO_WITHOUT}")
    _refuse(name := stack_config.model_class_name or "", pipelines.why_not(name))
    _hook_runner()
    return read_settings(stack_config.cache_config)


def _refuse(name: str, why: str | None) -> None:
    if why:
        raise ValueError(f"dbcache cannot serve {name}, which {why}: {GO_WITHOUT}")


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
