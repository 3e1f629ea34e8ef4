"""Simple caching rules on a replica, and how its response to them compares with FLUX.1-dev's published one."""

from statistics import fmean

import torch

from subjects import published
from subjects.published import STEPS
from subjects.replica import ReplicaPipeline


class Trial:
    """One replica, with its uncached result."""

    def __init__(self, kind, guidance, solver, seed, samples=8, **options):
        self.kind, self.solver, self.seed = kind, solver, seed
        self.call = {"seed": 100 + seed, "samples": samples, "guidance_scale": guidance}
        self.pipe = ReplicaPipeline(kind, seed, solver, copies=1, **options)
        self.reference = self.pipe(**self.call)
        # Row k of `path` is the weight of each step's output in the sample before step k.
        scheduler, path = self.pipe.set_timesteps(STEPS), [torch.zeros(1, STEPS)]
        for unit, t in zip(torch.eye(STEPS), scheduler.timesteps, strict=True):
            path.append(scheduler.step(unit[None], t, path[-1]).prev_sample)
        self.path, self.sigma, self.timesteps = torch.cat(path), scheduler.sigmas, scheduler.timesteps

    def psnr(self, result):
        return float(self.pipe.psnr(result, self.reference).mean())

    def outputs(self, plan, slope=0.0, payback=0.0):
        """Each step's output under a linear rule, and the result. With no slope and no payback, that is plain reuse."""
        start = self.pipe.transformer.noise(self.call["samples"], self.call["seed"])[:, None]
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


def likeness(trials):
    """For each figure, the published value and the replicas'. Half the slope stands for the published forecasts."""

    def rule(plan, **options):
        return fmean(each.rule(plan, **options) for each in trials)

    fewer = fmean(each.psnr(each.pipe(**each.call, num_inference_steps=15)) for each in trials)
    best = published.searched("FLUX.1-dev", 9)
    rows = {
        "15 plain steps": (published.FIFTEEN_STEPS, fewer),
        "the best 9, reused": (published.BEST_9_REUSED, rule(best)),
    }
    reused = {plan: rule(plan) for plan in published.SEACACHE}
    for plan, (psnr, _, _) in published.SEACACHE.items():
        rows[f"SeaCache's {len(plan)}, reused"] = psnr, reused[plan]
    base, theirs = rule(published.SEACACHE_13, slope=0.5), published.SEACACHE[published.SEACACHE_13][1]
    gains = {published.EARLIER_13: published.EARLIER_GAIN} | {
        p: s - theirs for p, s in published.OTHER_FORECASTS.items()
    }
    names = ("an earlier 13", "Spectrum's 13", "every fifth step", "every third step")
    for name, (plan, gain) in zip(names, gains.items(), strict=True):
        rows[f"{name}, over SeaCache's 13"] = gain, rule(plan, slope=0.5) - base
    for plan, (psnr, _, paid) in published.SEACACHE.items():
        rows[f"forecast and payback at {len(plan)}, over reuse"] = (
            paid - psnr,
            rule(plan, slope=0.5, payback=1) - reused[plan],
        )
    outputs = [each.outputs(range(STEPS))[0] for each in trials]
    for later, percent in published.MOVES.items():
        moved = fmean(100 * float((v[25 + later] - v[25]).norm() / v[25].norm()) for v in outputs)
        rows[f"the output's move from step 25 to {25 + later}, %"] = percent, moved
    return rows
