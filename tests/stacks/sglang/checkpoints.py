"""Folders that SGLang loads: our trained transformers, among text encoders and VAEs with random weights."""

import diffusers
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from dbcache import demo
from dbcache.demo.vocabulary import TEXT_DIM, WORDS
from subjects import flux_model

T5 = {
    "vocab_size": 32,
    "d_model": TEXT_DIM,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 1,
    "num_heads": 4,
    "feed_forward_proj": "gated-gelu",
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word or "<pad>": index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=512)


def save_wan(parent):
    """SGLang tells the model by the folder's name."""
    trained, folder = demo.load_pipeline(), parent / "Wan2.2-T2V-A14B-Diffusers"
    diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        vae=diffusers.AutoencoderKLWan(
            base_dim=2, z_dim=3, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 3, latents_std=[1.0] * 3
        ),
        scheduler=trained.scheduler,
        transformer=trained.transformer,
        transformer_2=trained.transformer_2,
        boundary_ratio=trained.config.boundary_ratio,
    ).save_pretrained(folder)
    return folder


def save_flux(parent):
    trained, folder = flux_model.load_pipeline(), parent / "FLUX.1-dev"
    clip = {
        "vocab_size": 32,
        "hidden_size": TEXT_DIM,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    diffusers.FluxPipeline(
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip, bos_token_id=0, eos_token_id=2)),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5)),
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[8, 8],
            norm_num_groups=4,
            latent_channels=12,
            shift_factor=0.0,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        scheduler=trained.scheduler,
        transformer=trained.transformer,
    ).save_pretrained(folder)
    return folder
