"""Whole generations on the clock: uncached, with default settings, and under cache-dit at the same settings."""

import cache_dit
import diffusers
import pytest
import torch

from benchmarks.figures import Figure
from dbcache import DBCacheConfig, demo, enable_cache
from subjects.weights import build, noise

NOT_SLOWER = 0.97  # the same blocks run under both caches, so this leaves room for timing noise alone


class Contender:
    """A pipeline and its call, with a count of the model calls that ran the last block."""

    def __init__(self, pipe, call):
        self.pipe, self.call, self.computed = pipe, call, []
        pipe.set_progress_bar_config(disable=True)
        for model in filter(None, (pipe.transformer, pipe.transformer_2)):
            model.blocks[-1].register_forward_hook(lambda *_: self.computed.append(None))

    def __call__(self):
        self.computed.clear()
        self.pipe(**self.call, generator=torch.Generator().manual_seed(0))


def compare(name, make, rounds, race, report):
    config = DBCacheConfig()
    uncached, ours, peer = (Contender(*make()) for _ in range(3))
    enable_cache(ours.pipe, config)
    peer.pipe.__class__ = type("WanPipeline", (type(peer.pipe),), {})  # cache-dit patches the class
    same_settings = cache_dit.DBCacheConfig(
        Fn_compute_blocks=config.fn,
        residual_diff_threshold=config.threshold,
        max_warmup_steps=config.warmup,
        max_continuous_cached_steps=config.max_consecutive,
    )
    cache_dit.enable_cache(peer.pipe, cache_config=same_settings)
    seconds = race(rounds, ours, uncached=uncached, peer=peer)
    assert len(ours.computed) == len(peer.computed) < len(uncached.computed)
    report(
        Figure(name, seconds["ours"], "uncached", seconds["uncached"], at_least=1.8),
        Figure(name, seconds["ours"], "cache-dit", seconds["peer"], at_least=NOT_SLOWER),
    )


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_bundled_model(device, race, report):
    compare("Bundled model", lambda: (demo.load_pipeline(), {"prompt": demo.PROMPTS[0]}), 21, race, report)


def wide_wan(device="cuda", heads=40, blocks=8):
    """Blocks of Wan2.2 A14B's size with random weights, at 480p and 17 frames (7,800 tokens), with guidance."""
    with torch.device(device):
        model = build(diffusers.WanTransformer3DModel, num_layers=blocks, num_attention_heads=heads)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    pipe = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=model.bfloat16()
    )
    prompt, negative = (noise(1, 512, 4096, seed=seed).to(device) for seed in (1, 2))
    call = {"prompt_embeds": prompt, "negative_prompt_embeds": negative, "output_type": "latent"}
    return pipe, call | {"height": 480, "width": 832, "num_frames": 17, "num_inference_steps": 24}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_real_width_wan_blocks(device, race, report):
    compare("8 real-width blocks, bf16", wide_wan, 2, race, report)
