"""How much of the finest detail `speedup=` keeps, beside fewer steps. PSNR alone would hide a blur."""

from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED
from subjects import flux_model
from subjects.sharpness import Replica, SmallFlux

PROMPTS = list(map(flux_model.still, EVALUATION))
RUNS = {28: (14, 9), 50: (25, 13)}  # the calls, by steps
SUBJECTS = {
    "replica": (lambda steps: Replica(steps, seed=0, samples=16), RUNS),
    "FLUX, as a large latent": (lambda steps: SmallFlux(steps, FIRST_SEED, PROMPTS), RUNS),
    "the same, Karras sigmas": (
        lambda steps: SmallFlux(steps, FIRST_SEED, PROMPTS, karras=True),
        {20: (10,), 30: (10,)},
    ),
    "FLUX": (lambda steps: SmallFlux(steps, FIRST_SEED, PROMPTS, as_large=False), {28: (14, 9)}),
}


def rows():
    for name, (build, runs) in SUBJECTS.items():
        for steps, counts in runs.items():
            subject = build(steps)
            for calls in counts:
                ours = subject.cached(calls)
                yield {
                    "subject": name,
                    "calls": f"{calls} of {steps}",
                    "fewer steps": "{:.1f} / {:.2f}".format(*subject.fewer_steps(calls)),
                    "dbcache": "{:.1f} / {:.2f}".format(*ours),
                    "target for detail": "missed" if subject.shortfall(calls, ours) else "met",
                }


def sections():
    return {"detail": markdown(list(rows()))}
