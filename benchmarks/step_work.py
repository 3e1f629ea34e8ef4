"""The step cache's own work in each step, through each route, beside that of ComfyUI's EasyCache.

`make bench-step-work` runs it in ComfyUI's environment. The model costs nothing: it hands over a prepared output.
"""

import importlib
import time
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import NamedTuple

import diffusers
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.pages import markdown, publish
from benchmarks.timed import DEVICE, duration
from dbcache import cached_denoiser, enable_cache
from dbcache.bench.store import processor
from subjects.waits import waits

STEPS = 30
SPEEDUP = 3
ROUNDS = 5
# The latent's shape, and the guidance branches.
SIZES = {"FLUX, 1024 x 1024": ((1, 16, 128, 128), 1), "Wan, 720p, 81 frames": ((1, 16, 21, 90, 160), 2)}


class Prepared(nn.Module):
    output = None
    calls = 0

    def forward(self, x, timestep, prompt=None):
        self.calls += 1
        return self.output


def _through(model):
    return lambda x, sigma, t, prompt: model(x, t, prompt)


@contextmanager
def with_scheduler(model, scheduler, branches):
    with enable_cache(model, speedup=SPEEDUP).request(scheduler=scheduler):
        yield _through(model)


@contextmanager
def with_sigmas(model, scheduler, branches):
    with enable_cache(model, speedup=SPEEDUP).request(sigmas=scheduler.sigmas):
        yield _through(model)


@contextmanager
def counted(model, scheduler, branches):
    enable_cache(model, speedup=SPEEDUP, steps=STEPS, calls_per_step=branches)
    yield _through(model)


@contextmanager
def as_denoiser(model, scheduler, branches):
    """Guidance lies inside it, so it sees one call a step."""
    denoiser = cached_denoiser(model, scheduler.sigmas, speedup=SPEEDUP, flow=True)
    yield lambda x, sigma, t, prompt: denoiser(x, sigma)


@contextmanager
def easycache(model, scheduler, branches):
    """Its threshold is set at each step, so that it skips two of three as well."""
    importlib.import_module("subjects.comfyui")
    nodes = importlib.import_module("comfy_extras.nodes_easycache")
    state = nodes.EasyCacheHolder(0, 0, 1, 8, False, output_channels=16)
    state.start_t = 1
    steps = iter(range(STEPS))

    def call(x, sigma, t, prompt):
        if state.first_cond_uuid in (None, id(prompt)):
            step = next(steps)
            state.skip_current_step = False
            state.reuse_threshold = float("inf") if step > 2 and step % 4 else 0
        options = {"easycache": state, "sigmas": sigma[None], "uuids": [id(prompt)]}
        return nodes.easycache_forward_wrapper(lambda x, t, _: model(x, t), x, t, options)

    yield call


ROUTES = {
    "a diffusers scheduler": with_scheduler,
    "`sigmas=`": with_sigmas,
    "counted calls": counted,
    "`cached_denoiser`": as_denoiser,
    "EasyCache": easycache,
}


class Operations(TorchDispatchMode):
    """Counts those that launch a kernel, and among them those that write a tensor of the latent's size."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.all = 0
        self.large = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and not each.is_meta]
        if tensors and not operation.is_view:
            self.all += 1
            self.large += tensors[0].numel() >= self.size
        return result


class Step(NamedTuple):
    computed: bool
    seconds: float
    operations: Operations


@torch.no_grad()
def run(route, shape, branches, counts=False):
    branches = 1 if route is as_denoiser else branches
    model = Prepared()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    scheduler.set_timesteps(STEPS, device=DEVICE)
    x, target = torch.randn(2, *shape, device=DEVICE)
    prompts = list(torch.randn(branches, 1, 512, 4096, device=DEVICE, dtype=torch.bfloat16))
    synchronize = torch.get_device_module(DEVICE).synchronize
    steps = []
    with route(model, scheduler, branches) as call:
        for sigma, t in zip(scheduler.sigmas, scheduler.timesteps, strict=False):
            x0 = (1 - sigma) * target
            model.output = x0 if route is as_denoiser else ((x - x0) / sigma).bfloat16()
            given = x if route is as_denoiser else x.bfloat16()
            before = model.calls
            operations = Operations(x.numel())
            synchronize()
            start = time.perf_counter()
            with operations if counts else nullcontext():
                outputs = [call(given, sigma, t, prompt) for prompt in prompts]
            synchronize()
            steps.append(Step(model.calls > before, time.perf_counter() - start, operations))
            v = (x - outputs[0]) / sigma if route is as_denoiser else outputs[0].float()
            x = scheduler.step(v, t, x).prev_sample
    assert sum(step.computed for step in steps) == STEPS // SPEEDUP
    return steps


def row(size, name):
    arguments = ROUTES[name], *SIZES[size]
    timed = [run(*arguments) for _ in range(ROUNDS)]
    with waits(DEVICE) as waited:
        counted_steps = run(*arguments, counts=True)
    cells = {"latent": size, "route": name}
    for kind, computed in {"skipped step": False, "computed step": True}.items():
        seconds = median(step.seconds for steps in timed for step in steps[2:] if step.computed == computed)
        operations = [step.operations for step in counted_steps[2:] if step.computed == computed]
        count = f"{median(each.all for each in operations):.0f} ({median(each.large for each in operations):.0f})"
        cells[kind] = f"{duration(seconds)}, {count}"
    cells["whole run"] = duration(median(sum(step.seconds for step in steps) for steps in timed))
    return cells | {"waits": str(len(waited)) if ROUTES[name] is not easycache else ""}


def main():
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{processor()}, one thread"
    table = markdown([row(size, name) for size in SIZES for name in ROUTES])
    publish({f"step-work-{DEVICE}": f"{hardware}, torch {torch.__version__}.\n\n{table}"})


if __name__ == "__main__":
    main()
