"""What the general mechanism cannot see for itself: one line of data for each model that needs it."""

from dataclasses import dataclass

from torch import nn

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
    refused: str | None = None  # why the model cannot be cached
    lists: tuple[str, ...] = BLOCK_LISTS  # its lists of blocks, in the order in which they run
    probe: str = "hidden_states"  # the block's parameter that is the main stream
    long_skips: bool = False  # late blocks read the outputs of early ones, so bn <= fn
    must_compute: tuple[tuple[str, object], ...] = ()  # arguments, and values, of calls that write a KV cache


QUIRKS = {
    "HunyuanDiT2DModel": Quirk(long_skips=True),
}


def quirk_of(model: nn.Module) -> Quirk:
    return next((QUIRKS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in QUIRKS), Quirk())
