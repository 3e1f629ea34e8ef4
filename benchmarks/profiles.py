"""What a profile gains over the default, on samples that its calibration never saw."""

import torch

import dbcache
from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache import demo
from subjects import flux_model, pretrained, replica


def small(model, **arguments):
    """Calibrated on 16 samples of other prompts, and scored on 16."""
    pipe = model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    text = (lambda prompt: prompt) if model is demo else flux_model.still

    def call(prompts, seed):
        return {"prompt": list(map(text, prompts)), "generator": torch.Generator().manual_seed(seed), **arguments}

    def generate(seed, **changes):
        return pipe(**call(2 * EVALUATION, seed) | changes, output_type="latent")[0]  # which are pixels

    calls = [call((2 * demo.PROMPTS)[start : start + 4], start) for start in range(0, 16, 4)]
    return pipe, calls, generate, pretrained.psnr


def cifar(scheduler, **arguments):
    """Calibrated on 8 samples, and scored on 8."""
    pipe = pretrained.Sampler(pretrained.SCHEDULERS[scheduler]())
    calls = [{"seed": seed, "samples": 2, **arguments} for seed in range(0, 8, 2)]
    return pipe, calls, lambda seed, **changes: pipe(seed, **arguments | changes), pretrained.psnr


def large(kind, solver, **arguments):
    """Calibrated on 16 samples, and scored on 32."""
    pipe = replica.ReplicaPipeline(kind, solver=solver)
    calls = [{"seed": seed, "samples": 4, **arguments} for seed in range(4)]
    return pipe, calls, lambda seed, **changes: pipe(seed, 32, **arguments | changes), pipe.psnr


SHORT = {"num_inference_steps": 8}
SUBJECTS = {
    "pretrained, DDIM, unclipped": (lambda: cifar("DDIM, unclipped"), [5]),
    "Wan, guided": (lambda: small(demo), [4, 5]),
    "Wan, guidance 12": (lambda: small(demo, guidance_scale=12.0), [4, 5]),
    "FLUX, unguided": (lambda: small(flux_model, num_inference_steps=28), [4, 3]),
    "replica, Euler": (lambda: large("published", "Euler"), [3.8]),
    "replica, UniPC, guided": (lambda: large("milder", "UniPC", guidance_scale=3.0), [3.8]),
    "8 steps: pretrained, DDIM": (lambda: cifar("DDIM, unclipped", **SHORT), [2]),
    "8 steps: pretrained, flow": (lambda: cifar("flow, Euler", **SHORT), [2]),
    "8 steps: FLUX, unguided": (lambda: small(flux_model, **SHORT), [2]),
    "8 steps: Wan, unguided": (lambda: small(demo, guidance_scale=1.0, **SHORT), [2]),
    "8 steps: Wan, guided": (lambda: small(demo, **SHORT), [2]),
}


def rows(title, seed=FIRST_SEED):
    build, speedups = SUBJECTS[title]
    pipe, calls, generate, measure = build()
    profile = dbcache.calibrate(pipe, calls, speedups=speedups, progress=False)
    reference, steps = generate(seed), len(profile.levels)

    def cell(result):
        scores = measure(result, reference)
        return f"{scores.mean():.1f} ({scores.min():.1f})"

    for tuning in profile.tunings:
        row = {"subject": title, "`speedup=`": f"{tuning.speedup:g}"}
        row["fewer steps"] = cell(generate(seed, num_inference_steps=int(steps / tuning.speedup)))
        for name, used in {"default": None, "with the profile": profile}.items():
            dbcache.enable_cache(pipe, speedup=tuning.speedup, profile=used)
            row[name] = cell(generate(seed))
        dbcache.disable_cache(pipe)
        row["what won"] = "plan and shifts" if tuning.mixes else "plan" if tuning.plan else "default"
        yield row


def sections():
    return {"profiles": markdown([row for title in SUBJECTS for row in rows(title)])}
