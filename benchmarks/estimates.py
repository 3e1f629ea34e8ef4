"""How well `stats.estimated_error` tells the true error, on the small trained models and the benchmarks' prompts."""

import numpy as np
import torch
from scipy.stats import spearmanr

import dbcache
from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED, SUBJECTS
from dbcache import demo
from subjects import flux_model

SPEEDUPS = (2, 3, 4, 5)


def errors(subject):
    """(estimated, true) x speedups x samples, with a profile. All prompts run as one batch."""
    pipe = subject.model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    prompts = 3 * list(map(flux_model.still, EVALUATION) if subject.model is flux_model else EVALUATION)

    def generate():
        generator = torch.Generator().manual_seed(FIRST_SEED)
        return pipe(prompts, generator=generator, output_type="latent", **subject.arguments)[0].flatten(1)

    reference, found = generate(), []
    profile = dbcache.calibrate(pipe, subject.calls(demo.PROMPTS[:8], 0), progress=False)
    for speedup in SPEEDUPS:
        cache = dbcache.enable_cache(pipe, dbcache.DBCacheConfig(speedup=speedup, profile=profile))
        true = (generate() - reference).norm(dim=1) / reference.norm(dim=1)
        found.append([cache.stats.estimated_error, true.tolist()])
    return np.swapaxes(found, 0, 1)


def sections():
    rows = []
    for subject in SUBJECTS["flux"], SUBJECTS["wan"], SUBJECTS["wan-unguided"]:
        estimated, true = errors(subject)
        within = np.mean([spearmanr(*pair)[0] for pair in zip(estimated, true, strict=True)])
        rows.append(
            {
                "subject": subject.title,
                "over 2x to 5x": f"{spearmanr(estimated.ravel(), true.ravel())[0]:.2f}",
                "within one speedup": f"{within:.2f}",
                "within a factor of 2": f"{np.mean(np.abs(np.log2(estimated / true)) <= 1):.0%}",
            }
        )
    return {"estimates": markdown(rows)}
