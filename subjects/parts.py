"""Small builds of what stands around a denoiser in a pipeline: autoencoders, schedulers, and text encoders."""

import inspect

import diffusers
import tokenizers
import transformers

from subjects.cases import CHANNELS, HEAD, HEADS, SIZES, TEXT, WORDS, each, taken
from subjects.weights import build

NARROW = 4
_VAE_SIZES = {
    **each(CHANNELS, "latent_channels z_dim decoder_input_channels"),
    **each(NARROW, "base_dim decoder_base_dim base_channels channels encoder_hidden_size decoder_channels"),
    **each(1, "num_res_blocks num_layers norm_num_groups decoder_num_layers decoder_num_attention_heads"),
    "latents_mean": [0.0] * CHANNELS,
    "latents_std": [1.0] * CHANNELS,
}
_FOUR_LEVELS = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}

# What `SIZES`, or for an autoencoder `_shrunk`, does not settle.
CONFIGS = {
    "AutoencoderKL": _FOUR_LEVELS
    | {"block_out_channels": (NARROW,) * 4, "shift_factor": 0.1}
    | each(None, "latents_mean latents_std"),
    "AutoencoderDC": {"attention_head_dim": 2}
    | each((16,) * 6, "encoder_block_out_channels decoder_block_out_channels"),
    "AutoencoderKLCogVideoX": {"block_out_channels": (8,) * 4},
    "AutoencoderKLCosmos": {"latents_mean": None, "latents_std": None},
    "AutoencoderKLHunyuanImage": each(3, "in_channels out_channels")
    | {"block_out_channels": (32,) * 4, "layers_per_block": 1, "spatial_compression_ratio": 8, "sample_size": 32}
    | {"scaling_factor": 1.0},
    "AutoencoderKLHunyuanImageRefiner": {"block_out_channels": (8,) * 5},
    "AutoencoderKLHunyuanVideo15": {"block_out_channels": (8,) * 5},
    "AutoencoderKLLTX2Video": {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (16, 32, 64)}
    | {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
    "LTX2LatentUpsamplerModel": {"mid_channels": 32, "num_blocks_per_stage": 1},
    "Kandinsky6SRVAE": each((32,) * 5, "encoder_block_out_channels decoder_block_out_channels"),
    "AutoencoderKLLTX2Audio": {"latent_channels": 2, "mel_bins": 8},
    "AutoencoderKLMochi": each((32,) * 4, "encoder_block_out_channels decoder_block_out_channels"),
    "AutoencoderOobleck": {"encoder_hidden_size": 8, "downsampling_ratios": [2], "channel_multiples": [1]}
    | {"sampling_rate": 16},
    "AutoencoderSAME": {"latent_dim": CHANNELS, "patch_size": 2, "encoder_channels": 8, "encoder_c_mults": (1,)}
    | {"encoder_strides": (2,), "encoder_transformer_depths": (1,), "dim_heads": 8, "sampling_rate": 32},
    "LongCatAudioDiTVae": {"latent_dim": CHANNELS, "encoder_latent_dim": 2 * CHANNELS},
    "LTX2TextConnectors": {"text_proj_in_factor": 1, "connector_rope_base_seq_len": 4096, "rope_theta": 1e4}
    | {"rope_double_precision": True, "causal_temporal_positioning": False}
    | each(HEADS, "video_connector_num_attention_heads audio_connector_num_attention_heads")
    | each(TEXT // HEADS, "video_connector_attention_head_dim audio_connector_attention_head_dim")
    | each(1, "video_connector_num_layers audio_connector_num_layers")
    | each(None, "video_connector_num_learnable_registers audio_connector_num_learnable_registers"),
    "MMAudioVAE": {"hidden_channels": 8, "latent_channels": CHANNELS},
    "LTX2Vocoder": {"in_channels": 16, "hidden_channels": 32},
    "AceStepConditionEncoder": each(TEXT, "hidden_size text_hidden_dim")
    | each(1, "num_lyric_encoder_hidden_layers num_timbre_encoder_hidden_layers")
    | {"timbre_hidden_dim": CHANNELS, "head_dim": HEAD},
    "StableAudioProjectionModel": each(TEXT, "text_encoder_dim conditioning_dim") | {"min_value": 0, "max_value": 8},
    "StableAudio3DurationEmbedder": {"output_dim": TEXT},
}


def _shrunk(cls):
    """An autoencoder keeps its levels, and so its strides, but each level is narrow and has one layer."""
    config = taken(cls.__init__, _VAE_SIZES)
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        for ending, small in {"block_out_channels": NARROW, "layers_per_block": 1, "_mult": 1}.items():
            if name.endswith(ending) and isinstance(parameter.default, list | tuple | int):
                config[name] = small if isinstance(parameter.default, int) else [small] * len(parameter.default)
    return config


def model(name, seed=0, **config):
    cls = getattr(diffusers, name, None) or getattr(diffusers.pipelines.ltx2, name)
    sizes = _shrunk(cls) if "autoencoder" in cls.__module__ else taken(cls.__init__, SIZES)
    return build(cls, seed, **sizes | CONFIGS.get(name, {}) | config)


def text_encoder(width=TEXT):
    """One small T5 stands in for every family's encoder."""
    config = transformers.T5Config(vocab_size=8, d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    return build(transformers.T5EncoderModel, config=config)


def tokenizer():
    words = ["<pad>", "</s>", "<unk>", "a", "red", "circle"]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, model_max_length=WORDS, chat_template=template, **special
    )


def pooling_text_encoder():
    config = transformers.CLIPTextConfig(
        **each(TEXT, "hidden_size intermediate_size"), **each(1, "num_hidden_layers num_attention_heads"), vocab_size=8
    )
    return build(transformers.CLIPTextModel, config=config)


def seeing_text_encoder():
    encoder = text_encoder()
    encoder.vision_tower = image_encoder()
    return encoder


def processor():
    """Where they have their embeddings, pipelines ask a vision-language processor for token ids at most."""
    words = tokenizer()
    words.tokenizer, words.image_processor = words, None
    words.apply_chat_template = lambda *_, **__: [[3]]
    return words


def image_encoder(side=8):
    config = transformers.CLIPVisionConfig(
        **each(TEXT, "hidden_size intermediate_size projection_dim"),
        **each(1, "num_hidden_layers num_attention_heads"),
        **each(side, "image_size patch_size"),
    )
    return build(transformers.CLIPVisionModel, config=config)


def image_processor():
    return transformers.CLIPImageProcessor(size=8, crop_size=8)


class NoGuardrail:
    """Cosmos will not start without a safety checker, and its own downloads large models."""

    def to(self, *_):
        return self

    def check_text_safety(self, _):
        return True

    def check_video_safety(self, video):
        return video
