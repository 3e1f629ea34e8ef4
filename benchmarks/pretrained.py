"""`speedup=` and its peers on google/ddpm-cifar10-32, whose weights we did not train: the README's table."""

import functools
import hashlib
import itertools
import time
from statistics import fmean, median

import diffusers
import numpy as np
import torch

from benchmarks.pages import ROOT, markdown
from dbcache import disable_cache, enable_cache
from dbcache.files import whole
from subjects import pretrained
from subjects.pretrained import SCHEDULERS, Sampler, as_shipped

SEED, SAMPLES = 2000, 8  # nothing may be tuned on this seed
STEPS, CALLS = 50, (16, 10)
SPACINGS = ("leading", "linspace", "trailing")
NOISY = "DDPM, which adds noise"
LEAST_LEAD = 9  # the target for the mean lead, in dB
LEAST_SHARE = 0.97  # and for the wall-clock speedup over the counted one
IN_README = ("DDIM, as shipped", "DPM-Solver++", "flow, Euler", "flow, UniPC")
ROUNDS = 7
KEPT = ROOT / "out" / "pretrained"


def generate(scheduler, steps=STEPS, computed=None):
    """A run without dbcache. It is kept in out/, since these take most of the time and do not depend on our code."""
    settings = sorted(item for item in scheduler.config.items() if not item[0].startswith("_"))
    facts = type(scheduler).__name__, settings, SEED, SAMPLES, steps, sorted(computed or ()), diffusers.__version__
    path = KEPT / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        with whole(path) as file:
            torch.save(Sampler(scheduler)(SEED, SAMPLES, steps, computed), file)
    return torch.load(path)


def cached(name, calls):
    pipe, ran = Sampler(SCHEDULERS[name]()), []
    enable_cache(pipe, speedup=STEPS / calls)
    with pretrained.load_pipeline().unet.mid_block.register_forward_pre_hook(lambda *_: ran.append(1)):
        result = pipe(SEED, SAMPLES)
    disable_cache(pipe)
    assert len(ran) == calls
    return result


@functools.cache
def fewer_steps(name, calls):
    """Under each spacing of the timesteps that the scheduler has."""
    options = [{}] if name.startswith("flow") else [{"timestep_spacing": spacing} for spacing in SPACINGS]
    return [generate(SCHEDULERS[name](**each), calls) for each in options]


@functools.cache
def unipc(calls, clips):
    """UniPC's thresholding, at its default limit of 1, clips as DDIM does."""
    return [
        generate(as_shipped("UniPCMultistep", timestep_spacing=each, thresholding=clips), calls) for each in SPACINGS
    ]


def peers(name, calls):
    """Each peer's results, one for each of its settings."""
    even = set(np.linspace(0, STEPS - 1, calls).round().astype(int).tolist())
    clips = SCHEDULERS[name]().config.get("clip_sample", False) and name.startswith("DD")
    return {
        "fewer steps": fewer_steps(name, calls),
        "fewer steps of UniPC": fewer_steps("flow, UniPC", calls) if name.startswith("flow") else unipc(calls, clips),
        "reuse on even steps": [generate(SCHEDULERS[name](), computed=even)],
    }


def scores(name):
    """For each number of calls: our PSNR for each sample, and each peer's mean at its best setting."""
    reference = generate(SCHEDULERS[name]())
    for calls in CALLS:
        others = {
            peer: max(float(pretrained.psnr(each, reference).nan_to_num(0).mean()) for each in results)
            for peer, results in peers(name, calls).items()
        }
        yield calls, pretrained.psnr(cached(name, calls), reference), others


def sections():
    rows = []
    short_rows = []
    leads = []
    for name in SCHEDULERS:
        for calls, ours, others in scores(name):
            leads += [float(ours.mean()) - max(others.values())] * (name != NOISY)
            rows.append(
                {"scheduler": name, "calls of 50": str(calls)}
                | {peer: f"{psnr:.1f}" for peer, psnr in others.items()}
                | {"dbcache (worst sample)": f"**{ours.mean():.1f}** ({ours.min():.1f})"}
            )
            if name in IN_README and calls == CALLS[0]:
                best = {"best of fewer steps and plain reuse": f"{max(others.values()):.1f}"}
                short_rows.append({"scheduler": name, **best, "dbcache": f"**{ours.mean():.1f}**"})
            print(*rows[-1].values(), sep=" | ", flush=True)
    met = min(leads) >= 0 and fmean(leads) >= LEAST_LEAD
    lead = (
        f"Without DDPM, the lead over the best peer in each row is {fmean(leads):.1f} dB in the mean, and "
        f"{min(leads):.1f} at the least. The targets, {LEAST_LEAD} and 0 dB, are {'met' if met else 'missed'}."
    )
    return {"pretrained": markdown(rows), "pretrained-short": markdown(short_rows), "pretrained-lead": lead}


def timings():
    """The checkpoint's own pipeline, one picture a call. The settings take turns, so that they share the noise."""
    pipe, seconds = pretrained.load_pipeline(), {calls: [] for calls in (STEPS, *CALLS)}
    for _, calls in itertools.product(range(1 + ROUNDS), seconds):
        enable_cache(pipe, speedup=STEPS / calls) if calls < STEPS else disable_cache(pipe)
        start = time.perf_counter()
        pipe(num_inference_steps=STEPS, generator=torch.Generator().manual_seed(SEED), output_type="np")
        seconds[calls].append(time.perf_counter() - start)
    rows = []
    for calls in CALLS:
        ratios = [plain / ours for plain, ours in zip(seconds[STEPS][1:], seconds[calls][1:], strict=True)]
        share = median(ratios) * calls / STEPS
        rows.append(
            {
                "calls of 50": str(calls),
                "counted": f"{STEPS / calls:.2f}x",
                "wall-clock (range)": f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
                f"share, of at least {LEAST_SHARE:.0%}": f"{share:.0%}: {'met' if share >= LEAST_SHARE else 'missed'}",
            }
        )
    return {"pretrained-speed": markdown(rows)}
