"""Finding a pipeline's experts and their blocks, and checking that they can be cached."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dbcache.adapters import private
from dbcache.adapters.quirks import BLOCK_LISTS, Quirk, quirk_of
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Identity

_SHOW_BLOCKS = "enable_cache(model, config, blocks=model.my_blocks)"


@dataclass(frozen=True)
class Expert:
    """One denoiser, as a request needs to know it. It does not keep the model alive."""

    name: str
    rank: int  # 0 takes the main settings, and 1 the secondary ones
    quirk: Quirk
    parameters: tuple[str, ...]
    positions: Mapping[int, int]  # of each block, by its id
    ids: tuple[int, ...]  # of each block, in order
    offloads_groups: bool
    between: frozenset[int]  # the ids of the layers that are skipped along with the blocks
    patch: tuple[int, ...] | None  # input channels, then the patch's size along each axis

    @property
    def size(self) -> int:
        return len(self.positions)

    def writes_cache(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether this call fills a KV cache, which takes every block."""
        writes = self.quirk.writes_cache
        return writes is not None and writes(dict(zip(self.parameters, args, strict=False), **kwargs))


def find_experts(target: Any) -> dict[str, nn.Module]:
    """The denoisers of a pipeline, a list of experts or a bare model, by name."""
    if isinstance(target, list | tuple):
        found = {"transformer" if i == 0 else f"transformer_{i + 1}": model for i, model in enumerate(target)}
    elif isinstance(target, nn.Module):
        found = {"transformer": target}
    else:
        members = getattr(target, "__dict__", {})
        found = {name: members[name] for name in sorted(members) if "transformer" in name.split("_")}
    experts = {name: model for name, model in found.items() if isinstance(model, nn.Module)}
    if not experts:
        raise TypeError(
            f"{type(target).__name__} has no transformer to cache. Pass a pipeline with a `transformer`, or a model "
            f"and its blocks: {_SHOW_BLOCKS}. UNets have no stack of like blocks, and cannot be cached."
        )
    return experts


def block_paths(experts: Mapping[str, nn.Module], blocks: Any) -> dict[str, list[str]]:
    """The paths within each expert of what a user gave as `blocks=`: names, modules, or lists of either."""
    known = {
        name: {m: path for path, m in private.uncompiled(model).named_modules()} for name, model in experts.items()
    }
    paths: dict[str, list[str]] = {name: [] for name in experts}
    pending = [blocks]
    while pending:
        item = pending.pop(0)
        owners = [
            name for name in experts if isinstance(item, str) or (isinstance(item, nn.Module) and item in known[name])
        ]
        for name in owners:
            paths[name].append(item if isinstance(item, str) else known[name][item])
        if not owners and isinstance(item, list | tuple | nn.ModuleList | nn.Sequential):
            pending[:0] = item
        elif not owners:
            raise TypeError(
                f"blocks= takes modules of the model, their names, or lists of them, but this {type(item).__name__} "
                f"is none of those: {_SHOW_BLOCKS}"
            )
    return paths


def find_blocks(model: nn.Module, paths: Sequence[str] | None = None) -> list[nn.Module]:
    """The model's blocks in the order in which they run, across consecutive lists."""
    model = private.uncompiled(model)
    name, quirk = type(model).__name__, quirk_of(model)
    if paths is None:
        if quirk.refused:
            raise ValueError(f"{name} cannot be cached: {quirk.refused}")
        paths = [path for path in BLOCK_LISTS if isinstance(getattr(model, path, None), nn.ModuleList)]
    blocks: list[nn.Module] = []
    for path in paths:
        try:
            module = model.get_submodule(path)
        except AttributeError:
            raise ValueError(f"blocks= names {path!r}, which {name} does not have: {_SHOW_BLOCKS}") from None
        blocks += module.children() if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict) else [module]
    if not blocks:
        raise ValueError(f"found no list of blocks in {name}. If it is a transformer, name them: {_SHOW_BLOCKS}")
    if len(set(blocks)) < len(blocks):
        raise ValueError(f"a block of {name} is listed twice. Name each once, in running order: {_SHOW_BLOCKS}")
    return blocks


def find_between(model: nn.Module) -> list[nn.Module]:
    """The layers that the model runs between its blocks, on the main stream."""
    model = private.uncompiled(model)
    return list(getattr(model, quirk_of(model).between or "", ()))


def describe(name: str, model: nn.Module, blocks: list[nn.Module], config: DBCacheConfig) -> Expert:
    """Raises if the model cannot be cached with these settings."""
    model = private.uncompiled(model)
    expert = Expert(
        name=name,
        rank=int(name[-1].isdigit()),
        quirk=quirk_of(model),
        parameters=parameters_of(model),
        positions={id(block): position for position, block in enumerate(blocks)},
        ids=tuple(map(id, blocks)),
        offloads_groups=any(private.offload_group(block)[0] is not None for block in blocks),
        between=frozenset(map(id, find_between(model))),
        patch=_patch_of(model),
    )
    if not config.enabled:
        return expert
    if mend := private.other_cache(model, blocks):
        raise ValueError(f"{name} already has a cache, and two cannot work together. {mend}.")
    if config.speedup is None:
        own = config.for_expert(expert.rank)
        if own.fn + own.bn >= expert.size:
            raise ValueError(
                f"fn={own.fn} and bn={own.bn} leave no block to skip: {name} has {expert.size} blocks, "
                f"so fn + bn must be at most {expert.size - 1}"
            )
        if expert.quirk.long_skips and own.bn > own.fn:
            raise ValueError(
                f"bn={own.bn} is above fn={own.fn}, but the last blocks of {type(model).__name__} read the outputs "
                "of its first: lower bn or raise fn"
            )
    return expert


def identify(model: nn.Module, blocks: list[nn.Module]) -> Identity:
    """A bias outside the blocks is what quantizers and LoRAs leave alone. One offloaded or sharded is left out."""
    model = private.uncompiled(model)
    bias = next((value for name, value in model.named_parameters() if name.endswith(".bias")), None)
    readable = type(bias) is nn.Parameter and not bias.is_meta and bias.dtype.itemsize > 1
    biases = bias.detach().flatten()[:32].tolist() if bias is not None and readable else ()
    return Identity(model_class=type(model).__name__.removeprefix("FSDP"), blocks=len(blocks), biases=tuple(biases))


def check_latent(expert: Expert, latent: Tensor | None) -> None:
    """The patch embedding silently drops what doesn't fill a patch, and the scheduler fails a whole step later."""
    if expert.patch is None or latent is None:
        return
    (channels, *patch), size = expert.patch, tuple(latent.shape[2:])
    if len(size) != len(patch) or latent.shape[1] != channels:
        return
    below = tuple(max(n // p, 1) * p for n, p in zip(size, patch, strict=True))
    if below != size:
        above = tuple(-(-n // p) * p for n, p in zip(size, patch, strict=True))
        raise ValueError(
            f"the latent is {_by(size)}, which does not divide into patches of {_by(patch)}. The nearest sizes that "
            f"work are {_by(below)} and {_by(above)}: change the height, width or frames to give one of them"
        )


def parameters_of(module: nn.Module) -> tuple[str, ...]:
    return _parameters(type(private.uncompiled(module)).forward)


@functools.cache
def _parameters(forward: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def _patch_of(model: nn.Module) -> tuple[int, ...] | None:
    if not hasattr(getattr(model, "config", None), "patch_size"):
        return None
    outer = (module for part in model.children() if not isinstance(part, nn.ModuleList) for module in part.modules())
    conv = next((module for module in outer if isinstance(module, nn.Conv2d | nn.Conv3d)), None)
    return (conv.in_channels, *conv.stride) if conv is not None and conv.kernel_size == conv.stride else None


def _by(size: Sequence[int]) -> str:
    return " x ".join(map(str, size))
