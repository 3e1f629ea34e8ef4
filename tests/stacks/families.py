"""Checkpoints with random weights, one for each further family of loop. They serve for mechanics."""

import diffusers
import torch
import transformers

from subjects import parts, pipelines
from subjects.cases import TEXT
from subjects.weights import build, noise

LANGUAGE = {"vocab_size": 16, "hidden_size": TEXT, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
LANGUAGE |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def language_model(name, **config):
    cls = getattr(transformers, name)
    return build(cls, config=cls.config_class(**LANGUAGE | config))


def gemma3():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=LANGUAGE, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    return build(transformers.Gemma3ForConditionalGeneration, config=config)


def with_image_channels(expert):
    """One of the bundled pair, with small random weights for the channels of the mask and the image."""
    weights = expert.state_dict()
    trained = weights["patch_embedding.weight"]
    weights["patch_embedding.weight"] = torch.cat([trained, 0.01 * noise(len(trained), 7, 1, 4, 4)], dim=1)
    wider = type(expert).from_config(dict(expert.config), in_channels=10)
    wider.load_state_dict(weights)
    return wider


def save(name, folder, changes=None, **replaced):
    pipe, _ = pipelines.make(name)
    if changes:
        replaced["transformer"] = build(type(pipe.transformer).from_config, config=pipe.transformer.config, **changes)
    type(pipe)(**{key: part for key, part in pipe.components.items() if part is not None} | replaced).save_pretrained(
        folder
    )
    return folder


def save_ltx2(folder):
    """Video and audio, each with a scheduler."""
    connectors = parts.model("LTX2TextConnectors", text_proj_in_factor=2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1)
    tokenizer = parts.tokenizer()
    tokenizer.bos_token = "</s>"
    own = {"text_encoder": gemma3(), "tokenizer": tokenizer, "connectors": connectors, "scheduler": scheduler}
    own["vae"] = parts.model("AutoencoderKLLTX2Video", latent_channels=128)  # SGLang assumes the real widths
    own["audio_vae"] = parts.model("AutoencoderKLLTX2Audio", latent_channels=8, mel_bins=64, base_channels=128)
    own["vocoder"] = parts.model("LTX2Vocoder", in_channels=128)
    widths = dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), 128)
    return save("LTX2Pipeline", folder, widths, **own)


def save_sana_video(folder):
    """DPM-Solver, with guidance in one batch."""
    return save(
        "SanaVideoPipeline",
        folder,
        {"sample_size": 30, "rope_max_seq_len": 128},
        text_encoder=language_model("Gemma2Model"),
    )


def save_krea2(folder):
    """cache-dit needs code of its own for it."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT}
    config = transformers.Qwen3VLConfig(text_config=LANGUAGE | rope, vision_config=vision)
    encoder = build(transformers.Qwen3VLModel, config=config)
    return save("Krea2Pipeline", folder, text_encoder=encoder, text_encoder_select_layers=[0, 1])


def save_flux2_klein(folder):
    """SGLang reads the text encoder's layers 9, 18 and 27."""
    encoder = language_model("Qwen3ForCausalLM", num_hidden_layers=28)
    changes = {"joint_attention_dim": 3 * TEXT, "in_channels": 128, "out_channels": 128}
    vae = build(
        diffusers.AutoencoderKLFlux2,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        layers_per_block=1,
        norm_num_groups=2,
    )
    tokenizer = parts.tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }}"
    return save("Flux2KleinPipeline", folder, changes, text_encoder=encoder, tokenizer=tokenizer, vae=vae)
