"""Checkpoints with random weights, one for each further family of loop. They serve for mechanics."""

import diffusers
import tokenizers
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


def qwen_tokenizer():
    """Each letter is a token, since the stacks cut a fixed number of tokens off their prompt templates."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    special += ["<|image_pad|>", "<|video_pad|>"]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*special, *letters])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=special[1:])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer


def qwen_processor(processor_class, video_processor_class, patch):
    size = {"shortest_edge": (2 * patch) ** 2, "longest_edge": (4 * patch) ** 2}
    return processor_class(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=patch, size=size),
        tokenizer=qwen_tokenizer(),
        video_processor=video_processor_class(patch_size=patch),
    )


def vision_tokens(tokenizer):
    tokens = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    return {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def qwen_text_config(tokenizer):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    return LANGUAGE | {"vocab_size": len(tokenizer), "rope_parameters": rope}


def qwen3_vl_config(tokenizer):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT}
    vision["deepstack_visual_indexes"] = [0]
    return transformers.Qwen3VLConfig(
        text_config=qwen_text_config(tokenizer), vision_config=vision, **vision_tokens(tokenizer)
    )


def qwen2_5_vl_config(tokenizer):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT}
    vision["fullatt_block_indexes"] = [0]
    text = qwen_text_config(tokenizer) | {"num_attention_heads": TEXT // 8, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **vision_tokens(tokenizer))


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


def qwen_image_parts():
    """The stacks assume the real widths of the latent, and of the rotary embedding's axes."""
    tokenizer = qwen_tokenizer()
    statistics = {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        "tokenizer": tokenizer,
        "text_encoder": build(transformers.Qwen2_5_VLForConditionalGeneration, config=qwen2_5_vl_config(tokenizer)),
        "vae": build(diffusers.AutoencoderKLQwenImage, base_dim=2, dim_mult=[1] * 4, num_res_blocks=1, **statistics),
        "transformer": build(
            diffusers.QwenImageTransformer2DModel,
            num_layers=4,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 6, 6),
            joint_attention_dim=TEXT,
        ),
    }


def save_qwen_image(folder):
    diffusers.QwenImagePipeline(**qwen_image_parts()).save_pretrained(folder)
    return folder


def save_qwen_image_edit(folder):
    """The model gets the picture's tokens behind the latent's."""
    processor = qwen_processor(transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, patch=14)
    diffusers.QwenImageEditPipeline(**qwen_image_parts(), processor=processor).save_pretrained(folder)
    return folder


def save_z_image(folder):
    """Its model takes a list of samples and 1 - sigma, and predicts -v."""
    tokenizer = qwen_tokenizer()
    diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        tokenizer=tokenizer,
        text_encoder=language_model("Qwen3Model", vocab_size=len(tokenizer), num_hidden_layers=2),
        vae=parts.model("AutoencoderKL", latent_channels=16),
        transformer=build(
            diffusers.ZImageTransformer2DModel,
            dim=32,
            n_layers=4,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=TEXT,
            axes_dims=[4, 6, 6],
        ),
    ).save_pretrained(folder)
    return folder


def save_hunyuan_video15(folder):
    """The model gets a condition and a mask beside the latent's channels."""
    tokenizer = qwen_tokenizer()
    text = qwen2_5_vl_config(tokenizer).text_config
    text.num_hidden_layers = 3  # the third last layer is read
    text.layer_types = ["full_attention"] * 3
    glyphs = transformers.T5Config(vocab_size=384, d_model=1472, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    diffusers.HunyuanVideo15Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
        guider=diffusers.ClassifierFreeGuidance(6.0),
        tokenizer=tokenizer,
        tokenizer_2=transformers.ByT5Tokenizer(),
        text_encoder=build(transformers.Qwen2_5_VLTextModel, config=text),
        text_encoder_2=build(transformers.T5EncoderModel, config=glyphs),
        vae=parts.model("AutoencoderKLHunyuanVideo15", latent_channels=32, block_out_channels=(64,) * 5),
        transformer=build(
            diffusers.HunyuanVideo15Transformer3DModel,
            num_layers=4,
            num_refiner_layers=1,
            num_attention_heads=2,
            attention_head_dim=16,
            rope_axes_dim=(4, 6, 6),
            text_embed_dim=TEXT,
            task_type="t2v",
        ),
    ).save_pretrained(folder)
    return folder
