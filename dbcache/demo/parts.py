"""What stands in for the tokenizer, text encoder and VAE of a small model that works on pixels."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from dbcache.demo.vocabulary import TEXT_DIM, TEXT_LENGTH, VOCABULARY, word_ids


class WordTokenizer:
    """Always pads to the length that the models were trained on."""

    model_max_length = TEXT_LENGTH

    def __init__(self, vocabulary: Mapping[str, tuple[str, ...]] = VOCABULARY) -> None:
        self.vocabulary = vocabulary

    def __call__(self, prompts: list[str], **_: Any) -> SimpleNamespace:
        rows = [word_ids(prompt, self.vocabulary) for prompt in prompts]
        ids = torch.tensor([row + [0] * (TEXT_LENGTH - len(row)) for row in rows])
        return SimpleNamespace(input_ids=ids, attention_mask=ids > 0)

    def tokenize(self, prompt: str) -> list[str]:
        """FLUX asks for tokens only to find those of textual inversion, and there are none."""
        return []


class WordEncoder(ModelMixin, ConfigMixin):  # type: ignore[misc]
    """One-hot words: the transformer's own text projection has learned what they mean."""

    config_name = "config.json"

    def __init__(self) -> None:
        super().__init__()
        self.register_to_config()
        table = torch.eye(TEXT_DIM)
        table[0] = 0
        self.words = nn.Embedding.from_pretrained(table)  # type: ignore[no-untyped-call]

    def forward(self, ids: Tensor, *_: Any, **__: Any) -> Any:
        words = self.words(ids)
        return BaseModelOutputWithPooling(last_hidden_state=words, pooler_output=words.sum(1))


class PixelVAE(ModelMixin, ConfigMixin):  # type: ignore[misc]
    """Latents are pixels, with `fold` x `fold` of them in the channels. `config` is what a pipeline reads."""

    config_name = "config.json"

    def __init__(self, fold: int = 1, **config: Any) -> None:
        super().__init__()
        self.register_to_config(fold=fold, **config)
        self.anchor = nn.LayerNorm(1)  # never run: pipelines read the device and the dtype from a layer

    def decode(self, latents: Tensor, return_dict: bool = False) -> tuple[Tensor]:
        return (torch.pixel_shuffle(latents, self.config.fold),)


def load_transformer(model_class: Any, path: Path) -> Any:
    """A model in fp32 from one file, which holds its config and its weights in fp16."""
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = model_class.from_config(config)
    model.load_state_dict(load_file(path))
    return model.eval()


def with_defaults(call: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
    """`call` with other defaults, which its signature shows."""
    signature = inspect.signature(call)
    parameters = [p.replace(default=defaults.get(p.name, p.default)) for p in signature.parameters.values()]

    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(**defaults | signature.bind(*args, **kwargs).arguments)

    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper
