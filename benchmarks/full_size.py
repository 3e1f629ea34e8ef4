"""The real architectures through the real cache, on the meta device: `python -m benchmarks.full_size`.

Meta tensors have shapes and no values, so only a static mask can decide, and every figure is computed.
"""

from dataclasses import dataclass

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.pages import DOCS, markdown, rewrite
from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.bench.tables import size

RANKS = (1, 2, 4, 8)


def wan_inputs(ranks):
    """1280 x 720 and 81 frames are 21 x 45 x 80 = 75,600 tokens."""
    return {
        "hidden_states": empty(1, 16, 21, 90, 160 // ranks),
        "timestep": empty(1),
        "encoder_hidden_states": empty(1, 512, 4096),
    }


def flux_inputs(ranks):
    """1024 x 1024 is 4,096 tokens, beside 512 of text. Ulysses splits both."""
    image, text = 4096 // ranks, 512 // ranks
    return {
        "hidden_states": empty(1, image, 64),
        "encoder_hidden_states": empty(1, text, 4096),
        "pooled_projections": empty(1, 768),
        "timestep": empty(1),
        "guidance": empty(1),
        "img_ids": empty(image, 3),
        "txt_ids": empty(text, 3),
    }


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@dataclass
class Subject:
    name: str
    experts: list  # of (model, steps)
    inputs: object
    branches: int


def subjects():
    """The classes' defaults are the sizes of these checkpoints."""
    with torch.device("meta"):
        high, low = (WanTransformer3DModel().to(torch.bfloat16) for _ in range(2))
        flux = FluxTransformer2DModel(guidance_embeds=True).to(torch.bfloat16)
    # With flow shift 12, the timestep falls below the boundary of 0.875 after 26 of 40 steps.
    yield Subject("Wan2.2 A14B, 720p, 81 frames, 40 guided steps", [(high, 26), (low, 14)], wan_inputs, 2)
    yield Subject("FLUX.1-dev, 1024 x 1024, 28 steps", [(flux, 28)], flux_inputs, 1)


@torch.no_grad()
def run(subject, schedule, config, ranks=1):
    """The stats of one request, whose steps are run by the models in `schedule`."""
    experts = list(dict.fromkeys(schedule))
    cache = enable_cache(experts, config)
    with cache.request(steps=len(schedule)):
        for step, model in enumerate(schedule):
            cache.step(step)
            for _ in range(subject.branches):
                model(**subject.inputs(ranks))
    disable_cache(experts)
    return cache.stats


def static(mask, **settings):
    return DBCacheConfig(mask=mask, mask_policy="static", max_consecutive=None, **settings)


def flops(function, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        result = function(*arguments, **keywords)
    return counter.get_total_flops(), result


def work_row(subject, mask):
    schedule = [model for model, steps in subject.experts for _ in range(steps)]
    uncached = flops(schedule[0], **subject.inputs(1))[0] * len(schedule) * subject.branches
    cached, stats = flops(run, subject, schedule, static(mask, secondary={"warmup": 2}))
    return {
        "model": subject.name,
        "mask": mask,
        "blocks run": f"{stats.blocks_run:,} of {stats.blocks_total:,}",
        "PFLOPs uncached": f"{uncached / 1e15:.4g}",
        "PFLOPs cached": f"{cached / 1e15:.4g}",
        "saved": f"{1 - cached / uncached:.0%}",
        "counted speedup": f"{uncached / cached:.2f}x",
    }


def memory_row(subject, forecast):
    """What is held does not grow with the steps, so five will do. A rank is run as its share of the tokens."""
    schedule, config = [subject.experts[0][0]] * 5, static("11100", warmup=0, forecast=forecast)
    held = {f"of {n} ranks": size(run(subject, schedule, config, n).bytes_held) for n in RANKS[1:]}
    alone = size(run(subject, schedule, config).bytes_held)
    return {"model": subject.name.split(",")[0], "forecast": forecast, "one GPU": alone} | held


def main():
    models = list(subjects())
    work = markdown([work_row(subject, mask) for subject in models for mask in ("medium", "ultra")])
    memory = markdown([memory_row(subject, kind) for subject in models for kind in ("reuse", "taylor")])
    print(work, memory, sep="\n\n")
    rewrite(DOCS / "benchmarks.md", {"full-size-work": work, "full-size-memory": memory})


if __name__ == "__main__":
    main()
