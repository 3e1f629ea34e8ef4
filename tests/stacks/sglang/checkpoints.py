"""Folders that SGLang loads: our trained transformers, among text encoders and VAEs with random weights."""

import json

import diffusers
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from dbcache import demo
from dbcache.demo.vocabulary import TEXT_DIM, WORDS
from subjects import flux_model, parts
from subjects.weights import build, noise
from tests.stacks import families
from tests.stacks.sglang import minimax_h3

T5 = {
    "vocab_size": 32,
    "d_model": TEXT_DIM,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 1,
    "num_heads": 4,
    "feed_forward_proj": "gated-gelu",
}


def tokenizer(length=512):
    words = Tokenizer(models.WordLevel({word or "<pad>": index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=length)


def wan_parts(**vae):
    vae |= {"z_dim": 3, "latents_mean": [0.0] * 3, "latents_std": [1.0] * 3}
    return demo.load_pipeline().components | {
        "tokenizer": tokenizer(),
        "text_encoder": build(transformers.UMT5EncoderModel, config=transformers.UMT5Config(**T5)),
        "vae": build(diffusers.AutoencoderKLWan, base_dim=2, dim_mult=[1] * 4, num_res_blocks=1, **vae),
    }


def save_wan(folder):
    diffusers.WanPipeline(**wan_parts(), boundary_ratio=0.875).save_pretrained(folder)


def save_i2v(folder):
    components = wan_parts()
    components |= {name: families.with_image_channels(components[name]) for name in ("transformer", "transformer_2")}
    diffusers.WanImageToVideoPipeline(**components, boundary_ratio=0.9).save_pretrained(folder)


def save_ti2v(folder):
    """SGLang assumes this model's strides, which the trained pair lacks, so its weights are random."""
    strides = {"patch_size": 2, "scale_factor_spatial": 16, "is_residual": True, "in_channels": 12, "out_channels": 12}
    components = wan_parts(**strides)
    small = {"patch_size": (1, 2, 2), "num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 12}
    model = build(diffusers.WanTransformer3DModel.from_config, config=dict(components["transformer"].config) | small)
    components |= {"transformer": model, "transformer_2": None}
    diffusers.WanPipeline(**components, expand_timesteps=True).save_pretrained(folder)


def save_flux(folder):
    trained = flux_model.load_pipeline()
    clip = {
        "vocab_size": 32,
        "hidden_size": TEXT_DIM,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    diffusers.FluxPipeline(
        tokenizer=tokenizer(77),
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


def save_ltx2(folder):
    """With the names that the published text encoder has for its weights."""
    path = families.save_ltx2(folder) / "text_encoder" / "model.safetensors"
    weights = {name.replace("tower.", "tower.vision_model."): each.clone() for name, each in load_file(path).items()}
    save_file(weights, path)
    save_second_stage(folder)


def save_second_stage(folder):
    """What the two-stage pipelines add: an upsampler, and a LoRA."""
    parts.model("LTX2LatentUpsamplerModel", in_channels=128).save_pretrained(folder / "latent_upsampler")
    width = load_file(next((folder / "transformer").glob("*.safetensors")))["proj_in.weight"].shape[0]
    layer = "diffusion_model.transformer_blocks.0.attn1.to_q"
    lora = {f"{layer}.lora_A.weight": 0.1 * noise(2, width), f"{layer}.lora_B.weight": 0.1 * noise(width, 2)}
    save_file(lora, folder / "ltx-2-19b-distilled-lora-384.safetensors")


def save_z_image(folder):
    """SGLang has other names for the depth and the heads, and otherwise assumes the published ones."""
    path = families.save_z_image(folder) / "transformer" / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"num_layers": config["n_layers"], "num_attention_heads": config["n_heads"]}))


# SGLang tells the model by the folder's name.
MODELS = {
    "wan": ("Wan2.2-T2V-A14B-Diffusers", save_wan),
    "i2v": ("Wan2.2-I2V-A14B-Diffusers", save_i2v),
    "ti2v": ("Wan2.2-TI2V-5B-Diffusers", save_ti2v),
    "flux": ("FLUX.1-dev", save_flux),
    "flux2": ("FLUX.2-klein-4B", families.save_flux2_klein),
    "ltx2": ("LTX-2", save_ltx2),
    "h3": ("MiniMax-H3", minimax_h3.save),
    "h3_renoising": ("MiniMax-H3", minimax_h3.save_renoising),
    "qwen": ("Qwen-Image", families.save_qwen_image),
    "qwen_edit": ("Qwen-Image-Edit", families.save_qwen_image_edit),
    "z_image": ("Z-Image", save_z_image),
    "hunyuan15": ("HunyuanVideo-1.5-Diffusers-480p_t2v", families.save_hunyuan_video15),
}
