"""What each part of `speedup=` is worth. Rewrites the table and the picture of docs/speedup.md.

python -m benchmarks.ablation
"""

from dataclasses import replace
from statistics import mean

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.pages import DOCS, ROOT, markdown, rewrite
from benchmarks.suite import EVALUATION, FIRST_SEED, SUBJECTS, calibrated
from dbcache import DBCacheConfig, Profile
from dbcache.api import target_of
from dbcache.bench.metrics import psnr
from dbcache.calibration import run_with
from dbcache.engine.steering import Steering

SPEEDUP = 3


class Reuse(Steering):
    """Reads the roughness as usual, so that the same steps are computed."""

    def open_step(self, step, ranks):
        super().open_step(step, ranks)
        self.active &= step < 2


class NoPayback(Steering):
    """What a scheduler that clips gets."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sampler = replace(self.sampler, path=None)


def measure(name):
    """Each variant's mean PSNR, and its distance from the uncached sample after each step of the first call."""
    subject = SUBJECTS[name]
    pipe = subject.model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    profile = Profile.load(calibrated(pipe, subject, ROOT / "out" / name, again=False))
    variants = {
        "the last output reused": (Reuse, None),
        "extrapolated": (NoPayback, None),
        "with payback: `speedup=` alone": (Steering, None),
        "with a profile": (Steering, profile),
    }

    def run(call, speedup, steering, profile):
        samples = []

        def keep(pipe, step, timestep, tensors):
            samples.append(tensors["latents"].numpy().copy())
            return tensors

        config, options = DBCacheConfig(speedup=speedup, profile=profile), {"callback_on_step_end": keep}
        return run_with(target_of(pipe), call | options | {"output_type": "np"}, config, steering)[0][0], samples

    calls = subject.calls(EVALUATION, FIRST_SEED)
    references = [run(call, 1, Steering, None) for call in calls]
    found = {}
    for label, variant in variants.items():
        runs = [run(call, SPEEDUP, *variant) for call in calls]
        drift = np.subtract(runs[0][1], references[0][1]).reshape(len(runs[0][1]), -1).std(1)
        found[label] = mean(psnr(a[0], b[0]) for a, b in zip(runs, references, strict=True)), drift
    return found


def draw(found, title):
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for label, (_, drift) in found.items():
        steps = np.flatnonzero(drift > 0)
        axes.semilogy(steps, drift[steps], label=label.replace("`", ""), marker=".")
    axes.set(xlabel="step", ylabel="RMS distance from the uncached sample", title=f"{title}, speedup={SPEEDUP}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "img" / "payback.png", dpi=100)


def main():
    found = {SUBJECTS[name].title: measure(name) for name in ("flux", "flux-guided", "wan")}
    title, first = next(iter(found.items()))
    table = [{"Skipped steps": label} | {t: f"{each[label][0]:.1f}" for t, each in found.items()} for label in first]
    print(markdown(table))
    rewrite(DOCS / "speedup.md", {"ablation": markdown(table)})
    draw(first, title)


if __name__ == "__main__":
    main()
