"""A custom node that gives the real server a model to sample."""

import torch

from dbcache import demo
from subjects import comfyui


class BundledWan:
    CATEGORY, FUNCTION, RETURN_TYPES = "tests", "load", ("MODEL", "MODEL", "CONDITIONING", "CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self):
        experts = map(comfyui.wan, ("transformer", "transformer_2"))
        return *experts, *comfyui.conditioning(demo.PROMPTS[:1]), {"samples": torch.zeros(1, 3, 3, 32, 32)}


NODE_CLASS_MAPPINGS = {"BundledWan": BundledWan}
