"""Which of vLLM-Omni's pipelines dbcache can serve: those whose own `scheduler` steps a `transformer` or `unet`."""

import re
from typing import Any

from dbcache.integrations.common import experts_of
from dbcache.integrations.vllm_omni.settings import STACK, find

OWN_LOOP = "has a loop of its own"
_OWN_LOOPS = re.compile(
    "AuK|Bagel|Cosmos3|DiffusersAdapter|DreamZero|Gr00t|HiDreamO1|HunyuanImage3|InternVLA|Lance|Magi2|MammothModa2|"
    "MiniMaxH3|OmniVoice|SanaWm|SenseNova|WanDMD"
)


def why_not(name: str) -> str | None:
    """By its name in the registry, before any weight is loaded."""
    if name in find(STACK + "registry:_NO_CACHE_ACCELERATION"):
        return "takes no cache"
    return OWN_LOOP if _OWN_LOOPS.match(name) else None


def why_not_loaded(pipeline: Any) -> str | None:
    """For one that the registry does not have, or that a checkpoint has changed."""
    if isinstance(pipeline, find(STACK + "models.interface:SupportsRequestScopedCacheDiT")):
        return "owns its cache"
    is_seen = hasattr(pipeline, "scheduler") and experts_of(pipeline) and not getattr(pipeline, "is_dmd", False)
    return None if is_seen else OWN_LOOP


def why_no_blocks(name: str) -> str | None:
    """Why the threshold rule cannot serve one that `speedup` can."""
    if "S2V" in name:
        return f"{name}, whose audio enters between the blocks"
    return f"{name}, which is a UNet" if "StableDiffusionXL" in name else None
