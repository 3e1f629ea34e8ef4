"""Stand-ins for MiniMax-H3's two VAEs, whose code comes with the checkpoint and is not in vLLM-Omni.

They hand on the latents unchanged, so that tests can compare them.
"""

from types import SimpleNamespace

import torch
from torch import nn

from .parallel import get_parallel_state  # noqa: F401  so that it is loaded with this file


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Video()

    @classmethod
    def from_pretrained(cls, path):
        return cls()

    def decode(self, audio):
        return audio.flatten(1)[:, None]


class Video(nn.Module):
    vae_ratio = 16
    parallel_tiling = False
    processor = SimpleNamespace(revert_tensor=torch.sigmoid)

    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(1, 1)

    def split_tiles(self, length, is_decoder):
        return [0], [length], []

    def encode_images(self, image, use_fp16_latent):
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(24, 1, image.height // 16, image.width // 16, generator=generator)]

    def decode_base(self, latent):
        """The latent's 24 channels lie side by side, as 3 channels of 8 times the width."""
        return torch.cat(latent.split(3, dim=1), dim=-1)
