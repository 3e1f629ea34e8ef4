"""`speedup=` in a loop of the style of Wan's own repository: through each route, and under guidance of other kinds."""

import itertools
import time
from statistics import median

import torch

from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache import disable_cache, enable_cache
from subjects import builders, loops
from subjects.pretrained import psnr

STEPS = 40
GUIDANCE = {
    "momentum of -0.75": lambda: loops.guidance_with_momentum(momentum=-0.75),
    "momentum of -0.5": lambda: loops.guidance_with_momentum(momentum=-0.5),
    "another scale at each step": loops.varying_guidance,
}
LEAST_SHARE = 0.9  # the target for the wall-clock speedup over the counted one, with a ControlNet
ROUNDS = 7


def route_row(solver):
    call = {"seed": FIRST_SEED, "solver": solver}
    reference = loops.WanStyle().generate(EVALUATION, steps=STEPS, **call)
    results = {"fewer steps": loops.WanStyle().generate(EVALUATION, steps=STEPS // 3, **call)}
    for route in loops.ROUTES:
        results[route], _, calls = loops.cached_run(route, {"speedup": 3}, EVALUATION, STEPS, **call)
        assert calls == 2 * (STEPS // 3)
    return {"solver": solver} | {name: f"{psnr(each, reference).mean():.1f}" for name, each in results.items()}


def guidance_row(name):
    make = GUIDANCE[name]
    reference, fewer = (loops.WanStyle().generate(EVALUATION, FIRST_SEED, n, guide=make()) for n in (STEPS, STEPS // 2))
    ours, _, _ = loops.cached_run("sigmas", {"speedup": 2}, EVALUATION, STEPS, seed=FIRST_SEED, guide=make())
    scores = {"fewer steps": psnr(fewer, reference), "dbcache": psnr(ours, reference)}
    return {"guidance": name} | {method: f"{each.mean():.1f}" for method, each in scores.items()}


def sections():
    return {
        "routes": markdown(list(map(route_row, loops.SOLVERS))),
        "guidance": markdown(list(map(guidance_row, GUIDANCE))),
    }


def timings():
    """A FLUX with a ControlNet of half its depth, and random weights. The settings take turns."""
    pipe, call = builders.flux_controlnet(layers=4, heads=32)
    side = 48  # of the packed latent is half this
    call |= {"num_inference_steps": 30, "latents": None, "height": side, "width": side}
    call |= {"control_image": builders.picture(side)}
    seconds = {False: [], True: []}
    for _, cached in itertools.product(range(1 + ROUNDS), seconds):
        enable_cache(pipe, speedup=3) if cached else disable_cache(pipe)
        torch.manual_seed(0)
        start = time.perf_counter()
        builders.generate(pipe, call)
        seconds[cached].append(time.perf_counter() - start)
    ratios = [plain / ours for plain, ours in zip(seconds[False][1:], seconds[True][1:], strict=True)]
    share = median(ratios) / 3
    text = (
        f"With a ControlNet, at a counted 3x, the wall-clock speedup is {median(ratios):.2f}x ({min(ratios):.2f}-"
        f"{max(ratios):.2f}) on a FLUX that takes {median(seconds[False]):.1f} s uncached. That is {share:.0%}, so the "
        f"target of {LEAST_SHARE:.0%} is {'met' if share >= LEAST_SHARE else 'missed'}."
    )
    return {"controlnet-speed": text}
