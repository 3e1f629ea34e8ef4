"""A denoiser as the caches need to know it, one call of it, and the checks that it can be cached."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dbcache.adapters import private
from dbcache.adapters.quirks import Quirk, quirk_of
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Identity
from dbcache.stats import Verdict


@dataclass(frozen=True)
class Stack:
    """Blocks that share one probe and one decision: all of a model's, or with `each_list` one list of them."""

    name: str
    secondary: bool  # whether it takes the `secondary` settings
    positions: Mapping[int, int]  # of each block, by its id
    main_stream: str  # the blocks' parameter that the probe measures

    @property
    def size(self) -> int:
        return len(self.positions)


@dataclass(frozen=True, eq=False)
class Expert:
    """One denoiser of a request. It does not keep the model alive."""

    name: str
    quirk: Quirk
    stacks: tuple[Stack, ...]
    between: frozenset[int] = frozenset()  # the ids of the layers that are skipped along with the blocks
    hooked: tuple[weakref.ref[nn.Module], ...] = ()  # the blocks, and those layers
    offloads_groups: bool = False
    patch: tuple[int, ...] | None = None  # input channels, then the patch's size along each axis

    @property
    def size(self) -> int:
        return sum(stack.size for stack in self.stacks)

    def writes_cache(self, arguments: Mapping[str, Any]) -> bool:
        """Whether this call fills a KV cache, which takes every block."""
        writes = self.quirk.writes_cache
        return writes is not None and writes(arguments)


@dataclass(frozen=True)
class Call:
    expert: Expert
    step: int
    stage: int  # 0 at the step's own sigma. Some samplers make further calls within a step
    part: float  # of the way from the step's sigma to the next
    branch: str
    arguments: Mapping[str, Any]  # by name
    signature: object = None  # of its arguments; stored results serve only calls with the same one
    opens_stage: bool = False
    is_new: bool = True  # whether the step before had no such branch, or gave it other conditioning
    after_change: bool = False  # whether the step before had other branches or conditioning than the one before it

    @property
    def opens_step(self) -> bool:
        return self.opens_stage and not self.stage

    @property
    def key(self) -> tuple[str, str]:
        return self.expert.name, self.branch


Record = Callable[[Call, str, Verdict, int, int], None]
"""Takes a call, its expert's or stack's name, the verdict, the blocks that ran, and those that would have."""


def plain_expert(name: str) -> Expert:
    """For a function or a ControlNet, whose blocks are not looked at. A call counts as one."""
    return Expert(name, Quirk(), stacks=(Stack(name, secondary=False, positions={0: 0}, main_stream=""),))


def describe(name: str, model: nn.Module, stacks: list[list[nn.Module]], config: DBCacheConfig) -> Expert:
    """Raises if the model cannot be cached with these settings."""
    model = private.uncompiled(model)
    quirk = quirk_of(model)
    blocks = [block for stack in stacks for block in stack]
    between = list(getattr(model, quirk.between or "", ()))
    expert = Expert(
        name=name,
        quirk=quirk,
        stacks=tuple(
            Stack(
                name=f"{name}[{index}]" if index else name,
                secondary=name[-1].isdigit() or index > 0,
                positions={id(block): position for position, block in enumerate(stack)},
                main_stream=quirk.probe,
            )
            for index, stack in enumerate(stacks)
        ),
        between=frozenset(map(id, between)),
        hooked=tuple(map(weakref.ref, blocks + between)),
        offloads_groups=any(private.offload_group(block)[0] is not None for block in blocks),
        patch=_patch_of(model),
    )
    if config.enabled and (fix := private.other_cache(model, blocks)):
        raise ValueError(f"{name} already has a cache, and two cannot work together. {fix}.")
    if config.enabled and not config.skips_steps:
        _check_threshold_rule(expert, model, blocks, config)
    return expert


def _check_threshold_rule(expert: Expert, model: nn.Module, blocks: list[nn.Module], config: DBCacheConfig) -> None:
    quirk = expert.quirk
    for stack in expert.stacks:
        own = config.for_expert(int(stack.secondary))
        if blocks == [model] and quirk.refused:
            raise ValueError(
                f"{type(model).__name__} cannot be cached by the threshold rule: {quirk.refused}. Use speedup="
            )
        if blocks == [model]:
            raise ValueError(
                f"the threshold rule skips blocks, but found no list of blocks in {type(model).__name__}. Use "
                "speedup=, which needs none. If the model is a transformer, name them: blocks=model.my_blocks"
            )
        if own.fn + own.bn >= stack.size:
            raise ValueError(
                f"fn={own.fn} and bn={own.bn} leave no block to skip: {stack.name} has {stack.size} blocks, "
                f"so fn + bn must be at most {stack.size - 1}"
            )
        if quirk.long_skips and own.bn > own.fn:
            raise ValueError(
                f"bn={own.bn} is above fn={own.fn}, but the last blocks of {type(model).__name__} read the outputs "
                "of its first: lower bn or raise fn"
            )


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
    (channels, *patch) = expert.patch
    size = tuple(latent.shape[2:])
    if len(size) != len(patch) or latent.shape[1] != channels:
        return
    below = tuple(max(n // p, 1) * p for n, p in zip(size, patch, strict=True))
    if below != size:
        above = tuple(-(-n // p) * p for n, p in zip(size, patch, strict=True))
        raise ValueError(
            f"the latent is {_by(size)}, which does not divide into patches of {_by(patch)}. The nearest sizes that "
            f"work are {_by(below)} and {_by(above)}: change the height, width or frames to give one of them"
        )


def _patch_of(model: nn.Module) -> tuple[int, ...] | None:
    if not hasattr(getattr(model, "config", None), "patch_size"):
        return None
    outer = (module for part in model.children() if not isinstance(part, nn.ModuleList) for module in part.modules())
    conv = next((module for module in outer if isinstance(module, nn.Conv2d | nn.Conv3d)), None)
    return (conv.in_channels, *conv.stride) if conv is not None and conv.kernel_size == conv.stride else None


def _by(size: Sequence[int]) -> str:
    return " x ".join(map(str, size))
