"""The denoising loops of vLLM-Omni's pipelines: where each has its sigmas, and where it calls its model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from dbcache import DBCacheConfig
from dbcache.engine.entry import Arguments, Entry
from dbcache.integrations.local_schedulers import local_schedulers
from dbcache.integrations.vllm_omni.settings import STACK, find

# The arguments of Wan's `diffuse`, and diffusers' names for them.
_WAN_SCALES = {
    "guidance_scale": "guidance_scale",
    "guidance_low": "guidance_scale",
    "guidance_high": "guidance_scale_2",
}


@dataclass(frozen=True)
class LoopCall:
    """A call of the function that holds a pipeline's loop."""

    pipeline: Any
    arguments: Arguments  # by name, with the defaults
    config: DBCacheConfig


@dataclass(frozen=True)
class LoopFacts:
    """What `cache.request` is told of a loop. It has either a `scheduler` or `sigmas`."""

    scheduler: Callable[[], Any] | None = None
    sigmas: list[list[float]] | None = None  # for each output
    entry: Entry | None = None
    boundary: float | None = None
    guidance: Mapping[str, float] | None = None  # the scales, where the loop knows them better than the request
    steps: tuple[int, ...] = ()  # of each expert, likewise


LoopReader = Callable[[LoopCall], AbstractContextManager[LoopFacts | None]]
"""Its block is the call's. It gives None for a loop that must run uncached."""


@contextmanager
def own_scheduler(call: LoopCall) -> Iterator[LoopFacts]:
    yield LoopFacts(lambda: call.pipeline.scheduler)


def tells_boundary(pipeline: Any) -> bool:
    """Whether `two_experts` can read its loop."""
    names = inspect.signature(pipeline.diffuse).parameters if hasattr(pipeline, "diffuse") else ()
    return "timesteps" in names and "boundary_timestep" in names


@contextmanager
def two_experts(call: LoopCall) -> Iterator[LoopFacts]:
    """Only Wan's `diffuse` knows the request's own solver, shift and boundary."""
    timesteps = call.arguments["timesteps"]
    boundary = call.arguments["boundary_timestep"]
    low_noise = 0 if boundary is None else int((timesteps < boundary).sum())
    scales = {name: call.arguments[theirs] for theirs, name in _WAN_SCALES.items() if theirs in call.arguments}
    steps = (len(timesteps) - low_noise, low_noise)
    yield LoopFacts(lambda: call.pipeline.scheduler, boundary=boundary, guidance=scales, steps=steps)


@contextmanager
def qwen_image(call: LoopCall) -> Iterator[LoopFacts]:
    scales = {"true_cfg_scale": call.arguments["true_cfg_scale"]} if call.arguments["do_true_cfg"] else {}
    yield LoopFacts(lambda: call.pipeline.scheduler, guidance=scales)


@contextmanager
def ltx2(call: LoopCall) -> Iterator[LoopFacts | None]:
    """A second stage refines the picture in three distilled steps, and needs every one."""
    is_first_stage = call.arguments["phase_recipe"].input_transform == "initial"
    yield LoopFacts(lambda: call.pipeline.scheduler) if is_first_stage else None


@contextmanager
def minimax_h3(call: LoopCall) -> Iterator[LoopFacts]:
    """The model gets video and audio scattered over one packed sequence, and returns the rows of each."""

    def view(given: Arguments) -> Arguments:
        return {
            "x": given["x"][0, given["img_pos_info"]["position_ids"]],
            "audio_x": given["audio_x"][0, given["audio_pos_info"]["position_ids"]],
            "timestep": find(STACK + "forward_context:get_forward_context")().denoise_timestep,
        }

    sigmas = [call.arguments["sigmas_video"], call.arguments["sigmas_audio"]]
    # Its two models serve different tasks. With this boundary, no step is kept for a change between them.
    yield LoopFacts(sigmas=sigmas, entry=Entry(view=view), boundary=0, steps=(len(sigmas[0]) - 1,))


@contextmanager
def cosmos3(call: LoopCall) -> Iterator[LoopFacts]:
    scales = {"guidance_scale": call.arguments["guidance_scale"]}
    yield LoopFacts(lambda: call.arguments.get("scheduler") or call.pipeline.scheduler, guidance=scales)


@contextmanager
def hidream_o1(call: LoopCall) -> Iterator[LoopFacts]:
    def view(given: Arguments) -> Arguments:
        return {"x": given["z_in"], "prompt": given["sample"]["input_ids"]}

    with local_schedulers(_name_beside(call.pipeline, "FlowUniPCMultistepScheduler")) as schedulers:
        yield LoopFacts(schedulers, entry=Entry(call.pipeline, ("_forward_once",), view))


@contextmanager
def sana_wm(call: LoopCall) -> Iterator[LoopFacts]:
    with local_schedulers(_name_beside(call.pipeline, "FlowMatchEulerDiscreteScheduler")) as schedulers:
        yield LoopFacts(schedulers)


@contextmanager
def mammoth_moda2(call: LoopCall) -> Iterator[LoopFacts]:
    """Its scheduler has no sigmas, only a time that rises from 0. One that is set up alike gives that time."""
    first = call.arguments["specs"][0]
    scheduler = _name_beside(call.pipeline, "FlowMatchEulerDiscreteScheduler")()
    scheduler.set_timesteps(first.num_inference_steps, num_tokens=(first.height // 8) * (first.width // 8))
    sigmas = [*(1 - scheduler.timesteps).tolist(), 0]
    yield LoopFacts(sigmas=[sigmas], guidance={"guidance_scale": first.text_guidance_scale})


@contextmanager
def hunyuan_image3(call: LoopCall) -> Iterator[LoopFacts]:
    def view(given: Arguments) -> Arguments | None:
        if given.get("mode") != "gen_image" or given.get("uncond_cfg_prefill"):
            return None
        # At the first step the blocks also get the prompt's tokens. That changes their residuals, but not the output.
        return {"x": given["images"], "with_prompt": given["first_step"] and not call.config.skips_steps}

    yield LoopFacts(lambda: call.pipeline.pipeline.scheduler, entry=Entry(call.pipeline, ("forward_call",), view))


@contextmanager
def magi2(call: LoopCall) -> Iterator[LoopFacts]:
    def view(given: Arguments) -> Arguments:
        return {"x": given["model_input"].x_t, "audio_x": given["model_input"].audio_x_t}

    inputs = call.arguments["sampler_input"]
    schedulers = [inputs.video_scheduler, inputs.audio_scheduler]
    yield LoopFacts(schedulers.copy, entry=Entry(call.pipeline.sampler, ("forward",), view))


@contextmanager
def dreamzero(call: LoopCall) -> Iterator[LoopFacts]:
    """The calls that fill its K/V caches come before this loop."""

    def view(given: Arguments) -> Arguments:
        return {"x": given["hidden_states"], "action": given["action"], "is_negative": given["is_negative"]}

    both = call.arguments["video_action_scheduler"]
    schedulers = [both.video_scheduler, both.action_scheduler]
    yield LoopFacts(schedulers.copy, entry=Entry(call.pipeline, ("predict_noise",), view))


@contextmanager
def bagel(call: LoopCall) -> Iterator[LoopFacts]:
    """`forward` has guidance inside. Parallel layouts call `forward_single_branch` for each branch instead."""

    def view(given: Arguments) -> Arguments:
        return {
            "x": given["x_t"],
            "timestep": given["timestep"],
            "positions": given["packed_position_ids"],
            "is_guided": given.get("cfg_text_scale", 1) > 1,
        }

    model = call.pipeline.bagel
    given = call.arguments
    levels, _ = model.prepare_denoise_schedule(
        given["packed_init_noises"], given["num_timesteps"], given["timestep_shift"]
    )
    entry = Entry(model, ("forward", "forward_single_branch"), view)
    scales = {name: given[name] for name in ("cfg_text_scale", "cfg_img_scale")}
    yield LoopFacts(sigmas=[[*levels.tolist(), 0]], entry=entry, guidance=scales)


@contextmanager
def sensenova_u1(call: LoopCall) -> Iterator[LoopFacts]:
    """Its time is 1 - sigma. Each guidance branch has a K/V cache of its prompt, which tells it from the others."""

    def view(given: Arguments) -> Arguments:
        return {"x": given["z"], "timestep": 1 - given["t"], "prompt": id(given["past_key_values"])}

    sigmas = (1 - call.arguments["ns"].timesteps).tolist()
    scales = {name: getattr(call.arguments["p"], name) for name in ("cfg_scale", "img_cfg_scale")}
    yield LoopFacts(sigmas=[sigmas], entry=Entry(call.pipeline, ("predict_noise",), view), guidance=scales)


def _name_beside(pipeline: Any, name: str) -> Any:
    """What the pipeline's own module knows by this name."""
    return find(f"{type(pipeline).__module__}:{name}")
