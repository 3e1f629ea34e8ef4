"""What the timed benchmarks share. They run through pytest-benchmark, on a GPU if there is one."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import diffusers
import torch

from benchmarks.pages import ROOT
from subjects.weights import build, noise

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HIDDEN = (1, 75_600 if GPU else 8_190, 5_120)  # Wan2.2 A14B at 81 frames: 720p, or one of four ranks' share of 480p
CALLS = 10 if GPU else 1  # in each timing; one call on a GPU is too short to time
ROUNDS = 7
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
STEP_KINDS = ("Skipped", "Computed", "Warm-up")
HOOKED_BLOCKS = 400


def measure(benchmark, group, contender, function, rounds=ROUNDS, calls=1):
    """Time `calls` calls and the wait for the device after them, following one round of warm-up."""

    def timed():
        for _ in range(calls):
            result = function()
        torch.get_device_module(DEVICE).synchronize()
        return result

    benchmark.group = group
    benchmark.extra_info.update(contender=contender, calls=calls)
    return benchmark.pedantic(timed, rounds=rounds, warmup_rounds=1)


def results_of(*arguments):
    """Run pytest. Gives each group's contenders, with the median `seconds` of a call and what else they noted."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "timings.json"
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", f"--benchmark-json={path}", *arguments], cwd=ROOT, check=True
        )
        timings = json.loads(path.read_text(encoding="utf-8"))["benchmarks"]
    groups = defaultdict(dict)
    for each in timings:
        noted = each["extra_info"]
        groups[each["group"]][noted["contender"]] = noted | {"seconds": each["stats"]["median"] / noted["calls"]}
    return dict(groups)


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


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"
