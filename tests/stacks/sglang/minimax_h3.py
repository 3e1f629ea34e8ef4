"""A small MiniMax-H3 with random weights, laid out as the published checkpoint is."""

import pkgutil
import shutil
from contextlib import ExitStack
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from subjects.cases import TEXT
from subjects.weights import build, noise
from tests.stacks import families
from tests.stacks.sglang import native
from tests.stacks.sglang.site import narrow

BLOCKS = 6
WIDTH = 64
PROMPT_WIDTH = 5120  # SGLang insists on it
TRANSFORMER = {
    "num_layers": BLOCKS,
    "token_refiner_num_layers": 1,
    "hidden_size": WIDTH,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "ffn_hidden_size": WIDTH,
    "timestep_input_dim": 32,
    "time_embed_hidden_size": WIDTH,
    "time_embed_dim": WIDTH,
    "adaln_out_features": 18 * WIDTH,
    "final_adaln_out_features": 2 * WIDTH,
    "rope_inv_freq_len": 4,
}
RELEASE = {
    "schema_version": 1,
    "partition": "fl2va",
    "tasks": ["t2va", "fl2va"],
    "sigma_shift_scales": {"video": 12.0, "audio": 3.0},
}
COMPONENTS = {
    "processor": ["transformers", "Qwen3VLProcessor"],
    "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
    "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
    "video_vae": ["diffusers", "MiniMaxH3VideoVAE"],
    "audio_vae": ["diffusers", "MiniMaxH3AudioVAE"],
    "transformer": ["diffusers", "MiniMaxH3DiTModel"],
    "scheduler": None,
}


def arguments(folder):
    """SGLang takes a small text encoder only with a projection to the width of the real one."""
    return "--component-paths.conditioning_projection", folder / "FL2VA" / "projection"


def save(folder, **release):
    """One part makes videos from text or keyframes, and the other from references."""
    save_components(folder / "FL2VA")
    shutil.copytree(folder / "FL2VA", folder / "Ref2VA")
    write_index(folder / "FL2VA", release)
    write_index(folder / "Ref2VA", release | {"partition": "ref2va", "tasks": ["ref2va"]})


def save_renoising(folder):
    """With the sampler of Pika H3 Flex, which draws new noise at each of its few steps."""
    save(folder, stochastic_sampling=True, dmd_denoising_steps=[1000, 750, 500, 250, 100, 40])


def write_index(folder, release):
    index = {"_class_name": "MiniMaxH3Pipeline", "_diffusers_version": "0.37.0", "_minimax_h3": RELEASE | release}
    native.write_json(folder / "model_index.json", index | COMPONENTS)


def save_components(folder):
    save_text_encoder(folder)
    pipeline_config = native.start_runtime(model_path="MiniMaxAI/MiniMax-H3").pipeline_config
    native.save(transformer(pipeline_config), folder / "transformer", TRANSFORMER)
    with ExitStack() as stack:
        for name, widths in narrow.WIDTHS.items():
            stack.enter_context(mock.patch(name, narrow.with_widths(pkgutil.resolve_name(name), widths)))
        save_vaes(folder, pipeline_config)


def transformer(pipeline_config):
    pipeline_config.dit_config.update_model_arch(TRANSFORMER)
    config = pipeline_config.dit_config
    model = native.build("dits.minimax_h3:MiniMaxH3DiTModel", torch.bfloat16, config=config, hf_config={})
    model.rope.inv_freq.copy_(100 ** -torch.linspace(0, 1, len(model.rope.inv_freq)))
    # So that v depends strongly on the latent and on the time, as a trained model's does.
    for layer in (model.video_patch_proj, model.audio_patch_proj, model.time_embedder.proj_in):
        layer.weight.mul_(4)
    for layer in (model.time_embedder.proj_out, model.final_layer.video_out, model.final_layer.audio_out):
        layer.weight.mul_(4)
    return model


def save_text_encoder(folder):
    processor = families.qwen_processor(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, patch=16)
    processor.save_pretrained(folder / "processor")
    processor.tokenizer.save_pretrained(folder / "tokenizer")
    config = families.qwen3_vl_config(processor.tokenizer)
    build(transformers.Qwen3VLForConditionalGeneration, config=config).save_pretrained(folder / "text_encoder")
    projection = {
        "mean_in": torch.zeros(TEXT),
        "std_in": torch.ones(TEXT),
        "mean_out": torch.zeros(PROMPT_WIDTH),
        "std_out": torch.ones(PROMPT_WIDTH),
        "W": noise(TEXT, PROMPT_WIDTH),
    }
    (folder / "projection").mkdir()
    save_file(projection, folder / "projection" / "model.safetensors", {"tap": "1"})


def save_vaes(folder, pipeline_config):
    decoder = pipeline_config.vae_config.arch_config.vit_decoder_kwargs | {"num_layers": 1, "heads": 1}
    video = {"latents_mean": [0.0] * 24, "latents_std": [1.0] * 24, "vit_decoder_kwargs": decoder}
    pipeline_config.vae_config.update_model_arch(video)
    vae = native.build("vaes.minimax_h3:MiniMaxH3VideoVAE", config=pipeline_config.vae_config)
    for place in ("video_vae", "video_vae/source"):  # SGLang looks for the one, and loads the other
        native.save(vae, folder / place, video)

    audio = {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32}
    vae = native.build("vaes.minimax_h3:MiniMaxH3AudioVAE", config=pipeline_config.audio_vae_config)
    native.save(vae, folder / "audio_vae", audio)
