"""The stages of SGLang that dbcache serves. A pipeline is served if it has one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dbcache.integrations import common
from dbcache.integrations.sglang import loops
from dbcache.integrations.sglang.loops import OWN_STAGES
from dbcache.integrations.sglang.stages import STAGE


@dataclass(frozen=True)
class Row:
    """Where a stage has its loop and its model.

    Attributes:
        functions: Those that hold its loops. dbcache puts a request around each of their calls.
        reader: Finds the sigmas in such a call.
        target: Gives what `enable_cache` takes, so that the settings can be checked at start-up.
        mounts_cache_dit: Whether its own `_maybe_enable_cache_dit` does so, or decides that no cache is wanted.
        also_used: What else the reader needs of SGLang.
    """

    functions: tuple[str, ...]
    reader: Callable[[loops.LoopCall], loops.Loop]
    target: Callable[[Any], Any] = common.experts_of
    mounts_cache_dit: bool = False
    also_used: tuple[str, ...] = ()


_SHARED = Row((STAGE + "._run_denoising_loop",), loops.shared)
_H3 = OWN_STAGES + "minimax_h3.denoise_loop:"
_HUNYUAN_IMAGE3 = OWN_STAGES + "hunyuan_image3.ar_stage:HunyuanImage3AR."

# By the class that defines the stage's `forward`.
ROWS = {
    "DenoisingStage": _SHARED,
    "LTX2RefinementStage": _SHARED,
    "WanAnimate2DenoisingStage": _SHARED,
    "MiniMaxH3DenoisingStage": Row(
        (_H3 + "minimax_h3_denoise_loop", _H3 + "minimax_h3_image_denoise_loop"),
        loops.minimax_h3,
        mounts_cache_dit=True,
    ),
    "Flux3ImageDenoiseStage": Row(
        (OWN_STAGES + "flux3_image:denoise_packed", OWN_STAGES + "flux3_image:denoise_flow_map"),
        loops.flux3,
        also_used=("managers.forward_context:get_forward_context",),
    ),
    "Kandinsky6DenoisingStage": Row(
        (OWN_STAGES + "kandinsky6.denoising:Kandinsky6DenoisingStage._run_joint_denoise_loop",),
        loops.kandinsky6,
    ),
    "Kandinsky6SRDenoisingStage": Row(
        (OWN_STAGES + "kandinsky6_sr.sampling:_denoise_chunk",),
        loops.kandinsky6_tiles,
    ),
    "HunyuanImage3AR": Row(
        (_HUNYUAN_IMAGE3 + "_forward_batched",),
        loops.hunyuan_image3,
        target=lambda stage: [stage.ar_model.model],
        mounts_cache_dit=True,
        also_used=(
            "models.dits.hunyuan_image3:Hi3CacheBlockAdapter",
            _HUNYUAN_IMAGE3 + "_instantiate_vae_tokens_first_step",
            _HUNYUAN_IMAGE3 + "_backbone_forward",
            _HUNYUAN_IMAGE3 + "_extract_diffusion_pred",
        ),
    ),
    "DiffusersExecutionStage": Row(
        ("pipelines.diffusers_pipeline:DiffusersExecutionStage.forward",),
        loops.diffusers,
        target=lambda stage: stage.diffusers_pipe,
    ),
}


def row_of(stage_class: type) -> Row | None:
    """A subclass with a `forward` of its own has another loop, and needs a row of its own."""
    owner = next(cls for cls in stage_class.__mro__ if vars(cls).keys() & {"forward", "_denoise"})
    return ROWS.get(owner.__name__)
