"""The SGLang plugin: with a DBCACHE_ variable set, dbcache takes cache-dit's place. See docs/sglang.md."""

import logging
import multiprocessing
import os

from dbcache.integrations import common
from dbcache.integrations.sglang.plugin import SWITCH, Plugin
from dbcache.integrations.sglang.stages import RUNTIME, STAGE, find, require

_HOOKS = {
    "server_args.server_args:ServerArgs._validate_parameters": "validate",
    "pipelines_core:build_pipeline": "start",
    "pipelines_core.stages.base:PipelineStage.__call__": "watch_stage",
    STAGE + "._cache_dit_requested_for_batch": "is_requested",
    STAGE + "._maybe_enable_cache_dit": "note_steps",
}
_ALSO_USED = (
    *(f"distributed.parallel_state:get_{kind}_group" for kind in ("sp", "tp", "cfg")),
    "cache.cache_dit_integration:resolve_cache_dit_request_overrides",
    "server_args.server_args:ServerArgs.is_arg_explicitly_set",
    "utils.logging_utils:init_logger",
    "pipelines_core.stages.denoising:DenoisingContext.to_kwargs",
    STAGE + "._build_cache_dit_config",
    STAGE + "._cache_dit_joint_cfg_decision",
    STAGE + "._cache_dit_requested",
    STAGE + "._cache_dit_scm_masks",
    STAGE + "._maybe_torch_compile",
    STAGE + "._run_denoising_loop",
)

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
        plugin = Plugin(own)
        _add_hooks(plugin)
    except (ValueError, RuntimeError) as error:
        raise SystemExit(f"dbcache: {error}") from None
    if plugin.sets_switch:
        os.environ[SWITCH] = "true"


def _add_hooks(plugin: Plugin) -> None:
    require(["platforms.plugins:HookRegistry.apply_hooks", "platforms.plugins:HookType.AROUND"])
    registry = find("platforms.plugins:HookRegistry")
    around = find("platforms.plugins:HookType.AROUND")
    for target, method in _HOOKS.items():
        registry.register(RUNTIME + target.replace(":", "."), getattr(plugin, method), around)
    apply_hooks = registry.apply_hooks

    def check_and_apply_hooks() -> None:
        require([*_HOOKS, *_ALSO_USED])  # the registry would only log a target that is gone
        apply_hooks()

    registry.apply_hooks = check_and_apply_hooks
