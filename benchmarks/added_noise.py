"""`speedup=` beside fewer steps under schedulers that add noise, by measures that do not need the same noise."""

import diffusers
import numpy as np
import torch

from benchmarks.pages import markdown
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache import disable_cache, enable_cache
from dbcache.demo.vocabulary import VOCABULARY
from subjects import flux_model
from training.scenes import COLOURS

STEPS = 28
CALLS = (14, 9)
PROMPTS = [flux_model.still(prompt) for prompt in 8 * EVALUATION]
LEAST_AREA = 0.02  # of the picture, for a subject to count as present. The smallest that the model learned has 0.06
SCHEDULERS = {
    "all noise drawn anew": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True),
    "SDE-DPM-Solver++": lambda: diffusers.DPMSolverMultistepScheduler(
        algorithm_type="sde-dpmsolver++",
        use_flow_sigmas=True,
        prediction_type="flow_prediction",
        use_dynamic_shifting=True,
    ),
}


def subjects_present(pictures):
    """The share of pictures that have a patch of their prompt's colour."""
    colours = np.array([COLOURS[VOCABULARY["colours"].index(prompt.split()[1])] for prompt in PROMPTS])
    is_near = np.linalg.norm(pictures - 0.93 * colours[:, None, None], axis=-1) < 0.25
    return float((is_near.mean((1, 2)) > LEAST_AREA).mean())


def patch_distance(pictures, reference):
    """The sliced Wasserstein distance between the two sets' patches of 4 x 4 pixels, in steps of 8 bits."""
    directions = torch.nn.functional.normalize(torch.randn(128, 48, generator=torch.Generator().manual_seed(0)))

    def sorted_projections(each):
        patches = torch.nn.functional.unfold(torch.from_numpy(each).movedim(-1, 1), 4, stride=2)
        return (directions @ patches).movedim(1, 0).flatten(1).sort().values

    return 255 * float((sorted_projections(pictures) - sorted_projections(reference)).abs().mean())


def rows(name):
    pipe = flux_model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    pipe.scheduler = SCHEDULERS[name]()

    def generate(steps, seed=FIRST_SEED):
        torch.manual_seed(seed)  # which some schedulers draw from
        return pipe(PROMPTS, num_inference_steps=steps, output_type="np")[0]

    reference = generate(STEPS, FIRST_SEED + 1)

    def cell(pictures):
        return f"{subjects_present(pictures):.0%} / {patch_distance(pictures, reference):.1f}"

    uncached = cell(generate(STEPS))
    for calls in CALLS:
        fewer = cell(generate(calls))
        enable_cache(pipe, computed_steps=calls)
        ours = cell(generate(STEPS))
        disable_cache(pipe)
        yield {
            "scheduler": name,
            f"calls of {STEPS}": str(calls),
            "uncached": uncached,
            "fewer steps": fewer,
            "dbcache": ours,
        }


def sections():
    return {"added-noise": markdown([row for name in SCHEDULERS for row in rows(name)])}
