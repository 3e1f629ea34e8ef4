"""Fit the forecaster's constants, and write them into dbcache/forecast/constants.py.

    python -m training.constants    # about two hours on two cores; --stage NAME runs one stage

A stage moves its constants, one at a time, for the best mean PSNR of real cached runs. It starts from the values in
the file. The stage `large` chooses among the constants that agree with published plans (plans.py), by PSNR and detail.
No stage sees the benchmarks' prompts, seeds or replicas.
"""

import argparse
import functools
import multiprocessing
import re
from pathlib import Path
from statistics import fmean

import torch

from dbcache import demo, disable_cache, enable_cache
from dbcache.forecast import constants
from subjects import flux_model, pretrained, sharpness
from subjects.replica import ReplicaPipeline
from training import plans

LEAST_GAIN = 0.1  # dB; a smaller one is chance
BLUR_PENALTY = 100  # dB, for a picture with no detail at all: 1 dB for each percent that is missing
CLOSE_ENOUGH = 50  # dB; beyond that a gain counts for a quarter, so that the easy subjects do not decide


def replica(kind, seed, solver, guidance=1.0):
    pipe = ReplicaPipeline(kind, seed, solver)
    return pipe, lambda: pipe(seed, 12, guidance_scale=guidance), pipe.psnr


def small(name, steps, guidance):
    model = {"wan": demo, "flux": flux_model}[name]
    pipe, prompts = model.load_pipeline(), list(model.PROMPTS)
    pipe.set_progress_bar_config(disable=True)
    call = {"num_inference_steps": steps, "output_type": "latent", "negative_prompt": [""] * len(prompts)}
    call["guidance_scale" if name == "wan" else "true_cfg_scale"] = guidance
    return pipe, lambda: pipe(prompts, **call, generator=torch.Generator().manual_seed(1))[0], pretrained.psnr


def cifar(scheduler):
    pipe = pretrained.Sampler(pretrained.SCHEDULERS[scheduler]())
    return pipe, lambda: pipe(seed=1, samples=6), pretrained.psnr


@functools.cache
def load(build, *arguments):
    """The pipeline, what generates its batch, the measure, the uncached result, and its number of steps."""
    torch.set_num_threads(1)
    pipe, generate, psnr = build(*arguments)
    return pipe, generate, psnr, generate(), len(pipe.scheduler.timesteps)


def run(values, case):
    """The PSNR of a case, which is a subject and a number of calls."""
    (*subject, calls), constants.CONSTANTS = case, values
    pipe, generate, psnr, reference, steps = load(*subject)
    enable_cache(pipe, speedup=steps / calls)
    result = generate()
    disable_cache(pipe)
    return float(psnr(result, reference).mean())


REPLICAS = [
    (replica, *subject, calls)
    for subject, counts in (
        (("published", 10, "Euler"), (9, 13, 21)),
        (("rougher", 11, "UniPC"), (13, 17)),
        (("milder", 13, "UniPC", 3.0), (13,)),
    )
    for calls in counts
]
TRAINED = [
    (cifar, "DDIM, unclipped", 10),
    (cifar, "flow, UniPC", 10),
    *((small, "wan", 40, guidance, calls) for guidance in (4.0, 12.0) for calls in (10, 13)),
    (small, "wan", 40, 1.0, 10),
    *((small, "wan", steps, 4.0, calls) for steps, calls in ((8, 6), (8, 4), (12, 6))),
    (small, "flux", 4, 1.0, 3),
    (small, "flux", 28, 1.0, 7),
    (small, "flux", 50, 4.0, 12),
]
EXPERTS = [case for case in TRAINED if "wan" in case]
STAGES = {
    "small": (("small_onset", "small_growth", "tail", "by_steps", "open_end"), TRAINED),
    "experts": (("switch_gap",), EXPERTS),
    "forecast": (("memory", "leeway", "top_speed", "follows", "jitter"), TRAINED + REPLICAS),
    "clipping": (("clipped_onset",), [(cifar, "DDIM, as shipped", calls) for calls in (10, 16)]),
    "noise": (("follows_noise",), [(cifar, "DDPM, which adds noise", 16)]),
}


def descend(values, names, cases, run_all):
    @functools.cache
    def score(values):
        scores = run_all(values, cases)
        return fmean(min(psnr, CLOSE_ENOUGH) + max(psnr - CLOSE_ENOUGH, 0) / 4 for psnr in scores), scores

    for name in names:
        factor = 1.2 if "growth" in name else 1.5
        for step in (factor, 1 / factor):
            while score(tried := scaled(values, name, step))[0] > score(values)[0] + LEAST_GAIN:
                values = tried
        print(f"{name} = {getattr(values, name):g}:", *(f"{psnr:.1f}" for psnr in score(values)[1]), flush=True)
    return values


LARGE = {
    (sharpness.Replica, 28, False): (14, 9),
    (sharpness.Replica, 50, False): (13,),
    (sharpness.SmallFlux, 28, False): (14, 9),
    (sharpness.SmallFlux, 20, True): (10,),
}


@functools.cache
def large_subject(build, steps, karras):
    torch.set_num_threads(1)
    return build(steps, seed=10, **{"karras": True} if karras else {})


def run_large(values):
    """The mean PSNR, less a penalty for blur."""
    constants.CONSTANTS = values
    merits = []
    for key, counts in LARGE.items():
        subject = large_subject(*key)
        for calls in counts:
            score = subject.cached(calls)
            merits.append(score.psnr - BLUR_PENALTY * subject.shortfall(calls, score))
    print(values.large_onset, values.large_growth, values.large_detail, *(f"{each:.1f}" for each in merits), flush=True)
    return fmean(merits)


def fit_large(values, run_each):
    candidates = list(plans.candidates(values))
    merits = run_each(run_large, candidates)
    return candidates[merits.index(max(merits))]


def scaled(values, name, factor):
    return values._replace(**{name: float(f"{getattr(values, name) * factor:.2g}")})


def write(values):
    path = Path(constants.__file__)
    text = path.read_text()
    for name, value in values._asdict().items():
        text = re.sub(rf"(?<= {name}: float = )\S+", str(float(value)), text)
    path.write_text(text)


def main():
    order = ["small", "large", "experts", "forecast", "clipping", "noise"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", action="append", choices=order)
    stages, values = parser.parse_args().stage or order, constants.CONSTANTS
    with multiprocessing.get_context("spawn").Pool(2) as pool:

        def run_all(values, cases):
            return pool.map(functools.partial(run, values), cases, chunksize=1)

        for stage in stages:
            values = fit_large(values, pool.map) if stage == "large" else descend(values, *STAGES[stage], run_all)
            write(values)


if __name__ == "__main__":
    main()
