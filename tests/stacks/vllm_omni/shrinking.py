"""Some pipelines have their sizes, or a need for a GPU, in their source. These functions patch that, and no loop.

Each may return further arguments for the server.
"""

import dataclasses
import json
import pkgutil
import sys

import torch

from subjects.weights import noise
from tests.stacks.vllm_omni.native import BLOCKS, WIDTH

MODELS = "vllm_omni.diffusion.models."


def module(name):
    return pkgutil.resolve_name(MODELS + name)


def override(patch, owner, name, **sizes):
    """Have every call of a class or function get these keywords."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda **given: original(**given | sizes))


def hidream_o1(patch, folder):
    patch.setattr(module("hidream_o1_image.pipeline_hidream_o1_image"), "PREDEFINED_RESOLUTIONS", [(64, 64)])


def sensenova_u1(patch, folder):
    patch.setitem(sys.modules, MODELS + "sensenova_u1.fused_rmsnorm_rope", None)  # it then does without Triton


def bagel(patch, folder):
    override(patch, module("bagel.pipeline_bagel"), "AutoEncoderParams", ch=32, ch_mult=[1] * 4, num_res_blocks=1)
    autocast = torch.autocast

    def also_on_a_cpu(*args, **kwargs):
        """The pipeline needs autocast, and asks for it, by keywords alone, only on a GPU."""
        return autocast(*args, **kwargs) if args else autocast(**kwargs | {"enabled": True})

    patch.setattr(torch, "autocast", also_on_a_cpu)


def sana_wm(patch, folder):
    patch.setenv("VLLM_OMNI_SANA_WM_STAGE1_TEXT_ENCODER", str(folder / "text_encoder"))


def hunyuan_image3(patch, folder):
    """It decodes under an autocast that a CPU lacks, so the latent's first channels stand for the picture."""
    vae = "vllm_omni.diffusion.distributed.autoencoders.autoencoder_kl_hunyuan.DistributedAutoencoderKLHunyuan"
    patch.setattr(f"{vae}.decode", lambda self, latent, **options: (latent[:, :3].float() / 4,))


def qwen_image_edit(patch, folder):
    """It scales the picture that it is given to a million pixels."""
    patch.setattr(module("qwen_image.pipeline_qwen_image_edit"), "calculate_dimensions", lambda area, ratio: (64, 64))


def z_image(patch, folder):
    config = json.loads((folder / "transformer/config.json").read_text())
    names = ("dim", "n_layers", "n_refiner_layers", "n_heads", "n_kv_heads", "cap_feat_dim", "axes_dims")
    sizes = {name: config[name] for name in names}
    override(patch, module("z_image.pipeline_z_image"), "ZImageTransformer2DModel", **sizes)


def dreamzero(patch, folder):
    text = {"d_model": WIDTH, "d_ff": 8, "num_heads": 1, "num_layers": 1, "vocab_size": 8}
    override(patch, module("dreamzero.pipeline_dreamzero"), "UMT5Config", **text)
    override(patch, module("dreamzero.image_encoder"), "DreamZeroVisionTransformer", num_layers=1, mlp_ratio=0.1)
    patch.setattr(module("dreamzero.transform.droid:DroidTransform"), "_VIDEO_RESIZE_HW", (32, 32))
    return {"model_paths": {"tokenizer": str(folder / "tokenizer")}}


def magi2(patch, folder):
    """Its constructor refuses a CPU. This one builds the transformer and the sampler, with no encoder or decoder."""
    pipeline = module("magi2.pipeline_magi2")
    configuration = module("magi2.configuration_magi2")
    config = configuration.Magi2PreviewConfig(
        num_layers=BLOCKS,
        hidden_size=128,
        num_query_groups=1,
        text_in_channels=WIDTH,
        intermediate_factor=1.0,
        multimodal_layers=(0,),
        params_dtype=torch.float32,
        moe=configuration.Magi2MoEConfig(layers=(), num_heads=1),
    )

    # Random weights on its fast sinusoids would make the model jump between steps.
    without_time = module("magi2.preview_data_proxy:Magi2PreviewDataProxyConfig")(time_channel_dim=0)

    def build(self, od_config):
        torch.nn.Module.__init__(self)
        self.device_str = "cpu"
        self._is_output_rank = False  # so that it moves no weights
        self.transformer = module("magi2.modeling_magi2:Magi2PreviewTransformer")(config)
        # At their full size, its random predictions make the loop chaotic.
        self.transformer.post_adapter.register_forward_hook(lambda module, inputs, output: output / 20)
        self.sampler = pipeline.Magi2PreviewSampler(self.transformer, pipeline.Magi2DataProxy(without_time))
        self._encode_prompts = lambda prompts: (noise(1, 4, WIDTH), noise(1, 3, WIDTH, seed=1))
        self._decode_video = self._decode_audio = torch.clone

    small = {"video_vae_stride": (128, 256, 256), "audio_latent_fps": 0.8}
    patch.setattr(pipeline, "MAGI2_GENERATION_CONFIG", dataclasses.replace(pipeline.MAGI2_GENERATION_CONFIG, **small))
    patch.setattr(pipeline.Magi2Pipeline, "__init__", build)
