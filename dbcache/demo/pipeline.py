"""diffusers' own Wan pipeline around the bundled experts."""

from pathlib import Path
from typing import Any

from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from typing_extensions import Self

from dbcache.demo.parts import PixelVAE, WordEncoder, WordTokenizer, load_transformer, with_defaults
from dbcache.demo.vocabulary import TEXT_LENGTH

WEIGHTS = Path(__file__).parent / "weights"


class WanDemoPipeline(WanPipeline):  # type: ignore[misc]
    """cache-dit picks its adapter by the start of this name."""

    __call__ = with_defaults(
        WanPipeline.__call__,
        height=32,
        width=32,
        num_frames=3,
        num_inference_steps=40,
        guidance_scale=4.0,
        max_sequence_length=TEXT_LENGTH,
    )

    @classmethod
    def load(cls) -> Self:
        return cls(
            tokenizer=WordTokenizer(),
            text_encoder=WordEncoder().eval(),
            vae=PixelVAE(
                z_dim=3,
                latents_mean=[0.0] * 3,
                latents_std=[1.0] * 3,
                scale_factor_spatial=1,
                scale_factor_temporal=2,  # with 1, WanPipeline finds no frame count valid
            ).eval(),
            scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0),
            transformer=load_transformer(WanTransformer3DModel, WEIGHTS / "high_noise.safetensors"),
            transformer_2=load_transformer(WanTransformer3DModel, WEIGHTS / "low_noise.safetensors"),
            boundary_ratio=0.875,
        )

    def prepare_latents(
        self,
        batch_size: int,
        num_channels_latents: int = 3,
        height: int = 32,
        width: int = 32,
        num_frames: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """One latent frame for each frame, whatever the VAE's config says."""
        shape = (batch_size, num_channels_latents, height, width, 2 * num_frames - 1)
        return super().prepare_latents(*shape, *args, **kwargs)
