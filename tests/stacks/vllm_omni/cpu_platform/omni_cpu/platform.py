"""What vLLM-Omni asks of a device, answered for a CPU."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from vllm.platforms.interface import PlatformEnum
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

from omni_cpu import random_weights

# vLLM looks its kernel up even where it runs plain torch in its place.
torch.library.define("_C::silu_and_mul", "(Tensor(a!) out, Tensor x) -> ()")


@torch.compiler.disable
def count_attention():
    """One byte for each call, in a file for each rank. The tests count the blocks that ran by this."""
    with Path(os.environ["OMNI_CPU_FOLDER"], f"attention-{dist.get_rank()}").open("ab") as file:
        file.write(b".")


def counted_attention(self, query, key, value, *args, **kwargs):
    """vLLM-Omni attends to padded tokens, and its `mask_sp_padding` fails. Without them, ranks can equal one rank."""
    from vllm_omni.diffusion.forward_context import get_forward_context, is_forward_context_available

    count_attention()
    if is_forward_context_available() and get_forward_context().sp_padding_size:
        tokens = get_forward_context().sp_original_seq_len
        if key.shape[1] == tokens + get_forward_context().sp_padding_size:
            key = key[:, :tokens]
            value = value[:, :tokens]
    return self.forward_cuda(query, key, value, *args, **kwargs)  # which is plain torch


class Idle:
    """A stream or an event, on a device where all work is done at once."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, *args):
        pass

    wait = wait_event = wait_stream = synchronize = record


class CpuPlatform(OmniPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    device_control_env_var = "OMNI_CPU_VISIBLE_DEVICES"
    Stream = Event = current_stream = Idle
    stream = contextlib.nullcontext

    @classmethod
    def get_torch_device(cls, local_rank=None):
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls):
        return 4

    @classmethod
    def set_device(cls, device):
        """The ranks meet in a file, because torch's TCP store would listen on every interface."""
        if not dist.is_initialized() and "RANK" in os.environ:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{os.environ['OMNI_CPU_FOLDER']}/ranks-{os.environ['MASTER_PORT']}",
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
            )

    @classmethod
    def init_diffusion_model_runner_runtime(cls, *args, **kwargs):
        random_weights.install()

    @classmethod
    def get_diffusion_attn_backend_cls(cls, *args, **kwargs):
        from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl

        SDPAImpl.forward = counted_attention
        return "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"

    @classmethod
    def supports_torch_inductor(cls):
        return True

    @classmethod
    def is_available(cls):
        return False

    @classmethod
    def synchronize(cls):
        pass

    empty_cache = reset_peak_memory_stats = synchronize

    @classmethod
    def get_free_memory(cls, device=None):
        return 2**30

    @classmethod
    def max_memory_allocated(cls, device=None):
        return 0

    max_memory_reserved = max_memory_allocated
