"""A custom node that gives the real server a model to sample."""

import torch


class BundledWan:
    CATEGORY, FUNCTION, RETURN_TYPES = "tests", "load", ("MODEL", "MODEL", "CONDITIONING", "CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self):
        from dbcache import demo  # only now, so that the clone has loaded its own
        from subjects import comfyui

        experts = map(comfyui.wan, ("transformer", "transformer_2"))
        return *experts, *comfyui.conditioning(demo.PROMPTS[:1]), {"samples": torch.zeros(1, 3, 3, 32, 32)}


NODE_CLASS_MAPPINGS = {"BundledWan": BundledWan}
