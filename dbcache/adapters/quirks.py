"""What the general mechanism cannot see for itself: one line of data for each model that needs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

# In the order in which they run, where a model has several.
BLOCK_LISTS = (
    "transformer_blocks",
    "joint_transformer_blocks",
    "double_stream_blocks",
    "double_blocks",
    "single_transformer_blocks",
    "single_stream_blocks",
    "single_blocks",
    "blocks",
    "layers",
    "visual_transformer_blocks",
)


@dataclass(frozen=True)
class Quirk:
    refused: str | None = None  # why its blocks cannot be skipped
    probe: str = "hidden_states"  # the block's parameter that is the main stream
    long_skips: bool = False  # late blocks read the outputs of early ones, so bn <= fn
    between: str | None = None  # a list of layers that run between the blocks, and are skipped with them
    writes_cache: Callable[[Mapping[str, Any]], bool] | None = None  # whether a call fills a KV cache
    scratch: tuple[str, ...] = ()  # arguments that a branch's first call fills for the later ones: no conditioning


def _mode_is(*modes: str) -> Callable[[Mapping[str, Any]], bool]:
    return lambda call: call.get("kv_cache_mode") in modes


QUIRKS = {
    "AnyFlowFARTransformer3DModel": Quirk(
        writes_cache=lambda call: bool((call.get("kv_cache_flag") or {}).get("is_cache_step"))
    ),
    "Cosmos3OmniTransformer": Quirk(probe="gen_seq"),
    "Flux2Transformer2DModel": Quirk(writes_cache=_mode_is("extract")),
    "GlmImageTransformer2DModel": Quirk(
        writes_cache=lambda call: call.get("kv_caches") is not None and call["kv_caches"][0].mode == "write"
    ),
    "HunyuanDiT2DModel": Quirk(long_skips=True),
    "Kandinsky6Transformer3DModel": Quirk(probe="vis"),
    "LatteTransformer3DModel": Quirk(between="temporal_transformer_blocks"),
    "LTX2VideoTransformer3DModel": Quirk(
        scratch=("ltx2_stg_resume_hidden_states", "ltx2_stg_resume_audio_hidden_states")  # in SGLang
    ),
    "QwenImage21Transformer2DModel": Quirk(writes_cache=_mode_is("extract"), scratch=("prefix_caches",)),
    "RFD4ProteinaTransformer": Quirk(
        refused="it runs its layers several times a call, and updates a pair representation between them"
    ),
    "SanaVideoTransformer3DModel": Quirk(scratch=("first_block_cfg_prefix",)),  # in SGLang
    "SanaWMLTX2RefinerTransformer3DModel": Quirk(
        writes_cache=_mode_is("capture_pre_rope", "inject_and_capture_post_rope")
    ),
    "T5FilmDecoder": Quirk(refused="it is the T5 decoder of a pipeline that diffusers has retired, not a DiT"),
    "WanAnimate2Transformer3DModel": Quirk(writes_cache=_mode_is("extract")),
    "WanAnimateTransformer3DModel": Quirk(between="face_adapter"),
}


def quirk_of(model: nn.Module) -> Quirk:
    return next((QUIRKS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in QUIRKS), Quirk())
