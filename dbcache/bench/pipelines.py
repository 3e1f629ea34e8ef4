"""Load a pipeline, build its calls, and run one."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dbcache.adapters.models import find_experts
from dbcache.adapters.replay import Replay, copy_arguments
from dbcache.bench import lora
from dbcache.bench import ulysses as ranks
from dbcache.bench.metrics import Array

Call = Mapping[str, Any]

PROMPTS = (
    "A red fox trots through fresh snow at sunrise, its breath steaming in the cold air",
    "A crowded night market in the rain, neon signs reflected in the wet street",
    "Close-up of an old watchmaker's hands placing a tiny gear with tweezers",
    "Waves break against a lighthouse under storm clouds, seen from a drone",
)


def load_pipeline(
    model: str | None,
    *,
    pipeline: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    offload: str | None = None,
    compile: bool = False,
    ulysses: int = 1,
    loras: Sequence[lora.Lora] = (),
) -> Any:
    """A Hub id or a folder, or the bundled model for None, placed and ready to call."""
    if ulysses > 1 or ranks.started() > 1:
        if device is not None:
            raise ValueError("under --ulysses each rank picks its own device: leave out --device")
        device = str(ranks.join(ulysses))
    place = _find_device(device)
    if place.type in ("cuda", "xpu"):  # streams, Triton's kernels and empty_cache follow the current device
        torch.get_device_module(place).set_device(place)
    if offload and place.type == "cpu":
        raise ValueError("--offload moves weights between the CPU and an accelerator, but the device is cpu")
    precision = getattr(torch, dtype or ("float32" if model is None or place.type == "cpu" else "bfloat16"))
    if model is None:
        from dbcache import demo

        pipe = demo.load_pipeline()
        if precision != torch.float32:
            pipe.to(dtype=precision)
    else:
        pipe = _from_pretrained(model, pipeline, precision)
    experts: dict[str, Any] = find_experts(pipe)
    if loras:
        lora.load(pipe, experts, loras)
    if ulysses > 1:
        ranks.shard(pipe, ulysses)
    if offload == "group":
        pipe.enable_group_offload(place, offload_type="block_level", num_blocks_per_group=1)
    elif offload:
        getattr(pipe, f"enable_{offload}_cpu_offload")(device=place)
    else:
        pipe.to(place)
    for expert in experts.values() if compile else ():
        if getattr(expert, "_repeated_blocks", None):
            expert.compile_repeated_blocks()
        else:
            expert.compile()
    return pipe


def default_prompts(model: str | None, pipe: Any) -> list[dict[str, Any]]:
    """A pipeline that takes no prompt has one call for each seed."""
    from dbcache import demo

    if "prompt" not in inspect.signature(pipe.__call__).parameters:
        return [{}]
    return [{"prompt": text} for text in (demo.PROMPTS[: len(PROMPTS)] if model is None else PROMPTS)]


def usual_steps(pipe: Any) -> dict[str, int]:
    """DDPMPipeline runs all 1,000 training steps unless it is told otherwise, which nobody waits for."""
    steps = inspect.signature(pipe.__call__).parameters.get("num_inference_steps")
    return {"num_inference_steps": 50} if steps is not None and steps.default == 1000 else {}


def make_calls(prompts: Sequence[Call], seeds: Sequence[int], **shared: Any) -> list[dict[str, Any]]:
    """One call for each prompt and seed. A prompt is its own arguments. One that has a `seed` runs with that alone."""
    calls = []
    for place, seed in enumerate(seeds):
        for own in prompts:
            if "seed" not in own or place == 0:
                arguments = shared | dict(own)
                generator = torch.Generator().manual_seed(arguments.pop("seed", seed) % 2**64)
                calls.append(arguments | {"generator": generator})
    return calls


def generate(pipe: Any, call: Call) -> Array:
    """One call's frames, [frames, height, width, 3] in [0, 1]. The same call gives the same frames."""
    frames = np.asarray(Replay(seed=0).run(lambda: run_plainly(pipe, call))[0], dtype=np.float32)
    if frames.ndim < 3 or frames.shape[-1] > 4:
        raise ValueError(f"{type(pipe).__name__} gave an array of {frames.shape}, not images or a video")
    return frames.reshape(-1, *frames.shape[-3:]).clip(0, 1)


def run_plainly(pipe: Any, call: Call) -> Any:
    """For timing, with nothing around it. The caller's generators and tensors stay as they were."""
    arguments = copy_arguments({**call, "output_type": "np"})
    if arguments.get("generator") is None and "generator" in inspect.signature(pipe.__call__).parameters:
        arguments["generator"] = torch.Generator().manual_seed(0)
    return pipe(**arguments)


def _find_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0]:.120}") from None


def _from_pretrained(model: str, pipeline: str | None, dtype: torch.dtype) -> Any:
    import diffusers

    if not hasattr(loader := getattr(diffusers, pipeline or "DiffusionPipeline", None), "from_pretrained"):
        raise ValueError(f"--pipeline {pipeline} is not a pipeline class of diffusers")
    folder = Path(model).expanduser()
    if folder.exists() and not (folder / "model_index.json").is_file():
        raise ValueError(f"{model} has no model_index.json: give the folder that save_pretrained wrote")
    source: Any = loader
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source.load_config(model := str(folder) if folder.exists() else model)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"{model} is neither a folder nor a pipeline on the Hub: {reason:.200}") from None
    renamed = tuple(map(int, diffusers.__version__.split(".")[:2])) >= (0, 43)
    return source.from_pretrained(model, **{"dtype" if renamed else "torch_dtype": dtype})
