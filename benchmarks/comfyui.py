"""The node inside the real ComfyUI, beside its own caches and fewer steps. `make bench-comfyui` runs this."""

import math
import time

import torch

from benchmarks.pages import markdown, publish
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache.integrations.comfyui import DBCache
from subjects import comfyui, flux_model
from subjects.pretrained import psnr
from subjects.weights import noise

from comfy.nested_tensor import NestedTensor  # isort: skip
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode  # isort: skip (the subjects have set the path)

STEPS, SPEEDUP, SAMPLES = 30, 2.5, 4
STARTS = (0.15, 0.0)  # the share of the run before which a peer computes every step: its default, and none
HALVINGS = 5
LATENTS = {"FLUX, 1024 x 1024": (1, 16, 128, 128), "Wan, 480p and 81 frames": (1, 16, 21, 60, 104)}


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


def audio_rows():
    """At 20 steps and a speedup of 2."""
    model = comfyui.flux_with_audio()
    start = NestedTensor([noise(SAMPLES, 24, 2, 8, 8, seed=FIRST_SEED), noise(SAMPLES, 32, 2, 48, seed=FIRST_SEED + 1)])
    conds = comfyui.flux_conditioning(flux_model.PROMPTS[:SAMPLES])

    def run(model, steps):
        return comfyui.sample_custom(model, start, comfyui.sigmas_of(model, steps), "euler", conds).output.unbind()

    streams = zip(
        ("first", "second"), run(model, 20), run(model, 10), run(DBCache().patch(model, 2)[0], 20), strict=True
    )
    for name, reference, fewer, ours in streams:
        cells = {"stream": name}
        for title, result in (("fewer steps", fewer), ("DBCache", ours)):
            cells[title] = f"{psnr(result, reference).mean():.1f} ({result.std() / reference.std():.0%})"
        yield cells


class FreeNetwork(torch.nn.Module):
    """It takes next to no time, and has the seam that EasyCache needs."""

    def forward(self, x, timestep, transformer_options, **_):
        extension = comfyui.comfy.patcher_extension
        wrappers = extension.get_all_wrappers(extension.WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = extension.WrapperExecutor.new_class_executor(lambda x, _: x * 0.5, self, wrappers)
        return executor.execute(x.clone(), transformer_options)


class Stopwatch:
    """Adds up the time that a node's wrappers take, less that of what they wrap."""

    def __init__(self, model):
        self.seconds = 0
        for seam, by_key in model.wrappers.items():
            for wrappers in by_key.values():
                wrappers[:] = [self._around(seam, each) for each in wrappers]

    def _timed(self, function, sign):
        def timed(*args, **kwargs):
            began = time.process_time()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.process_time() - began)
            return result

        return timed

    def _around(self, seam, wrapper):
        def around(executor, *args, **kwargs):
            def rest(*args, **kwargs):
                if seam == "sampler_sample":  # the callback that it is given is the node's
                    args = (*args[:3], self._timed(args[3], 1), *args[4:])
                return self._timed(executor, -1)(*args, **kwargs)

            rest.class_obj = executor.class_obj
            return self._timed(wrapper, 1)(rest, *args, **kwargs)

        return around


def time_row(title, shape):
    model = comfyui.around(FreeNetwork(), comfyui.comfy.model_base.ModelType.FLOW)
    model.model.latent_format.latent_channels = shape[1]
    start = noise(*shape)
    conds = 2 * [[[torch.zeros(1, 1, 1), {}]]]
    nodes = {
        "EasyCache": lambda: EasyCacheNode.execute(model, 0.2, 0.15, 0.95, False)[0],
        "DBCache": lambda: DBCache().patch(model, SPEEDUP)[0],
    }

    def milliseconds(patched):
        watch = Stopwatch(patched)
        comfyui.sample(patched, start, STEPS, conds=conds, cfg=4.0)
        return 1000 * watch.seconds / STEPS

    return {"latent": title} | {
        name: f"{min(milliseconds(node()) for _ in range(3)):.1f}" for name, node in nodes.items()
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    publish({"comfyui-time": markdown([time_row(*each) for each in LATENTS.items()])})
    publish({"comfyui-audio": markdown(list(audio_rows()))})
    publish({"comfyui": markdown([row(*each) for each in ROWS])})
