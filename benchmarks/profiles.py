"""What a profile gains over the default, on requests that its calibration never saw."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch

import dbcache
from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache import demo
from dbcache.adapters.models import find_experts
from dbcache.adapters.replay import copy_arguments
from dbcache.bench.metrics import psnr
from subjects import flux_model, pretrained, replica
from subjects.traffic import STEPS, TiledWan, mixed_requests

REQUESTS = 16


class Traffic(NamedTuple):
    calibrated: list
    fresh: list


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, request):
    """A pipeline's pictures."""
    output_type = {} if isinstance(pipe, TiledWan) else {"output_type": "np"}
    return pipe(**copy_arguments(request), **output_type)[0]


@contextmanager
def counted_work(pipe, requests):
    """Yields a function that gives the model calls so far, over those of running the requests uncached."""
    calls = []
    uncached = sum(each["num_inference_steps"] * (2 if each.get("guidance_scale", 1) > 1 else 1) for each in requests)
    with ExitStack() as stack:
        for expert in find_experts(pipe).values():
            stack.enter_context(expert.register_forward_pre_hook(lambda *_: calls.append(1)))
        yield lambda: len(calls) / uncached


class Subject:
    """A pipeline that gives pictures from 0 to 1."""

    def __init__(self, pipe, traffic):
        self.pipe = pipe
        self.traffic = traffic

    def results(self):
        return [generate(self.pipe, request) for request in self.traffic.fresh]

    def scores(self, results, references):
        return np.array([score for pair in zip(results, references, strict=True) for score in map(psnr, *pair)])


class TensorSubject(Subject):
    """One that gives a tensor, and has a PSNR of its own."""

    def __init__(self, pipe, traffic, measure):
        super().__init__(pipe, traffic)
        self._measure = measure

    def results(self):
        return [self.pipe(**request) for request in self.traffic.fresh]

    def scores(self, results, references):
        return torch.cat(list(map(self._measure, results, references))).numpy()


def tiled_wan():
    return Subject(TiledWan(), Traffic(mixed_requests(REQUESTS, 0), mixed_requests(REQUESTS, FIRST_SEED, EVALUATION)))


def mixed_flux():
    calibrated = mixed_requests(REQUESTS, 0, flux_model.PROMPTS, video=False)
    fresh = mixed_requests(REQUESTS, FIRST_SEED, list(map(flux_model.still, EVALUATION)), video=False)
    return Subject(quiet(flux_model.load_pipeline()), Traffic(calibrated, fresh))


def mixed_replica():
    pipe = replica.ReplicaPipeline("published")
    requests = [{"seed": seed, "samples": 1, "num_inference_steps": STEPS[seed % len(STEPS)]} for seed in range(32)]
    return TensorSubject(pipe, Traffic(requests[:REQUESTS], requests[REQUESTS:]), pipe.psnr)


def short_small(model, **arguments):
    text = str if model is demo else flux_model.still

    def request(prompts, seed):
        generator = torch.Generator().manual_seed(seed)
        return {"prompt": list(map(text, prompts)), "generator": generator, "num_inference_steps": 8, **arguments}

    calibrated = [request([demo.PROMPTS[seed % len(demo.PROMPTS)]], seed) for seed in range(REQUESTS)]
    return Subject(quiet(model.load_pipeline()), Traffic(calibrated, [request(2 * EVALUATION, FIRST_SEED)]))


def short_pretrained(scheduler):
    calibrated = [{"seed": 2 * seed, "samples": 1, "num_inference_steps": 8} for seed in range(REQUESTS)]
    fresh = [{"seed": FIRST_SEED, "samples": 8, "num_inference_steps": 8}]
    pipe = pretrained.Sampler(pretrained.SCHEDULERS[scheduler]())
    return TensorSubject(pipe, Traffic(calibrated, fresh), pretrained.psnr)


MIXED = {
    "Wan in a large latent, mixed": tiled_wan,
    "FLUX, mixed steps": mixed_flux,
    "replica, mixed steps": mixed_replica,
}
SHORT = {
    "8 steps: pretrained, flow": lambda: short_pretrained("flow, Euler"),
    "8 steps: FLUX, unguided": lambda: short_small(flux_model),
    "8 steps: Wan, unguided": lambda: short_small(demo, guidance_scale=1.0),
    "8 steps: Wan, guided": lambda: short_small(demo, guidance_scale=4.0),
}


def rows(title):
    """Mixed requests are calibrated at the default speedups, 3 and 4, so 2 shows what carries over."""
    subject = (MIXED | SHORT)[title]()
    pipe = subject.pipe
    with counted_work(pipe, subject.traffic.calibrated) as work:
        profile = dbcache.calibrate(pipe, subject.traffic.calibrated)
    print(f"{title}: {profile.finding}", flush=True)
    references = subject.results()

    def cell(**settings):
        dbcache.enable_cache(pipe, **settings)
        scores = subject.scores(subject.results(), references)
        dbcache.disable_cache(pipe)
        return f"{scores.mean():.1f} ({scores.min():.1f})"

    has_shifts = any(tuning.mixes for tuning in profile.tunings)
    for speedup in (2, 3) if title in MIXED else (2,):
        yield {
            "subject": title,
            "`speedup=`": str(speedup),
            "default": cell(speedup=speedup),
            "with the profile": cell(speedup=speedup, profile=profile),
            "what won": "shifts" if has_shifts else "a clock" if profile.clock else "the default",
            "calibration's work": f"{work():.1f}",
        }


def sections():
    return {"profiles": markdown([row for title in MIXED | SHORT for row in rows(title)])}
