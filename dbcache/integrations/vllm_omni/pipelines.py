"""The table of vLLM-Omni's pipelines. One that has no row is taken to have its own `scheduler` step a `transformer`."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from dbcache.integrations.vllm_omni import loops, step_loops
from dbcache.integrations.vllm_omni.settings import STACK, find


@dataclass(frozen=True)
class Row:
    models: tuple[str, ...] = ("transformer", "transformer_2", "unet")  # the pipeline's attributes that may hold one
    blocks: tuple[str, ...] | None = None  # within a model, unless it names them for cache-dit or as is usual
    functions: tuple[str, ...] = ("forward",)  # that hold a loop: paths from the pipeline, or "module:function"
    loop: loops.LoopReader = loops.own_scheduler
    step_loop: step_loops.SchedulerSteps | None = None  # under step execution
    # While a pipeline loads, it is told that cache-dit is on, so that it refuses what is unsafe under any cache.
    # Not so if it would refuse for no such reason, or would switch cache-dit on by itself.
    loads_as_cached: bool = True
    answers_in_text: bool = False  # whether some of its requests do so, and run no loop
    has_sessions: bool = False  # whether a request leaves state for the next, so that it cannot be run again
    no_threshold_rule: str | None = None  # the reason, as the rest of a sentence that begins with "it"
    refused: str | None = None  # likewise


_QWEN_IMAGE = Row(functions=("diffuse",), loop=loops.qwen_image)
_LTX2 = Row(functions=("run_phase",), loop=loops.ltx2, loads_as_cached=False)
_BOOGU = Row(loads_as_cached=False)
_COSMOS3 = Row(functions=("diffuse", "diffuse_transfer"), loop=loops.cosmos3)
_MINIMAX_H3 = Row(
    models=("transformer", "transformers_ref"),
    functions=("models.minimax_h3.pipeline_minimax_h3:minimax_h3_denoise_loop",),
    loop=loops.minimax_h3,
    step_loop=step_loops.MiniMaxH3Steps(),
    loads_as_cached=False,
)
_OWN_LOOP = Row(refused="has a loop of its own, which dbcache does not follow")
_NO_CACHE = Row(refused="is one for which vLLM-Omni allows no cache")

# By the names in the stack's registry.
ROWS = {
    "AuKPipeline": _OWN_LOOP,
    "BagelPipeline": Row(
        functions=("bagel.generate_image",),
        loop=loops.bagel,
        step_loop=step_loops.BagelSteps(),
        answers_in_text=True,
    ),
    "BooguImagePipeline": _BOOGU,
    "BooguImageTurboPipeline": _BOOGU,
    "Cosmos3OmniDiffusersPipeline": _COSMOS3,
    "Cosmos3OmniPipeline": _COSMOS3,
    "DiffusersAdapterPipeline": _NO_CACHE,
    "DreamZeroPipeline": Row(functions=("diffuse",), loop=loops.dreamzero, has_sessions=True),
    "Gr00tN1d7Pipeline": _OWN_LOOP,
    "HiDreamO1ImagePipeline": Row(models=("model",), blocks=("model.language_model.layers",), loop=loops.hidream_o1),
    "HunyuanImage3ForCausalMM": Row(loop=loops.hunyuan_image3, step_loop=step_loops.SchedulerSteps()),
    "InternVLAA1Pipeline": _OWN_LOOP,
    "LancePipeline": _OWN_LOOP,
    "LTX2DistilledOneStagePipeline": _LTX2,
    "LTX2DistilledPipeline": _LTX2,
    "LTX2DistilledTwoStagePipeline": _LTX2,
    "LTX2I2VDMD2Pipeline": _LTX2,
    "LTX2Pipeline": _LTX2,
    "LTX2T2VDMD2Pipeline": _LTX2,
    "LTX2TwoStagePipeline": _LTX2,
    "Magi2Pipeline": Row(blocks=("block.layers",), functions=("sampler.sample",), loop=loops.magi2),
    "MammothModa2DiTPipeline": Row(
        models=("gen_transformer",),
        blocks=("layers",),
        functions=("_denoise_group",),
        loop=loops.mammoth_moda2,
        loads_as_cached=False,
    ),
    "MiniMaxH3ModularPipeline": _MINIMAX_H3,
    "MiniMaxH3Pipeline": _MINIMAX_H3,
    "OmniVoice": _OWN_LOOP,
    "OmniVoicePipeline": _OWN_LOOP,
    "QwenImageEditPipeline": _QWEN_IMAGE,
    "QwenImageEditPlusPipeline": _QWEN_IMAGE,
    "QwenImageLayeredPipeline": _QWEN_IMAGE,
    "QwenImagePipeline": replace(_QWEN_IMAGE, step_loop=step_loops.QwenImageSteps()),
    "SanaWmPipeline": Row(loop=loops.sana_wm),
    "SenseNovaU1Pipeline": Row(functions=("_run_denoising_loop",), loop=loops.sensenova_u1, answers_in_text=True),
    "StableDiffusionXLPipeline": Row(no_threshold_rule="is a UNet, and has no list of blocks"),
    "WanDMDPipeline": Row(refused="adds fresh noise at each of its few steps, so that none can be skipped"),
    "WanS2VPipeline": Row(no_threshold_rule="adds the audio between the blocks"),
}


def row_of(name: str) -> Row:
    """Before any weight is loaded."""
    return _NO_CACHE if name in find(STACK + "registry:_NO_CACHE_ACCELERATION") else ROWS.get(name, Row())


def row_of_loaded(name: str, pipeline: Any) -> Row:
    """A checkpoint may change a pipeline, and users may bring one that the registry does not have."""
    if getattr(pipeline, "is_dmd", False):
        return ROWS["WanDMDPipeline"]
    row = row_of(name)
    if not (models := models_of(row, pipeline)):
        return _OWN_LOOP
    if row.loop is not loops.own_scheduler:
        return row
    if isinstance(pipeline, find(STACK + "models.interface:SupportsRequestScopedCacheDiT")):
        return Row(refused="switches cache-dit on by itself")
    if not hasattr(pipeline, "scheduler"):
        return _OWN_LOOP
    if len(models) == 1:
        return row
    if loops.tells_boundary(pipeline):
        return replace(row, functions=("diffuse",), loop=loops.two_experts)
    return Row(refused="does not tell where it changes experts")


def models_of(row: Row, pipeline: Any) -> list[Any]:
    models = (getattr(pipeline, name, None) for name in row.models)
    return list(dict.fromkeys(model for model in models if model is not None))


def blocks_of(row: Row, model: Any) -> list[str] | None:
    """The names of the model's lists of blocks. None leaves it to the cache to find them."""
    if row.blocks is not None:
        return list(row.blocks)
    adapter = getattr(model, "_cache_dit_adapter_config", None)
    return None if adapter is None else list(adapter.block_forward_patterns)


def place_of(function: str, pipeline: Any) -> tuple[Any, str]:
    """The object that has one of a row's `functions`, and the function's name there."""
    if ":" in function:
        module, _, name = function.partition(":")
        return find(STACK + module), name
    path, _, name = function.rpartition(".")
    return attrgetter(path)(pipeline) if path else pipeline, name
