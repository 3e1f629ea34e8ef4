"""What the plugin reads of SGLang's stages, and which of them it can serve."""

import math
import pkgutil
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dbcache.integrations import common

RUNTIME = "sglang.multimodal_gen.runtime."
STAGE = "pipelines_core.stages.denoising:DenoisingStage"
_CALL_THE_SHARED_LOOP = ("LTX2RefinementStage", "WanAnimate2DenoisingStage")  # from a `forward` of their own


def find(name: str) -> Any:
    """SGLang calls a plugin before its processes may import the runtime, so that is looked up late."""
    return pkgutil.resolve_name(RUNTIME + name)


def log() -> Any:
    """SGLang's kind of logger, whose `info` speaks on one rank alone."""
    return find("utils.logging_utils:init_logger")(__package__)


def denoiser_in(stage: Any) -> Any:
    stage = getattr(stage, "standard_stage", stage)  # behind the router for progressive resolution
    return stage if isinstance(stage, find(STAGE)) else None


def takes_shared_loop(stage_class: type) -> bool:
    """Only there does dbcache see a request."""
    owner = next(cls for cls in stage_class.__mro__ if vars(cls).keys() & {"forward", "_denoise"})
    return owner is find(STAGE) or owner.__name__ in _CALL_THE_SHARED_LOOP


def is_warmup(batch: Any) -> bool:
    """With compilation, a server follows its warm-up with a request of its own that passes for a real one."""
    return bool(batch.is_warmup or batch.extra.get("server_internal_prewarm"))


def marked_as_cached(stage: Any, mark: bool = True) -> AbstractContextManager[None]:
    """SGLang then keeps the guidance branches apart. Outside the shared loop, the mark would send it to cache-dit."""
    return common.replaced(stage, "_cache_dit_enabled", mark)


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
