"""The entry points. vLLM-Omni loads them while it is still being imported, so they import nothing of it."""

import sys
from types import SimpleNamespace


def platform_name():
    return "omni_cpu.platform.CpuPlatform"


def send_results_without_a_stream():
    """A worker process copies its results to the host on an accelerator's stream. Here they are there already."""
    worker = sys.modules.get("vllm_omni.diffusion.worker.diffusion_worker")
    if worker is None:
        return

    class Torch:
        accelerator = SimpleNamespace(current_accelerator=lambda: torch.device("cpu"), empty_cache=lambda: None)

        def __getattr__(self, name):
            return getattr(torch, name)

    torch = worker.torch
    pack = worker.pack_diffusion_output_shm
    worker.torch = Torch()
    worker.pack_diffusion_output_shm = lambda output, d2h_stream=None: pack(output)
