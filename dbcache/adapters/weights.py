"""Telling whether a model still has the weights and the LoRAs that a floor was checked with."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dbcache.adapters import private
from dbcache.adapters.distributed import local
from dbcache.config.findings import Weights

_VALUES = 8  # of each matrix


def describe_weights(models: Iterable[tuple[nn.Module, Sequence[nn.Module]]]) -> Weights:
    """Of each expert and its blocks."""
    adapters = []
    blocks = []
    for model, own_blocks in models:
        adapters += [each for module in model.modules() for each in _active_adapters(module)]
        blocks += [_describe_block(block) for block in own_blocks]
    return Weights(lora=digest(adapters) if adapters else "", blocks=tuple(blocks))


def first_values(matrix: Tensor) -> list[float]:
    """The first rank has them however the matrix is sharded. They are rounded, to be the same in bfloat16."""
    values = local(matrix.detach())
    if values.is_meta or not values.numel():
        return []
    row = values[(0,) * (values.ndim - 1)] if values.ndim else values[None]
    return row[:_VALUES].to(torch.bfloat16).tolist()


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _describe_block(block: nn.Module) -> str:
    """Quantizing, offloading or fusing projections changes how many matrices can be read, and so the kind."""
    weights = (
        private.stored_weight(block, name, each) for name, each in block.named_parameters() if "lora" not in name
    )
    matrices = [each for each in weights if _is_plain_matrix(each)]
    kind = f"{len(matrices)}{'h' if any(each.dtype == torch.float16 for each in matrices) else ''}"
    return f"{kind}:{digest([first_values(each) for each in matrices])}"


def _is_plain_matrix(weight: Tensor) -> bool:
    values = local(weight.detach())
    is_readable = type(values) is Tensor and not values.is_meta and values.untyped_storage().nbytes() > 0
    return is_readable and values.ndim > 1 and values.is_floating_point() and values.dtype.itemsize > 1


def _active_adapters(layer: Any) -> Iterator[object]:
    """A fused adapter shows in the weights, and is left out here."""
    if hasattr(layer, "lora_b_stacked"):  # vLLM-Omni
        active = getattr(layer, "_diffusion_lora_active_slices", [True] * len(layer.lora_b_stacked))
        yield from (first_values(matrix) for matrix, is_on in zip(layer.lora_b_stacked, active, strict=False) if is_on)
    elif not hasattr(layer, "lora_B") or getattr(layer, "merged", False):
        return
    elif hasattr(layer, "lora_weights_list"):  # SGLang
        if not layer.disable_lora:
            yield from ((first_values(entry[1]), entry[3]) for entry in layer.lora_weights_list)
    elif hasattr(layer, "active_adapters") and not layer.disable_adapters:  # peft
        for name in layer.active_adapters:
            if name in layer.lora_B and layer.scaling[name]:
                matrix = private.stored_weight(layer.lora_B[name], "weight", layer.lora_B[name].weight)
                yield first_values(matrix), round(layer.scaling[name], 6)
