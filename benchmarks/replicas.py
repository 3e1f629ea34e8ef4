"""`speedup=` on the replicas of a large model, beside the published plans and a short rule. See subjects/replica.py.

The published figures and plans are the authors' claims, from the Golden Path study (arXiv 2609.39343) and SeaCache.
The constants were fitted on other replicas and seeds than these.
"""

import functools
from statistics import fmean

import torch

from benchmarks.pages import markdown
from dbcache import DBCacheConfig, disable_cache, enable_cache
from subjects.replica import ReplicaPipeline

STEPS, SAMPLES, SEEDS = 50, 8, (0, 1, 2)
PUBLISHED_PLANS = {  # for plain reuse: FLUX.1-dev's under Euler, and Wan2.1's under UniPC
    ("Euler", 21): (*range(12), 13, 15, 17, 19, 24, 30, 38, 46, 49),
    ("Euler", 13): (*range(5), 6, 8, 10, 14, 19, 30, 43, 49),
    ("Euler", 9): (0, 1, 2, 4, 6, 11, 24, 41, 49),
    ("UniPC", 17): (*range(9), 10, 13, 18, 25, 32, 39, 46, 49),
    ("UniPC", 13): (*range(7), 8, 12, 18, 27, 38, 49),
}
SEACACHE = (0, 1, 2, 4, 6, 9, 13, 18, 25, 33, 41, 47, 49)
FAMILY = {
    "fitted": ("published", 1.0),
    "rougher": ("rougher", 1.0),
    "milder": ("milder", 1.0),
    "guided": ("milder", 3.0),
}


class Subject:
    def __init__(self, kind, guidance, solver, seed):
        self.kind, self.solver, self.seed = kind, solver, seed
        self.call = {"seed": 100 + seed, "samples": SAMPLES, "guidance_scale": guidance}
        self.pipe = ReplicaPipeline(kind, seed, solver, copies=1)
        self.reference = self.pipe(**self.call)
        # Row k of `path` is the weight of each step's output in the sample before step k.
        scheduler, path = self.pipe.set_timesteps(STEPS), [torch.zeros(1, STEPS)]
        for unit, t in zip(torch.eye(STEPS), scheduler.timesteps, strict=True):
            path.append(scheduler.step(unit[None], t, path[-1]).prev_sample)
        self.path, self.sigma, self.timesteps = torch.cat(path), scheduler.sigmas, scheduler.timesteps

    def psnr(self, result):
        return float(self.pipe.psnr(result, self.reference).mean())

    def ours(self, count):
        pipe = ReplicaPipeline(self.kind, self.seed, self.solver)  # of a large size, which the plan depends on
        cache = enable_cache(pipe, DBCacheConfig(speedup=STEPS / count))
        result = pipe(**self.call)
        disable_cache(pipe)
        assert cache.stats.plan.count("1") == count
        return self.psnr(result)

    def outputs(self, plan, slope=0.0, payback=0.0):
        """Each step's output under a linear rule, and the result. With no slope and no payback, that is plain reuse."""
        start = self.pipe.transformer.noise(SAMPLES, self.call["seed"])[:, None]
        v, sigma = torch.zeros(STEPS, *start.shape), self.sigma[:, None, None, None]
        for a, b, end in zip((0, *plan), plan, (*plan[1:], STEPS), strict=False):
            x = start + torch.tensordot(self.path[b], v, 1)
            v[b:end] = self.pipe.velocity(x, self.timesteps[b], self.call["guidance_scale"])
            if b:
                rate = (v[b] - v[a]) / (sigma[b] - sigma[a])
                v[a + 1 : b] += payback * (v[a] + rate * (sigma[a + 1 : b] - sigma[a]) - v[a + 1 : b])
                v[b + 1 : end] += slope * rate * (sigma[b + 1 : end] - sigma[b])
        return v, start + torch.tensordot(self.path[-1], v, 1)

    def rule(self, plan, slope=0.0, payback=0.0):
        return self.psnr(self.outputs(plan, slope, payback)[1])


@functools.cache
def subjects(member, solver, seeds=SEEDS):
    return [Subject(*FAMILY[member], solver, seed) for seed in seeds]


def mean(member, solver, measure):
    return fmean(map(measure, subjects(member, solver)))


@functools.cache
def short_plan(solver, count):
    """The short rule is half the slope and half the payback. Its plan is searched for on the replicas that score it."""

    @functools.cache
    def score(plan):
        return mean("fitted", solver, lambda each: each.rule(plan, 0.5, 0.5))

    starts = (tuple(max(i, round(48 * (i / (count - 1)) ** power)) for i in range(count)) for power in (1.5, 2, 2.5, 3))
    best = max((PUBLISHED_PLANS[solver, count], *starts), key=score)
    for by in (2, 1):
        for index in range(1, count):
            moved = ((*best[:index], best[index] + shift, *best[index + 1 :]) for shift in (0, -by, by))
            best = max((plan for plan in moved if list(plan) == sorted(set(plan) & set(range(STEPS)))), key=score)
    return best


def scores(member, solver, count):
    published = mean(member, solver, lambda each: each.rule(PUBLISHED_PLANS[solver, count]))
    short = mean(member, solver, lambda each: each.rule(short_plan(solver, count), 0.5, 0.5))
    return published, short, mean(member, solver, lambda each: each.ours(count))


def likeness():
    def figure(measure):
        return f"{mean('fitted', 'Euler', measure):.1f}"

    def gain(count, **rule):
        plan = PUBLISHED_PLANS["Euler", count]
        return figure(lambda each: each.rule(plan, **rule) - each.rule(plan))

    def move(later):
        def relative(each):
            v = each.outputs(range(STEPS))[0]
            return 100 * float((v[25 + later] - v[25]).norm() / v[25].norm())

        return figure(relative)

    rows = [
        ("15 plain steps, dB", "15.3", figure(lambda each: each.psnr(each.pipe(**each.call, num_inference_steps=15)))),
        ("the 9-step plan, reused", "20.9", figure(lambda each: each.rule(PUBLISHED_PLANS["Euler", 9]))),
        ("SeaCache's 13 steps, reused", "21.3", figure(lambda each: each.rule(SEACACHE))),
        ("a linear forecast's gain, 21/13 steps", "1.9/0.65", f"{gain(21, slope=1)}/{gain(13, slope=1)}"),
        ("payback's gain, 21 steps", "about 1", gain(21, payback=1)),
        ("the output's move 1/7 steps after step 25, %", "4.8/23.1", f"{move(1)}/{move(7)}"),
    ]
    return [dict(zip(("Euler, 50 steps", "FLUX.1-dev", "fitted replica"), row, strict=True)) for row in rows]


@torch.no_grad()
def sections():
    found = {(member, *setting): scores(member, *setting) for member in FAMILY for setting in PUBLISHED_PLANS}
    headline, family = [], []
    for solver, count in PUBLISHED_PLANS:
        name = {"solver, computed steps of 50": f"{solver}, {count}"}
        columns = zip(
            ("published plan, reused", "short rule", "`speedup=`"), found["fitted", solver, count], strict=True
        )
        headline.append(name | {column: f"{psnr:.1f}" for column, psnr in columns})
        margins = {member: found[member, solver, count] for member in FAMILY}
        family.append(name | {member: f"{ours - a:+.1f}/{ours - b:+.1f}" for member, (a, b, ours) in margins.items()})
    return {"replica-headline": markdown(headline), "replicas": markdown(family), "likeness": markdown(likeness())}
