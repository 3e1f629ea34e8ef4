"""`speedup=` on google/ddpm-cifar10-32, whose weights we did not train. The first run downloads 140 MB."""

import numpy as np
import pytest
import torch

from dbcache import disable_cache, enable_cache
from dbcache.bench.metrics import psnr
from subjects import pretrained
from tests.support import blocks_run


@pytest.fixture
def pipe():
    try:
        pipe = pretrained.load_pipeline()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    yield pipe
    disable_cache(pipe)


def test_its_own_pipeline_is_far_closer_than_with_as_few_steps(pipe):
    def picture(steps):
        with blocks_run(pipe, [pipe.unet.mid_block]) as ran:
            images = pipe(generator=torch.Generator().manual_seed(7), num_inference_steps=steps, output_type="np")[0]
        return images, len(ran)

    (reference, _), (fewer, _) = picture(50), picture(16)
    cache = enable_cache(pipe, speedup=3)
    ours, calls = picture(50)
    assert (calls, cache.stats.note_codes) == (16, [])
    assert psnr(reference, ours) > psnr(reference, fewer) + 3


@pytest.mark.slow
@pytest.mark.usefixtures("pipe")
@pytest.mark.parametrize("name", pretrained.SCHEDULERS)
def test_under_each_scheduler_it_is_far_closer_than_reuse_on_even_steps(name):
    sampler = pretrained.Sampler(pretrained.SCHEDULERS[name]())
    reference = sampler(seed=7, samples=2)
    even = sampler(seed=7, samples=2, computed=set(np.linspace(0, 49, 16).round().tolist()))
    cache = enable_cache(sampler, speedup=3)
    ours = sampler(seed=7, samples=2)
    assert cache.stats.note_codes == (["adds_noise"] if "adds noise" in name else [])
    assert (pretrained.psnr(ours, reference) - pretrained.psnr(even, reference)).mean() > 3
