"""A profile's floor on 100 fresh requests, and whether the estimated error would find the worst of them."""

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
    given = next(each for each in profile.tunings if each.speedup == profile.floor.speedup)
    prompts = [EVALUATION[index % len(EVALUATION)] for index in range(FRESH)]
    prompts = list(map(flux_model.still, prompts)) if subject.model is flux_model else prompts

    def generate():
        latents, generator = [], torch.Generator().manual_seed(FIRST_SEED)

        def keep(pipe, step, timestep, tensors):
            latents[:] = [tensors["latents"].flatten(1)]
            return tensors

        pictures = pipe(prompts, generator=generator, output_type="np", callback_on_step_end=keep, **subject.arguments)
        return pictures[0], latents[0]

    uncached, reference = generate()
    # Whether or not calibration has vouched for an estimate, see how one would rank the requests.
    estimating = given.model_copy(update={"error_scale": given.error_scale or 1})
    cache = dbcache.enable_cache(pipe, profile=profile.model_copy(update={"tunings": (estimating,)}))
    pictures, result = generate()
    scores, estimated = np.array(list(map(psnr, uncached, pictures))), np.array(cache.stats.estimated_error)
    true = ((result - reference).norm(dim=1) / reference.norm(dim=1)).numpy()
    worst, redone = np.argsort(-true)[: FRESH // 10], np.argsort(-estimated)[: FRESH // 3]
    return {
        "subject": subject.title,
        "floor, dB": str(FLOORS[name]),
        "`speedup` found": f"{profile.floor.speedup:g}",
        "promised share": f"{int(100 * profile.floor.share)}%",
        "share that held": f"{np.mean(scores >= FLOORS[name]):.0%}",
        "worst tenth caught by redoing a third": f"{np.isin(worst, redone).mean():.0%}",
    }


def sections():
    return {"floors": markdown(list(map(row, FLOORS)))}
