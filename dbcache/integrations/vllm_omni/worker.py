"""Starting a worker with the cache: what is refused, and what is put on its pipeline."""

from collections.abc import Callable
from typing import Any

from dbcache import DBCacheConfig
from dbcache.config.variables import CALIBRATE
from dbcache.integrations import common
from dbcache.integrations.vllm_omni import pipelines
from dbcache.integrations.vllm_omni.requests import CachedForward
from dbcache.integrations.vllm_omni.settings import BACKEND, GO_WITHOUT, STACK, find
from dbcache.integrations.vllm_omni.step_execution import StepExecution, require_step_cache


def check(stack_config: Any, config: DBCacheConfig) -> None:
    """Raise for whatever can be refused before any weight is loaded."""
    backend = stack_config.cache_backend or "none"
    parallel = stack_config.parallel_config
    refused = {
        f"--cache-backend {backend}": backend not in (BACKEND, "cache_dit", "none"),
        "streaming output": stack_config.streaming_output,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
    }
    for what, is_on in refused.items():
        if is_on:
            raise ValueError(f"dbcache cannot run with {what}. Drop that, or {GO_WITHOUT}")
    if stack_config.step_execution:
        require_step_cache(config)
        if CALIBRATE in common.own_variables() or config.audit:
            raise ValueError(
                f"{CALIBRATE} and audit run a request several times, which step execution cannot do. Use them on a "
                "server without --step-execution. Its profile then serves this one too"
            )
    if name := stack_config.model_class_name:  # the stack may find it out only later
        _require_served(name, pipelines.row_of(name), stack_config)


def load_with_cache(runner: Any, load: Callable[[], None], config: DBCacheConfig) -> None:
    stack_config = runner.od_config
    name = stack_config.model_class_name or ""
    for_cache_dit = stack_config.cache_backend == "cache_dit"
    stack_config.cache_backend = "cache_dit"
    find(STACK + "offloader.config:resolve_offload")(stack_config)  # it refuses what no cache can run with
    stack_config.cache_backend = "cache_dit" if pipelines.row_of(name).loads_as_cached else "none"
    # The runner is given no backend: one would hear of a request's start, but not of its end or its settings.
    with common.replaced(find(STACK + "worker.diffusion_model_runner"), "get_cache_backend", lambda *_: None):
        load()
    # Step execution refuses every backend by its name.
    stack_config.cache_backend = "none" if stack_config.step_execution else BACKEND
    pipeline = runner.pipeline
    if pipeline is None:
        return
    row = pipelines.row_of_loaded(name, pipeline)
    _require_served(name or type(pipeline).__name__, row, stack_config)
    if stack_config.step_execution:
        steps = StepExecution(runner, row, config)
        runner.execute_stepwise = steps.execute_stepwise
        pipeline.prepare_encode = steps.prepare_encode
        pipeline.step_scheduler = steps.step_scheduler
    else:
        pipeline.forward = CachedForward(runner, row, config, for_cache_dit=for_cache_dit)


def _require_served(name: str, row: pipelines.Row, stack_config: Any) -> None:
    if row.refused is not None:
        raise ValueError(f"dbcache cannot serve {name}, since it {row.refused}: {GO_WITHOUT}")
    if stack_config.step_execution and row.step_loop is None:
        raise ValueError(f"dbcache cannot serve {name} under step execution. Drop that, or {GO_WITHOUT}")
