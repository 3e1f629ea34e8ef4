"""A profile's floor on 100 fresh requests."""

import numpy as np
import torch

import dbcache
from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED, SUBJECTS
from dbcache import demo
from dbcache.bench.metrics import psnr
from subjects import flux_model

FLOORS = {"wan": 30, "flux": 40}
FRESH, CALLS = 100, 24


def row(name):
    subject = SUBJECTS[name]
    pipe = subject.model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    calls = subject.calls((2 * demo.PROMPTS)[:CALLS], 0)
    profile = dbcache.calibrate(pipe, calls, speedups=[2, 3, 4, 5], min_psnr=FLOORS[name], progress=False)
    prompts = [EVALUATION[index % len(EVALUATION)] for index in range(FRESH)]
    prompts = list(map(flux_model.still, prompts)) if subject.model is flux_model else prompts

    def generate():
        generator = torch.Generator().manual_seed(FIRST_SEED)
        return pipe(prompts, generator=generator, output_type="np", **subject.arguments)[0]

    uncached = generate()
    dbcache.enable_cache(pipe, profile=profile)
    scores = np.array(list(map(psnr, uncached, generate())))
    return {
        "subject": subject.title,
        "floor, dB": str(FLOORS[name]),
        "`speedup` found": f"{profile.floor.speedup:g}",
        "promised share": f"{int(100 * profile.floor.share)}%",
        "share that held": f"{np.mean(scores >= FLOORS[name]):.0%}",
    }


def sections():
    return {"floors": markdown(list(map(row, FLOORS)))}
