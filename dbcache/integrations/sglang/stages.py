"""What the plugin reads of SGLang's stages."""

import math
import pkgutil
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dbcache.integrations import common

TESTED = ("1.0.1",)
RUNTIME = "sglang.multimodal_gen.runtime."
STAGE = "pipelines_core.stages.denoising:DenoisingStage"


def find(name: str) -> Any:
    """SGLang calls a plugin before its processes may import the runtime, so that is looked up late."""
    return pkgutil.resolve_name(RUNTIME + name)


def require(names: Iterable[str]) -> None:
    common.require_internals("sglang", TESTED, [RUNTIME + name for name in names])


def log() -> Any:
    """SGLang's kind of logger, whose `info` speaks on one rank alone."""
    return find("utils.logging_utils:init_logger")(__package__)


def process_group(kind: str) -> Any:
    """Of the ranks that split the tokens ("sp"), the weights ("tp") or the guidance branches ("cfg")."""
    return find(f"distributed.parallel_state:get_{kind}_group")().device_group


def behind_router(stage: Any) -> Any:
    """Pipelines that offer progressive resolution wrap their denoising stage."""
    return getattr(stage, "standard_stage", stage)


def as_denoising_stage(stage: Any) -> Any:
    """A `DenoisingStage` has the methods that read SGLang's settings for cache-dit. Other stages get a blank one."""
    if isinstance(stage, find(STAGE)):
        return stage
    blank = object.__new__(find(STAGE))
    blank.transformer = None
    blank.transformer_2 = None
    blank._cache_dit_enabled = False
    return blank


def is_warmup(batch: Any) -> bool:
    """With compilation, a server follows its warm-up with a request of its own that passes for a real one."""
    return bool(batch.is_warmup or batch.extra.get("server_internal_prewarm"))


def marked_as_cached(stage: Any) -> AbstractContextManager[None]:
    """SGLang then gives up the savings that would break a cache of blocks, such as work that two calls share."""
    return common.replaced(stage, "_cache_dit_enabled", True)


def whole_block_outputs(model: Any) -> AbstractContextManager[None]:
    """On Blackwell, FLUX.2's blocks leave their last addition to the next block. The threshold rule needs the sum."""
    module = sys.modules[type(model).__module__]
    if not hasattr(module, "_defer_gated_residual"):
        return nullcontext()
    return common.replaced(module, "_defer_gated_residual", module.residual_gate_add)


def valid_tokens(model: Any, batch: Any, rank: int, ranks: int) -> int | None:
    """How many of this rank's tokens are real, where SGLang pads the sequence's end to split it evenly."""
    shape = batch.raw_latent_shape
    if batch.did_sp_shard_latents and len(shape) == 3 and batch.image_latent is None:
        tokens = shape[1]
    elif batch.enable_sequence_shard and type(model).__name__ == "WanTransformer3DModel":
        tokens = math.prod(length // patch for length, patch in zip(shape[2:], model.patch_size, strict=True))
    else:
        return None
    return common.tokens_of_rank(tokens, -tokens % ranks, rank, ranks) if tokens % ranks else None
