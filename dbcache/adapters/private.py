"""The private attributes that we read from diffusers, accelerate, FSDP and cache-dit."""

import contextlib
import copy
import sys
from importlib.metadata import version
from typing import Any

import torch.distributed as dist
from torch import nn

_DIFFUSERS_CACHE_HOOKS = ("_cache", "fbc_", "pyramid_attention_broadcast")


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returned."""
    return module._modules.get("_orig_mod") or module


def register_like(hooked: type, plain: type) -> None:
    """diffusers looks blocks up by their exact class, as when a guider leaves one out during a request."""
    if helpers := sys.modules.get("diffusers.hooks._helpers"):
        registry = _read(helpers, "TransformerBlockRegistry")
        with contextlib.suppress(ValueError):  # it does not know the plain class either
            registry.register(hooked, copy.copy(registry.get(plain)))


def other_cache(model: nn.Module, blocks: list[nn.Module]) -> str | None:
    """How to switch off another cache that is on, if one is."""
    if getattr(model, "_is_cached", False):
        return "cache-dit is on: call cache_dit.disable_cache(pipe) first"
    names = (name for module in (model, *blocks) for name in _diffusers_hooks(module))
    if getattr(model, "is_cache_enabled", False) or any(
        mark in name for name in names for mark in _DIFFUSERS_CACHE_HOOKS
    ):
        return "one of diffusers' caches is on: call the transformer's disable_cache() first"
    return None


def offload_group(block: nn.Module) -> tuple[Any, bool, bool]:
    """The group that diffusers offloads `block` in, or None; and whether the block brings it on, and off."""
    for module in (block, uncompiled(block)):
        if (hook := _diffusers_hooks(module).get("group_offloading")) is not None:
            group = _read(hook, "group")
            for name in ("onload_self", "stream", "onload_", "offload_"):
                _read(group, name)
            return group, _read(group, "onload_leader") is module, _read(group, "offload_leader") is module
    return None, False, False


def stored_weight(model: nn.Module, name: str, weight: Any) -> Any:
    """An entry of the state dictionary, from where accelerate has offloaded it."""
    if not getattr(weight, "is_meta", False):
        return weight
    path, _, own = name.rpartition(".")
    hook = getattr(model.get_submodule(path), "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            weight = each.weights_map[own]
    return weight


def context_parallel_group(model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that split the tokens: Ulysses, ring, or both."""
    config = _read(model, "_parallel_config") if hasattr(model, "enable_parallelism") else None
    if config is None or (context := _read(config, "context_parallel_config")) is None:
        return None
    group: dist.ProcessGroup = _read(context, "_flattened_mesh").get_group()
    return group


def fsdp_groups(module: nn.Module) -> list[dist.ProcessGroup]:
    """The ranks over which FSDP2 shards this module. Its parameters don't tell while they are gathered."""
    if not hasattr(module, "set_modules_to_forward_prefetch"):
        return []
    state = _read(module, "_get_fsdp_state", "torch")()
    plural = hasattr(state, "_fsdp_param_groups")
    shards = state._fsdp_param_groups if plural else [_read(state, "_fsdp_param_group", "torch")]
    meshes = [_read(shard, "mesh_info", "torch") for shard in shards if shard is not None]
    return [_read(mesh, "shard_process_group", "torch") for mesh in meshes if mesh.shard_mesh_dim is not None]


def new_group_state() -> int | None:
    """What must be equal among some ranks for them to make a group without the rest. None if they never can.

    torch names such a group by how many this rank has, and splits it from the whole world if that has a device.
    """
    if _read(dist.group.WORLD, "bound_device_id", "torch") is not None:
        return None
    return len(_read(_read(dist.distributed_c10d, "_world", "torch"), "pg_names", "torch"))


def _diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    registry = vars(module).get("_diffusers_hook")
    return {} if registry is None else dict(_read(registry, "hooks"))


def _read(owner: Any, name: str, package: str = "diffusers") -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise RuntimeError(
            f"dbcache needs {type(owner).__name__}.{name}, which {package} {version(package)} does not have. "
            f"Upgrade dbcache, or install a {package} release that its README names."
        ) from None
