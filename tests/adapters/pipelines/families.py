"""The pipeline families under test, and the calls that each makes of its model."""

from collections.abc import Callable
from dataclasses import dataclass

from subjects import builders
from subjects.builders import STEPS

ONE, TWO = (1,) * STEPS, (2,) * STEPS


@dataclass(frozen=True)
class Family:
    build: Callable
    model: str
    calls: tuple[int, ...]  # in each step


FAMILIES = {
    "Wan T2V": Family(builders.wan_t2v, "WanTransformer3DModel", TWO),
    "Wan I2V": Family(builders.wan_i2v, "WanTransformer3DModel", TWO),
    "Wan TI2V": Family(builders.wan_ti2v, "WanTransformer3DModel", TWO),
    "Wan modular": Family(builders.wan_modular, "WanTransformer3DModel", (2,) * 6 + (1,) * 6),
    "Wan VACE": Family(builders.wan_vace, "WanVACETransformer3DModel", TWO),
    "FLUX.1": Family(builders.flux, "FluxTransformer2DModel", ONE),
    "FLUX.1 ControlNet": Family(builders.flux_controlnet, "FluxTransformer2DModel", ONE),
    "FLUX.1 Kontext": Family(builders.flux_kontext, "FluxTransformer2DModel", ONE),
    "FLUX.1 image-to-image": Family(builders.flux_img2img, "FluxTransformer2DModel", ONE),
    "FLUX.2": Family(builders.flux2, "Flux2Transformer2DModel", ONE),
    "FLUX.2 Klein KV": Family(builders.flux2_kv, "Flux2Transformer2DModel", ONE),
    "Qwen-Image": Family(builders.qwen_image, "QwenImageTransformer2DModel", TWO),
    "Qwen-Image Edit": Family(builders.qwen_image_edit, "QwenImageTransformer2DModel", TWO),
    "Z-Image": Family(builders.z_image, "ZImageTransformer2DModel", ONE),
    "HunyuanVideo": Family(builders.hunyuan_video, "HunyuanVideoTransformer3DModel", TWO),
    "LTX": Family(builders.ltx, "LTXVideoTransformer3DModel", ONE),
    "CogVideoX": Family(builders.cogvideox, "CogVideoXTransformer3DModel", ONE),
    "SD3": Family(builders.sd3, "SD3Transformer2DModel", ONE),
    "SD3 skip-layer guidance": Family(builders.sd3_skip_layers, "SD3Transformer2DModel", (1,) + (2,) * 5 + (1,) * 6),
    "Sana": Family(builders.sana, "SanaTransformer2DModel", ONE),
    "PixArt": Family(builders.pixart, "PixArtTransformer2DModel", ONE),
}
