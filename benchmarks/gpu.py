"""Run the GPU tests, time both rules beside cache-dit on a full-size Wan and FLUX, and fail on a missed target.

The weights are random, so this says nothing of quality. It is sized for under 10 minutes on one H100. Without a GPU
the models are small, and only the waits and the planning are judged.
"""

import gc
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import diffusers
import torch

from benchmarks.pages import ROOT, markdown
from benchmarks.timed import DEVICE, GPU, duration, results_of, wide_wan
from dbcache.adapters.models import find_blocks
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.solver import measure_solver
from dbcache.bench import methods, peers
from dbcache.bench.results import Work
from dbcache.bench.store import processor
from dbcache.forecast.plan import best_plan
from dbcache.forecast.prior import Prior
from subjects.waits import waits_by_step
from subjects.weights import build, noise

LEAST_SHARE = 0.97  # of the counted speedup, that the clock must show
LEAST_LEAD = 3  # cache-dit's own work in a step, over ours
PLANNING_SECONDS = 0.1  # at 50 steps

SPEEDUP = 3
ROUNDS = 2  # timed, after one that counts the blocks and warms up
PEER = "warmup=4 threshold=0.24 max_consecutive=3"  # cache-dit at our defaults
SETTINGS = {
    "uncached": methods.BASELINE,
    "speedup=": methods.ours({"speedup": SPEEDUP}),
    "threshold rule": methods.ours({"threshold": 0.24}),
    "cache-dit": next(each for each in peers.sweep() if (each.method, each.name) == ("cache-dit", PEER)),
}
SCHEDULERS = {
    "Euler": lambda shift: diffusers.FlowMatchEulerDiscreteScheduler(shift=shift),
    "UniPC": lambda shift: diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    ),
}


class Check(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool | None  # None where only a GPU can tell

    def row(self):
        verdict = {True: "met", False: "MISSED", None: "not judged"}[self.met]
        return {
            "check": self.what,
            "measured": self.measured,
            "target": self.target,
            "verdict": self.target and verdict,
        }


def planning_seconds(scheduler, steps):
    """What a first request spends on measuring its scheduler, and on its plan."""
    scheduler.set_timesteps(steps, device=DEVICE)
    scheduler.set_begin_index(0)
    start = time.perf_counter()
    path = measure_solver(Schedule(steps, lambda: scheduler)).path
    best_plan(Prior(path), 0, 1, steps // SPEEDUP - 1)
    return time.perf_counter() - start


def planning():
    for name, make in SCHEDULERS.items():
        first = planning_seconds(make(3), 50)
        target = f"under {duration(PLANNING_SECONDS)}"
        yield Check(f"{name}: planning 50 steps", duration(first), target, first < PLANNING_SECONDS)
        # Each trial has a shift of its own, since a schedule is measured only once.
        trials = [[planning_seconds(make(3 + trial / 10), steps) for steps in (100, 1000)] for trial in range(5)]
        few, many = map(min, zip(*trials, strict=True))
        measured = f"{many / few:.1f}x ({duration(many)} / {duration(few)})"
        yield Check(f"{name}: planning 1,000 steps over 100", measured, "", None)


def gpu_tests():
    if not GPU:
        yield Check("GPU tests", "not run", "pass", None)
        return
    status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=ROOT, check=False).returncode
    yield Check("GPU tests", "failed" if status else "passed", "pass", status == 0)


def own_work_in_a_step():
    for kind, found in results_of("benchmarks/time_overhead.py::test_step", "-k", "bf16").items():
        ours, peer = (found[cache]["seconds"] for cache in ("dbcache", "cache-dit"))
        measured = f"{peer / ours:.1f}x ({duration(peer)} / {duration(ours)})"
        met = peer >= LEAST_LEAD * ours if GPU else None
        yield Check(f"{kind}: cache-dit's own work over ours", measured, f"at least {LEAST_LEAD}x", met)


@contextmanager
def in_bf16():
    """So that a model never exists in fp32, at twice the size."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def wan():
    """Wan's 14B model, which is one expert of Wan2.2 A14B: 7,800 tokens, 24 steps, and two calls in each."""
    with in_bf16():
        pipe, call = wide_wan(blocks=40) if GPU else wide_wan(heads=1, blocks=4, ffn_dim=128)
    small = {name: call[name][:, :8] for name in ("prompt_embeds", "negative_prompt_embeds")}
    return pipe, call if GPU else call | small | {"height": 64, "width": 64, "num_frames": 5}, 2


def flux():
    """FLUX.1-dev at 1024 x 1024: 4,608 tokens with the text, 50 steps, and one call in each."""
    small = {} if GPU else {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1}
    with in_bf16(), torch.device(DEVICE):
        model = build(diffusers.FluxTransformer2DModel, guidance_embeds=True, **small)
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    side, words = (1024, 512) if GPU else (64, 8)
    call = {
        "prompt_embeds": noise(1, words, 4096, seed=1).to(DEVICE, torch.bfloat16),
        "pooled_prompt_embeds": noise(1, 768, seed=2).to(DEVICE, torch.bfloat16),
        "height": side,
        "width": side,
        "num_inference_steps": 50,
        "output_type": "latent",
    }
    return diffusers.FluxPipeline(transformer=model, scheduler=scheduler, **absent), call, 1


def seconds_of(pipe, call):
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    pipe(**call, generator=torch.Generator().manual_seed(0))
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def blocks_of(pipe, call, blocks):
    """How many blocks ran, by torch's hooks rather than by any cache's own count."""
    ran = []
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda *_: ran.append(None)))
        seconds_of(pipe, call)
    return len(ran)


def generations(name, make):
    pipe, call, calls_per_step = make()
    pipe.set_progress_bar_config(disable=True)
    steps, blocks = call["num_inference_steps"], find_blocks(pipe.transformer)
    loop = Work(per_step=[1] * steps, steps={"transformer": steps}, passes=calls_per_step * steps)

    def under(setting, measure, *args):
        with SETTINGS[setting].applied(pipe, call, loop):
            return measure(pipe, call, *args)

    work = {setting: under(setting, blocks_of, blocks) for setting in SETTINGS}
    rounds = [{setting: under(setting, seconds_of) for setting in SETTINGS} for _ in range(ROUNDS)]
    seconds = {setting: statistics.median(each[setting] for each in rounds) for setting in SETTINGS}
    for setting in list(SETTINGS)[1:]:
        counted, clocked = work["uncached"] / work[setting], seconds["uncached"] / seconds[setting]
        times = f"{duration(seconds['uncached'])} / {duration(seconds[setting])}"
        measured = f"{clocked / counted:.1%}: {clocked:.2f}x ({times}) of {counted:.2f}x"
        what = f"{name}, {setting}: wall-clock over counted speedup"
        if setting == "cache-dit":
            yield Check(what, measured, "", None)
        else:
            met = counted > 1 and clocked >= LEAST_SHARE * counted  # a run that skips nothing proves nothing
            yield Check(what, measured, f"at least {LEAST_SHARE:.0%}", met if GPU else None)

    opening, waits = under("speedup=", waits_by_step)
    inside = sum(waits[:-1]) + max(waits[-1] - 1, 0)  # the safeguards are read after the last step
    measured = f"{inside} ({opening} before it, {min(waits[-1], 1)} after)"
    # A count that misses that one reading is blind.
    yield Check(f"{name}, speedup=: waits inside the loop", measured, "none", inside == 0 and waits[-1] == 1)


def main():
    start, checks = time.monotonic(), []
    hardware = torch.cuda.get_device_name() if GPU else f"No GPU, so small models on {processor()}"
    print(f"{hardware}, torch {torch.__version__}", flush=True)
    for part in planning(), gpu_tests(), own_work_in_a_step(), generations("Wan", wan), generations("FLUX", flux):
        checks += part
        gc.collect()  # cache-dit's hooks hold their tensors in cycles
        torch.cuda.empty_cache()
    print(f"\n{markdown([check.row() for check in checks])}\n\nDone in {duration(time.monotonic() - start)}.")
    if not GPU:
        print(
            "NOT JUDGED without a GPU: the GPU tests, wall-clock against counted speedup, and the threshold rule's own "
            "work. The waits are the operations that would wait on a GPU."
        )
    if missed := [check.what for check in checks if check.met is False]:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
