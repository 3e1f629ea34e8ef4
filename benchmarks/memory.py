"""What the threshold rule holds on full-size models, computed by running them on the meta device.

Meta tensors have shapes and no values, so a static mask decides which steps are skipped.
"""

from functools import partial
from itertools import product

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel

from benchmarks.pages import markdown
from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.adapters.models import find_blocks
from dbcache.bench.tables import size

RANKS = (1, 4)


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


def same_shapes(hidden_states, encoder_hidden_states, *_, streams, **__):
    """Stands in for a block's forward, which is slow on the meta device."""
    hidden = torch.empty_like(hidden_states)
    return hidden if streams == 1 else (torch.empty_like(encoder_hidden_states), hidden)


def bytes_held(model, inputs, branches, forecast, steps=5):
    """What is held does not grow with the steps, so five are enough."""
    config = DBCacheConfig(mask="11100", mask_policy="static", max_consecutive=None, warmup=0, forecast=forecast)
    cache = enable_cache(model, config)
    with cache.request(steps=steps):
        for step in range(steps):
            cache.step(step)
            for _ in range(branches):
                model(**inputs)
    disable_cache(model)
    return cache.stats.bytes_held


@torch.no_grad()
def sections():
    with torch.device("meta"):  # the classes' defaults are the sizes of these checkpoints
        wan, flux = WanTransformer3DModel().bfloat16(), FluxTransformer2DModel(guidance_embeds=True).bfloat16()
    table = []
    for name, model, inputs, branches, streams in (
        ("Wan2.2 A14B, 720p, 81 frames", wan, wan_inputs, 2, 1),
        ("FLUX.1-dev, 1024x1024", flux, flux_inputs, 1, 2),
    ):
        for block in find_blocks(model):
            block.forward = partial(same_shapes, streams=streams)
        table.append({"model": name})
        for forecast, ranks in product(("reuse", "taylor"), RANKS):
            column = f"`{forecast}`" + (f", {ranks} ranks" if ranks > 1 else "")
            table[-1][column] = size(bytes_held(model, inputs(ranks), branches, forecast))
    return {"memory": markdown(table)}
