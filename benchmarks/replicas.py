"""`speedup=` against what is published about large models: their plans, and a replica that is fitted to their scores.

The constants were fitted on other replicas and seeds than these.
"""

import functools
from statistics import fmean

import torch

from benchmarks.pages import markdown
from dbcache import disable_cache, enable_cache
from subjects import published
from subjects.likeness import Trial, likeness
from subjects.published import STEPS
from subjects.replica import ReplicaPipeline
from training import plans

SEEDS = (0, 1, 2)
MODELS = {"Euler": "FLUX.1-dev", "UniPC": "Wan2.1"}  # whose published plans run under each solver
SETTINGS = (("Euler", 21), ("Euler", 13), ("Euler", 9), ("UniPC", 17), ("UniPC", 13))
FAMILY = {
    "fitted": ("published", 1.0),
    "rougher": ("rougher", 1.0),
    "milder": ("milder", 1.0),
    "guided": ("milder", 3.0),
}


@functools.cache
def trials(member, solver):
    return [Trial(*FAMILY[member], solver, seed) for seed in SEEDS]


def ours(trial, calls):
    pipe = ReplicaPipeline(trial.kind, trial.seed, trial.solver)  # of FLUX's size, which the plan depends on
    cache = enable_cache(pipe, speedup=STEPS / calls)
    result = pipe(**trial.call)
    disable_cache(pipe)
    assert cache.stats.plan.count("1") == calls
    return trial.psnr(result)


def margins(member, solver, calls):
    """Over the published plan: with reuse, and with half the slope and full payback."""
    plan, each = published.searched(MODELS[solver], calls), trials(member, solver)
    own = fmean(ours(trial, calls) for trial in each)
    return [own - fmean(trial.rule(plan, *rule) for trial in each) for rule in ((0, 0), (0.5, 1))]


def listed(plan):
    skip = plans.first_skip(plan)
    return ", ".join([f"0-{skip - 1}", *map(str, plan[skip:])])


def plan_tables():
    model, psnr = plans.FITTED_ON, plans.predicted_psnr()
    side_by_side = [
        {
            "calls": str(n),
            "searched on FLUX.1-dev": listed(published.searched(model, n)),
            "ours": listed(plans.our_plan(model, n)),
        }
        for n in (21, 13, 9)
    ]
    unseen = [
        *(
            (f"{name}'s plans: the distance of our steps", "", f"{plans.distance(name):.0%}")
            for name in published.SEARCHED
            if name != model
        ),
        *(
            (f"PSNR of {listed(plan)}", f"{seen:.1f}", f"{psnr(plan):.1f}")
            for plan, seen in published.OTHER_FORECASTS.items()
        ),
        (
            f"gain of {listed(published.EARLIER_13)} over SeaCache's 13",
            f"{published.EARLIER_GAIN:.1f}",
            f"{psnr(published.EARLIER_13) - psnr(published.SEACACHE_13):.1f}",
        ),
    ]
    checks = [dict(zip(("check", "published", "by our cost"), row, strict=True)) for row in unseen]
    return {"plans": markdown(side_by_side), "plan-checks": markdown(checks)}


@torch.no_grad()
def sections():
    family = [
        {"solver, calls of 50": f"{solver}, {calls}"}
        | {member: "/".join(f"{margin:+.1f}" for margin in margins(member, solver, calls)) for member in FAMILY}
        for solver, calls in SETTINGS
    ]
    alike = [
        {"Euler, 50 steps, dB": name, "FLUX.1-dev": f"{theirs:.1f}", "fitted replica": f"{own:.1f}"}
        for name, (theirs, own) in likeness(trials("fitted", "Euler")).items()
    ]
    return plan_tables() | {"replicas": markdown(family), "likeness": markdown(alike)}
