"""The pretrained model and the bundled one, inside the real ComfyUI. COMFYUI names its checkout."""

import functools
import os
import sys
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dbcache import demo
from dbcache.demo.vocabulary import TEXT_LENGTH
from subjects import flux_model, pretrained
from subjects.weights import noise

if "comfy.cli_args" not in sys.modules:  # in the server, it has been set up
    sys.path.append(os.environ["COMFYUI"])
    import comfy.cli_args

    comfy.cli_args.args.cpu = True

import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.sample
import comfy.samplers
import comfy.supported_models
import comfy.supported_models_base

# From diffusers' names for Wan's weights to ComfyUI's.
WAN_NAMES = {
    "attn1.": "self_attn.",
    "attn2.": "cross_attn.",
    "to_out.0": "o",
    ".to_": ".",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.": "",
    "embedder.linear_1": "embedding.0",
    "embedder.linear_2": "embedding.2",
}


class Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3


class VideoPixels(Pixels):
    latent_dimensions = 3


def patcher(model):
    return comfy.model_patcher.ModelPatcher(model.eval(), torch.device("cpu"), torch.device("cpu"))


def around(network, model_type=comfy.model_base.ModelType.EPS):
    """A model of ComfyUI's around any `network(x, timestep, context=, control=, ...)`."""
    config = comfy.supported_models_base.BASE({})
    config.latent_format, network.dtype = Pixels(), torch.float32
    return patcher(comfy.model_base.BaseModel(config, model_type, unet_model=lambda **_: network))


class Unet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = pretrained.load_pipeline().unet

    def forward(self, x, timestep, **_):
        return self.unet(x, timestep).sample


def cifar():
    model, alphas = around(Unet()), pretrained.load_pipeline().scheduler.alphas_cumprod
    model.model.model_sampling.set_sigmas(((1 - alphas) / alphas).sqrt())
    return model


@functools.cache
def bundled():
    return demo.load_pipeline()


def wan(expert):
    """One of the bundled experts, in ComfyUI's own WanModel."""
    source = getattr(bundled(), expert)
    sizes = {name: source.config[name] for name in ("patch_size", "text_dim", "ffn_dim", "num_layers")}
    sizes |= {"num_heads": source.config.num_attention_heads, "dim": source.proj_out.in_features}
    config = comfy.supported_models.WAN21_T2V({"in_dim": 3, "out_dim": 3, "dtype": torch.float32, **sizes})
    config.latent_format, config.sampling_settings = VideoPixels(), {"shift": 5.0}
    model = config.get_model({})

    def renamed(name):
        return functools.reduce(lambda name, pair: name.replace(*pair), WAN_NAMES.items(), name)

    model.diffusion_model.load_state_dict({renamed(name): value for name, value in source.state_dict().items()})
    return patcher(model)


class SmallFlux(torch.nn.Module):
    """The small trained FLUX, on a latent of any shape that holds its 64 tokens of 48 values."""

    def __init__(self):
        super().__init__()
        self.flux = flux_pipeline().transformer

    def forward(self, x, timestep, context, **_):
        places = torch.cartesian_prod(torch.zeros(1), torch.arange(8.0), torch.arange(8.0))
        tokens = x.reshape(len(x), 64, 48)
        text_places = torch.zeros(context.shape[1] - 1, 3)
        return self.flux(tokens, context[:, 1:], context[:, 0], timestep / 1000, places, text_places)[0].view(x.shape)


@functools.cache
def flux_pipeline():
    return flux_model.load_pipeline()


def flux():
    model = around(SmallFlux(), comfy.model_base.ModelType.FLOW)
    model.model.model_sampling.set_parameters(shift=3.0)
    return model


def flux_conditioning(prompts):
    """Positive and negative. The pooled text is the first token."""
    with torch.no_grad():
        encoded = (
            flux_pipeline().encode_prompt(each, each, max_sequence_length=TEXT_LENGTH)
            for each in (list(prompts), [""] * len(prompts))
        )
        return [[[torch.cat([pooled[:, None], text], 1), {}]] for text, pooled, _ in encoded]


class FluxWithAudio(torch.nn.Module):
    """The small trained FLUX in place of MiniMax-H3's network: a second picture, on the audio's sigmas, is the audio.

    ComfyUI 0.30 has the network scale the audio's v. Later versions scale its x, which this does if it `carries`.
    """

    sigma_shift_video = 12.0
    sigma_shift_audio = 3.0
    dtype = torch.float32

    def __init__(self, carries):
        super().__init__()
        self.flux = SmallFlux()
        self.carries = carries

    def preprocess_text_embeds(self, text):
        return text

    def forward(self, x, timestep, context, **_):
        video, audio = x
        sigma = timestep[0] / 1000
        shift = self.sigma_shift_audio / self.sigma_shift_video
        carry = shift / (1 + (shift - 1) * sigma)  # the audio's sigma over the video's
        slope = carry**2 / shift
        own = audio * carry if self.carries else audio
        v = slope * self.flux(own, timestep * carry, context)
        if self.carries:  # the derivative of x / carry
            v = v / carry + own * (shift - 1) / shift
        return [self.flux(video, timestep, context), v]


def minimax_h3():
    """ComfyUI's own MiniMax-H3, built small, with random weights."""
    sizes = {"hidden_size": 32, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 1}
    sizes |= {"ffn_hidden_size": 32, "text_dim": 16, "time_embed_hidden_size": 16, "time_embed_dim": 16}
    model = comfy.supported_models.MiniMaxH3({"dtype": torch.float32, **sizes}).get_model({})
    for seed, weight in enumerate(model.diffusion_model.state_dict().values()):
        weight.copy_(0.1 * noise(*weight.shape, seed=seed))
    return patcher(model)


def flux_with_audio(carries=False):
    model = minimax_h3()
    model.model.diffusion_model = FluxWithAudio(carries)
    if carries:
        model.model.model_sampling.audio_scale = 4.0
    return model


def conditioning(prompts):
    with torch.no_grad():
        return [[[each, {}]] for each in bundled().encode_prompt(list(prompts), max_sequence_length=8)]


@torch.inference_mode()
def sample(model, start, steps, sampler="euler", conds=None, cfg=1.0, latent=None, scheduler="simple", **more):
    """As the KSampler nodes do. `start` is the noise."""
    positive, negative = conds or 2 * [[[torch.zeros(1, 1, 1), {}]]]
    latent = torch.zeros_like(start) if latent is None else latent
    more = {"seed": 0, "disable_pbar": True} | more
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(more["seed"])
        return comfy.sample.sample(model, start, steps, cfg, sampler, scheduler, positive, negative, latent, **more)


def sigmas_of(model, steps):
    return comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)


class Sampled(NamedTuple):
    output: torch.Tensor
    previews: list[torch.Tensor]  # the last is the denoised output


@torch.inference_mode()
def sample_custom(
    model, start, sigmas, sampler, conds, cfg=1.0, guider=comfy.samplers.CFGGuider, latent=None, mask=None
):
    """As SamplerCustomAdvanced does. `sampler` may be a name, and `guider` is called with the model."""
    guider = guider(model)
    guider.set_conds(*conds)
    guider.set_cfg(cfg)
    sampler = comfy.samplers.sampler_object(sampler) if isinstance(sampler, str) else sampler
    latent = start * 0 if latent is None else latent
    previews = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        output = guider.sample(
            start, latent, sampler, sigmas.clone(), mask, lambda *told: previews.append(told[1]), True, 0
        )
    return Sampled(output, previews)


def two_samplers(experts, prompts, seed, steps, sampler="euler", cfg=4.0):
    """As Wan2.2's workflow: each expert has a sampler, and its part of the sigmas."""
    start, conds, switch = noise(len(prompts), 3, 3, 32, 32, seed=seed), conditioning(prompts), round(0.42 * steps)
    half = sample(experts[0], start, steps, sampler, conds, cfg, last_step=switch)
    return sample(experts[1], 0 * start, steps, sampler, conds, cfg, half, start_step=switch)


@contextmanager
def calls_of(*models):
    """An item for each pass through these models' networks. Where one is a plain network, it is the timestep."""
    seen, handles = [], []
    for model in models:
        network = model.model.diffusion_model
        layer = getattr(network, "patch_embedding", getattr(network, "video_patch_proj", network))
        handles.append(layer.register_forward_pre_hook(lambda _, args: seen.append(args[-1])))
    try:
        yield seen
    finally:
        for handle in handles:
            handle.remove()
