"""Finding a pipeline's experts and their blocks."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from dbcache.adapters import private
from dbcache.adapters.quirks import BLOCK_LISTS, quirk_of

Paths = Sequence[Sequence[str]]  # for each list of blocks
_SHOW_BLOCKS = "enable_cache(model, config, blocks=model.my_blocks)"


def find_experts(target: Any) -> dict[str, nn.Module]:
    """The denoisers of a pipeline, a list of experts or a bare model, by name."""
    if isinstance(target, list | tuple):
        found = {"transformer" if i == 0 else f"transformer_{i + 1}": model for i, model in enumerate(target)}
    elif isinstance(target, nn.Module):
        found = {"transformer": target}
    else:
        members = getattr(target, "__dict__", {})
        modules = sorted(name for name in members if isinstance(members[name], nn.Module))
        named = ([name for name in modules if kind in name.split("_")] for kind in ("transformer", "unet"))
        found = {name: members[name] for name in next(filter(None, named), ())}
    experts = {name: model for name, model in found.items() if isinstance(model, nn.Module)}
    if not experts:
        raise TypeError(
            f"{type(target).__name__} has no denoiser to cache. Pass a pipeline with a `transformer` or a `unet`, "
            "or the model itself: enable_cache(model, speedup=3, scheduler=scheduler)"
        )
    return experts


def block_paths(experts: Mapping[str, nn.Module], blocks: Any) -> dict[str, Paths]:
    """Where `blocks=` lies within each expert. It holds names, modules, or lists of either."""
    known = {
        name: {m: path for path, m in private.uncompiled(model).named_modules()} for name, model in experts.items()
    }

    def resolve(item: Any) -> list[tuple[str, str]]:
        if isinstance(item, str):
            return [(name, item) for name in experts]
        if isinstance(item, nn.Module) and (owners := [name for name in experts if item in known[name]]):
            return [(name, known[name][item]) for name in owners]
        if isinstance(item, list | tuple | nn.ModuleList | nn.Sequential):
            return [found for part in item for found in resolve(part)]
        raise TypeError(
            f"blocks= takes modules of the model, their names, or lists of them, but this {type(item).__name__} "
            f"is none of those: {_SHOW_BLOCKS}"
        )

    lists = [resolve(item) for item in (blocks if isinstance(blocks, list | tuple) else [blocks])]
    return {name: [[path for owner, path in found if owner == name] for found in lists] for name in experts}


def find_stacks(model: nn.Module, paths: Paths | None = None) -> list[list[nn.Module]]:
    """The model's lists of blocks, in the order in which they run. A UNet has none."""
    model = private.uncompiled(model)
    name = type(model).__name__
    quirk = quirk_of(model)
    if paths is None:
        usual = () if quirk.refused else BLOCK_LISTS
        paths = [[path] for path in usual if isinstance(getattr(model, path, None), nn.ModuleList)]
    stacks = [stack for own in paths if (stack := [block for path in own for block in _blocks_at(model, path)])]
    if len(set().union(*stacks)) < sum(map(len, stacks)):
        raise ValueError(f"a block of {name} is listed twice. Name each once, in running order: {_SHOW_BLOCKS}")
    return stacks


def find_blocks(model: nn.Module, paths: Paths | None = None) -> list[nn.Module]:
    """A model with no list of blocks is one block."""
    return [block for stack in find_stacks(model, paths) for block in stack] or [private.uncompiled(model)]


def _blocks_at(model: nn.Module, path: str) -> list[nn.Module]:
    try:
        module = model.get_submodule(path)
    except AttributeError:
        name = type(model).__name__
        raise ValueError(f"blocks= names {path!r}, which {name} does not have: {_SHOW_BLOCKS}") from None
    return list(module.children()) if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict) else [module]


def parameters_of(module: nn.Module) -> tuple[str, ...]:
    return _parameters(type(private.uncompiled(module)).forward)


@functools.cache
def _parameters(forward: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
