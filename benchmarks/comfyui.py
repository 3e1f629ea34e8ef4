"""The node inside the real ComfyUI, beside its own caches and fewer steps. `make bench-comfyui` runs this."""

import math

import torch

from benchmarks.pages import markdown, publish
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache.integrations.comfyui import DBCache
from subjects import comfyui
from subjects.pretrained import psnr
from subjects.weights import noise

from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode  # isort: skip (the subjects have set the path)

STEPS, SPEEDUP, SAMPLES = 30, 2.5, 4
STARTS = (0.15, 0.0)  # the share of the run before which a peer computes every step: its default, and none
HALVINGS = 5


def cifar(sampler):
    start = noise(SAMPLES, 3, 32, 32, seed=FIRST_SEED)
    return [comfyui.cifar()], lambda models, steps: comfyui.sample(models[0], start, steps, sampler)


def wan(sampler):
    experts = [comfyui.wan("transformer"), comfyui.wan("transformer_2")]
    for expert in experts:
        # EasyCache writes to the network's input. In half precision that is a copy, but in ours it would be x itself.
        expert.add_wrapper("diffusion_model", lambda run, x, *args, **kwargs: run(x.clone(), *args, **kwargs))
    return experts, lambda models, steps: comfyui.two_samplers(models, EVALUATION[:SAMPLES], FIRST_SEED, steps, sampler)


# EasyCache sits on a seam that only ComfyUI's own networks have.
ROWS = [
    *(("pretrained", cifar, name, [LazyCacheNode]) for name in ("euler", "dpmpp_2m", "euler_ancestral")),
    ("bundled Wan, two samplers", wan, "euler", [EasyCacheNode, LazyCacheNode]),
]


def row(title, build, sampler, peers):
    models, run = build(sampler)
    reference = run(models, STEPS)

    def measure(patched, steps=STEPS):
        with comfyui.calls_of(*models) as calls:
            return float(psnr(run(patched, steps), reference).mean()), len(calls)

    ours, calls = measure([DBCache().patch(model, SPEEDUP)[0] for model in models])

    def best(peer):
        """Bisects the threshold. A peer may take a call more than we do; if it cannot get there, its fastest counts."""
        found = []
        for start in STARTS:
            low, high = 0.02, 3.0
            for _ in range(HALVINGS):
                threshold = math.sqrt(low * high)
                found.append(measure([peer.execute(model, threshold, start, 0.95, False)[0] for model in models]))
                low, high = (threshold, high) if found[-1][1] > calls + 1 else (low, threshold)
        most = max(calls + 1, min(count for _, count in found))
        return "{:.1f} ({})".format(*max(each for each in found if each[1] <= most))

    cells = {"model": title, "sampler": f"`{sampler}`", "fewer steps": "{:.1f} ({})".format(*measure(models, calls))}
    cells |= {"EasyCache": "", "LazyCache": ""} | {peer.__name__.removesuffix("Node"): best(peer) for peer in peers}
    print(cells := cells | {"DBCache": f"**{ours:.1f}** ({calls})"}, flush=True)
    return cells


if __name__ == "__main__":
    torch.set_num_threads(1)
    publish({"comfyui": markdown([row(*each) for each in ROWS])})
