"""The pipeline families under test, and the calls that each makes of its model."""

from collections.abc import Callable
from dataclasses import dataclass

from subjects import builders
from subjects.builders import STEPS

ONE, TWO = (1,) * STEPS, (2,) * STEPS


@dataclass(frozen=True)
class Family:
    build: Callable
    calls: tuple[int, ...]  # in each step


FAMILIES = {
    "Wan T2V": Family(builders.wan_t2v, TWO),
    "Wan I2V": Family(builders.wan_i2v, TWO),
    "Wan TI2V": Family(builders.wan_ti2v, TWO),
    "Wan modular": Family(builders.wan_modular, (2,) * 6 + (1,) * 6),
    "Wan VACE": Family(builders.wan_vace, TWO),
    "FLUX.1": Family(builders.flux, ONE),
    "FLUX.1 ControlNet": Family(builders.flux_controlnet, ONE),
    "FLUX.1 Kontext": Family(builders.flux_kontext, ONE),
    "FLUX.1 image-to-image": Family(builders.flux_img2img, ONE),
    "FLUX.2": Family(builders.flux2, ONE),
    "FLUX.2 Klein KV": Family(builders.flux2_kv, ONE),
    "Qwen-Image": Family(builders.qwen_image, TWO),
    "Qwen-Image Edit": Family(builders.qwen_image_edit, TWO),
    "Z-Image": Family(builders.z_image, ONE),
    "HunyuanVideo": Family(builders.hunyuan_video, TWO),
    "LTX": Family(builders.ltx, ONE),
    "CogVideoX": Family(builders.cogvideox, ONE),
    "SD3": Family(builders.sd3, ONE),
    "SD3 skip-layer guidance": Family(builders.sd3_skip_layers, (1,) + (2,) * 5 + (1,) * 6),
    "Sana": Family(builders.sana, ONE),
    "PixArt": Family(builders.pixart, ONE),
}
