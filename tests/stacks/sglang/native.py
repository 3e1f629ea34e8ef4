"""Building SGLang's own model classes small and with random weights, outside a server."""

import json
import os
import pkgutil

import torch
from safetensors.torch import save_file

from tests.stacks.sglang.launch import free_port

PACKAGE = "sglang.multimodal_gen."


def find(name):
    return pkgutil.resolve_name(PACKAGE + name)


def start_runtime(**arguments):
    """SGLang's layers need its process groups and its server arguments, even on one rank."""
    server_args = find("runtime.server_args:ServerArgs").from_kwargs(**arguments)
    find("runtime.server_args:set_global_server_args")(server_args)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    find("runtime.distributed.parallel_state:maybe_init_distributed_environment_and_model_parallel")(
        tp_size=1, sp_size=1, distributed_init_method=f"tcp://127.0.0.1:{free_port()}"
    )
    return server_args


def build(class_name, dtype=torch.float32, **arguments):
    find("runtime.utils.precision:set_mixed_precision_policy")(dtype, dtype)
    with find("runtime.loader.utils:set_default_torch_dtype")(dtype):
        return randomize(find(f"runtime.models.{class_name}")(**arguments))


@torch.no_grad()
def randomize(model):
    """SGLang leaves its weights uninitialized, so a norm's gain is known by its name."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(0.5 * weight[0].numel() ** -0.5 * values)
        else:
            weight.copy_(0.1 * values + ("norm" in name and not name.endswith("bias")))
    for name, child in model.named_children():
        if "time" in name and name != "time_embedder":  # MiniMax-H3's, whose time only goes up to 1
            # Random weights on the fast sinusoids make a model jump between steps as no trained one does.
            waves = next(child.parameters()).unflatten(1, (2, -1))
            waves[..., : waves.shape[-1] * 3 // 4] = 0
    return model.eval().requires_grad_(False)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def save(model, folder, config):
    write_json(folder / "config.json", {"_class_name": type(model).__name__} | config)
    weights = {name: each.contiguous().clone() for name, each in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
