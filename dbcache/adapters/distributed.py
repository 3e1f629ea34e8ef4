"""Agreement between the ranks that share a sample or a collective."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class SyncGroup:
    """The ranks that decide together. The default is a process that runs alone."""

    groups: tuple[dist.ProcessGroup, ...] = ()  # one; or the axes of a mesh, where no group spans them
    sequence: dist.ProcessGroup | None = None  # the ranks that split the tokens
    same_input: bool = True  # whether the model's arguments are sure to have one shape on all ranks
    gpu: int = -1  # the index of the model's CUDA device, if it has one
    guidance: dist.ProcessGroup | None = None  # the ranks that each run another guidance branch

    @property
    def logs(self) -> bool:
        return all(group.rank() == 0 for group in self.groups)

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sums over all ranks."""
        if len(self.groups) > 1:
            values = values.double()  # exact, so that groups that add in different orders still agree
        for group in self.groups:
            dist.all_reduce(values, group=group)
        return values

    def gather(self, value: T) -> dict[int, T]:
        """Every rank's value, in the order of their global ranks."""
        found = {dist.get_rank() if self.groups else 0: value}
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            # NCCL sends objects through the thread's current GPU, which is 0 in every new thread.
            with torch.cuda.device(self.gpu):
                dist.all_gather_object(parts, found, group=group)
            found = {rank: theirs for part in parts for rank, theirs in part.items()}
        return dict(sorted(found.items()))

    def of_first(self, value: T) -> T:
        """The first rank's, on every rank."""
        return next(iter(self.gather(value).values()))

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank if a fact differs between those that state it."""
        gathered = self.gather(dict(facts))
        for name in dict.fromkeys(name for theirs in gathered.values() for name in theirs):
            values = {rank: theirs[name] for rank, theirs in gathered.items() if name in theirs}
            first, *others = values.values()
            if any(value != first for value in others):
                seen = ", ".join(
                    f"rank {rank} has {textwrap.shorten(str(value), 300)}" for rank, value in values.items()
                )
                raise ValueError(f"the ranks disagree on {name}: {seen}. Give every rank the same.")

    def localize(self, whole: Tensor, like: Tensor) -> Tensor | None:
        """The part of `whole` that has the shape of `like`: all of it, this rank's shard, or None."""
        if whole.shape == like.shape:
            return whole
        if self.sequence is None or whole.ndim != like.ndim:
            return None
        axis, *others = (axis for axis in range(whole.ndim) if whole.shape[axis] != like.shape[axis])
        if others:
            return None
        rank = self.sequence.rank()
        size = self.sequence.size()
        length = like.shape[axis]
        if (shard := whole.tensor_split(size, axis)[rank]).shape == like.shape:
            return shard
        # Otherwise the shards are of one length, and the last are cut short or padded.
        chunk = max(length, -(-whole.shape[axis] // size))
        shard = whole.movedim(axis, 0)[rank * chunk : (rank + 1) * chunk].movedim(0, axis)
        if shard.shape == like.shape:
            return shard
        if length < chunk or length > whole.shape[axis]:
            return None
        padding = [0, 0] * (whole.ndim - 1 - axis) + [0, length - shard.shape[axis]]
        return torch.nn.functional.pad(shard, padding)


def is_main() -> bool:
    """Whether this is the one rank of the world that prints and writes."""
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def local(tensor: Any, like: Tensor | None = None) -> Tensor:
    """This rank's part of a DTensor, cut as `like` is. Any other tensor is a rank's part already."""
    if hasattr(tensor, "placements"):
        tensor = tensor.redistribute(placements=getattr(like, "placements", tensor.placements)).to_local()
    return cast(Tensor, tensor)
