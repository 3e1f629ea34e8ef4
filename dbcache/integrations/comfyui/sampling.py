"""One sampler node's work as the nodes see it: it can be run again, decoded, and told by its LoRAs."""

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.weights import digest, first_values
from dbcache.config import DBCacheConfig
from dbcache.config.findings import Weights
from dbcache.integrations.comfyui.report import Report
from dbcache.integrations.comfyui.streams import packed_shapes
from dbcache.stepcache.recording import Recording


@dataclass(frozen=True)
class Sampling:
    run: Callable[[DBCacheConfig, Recording | None], tuple[Tensor, Report]]  # runs the sampler once
    guider: Any
    sigmas: Tensor

    @property
    def ends_clean(self) -> bool:
        return len(self.sigmas) > 0 and float(self.sigmas[-1]) == 0

    def weights(self) -> Weights:
        return weights_of(self.guider)

    def decode(self, vae: Any, latent: Tensor) -> Tensor:
        """The pictures of a sampler's result. Of video with audio, those of the video."""
        model = self.guider.inner_model
        latent = model.process_latent_out(latent.to(torch.float32))
        shapes = packed_shapes(self.guider)
        if len(shapes) > 1:  # the video comes first
            latent = latent.flatten(1)[:, : math.prod(shapes[0][1:])].reshape(-1, *shapes[0][1:])
        pictures: Tensor = vae.decode(latent)
        # Making room for the VAE may have moved the model off the device.
        patcher = self.guider.model_patcher
        importlib.import_module("comfy.model_management").load_models_gpu(
            [patcher, *getattr(self.guider, "loaded_models", ())],
            memory_required=patcher.memory_required([2 * len(latent), *latent.shape[1:]]),
        )
        return pictures


def weights_of(guider: Any) -> Weights:
    """While it samples. A LoRA is a patch beside the weights, a conditioning's hook, or a bypass around a layer."""
    patcher = guider.model_patcher
    active = [
        (key, list(_numbers(patch[:3])))
        for patches in (patcher.patches, *patcher.hook_patches.values())
        for key in sorted(patches, key=str)
        for patch in patches[key]
        if patch[0] or patch[2] != 1
    ]
    for name, layer in patcher.model.named_modules():
        bypass: Any = getattr(vars(layer).get("forward"), "__self__", None)
        if getattr(bypass, "multiplier", 0) and hasattr(bypass, "adapter"):
            active.append((name, list(_numbers((bypass.multiplier, bypass.adapter)))))
    return Weights(lora=digest(active) if active else "")


def _numbers(value: Any) -> Iterator[object]:
    if isinstance(value, Tensor):
        yield first_values(value)
    elif isinstance(value, int | float):
        yield float(value)
    elif isinstance(parts := getattr(value, "weights", value), tuple | list):
        for part in parts:
            yield from _numbers(part)
