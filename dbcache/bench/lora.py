"""`--lora`: find a LoRA's file, and load it into a pipeline's experts."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from typing_extensions import Self


class Lora(BaseModel):
    file: Path
    scale: FiniteFloat = 1
    expert: int | None = Field(default=None, ge=1, le=2)  # None: every expert

    @classmethod
    def parse(cls, text: str) -> Self:
        """From "FILE scale=0.8 expert=2". FILE is a path, or OWNER/REPOSITORY/FILE on the Hub, which is downloaded."""
        if find_spec("peft") is None:
            raise ValueError('--lora needs the lora extra: run `pip install ".[lora]"` in the clone')
        source, *words = re.split(r"[\s,]+(scale|expert)\s*=\s*", text.strip())
        try:
            if source.endswith(".safetensors"):
                return cls.model_validate({"file": _find(source), **dict(zip(words[::2], words[1::2], strict=True))})
        except ValidationError:
            pass
        raise ValueError(f"--lora is {text!r}: give FILE.safetensors, then if needed scale=NUMBER and expert=1 or 2")


def load(pipe: Any, experts: dict[str, Any], loras: Sequence[Lora]) -> None:
    """diffusers only warns of a file that fits no layer, and loads Wan2.2's second expert only when asked."""
    if not hasattr(pipe, "load_lora_weights"):
        raise ValueError(f"{type(pipe).__name__} cannot load a LoRA: leave out --lora")
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        if (lora.expert or 1) > len(experts):
            raise ValueError(f"--lora {lora.file} is for expert 2, but the model has one: leave out expert=")
        for attribute in [list(experts)[lora.expert - 1]] if lora.expert else experts:
            second = {"load_into_transformer_2": True} if attribute == "transformer_2" else {}
            try:
                pipe.load_lora_weights(str(lora.file.parent), weight_name=lora.file.name, adapter_name=name, **second)
                if name not in getattr(experts[attribute], "peft_config", ()):
                    raise ValueError("it names none of the layers")
            except Exception as error:  # the loaders of the various formats raise errors of many types
                raise ValueError(f"--lora {lora.file} does not fit the model's {attribute}: {error!s:.200}") from None
    pipe.set_adapters(names, [lora.scale for lora in loras])


def _find(source: str) -> Path:
    if (path := Path(source).expanduser()).is_file():
        return path
    from huggingface_hub import hf_hub_download

    try:
        owner, repository, name = source.split("/", 2)
        return Path(hf_hub_download(f"{owner}/{repository}", name))
    except (OSError, ValueError):
        raise ValueError(f"--lora {source} is neither a file nor OWNER/REPOSITORY/FILE on the Hub") from None
