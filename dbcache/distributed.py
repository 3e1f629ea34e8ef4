"""Agreement between the ranks that share a sample or a collective."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_joined: dict[tuple[dist.ProcessGroup, ...], dist.ProcessGroup] = {}


@dataclass(frozen=True)
class Ranks:
    """`group` decides together, and `sequence` splits the tokens. Both are None in a process that runs alone."""

    group: dist.ProcessGroup | None = None
    sequence: dist.ProcessGroup | None = None

    @property
    def logs(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def add_up(self, values: Tensor) -> list[float]:
        """The sums over all ranks: a decision's one collective, and its one wait for the device."""
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values.tolist()

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank if any fact differs between them."""
        if self.group is None:
            return
        gathered: list[Any] = [None] * self.group.size()
        dist.all_gather_object(gathered, dict(facts), group=self.group)
        ranks = dist.get_process_group_ranks(self.group)
        for name in dict.fromkeys(name for theirs in gathered for name in theirs):
            values = [theirs.get(name) for theirs in gathered]
            if any(value != values[0] for value in values):
                seen = ", ".join(
                    f"rank {rank} has {value}" for rank, value in zip(ranks, values, strict=True)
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
        rank, size, length = self.sequence.rank(), self.sequence.size(), like.shape[axis]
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


def join(groups: Sequence[dist.ProcessGroup]) -> dist.ProcessGroup | None:
    """One group of all the ranks that `groups` tie together, directly or through each other."""
    members = {group: set(dist.get_process_group_ranks(group)) for group in groups if group.size() > 1}
    for group, ranks in members.items():
        if all(others <= ranks for others in members.values()):
            return group
    key = tuple(members)
    if key and key not in _joined:
        reached = {dist.get_rank()}
        for group in key:  # the groups are axes of a mesh, so one sweep over them reaches every rank
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, reached, group=group)
            reached = reached.union(*gathered)
        whole_world = len(reached) == dist.get_world_size()
        _joined[key] = (
            dist.group.WORLD
            if whole_world
            else dist.new_group(sorted(reached), use_local_synchronization=True)  # type: ignore[assignment]
        )
    return _joined.get(key)
