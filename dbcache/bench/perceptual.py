"""A perceptual distance between two clips, from DINOv2's features."""

import numpy as np
import torch
from torch.nn import functional

from dbcache.bench.metrics import Array

MODEL = "facebook/dinov2-small"
MEAN = torch.tensor([0.485, 0.456, 0.406])
DEVIATION = torch.tensor([0.229, 0.224, 0.225])


class Perceptual:
    """One minus the cosine similarity of matching patches, averaged over patches and frames.

    It runs on the CPU, so that it takes no memory from the model that is being measured.
    """

    def __init__(self) -> None:
        from transformers import AutoModel

        self._model = AutoModel.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def __call__(self, a: Array, b: Array) -> float:
        distances = []
        for pair in zip(a, b, strict=True):
            pixels = ((torch.from_numpy(np.stack(pair)).float() - MEAN) / DEVIATION).permute(0, 3, 1, 2)
            pixels = functional.interpolate(pixels, (224, 224), mode="bicubic", antialias=True)
            first, second = self._model(pixel_values=pixels).last_hidden_state[:, 1:]
            distances.append(1 - float(functional.cosine_similarity(first, second, dim=-1).mean()))
        return max(0.0, float(np.mean(distances)))
