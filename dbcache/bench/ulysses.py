"""Shard a pipeline over the ranks that torchrun started, with the shims that diffusers needs on CPU."""

import os
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dbcache.adapters.distributed import is_main

T = TypeVar("T")


def join(ranks: int) -> torch.device:
    """Join torchrun's process group, if not yet in one, and return this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if not dist.is_initialized():
        if started() != ranks or "RANK" not in os.environ:
            raise ValueError(
                f"Ulysses {ranks} does not match the number of ranks, {started()}: "
                "use `torchrun --nproc-per-node N` with `--ulysses N`"
            )
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # diffusers exchanges shard sizes on the CPU only when the backend's name has "cpu" in it.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "cpu:gloo")
    return device


def shard(pipe: Any, degree: int, *, mesh: Any = None, uneven: bool = True) -> None:
    """Turn on diffusers' Ulysses attention in each expert of a pipeline, or in one model.

    `mesh` is a device mesh with "ring" and "ulysses" dimensions, for a world larger than `degree`.
    `uneven=False` saves a few small collectives, and needs tokens and heads that `degree` divides.
    """
    from diffusers import ContextParallelConfig
    from diffusers.hooks import context_parallel

    parts: Any = [pipe] if isinstance(pipe, torch.nn.Module) else pipe.components.values()
    if not (models := [part for part in parts if getattr(part, "_cp_plan", None)]):
        raise ValueError(f"diffusers has no context-parallel plan for {type(pipe).__name__}")
    # From 0.44 diffusers broadcasts a seed over the whole mesh that it is given, so replicas would wait for each other.
    options = {"mesh": mesh["ring", "ulysses"]} if mesh is not None else {}
    with ExitStack() as shims:
        if join(degree).type == "cpu":
            # diffusers takes the rank modulo the number of accelerators, which is 0 here.
            shims.callback(setattr, torch.accelerator, "device_count", torch.accelerator.device_count)
            torch.accelerator.device_count = lambda: 1
            context_parallel._all_gather_anything = _padded_gather
        for model in models:
            config = ContextParallelConfig(ulysses_degree=degree, ulysses_anything=uneven, **options)
            model.enable_parallelism(config=config)


def leave() -> None:
    """Leave the process group, if in one."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def started() -> int:
    """How many ranks torchrun started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def from_main(value: T) -> T:
    """The main rank's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return value if is_main() else box[0]


def _padded_gather(tensor: torch.Tensor, dim: int, group: Any) -> torch.Tensor:
    """gloo gathers equal shapes only, so pad each shard to the longest and cut it back."""
    sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
    dist.all_gather(sizes, torch.tensor([tensor.shape[dim]]), group=group)
    lengths = [int(size) for size in sizes]
    tensor = tensor.movedim(dim, 0)
    padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    shards = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(shards, padded, group=group)
    whole = torch.cat([part[:length] for part, length in zip(shards, lengths, strict=True)])
    return whole.movedim(0, dim).contiguous()
