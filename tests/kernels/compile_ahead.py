"""Compile the Triton kernels without a GPU: `python -m tests.kernels.compile_ahead`."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from dbcache.kernels import gpu

TARGETS = {
    GPUTarget("cuda", 80, 32): "cubin",
    GPUTarget("cuda", 90, 32): "cubin",
    GPUTarget("hip", "gfx942", 64): "hsaco",
}


def compile_for(target, kernel, first_argument, tensors):
    """Do what a launch does before it needs a driver, so that arguments are specialized as in real use."""
    backend = make_backend(target)
    _, layout = gpu._plan(tensors)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, hints = kernel._pack_args(backend, layout, *bind(first_argument, **layout))
    return triton.compile(ASTSource(kernel, signature, constants, hints), target, options.__dict__)


def main():
    def empty(*shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    hidden = empty(1, 75_600, 5120, dtype=torch.bfloat16)
    beyond_int32 = empty(8, 75_600, 5120, dtype=torch.float16)
    mixed = (
        empty(2, 96, 70, dtype=torch.float32).mT,
        empty(2, 70, 96, dtype=torch.float16),
        hidden[:, :70, :96].expand(2, -1, -1),
    )
    for target, binary in TARGETS.items():
        for tensors in ((hidden,) * 3, (beyond_int32,) * 3, mixed):
            for kernel, first in (
                (gpu._probe_kernel, empty(2, dtype=torch.float32)),
                (gpu._combine_kernel, (1.0, 0.5)),
            ):
                code = compile_for(target, kernel, first, tensors).asm
                assert code[binary]
                if target.backend == "cuda":
                    assert "atom." not in code["ptx"], "atomics would change the sum from run to run"
                    assert tensors is mixed or "ld.global.v4" in code["ptx"], "loads must be 16 bytes wide"
                print("compiled", kernel.__name__, "for", target.arch)


if __name__ == "__main__":
    main()
