"""Small checkpoints of the models that only vLLM-Omni has classes for. Their weights are drawn as they load."""

import json
import shutil
from pathlib import Path

import diffusers
import transformers

from subjects import parts
from tests.stacks import families

BLOCKS = 4
WIDTH = 32
LANGUAGE = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 320,
}


def write(folder, files):
    from omni_cpu.random_weights import MARKER

    for name, value in (files | {MARKER: ""}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(value))


def save_minimax_h3(folder):
    """As the published checkpoint, it has a model for text and keyframes, and one for references."""
    for partition, tasks in {"FL2VA": ["t2va", "fl2va"], "Ref2VA": ["ref2va"]}.items():
        save_minimax_h3_partition(folder / partition, {"partition": partition.lower(), "tasks": tasks})
    write(folder, {"model_index.json": {"_class_name": "MiniMaxH3Pipeline"}})
    shutil.copytree(folder / "FL2VA/transformer", folder / "transformer")  # without it, the model has its full size


def save_minimax_h3_partition(folder, release):
    transformer = {
        "num_layers": BLOCKS,
        "token_refiner_num_layers": 1,
        "hidden_size": 2 * WIDTH,
        "num_attention_heads": 2,
        "attention_head_dim": 128,
        "ffn_hidden_size": WIDTH,
        "timestep_input_dim": 32,
        "time_embed_hidden_size": WIDTH,
        "time_embed_dim": WIDTH,
        "adaln_out_features": 36 * WIDTH,
        "final_adaln_out_features": 4 * WIDTH,
    }
    files = {"model_index.json": {"_class_name": "MiniMaxH3Pipeline", "_minimax_h3": release}}
    files["transformer/config.json"] = transformer
    for name, channels in {"video_vae": 24, "audio_vae": 32}.items():
        shutil.copytree(Path(__file__).with_name("h3_vaes"), folder / name)
        files[f"{name}/config.json"] = {
            "auto_map": {"AutoModel": "autoencoders.Autoencoder"},
            "latent_channels": channels,
            "latents_mean": [0.0] * channels,
            "latents_std": [1.0] * channels,
            "sample_rate": 32_000,
        }
    write(folder, files)
    processor = families.qwen_processor(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, patch=16)
    processor.save_pretrained(folder / "processor")
    processor.tokenizer.save_pretrained(folder / "tokenizer")
    encoder = families.qwen3_vl_config(processor.tokenizer)
    encoder.text_config.hidden_size = 5120
    encoder.vision_config.out_hidden_size = 5120  # the stack insists on it
    encoder.save_pretrained(folder / "text_encoder")


def save_cosmos3(folder):
    transformer = LANGUAGE | {"latent_channel": 4, "rope_scaling": {"mrope_section": [4, 2, 2]}}
    write(folder, {"model_index.json": {"_class_name": "Cosmos3OmniPipeline"}, "transformer/config.json": transformer})
    families.qwen_tokenizer().save_pretrained(folder / "text_tokenizer")
    parts.model("AutoencoderKLWan").save_pretrained(folder / "vae")
    diffusers.UniPCMultistepScheduler(use_flow_sigmas=True).save_pretrained(folder / "scheduler")


def save_hidream_o1(folder):
    """The stack insists on the real number of its token for the time."""
    time_token = 151_673
    processor = families.qwen_processor(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, patch=16)
    vocabulary = processor.tokenizer.get_vocab()
    vocabulary |= {f"unused{number}": number for number in range(len(vocabulary), time_token)}
    special = [*processor.tokenizer.extra_special_tokens, "<|tms_token|>"]
    processor.chat_template = processor.tokenizer.chat_template
    processor.tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary | {"<|tms_token|>": time_token}, merges=[], extra_special_tokens=special
    )
    processor.save_pretrained(folder)
    config = families.qwen3_vl_config(processor.tokenizer)
    config.text_config.num_hidden_layers = BLOCKS
    config.save_pretrained(folder)
    write(folder, {"model.safetensors.index.json": {"weight_map": {"model.final_layer2.linear.weight": ""}}})


def save_sensenova_u1(folder):
    vision = {"patch_size": 4, "hidden_size": 16, "llm_hidden_size": [WIDTH]}
    write(folder, {"config.json": {"model_type": "neo_chat", "llm_config": LANGUAGE, "vision_config": vision}})
    families.qwen_tokenizer().save_pretrained(folder)


def save_bagel(folder):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    files = {
        "config.json": {"model_type": "bagel", "vit_max_num_patch_per_side": 4},
        "llm_config.json": LANGUAGE,
        "vit_config.json": vision | {"image_size": 56, "patch_size": 14},
    }
    write(folder, files)
    families.qwen_tokenizer().save_pretrained(folder)
    transformers.SiglipImageProcessor().save_pretrained(folder)


def save_mammoth_moda2(folder):
    """The stage that draws the picture. A language model's stage comes before it."""
    transformer = {
        "in_channels": 4,
        "hidden_size": 48,
        "num_layers": BLOCKS,
        "num_refiner_layers": 1,
        "num_attention_heads": 2,
        "num_kv_heads": 2,
        "multiple_of": 8,
        "axes_dim_rope": [8, 8, 8],
    }
    config = {
        "model_type": "mammothmoda2",
        "architectures": ["MammothModa2DiTPipeline"],
        "llm_config": {"model_type": "mammothmoda2_qwen2_5_vl", "text_config": LANGUAGE},
        "gen_vae_config": dict(parts.model("AutoencoderKL").config),
        "gen_dit_config": transformer,
        "gen_axes_dim_rope": [8, 8, 8],
    }
    write(folder, {"config.json": config})


def save_sana_wm(folder):
    transformer = {
        "num_blocks": BLOCKS,
        "hidden_size": 64,
        "linear_head_dim": 32,
        "chunk_plucker_post_attn_blocks": BLOCKS,
        "model_max_length": 8,
    }
    files = {"model_index.json": {"_class_name": "SanaWmPipeline"}, "transformer/config.json": transformer}
    write(folder, files | {"transformer/diffusion_pytorch_model.safetensors": ""})
    parts.model("AutoencoderKLLTX2Video", latent_channels=128).save_pretrained(folder / "vae")
    families.language_model("Gemma2Model", hidden_size=2304).save_pretrained(folder / "text_encoder")
    parts.tokenizer().save_pretrained(folder / "text_encoder")


def save_hunyuan_image3(folder):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"patch_size": 16, "num_patches": 4, "num_channels": 3, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    vae = {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": [32] * 5}
    vae |= {"layers_per_block": 1, "ffactor_spatial": 16, "ffactor_temporal": 4, "sample_size": 64, "sample_tsize": 4}
    config = LANGUAGE | {
        "model_type": "Hunyuan",
        "architectures": ["HunyuanImage3ForCausalMM"],
        "auto_map": {"AutoConfig": "configuration.Config"},
        "vocab_size": 384,
        "use_qk_norm": True,
        "image_base_size": 256,
        "patch_embed_hidden_dim": 32,
        "vae": vae,
        "vit": vision | {"attention_dropout": 0.0},
        "vit_processor": {},
        "vit_aligner": {"projector_type": "linear", "input_dim": 16, "n_embed": WIDTH},
    }
    generation = {"flow_shift": 3.0, "drop_think": False, "max_length": 2048, "sequence_template": "pretrain"}
    write(folder, {"config.json": config, "generation_config.json": generation})
    (folder / "configuration.py").write_text(
        "from vllm_omni.diffusion.models.hunyuan_image3 import hunyuan_image3_transformer as stack\n"
        "class Config(stack.HunyuanImage3Config):\n"
        "    __init__ = stack.HunyuanImage3Config.__init__\n"
    )
    tokenizer = families.qwen_tokenizer()
    names = "pad boi eoi img cfg timestep guidance joint_img_sep img_size_256 answer /answer think /think /recaption"
    special = [f"<{name}>" for name in names.split()] + [f"<img_ratio_{index}>" for index in range(64)]
    tokenizer.add_special_tokens({"bos_token": "<|startoftext|>", "extra_special_tokens": special})
    tokenizer.save_pretrained(folder)


def save_magi2(folder):
    """Its sizes are in the stack's source."""
    write(folder, {"model_index.json": {"_class_name": "Magi2Pipeline"}})


def save_dreamzero(folder):
    package = "groot.vla.model.dreamzero"
    transformer = {
        "_target_": f"{package}.modules.wan_video_dit_action_casual_chunk.CausalWanModel",
        "model_type": "i2v",
        "in_dim": 36,
        "dim": WIDTH,
        "ffn_dim": WIDTH,
        "text_dim": WIDTH,
        "hidden_size": WIDTH,
        "num_heads": 2,
        "num_layers": BLOCKS,
        "frame_seqlen": 16,
        "max_chunk_size": 4,
        "num_action_per_block": 8,
    }
    head = {
        "diffusion_model_cfg": transformer,
        "action_dim": 8,
        "max_action_dim": 8,
        "max_state_dim": 64,
        "action_horizon": 8,
        "num_frames": 9,
        "num_frame_per_block": 2,
        "decouple_inference_noise": False,
        "video_inference_final_noise": 0.8,
    }
    policy = {"_target_": f"{package}.action_head.wan_flow_matching_action_tf.WANPolicyHead", "config": head}
    write(folder, {"config.json": {"model_type": "vla", "action_head_cfg": policy}})
    parts.tokenizer().save_pretrained(folder / "tokenizer")
    statistics = {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    parts.model("AutoencoderKLWan", z_dim=16, **statistics).save_pretrained(folder / "vae")
