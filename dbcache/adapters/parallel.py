"""Finding the ranks that a model's blocks make collectives with."""

from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch import nn

from dbcache.adapters import private
from dbcache.distributed import Ranks, join


def find_ranks(models: Iterable[nn.Module], given: Sequence[dist.ProcessGroup]) -> Ranks:
    """`given` are the groups of a stack that shards by itself; the first of them splits the tokens."""
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    sequences, weights = list(given), []
    for model in map(private.uncompiled, models):
        if (group := private.context_parallel_group(model)) is not None:
            sequences.append(group)
        weights += _weight_groups(model)
    return Ranks(join(list(dict.fromkeys(sequences + weights))), sequences[0] if sequences else None)


def _weight_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """Only the axes that shard count: HSDP's replicas never meet in a forward pass."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    groups = []
    for module in model.modules():
        groups += private.fsdp_groups(module)
        if isinstance(module, FullyShardedDataParallel) and module.sharding_strategy.name != "NO_SHARD":
            groups.append(module.process_group)
    layouts = dict.fromkeys(
        (p.device_mesh, p.placements) for p in model.parameters() if isinstance(p, DTensor)
    )
    for mesh, placements in layouts:
        groups += [
            mesh.get_group(axis) for axis, placed in enumerate(placements) if not placed.is_replicate()
        ]
    return groups
