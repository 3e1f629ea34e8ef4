"""Tiny real pipelines with seeded random weights.

Each builder returns `(pipe, call)`, and `pipe(**call)[0]` is the final latent. Embeddings stand in for the text
encoders, and the starting noise is part of the call, so the same call gives the same result.
"""

import diffusers
from PIL import Image

from tests.zoo.weights import build, noise

STEPS = 12
TEXT = 16  # the width of the prompt embeddings


def _pipeline(cls, call, **components):
    """A quiet pipeline whose text encoders and tokenizers are None, and its call."""
    required, _ = cls._get_signature_keys(cls)
    pipe = cls(**dict.fromkeys(required) | components)
    pipe.set_progress_bar_config(disable=True)
    return pipe, {"num_inference_steps": STEPS, "output_type": "latent", "return_dict": False} | call


def _picture(size=32, seed=0):
    return Image.fromarray((noise(size, size, 3, seed=seed).sigmoid() * 255).byte().numpy())


def _prompts(tokens=6, width=TEXT):
    return {
        "prompt_embeds": noise(1, tokens, width, seed=1),
        "negative_prompt_embeds": noise(1, tokens, width, seed=2),
    }


def _wan_vae():
    return build(diffusers.AutoencoderKLWan, base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)


def _wan_model(layers, heads, seed=0, cls=diffusers.WanTransformer3DModel, **config):
    sizes = {
        "attention_head_dim": 12,
        "text_dim": TEXT,
        "freq_dim": 32,
        "ffn_dim": 32,
        "rope_max_seq_len": 128,
    }
    return build(cls, seed, num_layers=layers, num_attention_heads=heads, **sizes | config)


def _wan(cls, call=(), **components):
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    clip = {"height": 32, "width": 32, "num_frames": 5, "latents": noise(1, 16, 2, 4, 4)}
    call = clip | _prompts() | {"guidance_scale": 3.0} | dict(call)
    return _pipeline(cls, call, vae=_wan_vae(), scheduler=scheduler, **components)


def _wan_experts(layers, heads, **config):
    return {
        "transformer": _wan_model(layers, heads, 0, **config),
        "transformer_2": _wan_model(layers, heads, 1, **config),
        "boundary_ratio": 0.85,
    }


def wan_t2v(layers=4, heads=4):
    """Wan2.2 T2V-A14B: two experts with six steps each, and guidance in a second call."""
    return _wan(diffusers.WanPipeline, **_wan_experts(layers, heads))


def wan_i2v(layers=4, heads=4):
    """Wan2.2 I2V-A14B: two experts that take 36 channels and give 16."""
    experts = _wan_experts(layers, heads, in_channels=36)
    return _wan(diffusers.WanImageToVideoPipeline, {"image": _picture()}, **experts)


def wan_ti2v(layers=4, heads=4):
    """Wan2.2 TI2V-5B: one expert, and a timestep for each token."""
    model = _wan_model(layers, heads)
    return _wan(
        diffusers.WanImageToVideoPipeline, {"image": _picture()}, transformer=model, expand_timesteps=True
    )


def _image_vae(channels=4, cls=diffusers.AutoencoderKL, **config):
    """Halves each side."""
    return build(
        cls,
        latent_channels=channels,
        block_out_channels=(4, 4),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=1,
        **config,
    )


def _flux_model(layers, heads, seed=0, cls=diffusers.FluxTransformer2DModel):
    return build(
        cls,
        seed,
        in_channels=16,
        num_layers=layers // 2,
        num_single_layers=layers - layers // 2,
        num_attention_heads=heads,
        attention_head_dim=12,
        axes_dims_rope=(4, 4, 4),
        joint_attention_dim=TEXT,
        pooled_projection_dim=TEXT,
        guidance_embeds=True,
    )


def _flux(cls, layers, heads, call=(), **components):
    picture = {"height": 16, "width": 16, "latents": noise(1, 16, 16)}
    prompt = {"prompt_embeds": noise(1, 8, TEXT, seed=1), "pooled_prompt_embeds": noise(1, TEXT, seed=3)}
    return _pipeline(
        cls,
        picture | prompt | dict(call),
        transformer=_flux_model(layers, heads),
        vae=_image_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **components,
    )


def flux(layers=4, heads=4):
    """FLUX.1: half of the layers are double-stream blocks, the rest single-stream; one call a step."""
    return _flux(diffusers.FluxPipeline, layers, heads)
