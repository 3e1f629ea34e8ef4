"""The trained small models, as folders that vLLM-Omni loads like any checkpoint."""

import sys

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLWan,
    FluxPipeline,
    QwenImagePipeline,
    WanImageToVideoPipeline,
    WanPipeline,
)
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    PreTrainedTokenizerFast,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

from dbcache import demo
from dbcache.demo.vocabulary import FILLERS, TEXT_DIM, WORDS
from subjects import flux_model
from subjects import parts as small_parts
from subjects.weights import build, noise
from tests.stacks import families


def word_tokenizer():
    vocabulary = {word or "<pad>": index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    tokenizer.normalizer = normalizers.Replace(Regex(rf"\b({'|'.join(FILLERS)})\b"), "")
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


@torch.no_grad()
def word_encoder():
    """A real UMT5 whose weights make it give the one-hot words that the bundled model was trained on."""
    config = UMT5Config(vocab_size=TEXT_DIM, d_model=TEXT_DIM, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    encoder = UMT5EncoderModel(config)
    for parameter in encoder.parameters():
        parameter.zero_()
    encoder.shared.weight[1:] = torch.eye(TEXT_DIM)[1:] * 1000
    encoder.encoder.embed_tokens.weight.copy_(encoder.shared.weight)
    encoder.encoder.final_layer_norm.weight.fill_(TEXT_DIM**-0.5)
    return encoder


def wan_parts():
    """The bundled pair. Its latents are the picture, so the VAE's weights are random."""
    torch.manual_seed(0)
    vae = AutoencoderKLWan(
        base_dim=2, z_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1, latents_mean=[0.0] * 3, latents_std=[1.0] * 3
    )
    return demo.load_pipeline().components | {"tokenizer": word_tokenizer(), "text_encoder": word_encoder(), "vae": vae}


def save_t2v(folder):
    WanPipeline(**wan_parts(), boundary_ratio=0.875).save_pretrained(folder)


def save_ti2v(folder):
    """One expert, with a timestep for each token. It was not trained for that, so this serves for mechanics."""
    WanPipeline(**wan_parts() | {"transformer_2": None}, expand_timesteps=True).save_pretrained(folder)


def save_dmd(folder):
    """What vLLM-Omni takes for a distilled model, which it runs without the scheduler's steps."""
    save_ti2v(folder)
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace("WanPipeline", "WanDMDPipeline"))


def save_i2v(folder):
    parts = wan_parts()
    parts |= {name: families.with_image_channels(parts[name]) for name in ("transformer", "transformer_2")}
    WanImageToVideoPipeline(**parts, boundary_ratio=0.875).save_pretrained(folder)


def save_flux(folder):
    """The small trained FLUX. Requests bring their embeddings, so the encoders and the VAE only serve the dummy run."""
    torch.manual_seed(0)
    trained = flux_model.load_pipeline()
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    clip = CLIPTextConfig(hidden_size=TEXT_DIM, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1)
    FluxPipeline(
        scheduler=trained.scheduler,
        transformer=trained.transformer,
        vae=AutoencoderKL(**blocks, block_out_channels=[2] * 4, norm_num_groups=1, latent_channels=12, shift_factor=0),
        text_encoder=CLIPTextModel(clip),
        tokenizer=CLIPTokenizer(model_max_length=77),
        text_encoder_2=T5EncoderModel(T5Config(d_model=TEXT_DIM, d_kv=4, d_ff=4, num_layers=1, num_heads=2)),
        tokenizer_2=T5Tokenizer(),
    ).save_pretrained(folder)


def save_ltx2_two_stage(folder):
    """Its second stage runs on the upsampled latent, with a distilled LoRA."""
    families.save_ltx2(folder)
    small_parts.model("LTX2LatentUpsamplerModel", in_channels=128).save_pretrained(folder / "latent_upsampler")
    layer = "transformer_blocks.0.attn1.to_q"
    width = len(load_file(folder / "transformer/diffusion_pytorch_model.safetensors")[f"{layer}.weight"])
    lora = {"lora_A": noise(2, width), "lora_B": 0.1 * noise(width, 2)}
    lora = {f"diffusion_model.{layer}.{name}.weight": weight.bfloat16() for name, weight in lora.items()}
    save_file(lora, folder / "ltx-2-19b-distilled-lora-384.safetensors")


def save_z_image(folder):
    """vLLM-Omni wants the text encoder with its head."""
    families.save_z_image(folder)
    vocabulary = len(families.qwen_tokenizer())
    encoder = families.language_model("Qwen3ForCausalLM", vocab_size=vocabulary, num_hidden_layers=2)
    encoder.save_pretrained(folder / "text_encoder")


def save_wide_qwen_image(folder):
    """For benchmarks/step_execution.py: its blocks take nearly all of a request's time."""
    parts = families.qwen_image_parts()
    small = parts["transformer"]
    sizes = {"num_layers": 8, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    parts["transformer"] = build(type(small).from_config, config=small.config, **sizes)
    QwenImagePipeline(**parts).save_pretrained(folder)


if __name__ == "__main__":
    save_wide_qwen_image(sys.argv[1])
