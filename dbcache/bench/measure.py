"""Count the work of one generation, or time it. Both use torch's hooks and diffusers' callbacks, for any cache."""

import inspect
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dbcache.adapters.models import find_blocks, find_experts
from dbcache.bench.metrics import Array
from dbcache.bench.pipelines import Call, generate, run_plainly
from dbcache.bench.results import Clock, Work

_untraced: Callable[..., Any] = torch.compiler.disable


def count(pipe: Any, call: Call) -> tuple[Array, Work]:
    """A call's frames, and the multiply-adds of the linear and convolution layers that ran inside its blocks."""
    per_step = [0]
    steps = Counter[str]()
    passes: list[str] = []

    def on_layer(layer: nn.Module, _: Any, output: torch.Tensor) -> None:
        per_step[-1] += output.numel() * _fan_in(layer)

    def on_step() -> None:
        steps[passes[-1]] += 1
        per_step.append(0)

    blocks = [block for expert in find_experts(pipe).values() for block in find_blocks(expert)]
    with ExitStack() as stack:
        if is_compiled(pipe):  # compiled code would not run the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in {layer for block in blocks for layer in block.modules() if _fan_in(layer)}:
            stack.enter_context(layer.register_forward_hook(on_layer))
        frames = generate(pipe, _watched(stack, pipe, call, passes.append, on_step))
    if not steps or not any(per_step):
        raise ValueError(f"{type(pipe).__name__} ran no denoising step that could be counted")
    return frames, Work(per_step=per_step[:-1], steps=dict(steps), passes=len(passes))


class Stopwatch:
    """Adds up the seconds of each stage, and waits for `device` before each reading."""

    def __init__(self, device: torch.device, stage: str) -> None:
        self.device = device
        self.stage = stage
        self.seconds: dict[str, float] = {}
        self.steps = 0
        self.since = self._now()

    def switch(self, stage: str) -> None:
        if stage != self.stage:
            self.book(self.stage)
            self.stage = stage

    def step(self) -> None:
        self.steps += 1
        self.book(self.stage)

    def book(self, stage: str) -> None:
        """Add the time since the last reading to `stage`."""
        now = self._now()
        self.seconds[stage] = self.seconds.get(stage, 0) + now - self.since
        self.since = now

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def clock(pipe: Any, call: Call) -> Clock:
    """Time a call. The loop runs from the first expert's first pass to the end of the last step."""
    device = pipe._execution_device
    watch: Stopwatch  # started last, so that adding the hooks is not timed
    with ExitStack() as stack:
        for name, part in pipe.components.items():
            if name.startswith("text_encoder") and isinstance(part, nn.Module):
                stack.enter_context(part.register_forward_pre_hook(_untraced(lambda *_: watch.switch("text encoding"))))
                stack.enter_context(part.register_forward_hook(_untraced(lambda *_: watch.switch("set-up"))))
        call = _watched(stack, pipe, call, lambda expert: watch.switch(expert), lambda: watch.step())
        _reset_peak(device)
        watch = Stopwatch(device, "set-up")
        run_plainly(pipe, call)
        watch.book("decoding")
    stages = watch.seconds
    loop = sum(stages.get(name, 0) for name in find_experts(pipe))
    return Clock(loop=loop, total=sum(stages.values()), stages=stages, steps=watch.steps, peak_bytes=_peak(device))


def is_compiled(pipe: Any) -> bool:
    modules = (module for expert in find_experts(pipe).values() for module in expert.modules())
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules)


def _fan_in(layer: nn.Module) -> int:
    """The multiply-adds for each element of a layer's output."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.in_channels // layer.groups * math.prod(layer.kernel_size)
    return layer.in_features if isinstance(layer, nn.Linear) else 0


def _watched(
    stack: ExitStack, pipe: Any, call: Call, on_expert: Callable[[str], None], on_step: Callable[[], None]
) -> Call:
    """The call with a callback at the end of each step. Where the pipeline takes none, each pass counts as a step."""
    parameters = inspect.signature(pipe.__call__).parameters
    argument = next((name for name in ("callback_on_step_end", "callback") if name in parameters), None)
    for name, expert in find_experts(pipe).items():
        stack.enter_context(expert.register_forward_pre_hook(_untraced(lambda *_, name=name: on_expert(name))))
        if argument is None:
            stack.enter_context(expert.register_forward_hook(_untraced(lambda *_: on_step())))
    if argument is None:
        return call
    own: Any = call.get(argument)

    def callback(*args: Any) -> Any:
        on_step()
        return own(*args) if own else args[-1]

    inputs = {"callback_on_step_end_tensor_inputs": own.tensor_inputs} if hasattr(own, "tensor_inputs") else {}
    return {**call, **inputs, argument: callback}


def _reset_peak(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size


def _peak(device: torch.device) -> int | None:
    """The most that torch held on the accelerator. On Linux without one, the process's peak resident size."""
    if device.type in ("cuda", "xpu"):
        return int(torch.get_device_module(device).max_memory_allocated(device))
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return None
