"""The two architectures, each behind one call: noisy pixels, timesteps and words in, a prediction out."""

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch import Tensor, nn

from dbcache.demo.vocabulary import TEXT_DIM


class Wan(nn.Module):
    frames, size = 3, 32
    autocast = True

    def __init__(self) -> None:
        super().__init__()
        self.transformer = WanTransformer3DModel(
            patch_size=(1, 4, 4),
            num_attention_heads=4,
            attention_head_dim=24,
            in_channels=3,
            out_channels=3,
            text_dim=TEXT_DIM,
            ffn_dim=256,
            num_layers=12,
        )

    def sinusoid_weights(self) -> Tensor:
        return self.transformer.condition_embedder.time_embedder.linear_1.weight

    def arrange(self, clips: Tensor) -> Tensor:
        return clips

    def forward(self, noisy: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        return self.transformer(noisy, timesteps, text).sample


class Flux(nn.Module):
    frames, size = 1, 32
    autocast = False  # FLUX would round the timestep to bf16

    def __init__(self) -> None:
        super().__init__()
        self.transformer = FluxTransformer2DModel(
            in_channels=48,
            num_layers=4,
            num_single_layers=8,
            attention_head_dim=24,
            num_attention_heads=4,
            joint_attention_dim=TEXT_DIM,
            pooled_projection_dim=TEXT_DIM,
            axes_dims_rope=(4, 10, 10),
        )
        side = torch.arange(self.size / 4)
        self.image_ids = nn.Buffer(torch.cartesian_prod(torch.zeros(1), side, side))

    def sinusoid_weights(self) -> Tensor:
        return self.transformer.time_text_embed.timestep_embedder.linear_1.weight

    def arrange(self, clips: Tensor) -> Tensor:
        """Fold 2x2 pixels into channels twice: the pixel VAE does it once, and FLUX's packing again."""
        folded = torch.pixel_unshuffle(torch.pixel_unshuffle(clips[:, :, 0], 2), 2)
        return folded.flatten(2).mT

    def forward(self, noisy: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        text_ids = text.new_zeros(text.shape[1], 3)
        return self.transformer(noisy, text, text.sum(1), timesteps / 1000, self.image_ids, text_ids).sample
