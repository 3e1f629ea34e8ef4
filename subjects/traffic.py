"""A modest service's mix of requests, and a trained model for which the default plan is wrong."""

import math
import random

import numpy as np
import torch

from dbcache import demo
from dbcache.forecast.prior import LARGE_LATENT

SIZES = ((16, 32), (32, 32), (32, 48))
FRAMES = (1, 3, 5)
STEPS = (20, 25, 30, 40, 50)
GUIDANCE = (3.0, 4.0, 5.0)


def mixed_requests(count, first_seed, prompts=demo.PROMPTS, *, video=True):
    """Each has a seed of its own. The small FLUX has no frames and no guidance, and knows one size."""
    requests = []
    for seed in range(first_seed, first_seed + count):
        choose = random.Random(seed).choice
        request = {"prompt": choose(prompts), "num_inference_steps": choose(STEPS)}
        if video:
            height, width = choose(SIZES)
            request |= {"height": height, "width": width}
            request |= {"num_frames": choose(FRAMES), "guidance_scale": choose(GUIDANCE)}
        requests.append(request | {"generator": torch.Generator().manual_seed(seed)})
    return requests


class TiledWan:
    """The bundled Wan, whose latent holds its clip so many times over that it is as large as FLUX's.

    It gets the plan for a large latent, but behaves as the small model that it is.
    """

    def __init__(self):
        self._pipe = demo.load_pipeline()
        self._pipe.set_progress_bar_config(disable=True)
        self._copies = 1
        self.scheduler = self._pipe.scheduler
        self.config = self._pipe.config
        self.transformer = self._pipe.transformer
        self.transformer_2 = self._pipe.transformer_2
        for expert in (self.transformer, self.transformer_2):
            expert.register_forward_pre_hook(self._take_one_copy, with_kwargs=True)
            expert.register_forward_hook(lambda _, __, output: (self._tiled(output[0]),))

    def __call__(
        self, prompt, generator, height=32, width=32, num_frames=3, num_inference_steps=40, guidance_scale=4.0
    ):
        """A tuple with the clips, as frames, height, width and colours from 0 to 1."""
        noise = torch.randn(1, 3, num_frames, height, width, generator=generator)
        self._copies = math.ceil(LARGE_LATENT / noise.numel())
        arguments = {"num_inference_steps": num_inference_steps, "guidance_scale": guidance_scale}
        latents = self._pipe(prompt, latents=self._tiled(noise), output_type="latent", **arguments)[0]
        return (np.asarray(latents[:, :3].permute(0, 2, 3, 4, 1).clamp(-1, 1) / 2 + 0.5),)

    def _tiled(self, latent):
        return latent.repeat(1, self._copies, 1, 1, 1)

    @staticmethod
    def _take_one_copy(_, args, kwargs):
        return args, kwargs | {"hidden_states": kwargs["hidden_states"][:, :3]}
