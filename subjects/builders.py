"""Tiny real pipelines with seeded random weights.

Each builder returns `(pipe, call)`, and `pipe(**call)[0]` is the final latent. Embeddings stand in for the
text encoders, and the starting noise is part of the call. Pipelines that sample their VAE's encoding also
draw from the global generator, which `generate` seeds.
"""

import diffusers
import torch
from PIL import Image

from subjects import cases
from subjects.weights import build, noise

STEPS = 12
TEXT = 16  # the width of the prompt embeddings


def generate(pipe, call):
    """The final latent of one call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = pipe(**call)
    return result if torch.is_tensor(result) else result[0]


def _pipeline(cls, call, **components):
    """A quiet pipeline whose text encoders and tokenizers are None, and its call."""
    required, _ = cls._get_signature_keys(cls)
    pipe = cls(**dict.fromkeys(required) | components)
    pipe.set_progress_bar_config(disable=True)
    return pipe, {"num_inference_steps": STEPS, "output_type": "latent", "return_dict": False} | call


def picture(size=32, seed=0):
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
    return _wan(diffusers.WanImageToVideoPipeline, {"image": picture()}, **experts)


def wan_ti2v(layers=4, heads=4):
    """Wan2.2 TI2V-5B: one expert, and a timestep for each token."""
    model = _wan_model(layers, heads)
    return _wan(diffusers.WanImageToVideoPipeline, {"image": picture()}, transformer=model, expand_timesteps=True)


def wan_vace(layers=4, heads=4):
    """Wan VACE: control blocks run first, and their hints are added between the main blocks."""
    model = _wan_model(layers, heads, cls=diffusers.WanVACETransformer3DModel, vace_layers=[0, 2])
    call = {"video": [picture(seed=frame) for frame in range(5)]}
    return _wan(diffusers.WanVACEPipeline, call, transformer=model)


def wan_modular(layers=4, heads=4):
    """Wan's denoising blocks as a modular pipeline, with a guider that stops guiding halfway."""
    whole, call = wan_t2v(layers, heads)
    blocks = diffusers.WanBlocks().sub_blocks["denoise"]
    pipe = blocks.init_pipeline()
    guider = diffusers.ClassifierFreeGuidance(guidance_scale=3.0, stop=0.5)
    pipe.update_components(transformer=whole.transformer, scheduler=whole.scheduler, guider=guider)
    pipe.set_progress_bar_config(disable=True)
    unused = ("guidance_scale", "output_type", "return_dict")
    return pipe, {name: value for name, value in call.items() if name not in unused} | {"output": "latents"}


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


def flux_controlnet(layers=4, heads=4):
    """FLUX.1 with a ControlNet, whose outputs are added after every block."""
    controlnet = _flux_model(2, heads, 1, diffusers.FluxControlNetModel)
    call = {"control_image": picture(16)}
    return _flux(diffusers.FluxControlNetPipeline, layers, heads, call, controlnet=controlnet)


def flux_kontext(layers=4, heads=4):
    call = {"image": picture(16), "max_area": 16 * 16, "_auto_resize": False}
    return _flux(diffusers.FluxKontextPipeline, layers, heads, call)


def flux_img2img(layers=4, heads=4):
    """Starts midway: 12 of its 16 steps run."""
    call = {"image": picture(16), "latents": None, "strength": 0.75, "num_inference_steps": 16}
    return _flux(diffusers.FluxImg2ImgPipeline, layers, heads, call)


def _from_zoo(cls, model, call, scheduler=None, vae=None, **config):
    """A pipeline around the zoo's build of `model`. Without a VAE it assumes the real one's scale."""
    transformer, _ = cases.make(model, **config)
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return _pipeline(cls, call, transformer=transformer, scheduler=scheduler, vae=vae)


def _masks(suffix="attention_mask"):
    return {f"{sign}prompt_{suffix}": torch.ones(1, 6) for sign in ("", "negative_")}


def flux2(cls=None):
    call = {"height": 16, "width": 16, "latents": noise(1, 16, 4, 4), "prompt_embeds": noise(1, 6, TEXT)}
    return _from_zoo(
        cls or diffusers.Flux2Pipeline,
        "Flux2Transformer2DModel",
        call | {"image": picture(64)},
        vae=_image_vae(cls=diffusers.AutoencoderKLFlux2),
        in_channels=16,
        out_channels=16,
        axes_dims_rope=(2, 4, 4, 2),
    )


def flux2_kv():
    """Its first step writes the reference image's keys and values, and the later ones read them."""
    return flux2(diffusers.Flux2KleinKVPipeline)


def _qwen(cls, call, vae=None):
    call = call | _prompts() | _masks("embeds_mask") | {"latents": noise(1, 16, 64)}
    return _from_zoo(cls, "QwenImageTransformer2DModel", call, vae=vae, in_channels=64, out_channels=16)


def qwen_image():
    return _qwen(diffusers.QwenImagePipeline, {"height": 64, "width": 64})


def qwen_image_edit():
    # The pipeline scales every picture to a megapixel. A VAE that shrinks it 64 times keeps the tokens few.
    depth = {"dim_mult": [1] * 7, "temperal_downsample": [False] * 6}
    vae = build(diffusers.AutoencoderKLQwenImage, base_dim=2, num_res_blocks=0, **depth)
    return _qwen(diffusers.QwenImageEditPipeline, {"height": 512, "width": 512, "image": picture()}, vae)


def z_image():
    prompts = {name: list(embeds) for name, embeds in _prompts().items()}
    call = prompts | {"height": 64, "width": 64, "latents": noise(1, 4, 8, 8), "guidance_scale": 1.5}
    return _from_zoo(diffusers.ZImagePipeline, "ZImageTransformer2DModel", call)


CLIP = {"height": 32, "width": 32, "num_frames": 5}
POOLED = {"pooled_prompt_embeds": noise(1, TEXT), "negative_pooled_prompt_embeds": noise(1, TEXT, seed=1)}


def hunyuan_video():
    call = CLIP | _prompts() | _masks() | POOLED | {"latents": noise(1, 4, 2, 4, 4), "true_cfg_scale": 3.0}
    return _from_zoo(diffusers.HunyuanVideoPipeline, "HunyuanVideoTransformer3DModel", call)


def ltx():
    call = _prompts() | _masks() | {"height": 64, "width": 64, "num_frames": 9, "latents": noise(1, 8, 4)}
    return _from_zoo(diffusers.LTXPipeline, "LTXVideoTransformer3DModel", call)


def cogvideox():
    call = CLIP | _prompts(cases.WORDS) | {"latents": noise(1, 2, 4, 4, 4), "guidance_scale": 3.0}
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing")
    return _from_zoo(diffusers.CogVideoXPipeline, "CogVideoXTransformer3DModel", call, scheduler)


def sd3():
    call = _prompts() | POOLED | {"height": 64, "width": 64, "latents": noise(1, 4, 8, 8)}
    return _from_zoo(diffusers.StableDiffusion3Pipeline, "SD3Transformer2DModel", call)


def sd3_skip_layers():
    """Skip-layer guidance: steps 1 to 5 make a second call, which leaves out two blocks."""
    pipe, call = sd3()
    return pipe, call | {"skip_guidance_layers": [2, 3], "skip_layer_guidance_stop": 0.5}


def _captioned(size):
    unbinned = {"height": size, "width": size, "use_resolution_binning": False}
    return _prompts() | _masks() | unbinned | {"negative_prompt": None, "latents": noise(1, 4, 4, 4)}


def sana():
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return _from_zoo(diffusers.SanaPipeline, "SanaTransformer2DModel", _captioned(128), scheduler)


def pixart():
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return _from_zoo(
        diffusers.PixArtSigmaPipeline, "PixArtTransformer2DModel", _captioned(32), scheduler, out_channels=8
    )


def _stable_diffusion(cls, call=(), **config):
    unet = build(
        diffusers.UNet2DConditionModel,
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=TEXT,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **config,
    )
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    scheduler = diffusers.DDIMScheduler(**betas, clip_sample=False, steps_offset=1)
    call = _prompts() | {"latents": noise(1, 4, 8, 8), "guidance_scale": 3.0} | dict(call)
    return _pipeline(cls, call, unet=unet, vae=_image_vae(), scheduler=scheduler)


def stable_diffusion():
    return _stable_diffusion(diffusers.StableDiffusionPipeline)


def stable_diffusion_xl():
    sizes = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + TEXT}
    return _stable_diffusion(diffusers.StableDiffusionXLPipeline, POOLED, addition_embed_type="text_time", **sizes)
