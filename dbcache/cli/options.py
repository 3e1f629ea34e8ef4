"""The options that commands share, and the readers of their values. Nothing here imports torch."""

import math
import os
import re
import tempfile
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dbcache.cli import prompts
from dbcache.cli.columns import read_value
from dbcache.config import DBCacheConfig


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    __str__ = str.__str__


class Offloading(str, Enum):
    model = "model"
    sequential = "sequential"
    group = "group"

    __str__ = str.__str__


def _floor(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise ValueError(f"a floor must be a finite number, not {value}")
    return value


_CALLS = "What to generate"
_LOADING = "How to load the model"

Model = Annotated[
    str | None,
    Argument(help="A Hub id or a folder of a diffusers pipeline.", show_default="the bundled model"),
]
Prompts = Annotated[
    Path | None,
    Option(
        help="A text file with one prompt a line, or a CSV file whose columns are arguments, such as prompt and image.",
        rich_help_panel=_CALLS,
    ),
]
Seeds = Annotated[str, Option(help="Each prompt runs with each, such as 0,1,2.", rich_help_panel=_CALLS)]
Image = Annotated[Path | None, Option(help="One input image for every prompt.", rich_help_panel=_CALLS)]
Steps = Annotated[int | None, Option(min=1, help="Denoising steps.", rich_help_panel=_CALLS)]
Size = Annotated[str | None, Option(help="WIDTHxHEIGHT, such as 832x480.", rich_help_panel=_CALLS)]
Frames = Annotated[int | None, Option(min=1, help="Frames of a video.", rich_help_panel=_CALLS)]
Arguments = Annotated[
    list[str] | None,
    Option("--arg", help="Any other argument, such as guidance_scale=5. Repeatable.", rich_help_panel=_CALLS),
]
Pipeline = Annotated[
    str | None, Option(help="A diffusers class, in place of the checkpoint's own.", rich_help_panel=_LOADING)
]
Loras = Annotated[
    list[str] | None,
    Option(help="'FILE.safetensors', with 'scale=0.8' or 'expert=2' if needed. Repeatable.", rich_help_panel=_LOADING),
]
Dtype = Annotated[Precision | None, Option(show_default="bfloat16; float32 on CPU", rich_help_panel=_LOADING)]
Device = Annotated[str | None, Option(show_default="a GPU if there is one", rich_help_panel=_LOADING)]
Offload = Annotated[Offloading | None, Option(help="Keep idle weights on the CPU.", rich_help_panel=_LOADING)]
Compile = Annotated[bool, Option("--compile", help="Compile the blocks.", rich_help_panel=_LOADING)]
Ulysses = Annotated[int, Option(min=1, help="Shard over this many torchrun ranks.", rich_help_panel=_LOADING)]
MinPsnr = Annotated[float | None, Option(callback=_floor, help="The lowest PSNR to accept, in dB.")]
MinSsim = Annotated[float | None, Option(max=1, callback=_floor, help="The lowest SSIM to accept.")]
MaxPerceptual = Annotated[float | None, Option(min=0, callback=_floor, help="The highest DINOv2 distance to accept.")]


def read_seeds(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,18}", word) for word in words):
        raise ValueError(f"--seeds is {text!r}: give whole numbers, such as 0,1,2")
    return list(dict.fromkeys(map(int, words)))


def read_arguments(
    steps: int | None, size: str | None, frames: int | None, image: Path | None, extra: list[str] | None
) -> dict[str, Any]:
    """The keyword arguments that every request shares."""
    arguments: dict[str, Any] = {"num_inference_steps": steps, "num_frames": frames}
    if size is not None:
        if not (sides := re.fullmatch(r"([1-9][0-9]*)(?:\s*[xX*\u00d7]\s*([1-9][0-9]*))?", size.strip())):
            raise ValueError(f"--size is {size!r}: give WIDTHxHEIGHT, such as 832x480")
        arguments |= {"width": int(sides[1]), "height": int(sides[2] or sides[1])}
    if image is not None:
        arguments["image"] = prompts.read_image(image)
    for pair in extra or ():
        name, equals, value = pair.partition("=")
        if not equals or not name.isidentifier():
            raise ValueError(f"--arg is {pair!r}: give NAME=VALUE, such as guidance_scale=5")
        if name in ("prompt", "generator", "output_type"):
            raise ValueError(f"--arg cannot set {name}: the command does, from --prompts and --seeds")
        arguments[name] = read_value(value)
    return {name: value for name, value in arguments.items() if value is not None}


def read_config(text: str) -> DBCacheConfig:
    """A config file, "defaults", or settings such as "threshold=0.3 secondary_warmup=2"."""
    if text.strip().lower() in ("default", "defaults"):
        return DBCacheConfig()
    if "=" not in text or os.path.isfile(text):  # noqa: PTH113 (Path.is_file fails on a long text)
        return DBCacheConfig.from_file(text)
    # A comma separates settings only before `name=`, since a mask's bins contain commas.
    before, *words = re.split(r"(?:^|[\s,;]+)([A-Za-z_][\w.]*)\s*=\s*", text.strip())
    if before:
        raise ValueError(f"--config is {text!r}: give a file, or settings such as 'threshold=0.3 warmup=2'")
    settings: dict[str, Any] = {}
    for key, value in zip(words[::2], words[1::2], strict=True):
        name = re.sub("^secondary[_.]", "", key)
        (settings if name == key else settings.setdefault("secondary", {}))[name] = value
    return DBCacheConfig.model_validate(settings)


def make_folder(folder: Path) -> Path:
    """Create an output folder, and check that it can be written to."""
    try:
        (folder := folder.expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to the folder {folder} ({error.strerror}): choose another --out") from None
    return folder
