"""`speedup=` on runs of few steps, beside plain runs of as many steps as it makes calls."""

import diffusers
import torch

from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache import demo, disable_cache, enable_cache
from dbcache.bench.metrics import psnr
from subjects import flux_model, pretrained

RUNS = ((4, 3), (8, 6), (8, 4), (12, 6), (16, 12))  # steps, and calls
STRENGTH = 0.5


def seeded():
    return torch.Generator().manual_seed(FIRST_SEED)


def cifar(scheduler):
    pipe = pretrained.Sampler(pretrained.SCHEDULERS[scheduler]())
    return pipe, lambda steps: (pipe(FIRST_SEED, len(EVALUATION), steps).clamp(-1, 1).numpy() + 1) / 2


def small(model, **arguments):
    pipe, prompts = model.load_pipeline(), list(EVALUATION if model is demo else map(flux_model.still, EVALUATION))
    pipe.set_progress_bar_config(disable=True)
    return pipe, lambda steps: pipe(
        prompts, num_inference_steps=steps, generator=seeded(), output_type="np", **arguments
    )[0]


def image_to_image():
    """Each prompt repaints the picture of the one before."""
    pipe, prompts = flux_model.load_pipeline(), list(map(flux_model.still, EVALUATION))
    packed = pipe(prompts, generator=torch.Generator().manual_seed(0), output_type="latent")[0]
    sources = pipe._unpack_latents(packed, 32, 32, pipe.vae_scale_factor).roll(1, 0)
    pipe.vae.register_to_config(latent_channels=sources.shape[1])
    edit = diffusers.FluxImg2ImgPipeline(**pipe.components)
    edit.set_progress_bar_config(disable=True)
    call = {"height": 32, "width": 32, "max_sequence_length": pipe.tokenizer.model_max_length, "strength": STRENGTH}
    return edit, lambda steps: edit(
        prompts,
        image=sources,
        num_inference_steps=round(steps / STRENGTH),
        generator=seeded(),
        output_type="np",
        **call,
    )[0]


SUBJECTS = {
    "pretrained, DDIM, unclipped": lambda: cifar("DDIM, unclipped"),
    "pretrained, flow, Euler": lambda: cifar("flow, Euler"),
    "FLUX, unguided": lambda: small(flux_model),
    f"FLUX, image-to-image at strength {STRENGTH}": image_to_image,
    "Wan, unguided": lambda: small(demo, guidance_scale=1.0),
    "Wan, guided": lambda: small(demo),
}


def leads(build):
    """For each run, our mean PSNR less that of fewer steps."""
    pipe, generate = build()
    plain = {steps: generate(steps) for steps in {count for run in RUNS for count in run}}

    def score(result, steps):
        return sum(map(psnr, plain[steps][:, None], result[:, None])) / len(result)

    for steps, calls in RUNS:
        enable_cache(pipe, speedup=steps / calls)
        yield score(generate(steps), steps) - score(plain[calls], steps)
    disable_cache(pipe)


def sections():
    heads = [f"{calls} calls of {steps}" for steps, calls in RUNS]
    found = {name: list(leads(build)) for name, build in SUBJECTS.items()}
    found["mean"] = [sum(column) / len(column) for column in zip(*found.values(), strict=True)]
    rows = [
        {"subject": name} | dict(zip(heads, map("{:+.1f}".format, each), strict=True)) for name, each in found.items()
    ]
    return {"short-runs": markdown(rows)}
