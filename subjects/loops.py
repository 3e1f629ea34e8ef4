"""The bundled experts in a loop of the style of Wan's own repository, and each way to tell dbcache of that loop."""

import functools
from contextlib import ExitStack
from types import SimpleNamespace

import diffusers
import torch
from torch import nn

from dbcache import demo, disable_cache, enable_cache
from subjects.weights import noise

BOUNDARY = 0.875
SHIFT = 5.0
SOLVERS = {
    "UniPC": lambda shift: diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    ),
    "Euler": lambda shift: diffusers.FlowMatchEulerDiscreteScheduler(shift=shift),
}
ROUTES = ("a diffusers scheduler", "an object with sigmas", "sigmas", "sigmas and marks", "counted calls")


@functools.cache
def bundled():
    pipe = demo.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


class ListModel(nn.Module):
    """As Wan's own model, it takes and returns lists of clips that have no batch axis."""

    def __init__(self, transformer):
        super().__init__()
        self.transformer = transformer
        self.calls = 0

    def forward(self, x, t, context, seq_len):
        self.calls += 1
        return list(self.transformer(torch.stack(x), t.expand(len(x)), torch.stack(context)).sample)


def plain_guidance(scale):
    return lambda step, prompted, unprompted: unprompted.lerp(prompted, scale)


def varying_guidance():
    """Its scale is another at each step."""
    return lambda step, prompted, unprompted: unprompted.lerp(prompted, 3.0 + step % 3)


def guidance_with_momentum(scale=4.0, momentum=-0.75):
    """diffusers' adaptive projected guidance (Sadat et al., 2024), whose running sum is state of the loop's."""
    module = diffusers.guiders.adaptive_projected_guidance
    state = module.MomentumBuffer(momentum)
    return lambda step, prompted, unprompted: module.normalized_guidance(prompted, unprompted, scale, state, 1.0, 0.0)


class WanStyle:
    """Its scheduler is a local variable of `generate`, and its timesteps are whole numbers."""

    def __init__(self):
        self.high_noise_model = ListModel(bundled().transformer)
        self.low_noise_model = ListModel(bundled().transformer_2)
        self.boundary = BOUNDARY

    @property
    def experts(self):
        return [self.high_noise_model, self.low_noise_model]

    @torch.no_grad()
    def generate(self, prompts, seed=0, steps=40, solver="UniPC", guide=None, shift=SHIFT, around=None, mark=None):
        """`around` takes the scheduler, and gives a context for the loop. `mark` is told each step."""
        guide = guide or plain_guidance(4.0)
        texts = [list(each) for each in bundled().encode_prompt(list(prompts), max_sequence_length=8)]
        latents = noise(len(prompts), 3, 3, 32, 32, seed=seed)
        scheduler = SOLVERS[solver](shift)
        scheduler.set_timesteps(steps)
        with around(scheduler) if around else ExitStack():
            for step, t in enumerate(scheduler.timesteps):
                if mark:
                    mark(step)
                model = self.high_noise_model if t >= 1000 * self.boundary else self.low_noise_model
                timestep = torch.stack([t]).long()
                outputs = [torch.stack(model(list(latents), t=timestep, context=text, seq_len=48)) for text in texts]
                latents = scheduler.step(guide(step, *outputs), t, latents, return_dict=False)[0]
        return latents


def cached_run(route, settings, prompts, steps=40, **call):
    """The clips, the stats, and the number of model calls that ran."""
    wan = WanStyle()
    counted = {"steps": steps, "calls_per_step": 2, "boundary": BOUNDARY} if route == "counted calls" else {}
    cache = enable_cache(wan.experts, **counted, **settings)
    told = {
        "a diffusers scheduler": lambda scheduler: {"scheduler": scheduler},
        "an object with sigmas": lambda scheduler: {"scheduler": SimpleNamespace(sigmas=scheduler.sigmas)},
        "sigmas": lambda scheduler: {"sigmas": scheduler.sigmas},
        "sigmas and marks": lambda scheduler: {"sigmas": scheduler.sigmas.tolist()},
    }
    if not counted:
        call["around"] = lambda scheduler: cache.request(**told[route](scheduler), boundary=BOUNDARY)
    clips = wan.generate(prompts, steps=steps, mark=cache.step if route == "sigmas and marks" else None, **call)
    disable_cache(wan.experts)
    return clips, cache.stats, sum(expert.calls for expert in wan.experts)
