"""The kernels at a real Wan activation size, beside cache-dit's operations and a plain copy."""

import pytest
import torch

from benchmarks.figures import DTYPE_NAMES, Figure
from benchmarks.free_model import FreeModel, activations, under_cache_dit
from dbcache.kernels import combine, probe

# For each kernel: the call, and how many hidden-size tensors it must read or write.
KERNELS = {
    "Probe": (lambda a, b, stored: probe(a, b, stored), 3),
    "Store a residual": (lambda a, b, stored: combine([a, b], [1, -1], out=stored), 3),
    "Apply `reuse`": (lambda a, b, stored: combine([a, stored], [1, 1]), 3),
    "Apply `taylor`": (lambda a, b, stored: combine([a, b, stored], [1, 1.5, -0.5]), 4),
}


def test_probe_against_cache_dit(device, dtype, hidden_shape, calls, race, report):
    after, before, stored = activations(hidden_shape, dtype, device, 3)
    model = FreeModel(activations((1, 8, 8), dtype, device))
    differences = []

    def ours():
        change, size = probe(after, before, stored).tolist()
        differences.append(change / size)

    with under_cache_dit(model, steps=2) as step:
        step()
        peer = model._context_manager
        seconds = race(7, ours, calls, peer=lambda: peer.similarity(stored, after - before, threshold=0.24))
        assert differences[-1] == pytest.approx(peer.get_current_step_residual_diff(), rel=0.01)
    name, target = f"Probe, {DTYPE_NAMES[dtype]}", 3 if device == "cuda" else 5
    report(Figure(name, seconds["ours"], "cache-dit", seconds["peer"], at_least=target))


@pytest.mark.parametrize("kernel", KERNELS)
def test_share_of_a_copys_bandwidth(kernel, device, dtype, hidden_shape, calls, race, report):
    function, moved = KERNELS[kernel]
    tensors = activations(hidden_shape, dtype, device, 3)
    copy = torch.empty_like(tensors[0])
    seconds = race(9, lambda: function(*tensors), calls, copy=lambda: copy.copy_(tensors[0]))
    name, target = f"{kernel}, {DTYPE_NAMES[dtype]}", 0.8 if device == "cuda" else None
    report(Figure(name, seconds["ours"], "a copy, as many bytes", seconds["copy"] * moved / 2, at_least=target))
