"""The small trained FLUX, and counting what calibration costs on it."""

import functools
import os
from pathlib import Path

import numpy as np
import torch

from dbcache import disable_cache, enable_cache
from dbcache.adapters.models import find_blocks
from dbcache.bench.metrics import psnr
from subjects import flux_model
from tests.support import blocks_run

STEPS = 8


def new_pipeline():
    pipe = flux_model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


shared_pipeline = functools.cache(new_pipeline)


def call(seed, samples=1, steps=STEPS):
    prompts = [flux_model.PROMPTS[(seed * samples + row) % len(flux_model.PROMPTS)] for row in range(samples)]
    generator = torch.Generator().manual_seed(seed)
    return {"prompt": prompts, "num_inference_steps": steps, "generator": generator, "output_type": "np"}


def scores(pipe, steps, **settings):
    """Of fresh samples."""
    disable_cache(pipe)
    reference = pipe(**call(99, 8, steps))[0]
    enable_cache(pipe, **settings)
    return np.array(list(map(psnr, reference, pipe(**call(99, 8, steps))[0])))


def generations(pipe, work, steps=STEPS):
    """What `work` returns, and its cost in uncached requests of so many steps."""
    with blocks_run(pipe) as ran:
        result = work()
    return result, len(ran) / (steps * len(find_blocks(pipe.transformer)))


def left_on_disk():
    return set(Path(os.environ["XDG_CACHE_HOME"]).glob("dbcache/calibration/*"))
