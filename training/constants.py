"""Fit the forecaster's constants, and write them into dbcache/forecast/constants.py.

    python -m training.constants    # about five minutes on one core; --stage NAME runs one stage

Each stage moves its constants, one at a time, by factors that shrink, for the best mean PSNR of real cached runs. It
starts from the values in the file. No stage sees the benchmarks' prompts, seeds or replicas.
"""

import argparse
import functools
import re
from pathlib import Path
from statistics import fmean, median

import torch

from dbcache import DBCacheConfig, demo, disable_cache, enable_cache
from dbcache.forecast import constants
from subjects import flux_model
from subjects.replica import ReplicaPipeline

LEAST_GAIN = 0.03  # dB; a smaller one is chance


class Subject:
    """A batch of prompts or seeds, its uncached result, and the numbers of computed steps to try."""

    def __init__(self, pipe, call, counts, psnr, large=False):
        self.pipe, self.call, self.counts, self.psnr, self.large = pipe, call, counts, psnr, large
        self.reference = self._generate()

    def _generate(self):
        if isinstance(self.pipe, ReplicaPipeline):
            return self.pipe(**self.call)
        return self.pipe(**self.call, generator=torch.Generator().manual_seed(1), output_type="latent")[0]

    @functools.cache  # noqa: B019  (subjects last as long as the process)
    def run(self, values, count):
        """The result, and its estimated error."""
        # A replica's latent is a sample of a large one, so its size must not count.
        constants.CONSTANTS = values._replace(small_latent=0) if self.large else values
        cache = enable_cache(self.pipe, DBCacheConfig(speedup=self.call["num_inference_steps"] / count))
        result = self._generate()
        disable_cache(self.pipe)
        return result, cache.stats.estimated_error

    def score(self, values):
        """Fewer computed steps count for more: the picture is poorest there, and a loss shows most."""
        scores = [float(self.psnr(self.run(values, count)[0], self.reference).mean()) for count in self.counts]
        return fmean(scores, weights=[count**-2 for count in self.counts])


@functools.cache
def replica(kind, seed, solver, guidance=1.0):
    pipe = ReplicaPipeline(kind, seed, solver, copies=1)
    call = {"seed": seed, "samples": 20, "num_inference_steps": 50, "guidance_scale": guidance}
    return Subject(pipe, call, (9, 13, 21) if solver == "Euler" else (13, 17), pipe.psnr, large=True)


@functools.cache
def small(name, counts, samples=8, karras=False, **call):
    model = {"wan": demo, "flux": flux_model}[name]
    pipe = model.load_pipeline()
    if karras:
        pipe.scheduler = type(pipe.scheduler)(use_karras_sigmas=True)
    pipe.set_progress_bar_config(disable=True)
    return Subject(pipe, call | {"prompt": list(model.PROMPTS[:samples])}, counts, picture_psnr)


def picture_psnr(result, reference):
    return -10 * torch.log10((result.clamp(-1, 1) - reference.clamp(-1, 1)).flatten(1).square().mean(1) / 4)


def unguided_replicas():
    """No milder one: its gains are large and easy, and would decide."""
    return [replica("published", 10, "Euler"), replica("published", 12, "Euler"), replica("rougher", 11, "UniPC")]


def flux():
    return small("flux", (7, 9), num_inference_steps=28)


def karras_flux():
    """Most of its steps lie at little noise."""
    return small("flux", (9,), karras=True, num_inference_steps=28)


def wan():
    return small("wan", (10, 13), num_inference_steps=40, guidance_scale=4.0)


def guided():
    guided_flux = small("flux", (12,), 4, num_inference_steps=50, true_cfg_scale=3.0, negative_prompt="")
    return [replica("milder", 13, "UniPC", 3.0), wan(), wan(), guided_flux]  # Wan counts twice: it is the roughest


STAGES = {
    "steps": (("by_steps",), lambda: [*unguided_replicas(), karras_flux()], (2,)),
    "large": (("onset", "tail", "memory", "growth", "open_end", "jitter"), unguided_replicas, (1.7,)),
    "small": (("small_latent",), lambda: [flux()], (1.1,)),
    "guided": (("guided_memory", "guided_onset"), guided, (2,)),
    "experts": (("switch_gap", "switch_jump"), lambda: [wan()], (3,)),
}


def descend(values, names, subjects, factors):
    def score(values):
        return fmean(subject.score(values) for subject in subjects)

    for factor in factors:
        for name in names:
            for step in (factor, 1 / factor):
                while (
                    score(tried := values._replace(**{name: rounded(getattr(values, name) * step)}))
                    > score(values) + LEAST_GAIN
                ):
                    values = tried
            print(
                f"{name} = {getattr(values, name):g}:", *(f"{each.score(values):.2f}" for each in subjects), flush=True
            )
    return values


def fit_error(values):
    """The scale that makes the estimated error right for the median sample of the replicas."""
    ratios = []
    for subject in unguided_replicas():
        for count in subject.counts:
            result, estimated = subject.run(values, count)
            true = (result - subject.reference).flatten(1).norm(dim=1) / subject.reference.flatten(1).norm(dim=1)
            ratios += (true / torch.tensor(estimated)).tolist()
    return values._replace(error_scale=rounded(values.error_scale * median(ratios)))


def rounded(value):
    return float(f"{value:.2g}") if value < 1 else float(f"{value:.3g}")


def write(values):
    path = Path(constants.__file__)
    text = path.read_text()
    for name, value in values._asdict().items():
        text = re.sub(rf"(?<= {name}: float = )\S+", str(float(value)), text)
    path.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", action="append", choices=[*STAGES, "error"])
    values = constants.CONSTANTS
    for stage in parser.parse_args().stage or [*STAGES, "error"]:
        if stage == "error":
            values = fit_error(values)
        else:
            names, subjects, factors = STAGES[stage]
            values = descend(values, names, subjects(), factors)
        write(values)


if __name__ == "__main__":
    main()
