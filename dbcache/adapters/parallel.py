"""Finding the ranks that a model's blocks make collectives with."""

from collections.abc import Sequence
from typing import cast

import torch.distributed as dist
from torch import nn

from dbcache.adapters import private
from dbcache.adapters.distributed import SyncGroup

Groups = tuple[dist.ProcessGroup, ...]

_joined: dict[Groups, Groups] = {}


def find_ranks(models: Sequence[nn.Module], given: Groups, guidance: Groups, gpu: int) -> SyncGroup:
    """`given` are the groups of a stack that shards by itself; the first of them splits the tokens.

    `gpu` serves where the weights are offloaded.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return SyncGroup()
    sequences = list(given)
    others = list(guidance)
    for model in map(private.uncompiled, models):
        if (group := private.context_parallel_group(model)) is not None:
            sequences.append(group)
        others += _weight_groups(model)
    gpu = next((weight.device.index for model in models for weight in model.parameters() if weight.is_cuda), gpu)
    return SyncGroup(
        groups=_join(sequences + others, gpu),
        sequence=next(iter(sequences), None),
        same_input=not (given or others),
        gpu=gpu,
        guidance=next(iter(guidance), None),
    )


def _join(groups: Sequence[dist.ProcessGroup], gpu: int) -> Groups:
    """One group of all the ranks that `groups` tie together, or else the fewest that reach them in turn."""
    members: dict[frozenset[int], dist.ProcessGroup] = {}
    for group in groups:
        members.setdefault(frozenset(dist.get_process_group_ranks(group)), group)
    axes = tuple(group for ranks, group in members.items() if len(ranks) > 1 and not any(ranks < o for o in members))
    if len(axes) > 1 and axes not in _joined:
        states = SyncGroup(axes, gpu=gpu).gather(private.new_group_state())
        if len(states) == dist.get_world_size():
            _joined[axes] = (cast(dist.ProcessGroup, dist.group.WORLD),)
        elif None not in states.values() and len(set(states.values())) == 1:
            _joined[axes] = (dist.new_group(list(states), use_local_synchronization=True),)
        else:  # making a group would wait for ranks that serve other requests
            _joined[axes] = axes
    return _joined.get(axes, axes)


def _weight_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """Only the axes that shard count: HSDP's replicas never meet in a forward pass."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    groups = []
    for module in model.modules():
        groups += private.fsdp_groups(module)
        if isinstance(module, FullyShardedDataParallel) and module.sharding_strategy.name != "NO_SHARD":
            groups.append(cast(dist.ProcessGroup, module.process_group))
    layouts = dict.fromkeys((p.device_mesh, p.placements) for p in model.parameters() if isinstance(p, DTensor))
    for mesh, placements in layouts:
        groups += [mesh.get_group(axis) for axis, placed in enumerate(placements) if not placed.is_replicate()]
    return groups
