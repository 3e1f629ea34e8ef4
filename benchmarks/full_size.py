"""The real architectures through the real cache, on the meta device: `python -m benchmarks.full_size`.

Meta tensors have shapes and no values, so only a static mask can decide, and every figure is computed.
"""

from functools import partial

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.pages import DOCS, markdown, rewrite
from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.adapters.models import find_blocks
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


class Subject:
    """`experts` are (model, steps). A meta block is slow, so each kind runs once for each shape of input."""

    def __init__(self, name, experts, inputs, branches):
        self.name, self.inputs, self.branches = name, inputs, branches
        self.schedule = [model for model, steps in experts for _ in range(steps)]
        self.traced, self.block_flops = {}, 0
        for model, _ in experts:
            for block in find_blocks(model):
                block.forward = partial(self.replay, block)

    def replay(self, block, *args, **kwargs):
        key = type(block), (args[0] if args else kwargs["hidden_states"]).shape
        if key not in self.traced:
            with FlopCounterMode(display=False) as counter:
                output = type(block).forward(block, *args, **kwargs)
            self.traced[key] = output, counter.get_total_flops()
        output, flops = self.traced[key]
        self.block_flops += flops
        return empty(*output.shape) if torch.is_tensor(output) else tuple(empty(*x.shape) for x in output)

    def pass_flops(self):
        """Of one uncached pass: inside the blocks, and outside them."""
        self.schedule[0](**self.inputs(1))
        self.block_flops = 0
        with FlopCounterMode(display=False) as outside:
            self.schedule[0](**self.inputs(1))
        return self.block_flops, outside.get_total_flops()

    def run(self, config, steps=None, ranks=1):
        """The stats of one request."""
        schedule, self.block_flops = self.schedule[:steps], 0
        cache = enable_cache(experts := list(dict.fromkeys(schedule)), config)
        with cache.request(steps=len(schedule)):
            for step, model in enumerate(schedule):
                cache.step(step)
                for _ in range(self.branches):
                    model(**self.inputs(ranks))
        disable_cache(experts)
        return cache.stats


def subjects():
    """The classes' defaults are the sizes of these checkpoints."""
    with torch.device("meta"):
        high, low = (WanTransformer3DModel().bfloat16() for _ in range(2))
        flux = FluxTransformer2DModel(guidance_embeds=True).bfloat16()
    # With flow shift 12, the timestep falls below the boundary of 0.875 after 26 of 40 steps.
    yield Subject("Wan2.2 A14B, 720p, 81 frames, 40 guided steps", [(high, 26), (low, 14)], wan_inputs, 2)
    yield Subject("FLUX.1-dev, 1024 x 1024, 28 steps", [(flux, 28)], flux_inputs, 1)


def static(mask, **settings):
    return DBCacheConfig(mask=mask, mask_policy="static", max_consecutive=None, **settings)


def work_row(subject, mask):
    (inside, outside), passes = subject.pass_flops(), len(subject.schedule) * subject.branches
    stats = subject.run(static(mask, secondary={"warmup": 2}))
    uncached, cached = (inside + outside) * passes, subject.block_flops + outside * passes
    return {
        "model": subject.name,
        "mask": mask,
        "blocks run": f"{stats.blocks_run:,} of {stats.blocks_total:,}",
        "PFLOPs uncached": f"{uncached / 1e15:.3g}",
        "PFLOPs cached": f"{cached / 1e15:.3g}",
        "saved": f"{1 - cached / uncached:.0%}",
        "counted speedup": f"{uncached / cached:.2f}x",
    }


def memory_row(subject, forecast):
    """What is held does not grow with the steps, so five will do."""
    config = static("11100", warmup=0, forecast=forecast)
    held = {f"{n} ranks" if n > 1 else "one GPU": size(subject.run(config, 5, n).bytes_held) for n in RANKS}
    return {"model": subject.name.split(",")[0], "forecast": forecast} | held


@torch.no_grad()
def main():
    models = list(subjects())
    work = markdown([work_row(subject, mask) for subject in models for mask in ("medium", "ultra")])
    memory = markdown([memory_row(subject, kind) for subject in models for kind in ("reuse", "taylor")])
    print(work, memory, sep="\n\n")
    rewrite(DOCS / "benchmarks.md", {"full-size-work": work, "full-size-memory": memory})


if __name__ == "__main__":
    main()
