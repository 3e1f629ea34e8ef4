"""The time that the cache itself takes, beside cache-dit's at the same settings. It uses a GPU if there is one."""

import gc
import statistics
import time
from collections import defaultdict
from importlib.metadata import version

import cache_dit
import diffusers
import torch

from benchmarks.free_model import FreeModel, activations, under_cache_dit, under_dbcache
from benchmarks.pages import markdown
from dbcache import DBCacheConfig, demo, enable_cache
from dbcache.bench.store import processor
from subjects.weights import build, noise

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HIDDEN = (1, 75_600 if GPU else 8_190, 5_120)  # Wan2.2 A14B at 81 frames: 720p, or one of four ranks' share of 480p
CALLS = 10 if GPU else 1  # in each timing; one call on a GPU is too short to time
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}

CPU_LEAD = 3  # the least ratio of cache-dit's own work to ours
HOOK_SECONDS = 100e-6  # for each block: 0.03% of a Wan2.2 A14B step, which takes 23 s on four GPUs


def race(rounds, *functions, calls=1):
    """The median seconds a call of each function, timed in turns after one round of warm-up."""
    seconds = defaultdict(list)
    for _ in range(rounds + 1):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            if GPU:
                torch.cuda.synchronize()
            seconds[index].append((time.perf_counter() - start) / calls)
    return [statistics.median(times[1:]) for times in seconds.values()]


def own_work(kind, dtype, rounds=7):
    """Seconds for one step over 40 blocks that cost nothing, under dbcache and under cache-dit."""
    gc.collect()  # cache-dit's hooks hold their tensors in cycles
    steps = (rounds + 1) * CALLS + 1
    warmup = steps if kind == "Warm-up" else 1
    tensors = activations(HIDDEN, dtype, DEVICE)
    ours, peer = (FreeModel(tensors, changing=kind == "Computed") for _ in range(2))
    with under_dbcache(ours, steps, warmup) as our_step, under_cache_dit(peer, steps, warmup) as peer_step:
        our_step(), peer_step()
        seconds = race(rounds, our_step, peer_step, calls=CALLS)
    assert ours.computed_steps == peer.computed_steps == (1 if kind == "Skipped" else steps)
    return seconds


def hook_cost(rounds=100, blocks=400):
    """Seconds that the hook adds to one block call. With so many blocks, the work done once a step is negligible."""
    tensors = activations((1, 16, 16), torch.float32, DEVICE)
    hooked, bare = (FreeModel(tensors, changing=True, blocks=blocks) for _ in range(2))
    with under_dbcache(hooked, rounds + 2) as step:
        with_hook, without = race(rounds, step, lambda: bare(bare.start))
    assert hooked.computed_steps == bare.computed_steps
    return (with_hook - without) / blocks


class Contender:
    """A pipeline and its call, with a count of the model calls that ran the last block."""

    def __init__(self):
        self.pipe, self.call = wide_wan() if GPU else (demo.load_pipeline(), {"prompt": demo.PROMPTS[0]})
        self.pipe.set_progress_bar_config(disable=True)
        self.computed = []
        for model in filter(None, (self.pipe.transformer, self.pipe.transformer_2)):
            model.blocks[-1].register_forward_hook(lambda *_: self.computed.append(None))

    def __call__(self):
        self.computed.clear()
        self.pipe(**self.call, generator=torch.Generator().manual_seed(0))


def wide_wan(heads=40, blocks=8, **config):
    """Blocks of Wan2.2 A14B's size with random weights, at 480p and 17 frames (7,800 tokens), with guidance."""
    with torch.device(DEVICE):
        model = build(diffusers.WanTransformer3DModel, num_layers=blocks, num_attention_heads=heads, **config)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    pipe = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=model.bfloat16()
    )
    prompt, negative = (noise(1, 512, 4096, seed=seed).to(DEVICE) for seed in (1, 2))
    call = {"prompt_embeds": prompt, "negative_prompt_embeds": negative, "output_type": "latent"}
    return pipe, call | {"height": 480, "width": 832, "num_frames": 17, "num_inference_steps": 24}


def generation(rounds=2 if GPU else 15):
    """Seconds for a whole generation at the default settings: under dbcache, under cache-dit, and uncached."""
    config = DBCacheConfig(threshold=0.24)
    ours, peer, uncached = (Contender() for _ in range(3))
    enable_cache(ours.pipe, config)
    peer.pipe.__class__ = type("WanPipeline", (type(peer.pipe),), {})  # cache-dit patches the class
    same_settings = cache_dit.DBCacheConfig(
        Fn_compute_blocks=config.fn,
        residual_diff_threshold=config.threshold,
        max_warmup_steps=config.warmup,
        max_continuous_cached_steps=config.max_consecutive,
    )
    cache_dit.enable_cache(peer.pipe, cache_config=same_settings)
    seconds = race(rounds, ours, peer, uncached)
    assert len(ours.computed) == len(peer.computed) < len(uncached.computed)
    return seconds


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


@torch.no_grad()
def sections():
    """The table of this device. Raises, with the table, if the cache's own work breaks a bound."""
    steps = {
        f"{kind} step, {name}": own_work(kind, dtype)
        for name, dtype in DTYPES.items()
        for kind in ("Skipped", "Computed", "Warm-up")
    }
    hook, (*cached, uncached) = hook_cost(), generation()
    table = [
        {"measure": name, "dbcache": duration(ours), "cache-dit": duration(peer), "ratio": f"{peer / ours:.2f}"}
        for name, (ours, peer) in (steps | {f"Generation ({duration(uncached)} uncached)": cached}).items()
    ]
    hardware = torch.cuda.get_device_name() if GPU else f"{processor()}, {torch.get_num_threads()} threads"
    text = f"{hardware}, torch {version('torch')}. A hook adds {duration(hook)} to a block.\n\n{markdown(table)}"
    if hook > HOOK_SECONDS or (not GPU and any(peer < CPU_LEAD * ours for ours, peer in steps.values())):
        bounds = f"a hook may add {duration(HOOK_SECONDS)}, and a step's ratio on a CPU is at least {CPU_LEAD}"
        raise AssertionError(f"{bounds}:\n{text}")
    return {f"overhead-{DEVICE}": text}
