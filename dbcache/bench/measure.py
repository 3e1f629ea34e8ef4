"""Watch one generation from outside, in the same way for every method: its clock, and the work that ran."""

import functools
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn

from dbcache.adapters.models import find_blocks, find_experts
from dbcache.bench.metrics import Array
from dbcache.bench.pipelines import Call, generate
from dbcache.bench.results import Clock, Work


def count(pipe: Any, call: Call) -> tuple[Array, Work]:
    """A call's frames, and the multiply-adds of the layers that ran inside its blocks.

    No cache's own statistics are used, and a cache that skips parts of a block is credited with those.
    """
    per_step, steps, passes, active = [0], Counter[str](), [0], [""]

    def on_layer(layer: nn.Module, _: Any, output: torch.Tensor) -> None:
        per_step[-1] += output.numel() * layers[layer]

    def on_expert(name: str) -> None:
        active[0] = name
        passes[0] += 1

    def on_step() -> None:
        steps[active[0]] += 1
        per_step.append(0)

    blocks = [block for expert in find_experts(pipe).values() for block in find_blocks(expert)]
    layers = {layer: size for block in blocks for layer in block.modules() if (size := _fan_in(layer))}
    with ExitStack() as stack:
        if is_compiled(pipe):  # compiled code would not run the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(on_layer))
        _watch_loop(stack, pipe, on_expert, on_step)
        frames = generate(pipe, call)
    if not steps or not any(per_step):
        raise ValueError(f"{type(pipe).__name__} ran no denoising step that could be counted")
    return frames, Work(per_step=per_step[:-1], steps=dict(steps), passes=passes[0])


def clock(pipe: Any, call: Call) -> Clock:
    """Time a call. The loop runs from the first expert's first pass to the scheduler's last step."""
    device = pipe._execution_device
    stages: dict[str, float] = {}
    stage, steps, since = "set-up", 0, time.perf_counter()

    def enter(next_stage: str) -> None:
        nonlocal stage, since
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        now = time.perf_counter()
        stages[stage] = stages.get(stage, 0) + now - since
        stage, since = next_stage, now

    def on_expert(name: str) -> None:
        if name != stage:
            enter(name)

    def on_step() -> None:
        nonlocal steps
        steps += 1
        enter(stage)

    with ExitStack() as stack:
        _watch_loop(stack, pipe, on_expert, on_step)
        if hasattr(pipe, "encode_prompt"):
            _around(stack, pipe, "encode_prompt", lambda: enter("text encoding"), lambda: enter("set-up"))
        _reset_peak(device)
        enter("set-up")
        stages.clear()  # that was the wait for earlier work
        generate(pipe, call)
        stage = "decoding"  # all that followed the last step
        enter("")
    loop = sum(stages.get(name, 0) for name in find_experts(pipe))
    return Clock(loop=loop, total=sum(stages.values()), stages=stages, steps=steps, peak_bytes=_peak(device))


def is_compiled(pipe: Any) -> bool:
    modules = (module for expert in find_experts(pipe).values() for module in expert.modules())
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules)


def _fan_in(layer: nn.Module) -> int:
    """The multiply-adds behind each number that a layer puts out."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.in_channels // layer.groups * math.prod(layer.kernel_size)
    return layer.in_features if isinstance(layer, nn.Linear) else 0


def _watch_loop(stack: ExitStack, pipe: Any, on_expert: Callable[[str], None], on_step: Callable[[], None]) -> None:
    for name, expert in find_experts(pipe).items():
        hook = torch.compiler.disable(lambda *_, name=name: on_expert(name))  # type: ignore[no-untyped-call]
        stack.enter_context(expert.register_forward_pre_hook(hook))
    _around(stack, pipe.scheduler, "step", lambda: None, on_step)


def _around(stack: ExitStack, owner: Any, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Watch one object's method until the stack closes. A copy of the object runs its own, unwatched."""
    own = vars(owner).get(name)

    @functools.wraps(getattr(type(owner), name))
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not owner:
            return getattr(type(self), name)(self, *args, **kwargs)
        before()
        result = (own or MethodType(getattr(type(self), name), self))(*args, **kwargs)
        after()
        return result

    vars(owner)[name] = MethodType(watched, owner)
    stack.callback(lambda: vars(owner).update({name: own}) if own else vars(owner).pop(name))


def _reset_peak(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size


def _peak(device: torch.device) -> int | None:
    """The most that torch held on the accelerator, or the process's peak resident size."""
    if device.type in ("cuda", "xpu"):
        return int(torch.get_device_module(device).max_memory_allocated(device))
    if sys.platform == "win32":
        return None
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
