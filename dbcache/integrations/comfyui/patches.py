"""Finding the range of steps of a model patch. ComfyUI keeps no record of it, so it is read from the patch itself."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dbcache.integrations.comfyui.job import Job

_DEPTH = 4  # of the functions and objects within a patch
_START = {"start", "begin", "hi", "high"}
_END = {"end", "stop", "lo", "low"}
_READS_TIME = re.compile(r"sigma|timestep|(^|_)(steps?|percent)($|_)")
# What runs only where the model does, or may change its weights. Guidance runs at every step, and keeps its own time.
_OPTIONS = ("model_function_wrapper",)
_WRAPPERS = ("predict_noise", "calc_cond_batch", "apply_model", "diffusion_model")
_GUIDANCE = ("sampler_pre_cfg_function", "sampler_post_cfg_function", "sampler_calc_cond_batch_function")


class Limit(NamedTuple):
    sigma: float
    is_end: bool


class Ranges(NamedTuple):
    changes: dict[int, str]  # the steps at which a patch starts or ends, and its name
    unseen: list[str]  # the patches that read the time, but show no range


def find_ranges(job: Job, sigmas: Tensor) -> Ranges:
    """`sigmas` has one for each step."""
    transformer = dict(job.options.get("transformer_options", {}))
    wrappers = transformer.pop("wrappers", {})
    transformer.pop("callbacks", None)
    beneath = [transformer, *map(job.options.get, _OPTIONS), *map(wrappers.get, _WRAPPERS)]
    beneath += [patch for patch in job.guider.model_patcher.object_patches.values() if not isinstance(patch, nn.Module)]
    guidance = list(_callables(list(map(job.options.get, _GUIDANCE))))

    found = Ranges({}, [])
    for patch in [*_callables(beneath), *guidance]:
        members = list(_members(patch, _DEPTH))
        limits = _limits(dict(members), job.model_sampling)
        found.changes.update(dict.fromkeys(_steps_at(limits, sigmas), _name_of(patch)))
        reads_time = any(isinstance(value, CodeType) and _reads_time(value) for _, value in members)
        if reads_time and not limits and not any(patch is each for each in guidance):
            found.unseen.append(_name_of(patch))
    own = _limits(vars(job.guider), job.model_sampling)
    found.changes.update(dict.fromkeys(_steps_at(own, sigmas), type(job.guider).__name__))
    return found


def _callables(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _callables(item)
    elif callable(value) and not isinstance(value, type) and not _is_ours(value):
        yield value


def _is_ours(patch: Any) -> bool:
    return str(getattr(patch, "__module__", "")).startswith("dbcache.")


def _members(patch: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """A patch's code, and the values that it holds, by name."""
    held: dict[str, Any] = {}
    if inspect.isfunction(patch):
        yield "", patch.__code__
        held = {name: each.default for name, each in inspect.signature(patch).parameters.items()}
        for name, cell in zip(patch.__code__.co_freevars, patch.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                held[name] = cell.cell_contents
    elif inspect.ismethod(patch):
        held = {"function": patch.__func__} | _attributes(patch.__self__)
    elif isinstance(patch, functools.partial):
        held = {"function": patch.func, **patch.keywords}
    elif callable(patch) and not isinstance(patch, type | nn.Module):
        held = {"function": type(patch).__call__} | _attributes(patch)
    for name, value in held.items():
        yield name, value
        if depth:
            yield from _members(value, depth - 1)


def _attributes(holder: Any) -> dict[str, Any]:
    return dict(getattr(holder, "__dict__", {}))


def _limits(values: Mapping[str, Any], model_sampling: Any) -> list[Limit]:
    """Numbers with names such as sigma_start. Where there is none, those with names such as end_percent."""
    sigmas: list[Limit] = []
    percents: list[Limit] = []
    for name, value in values.items():
        words = set(name.lower().split("_"))
        is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
        if not (is_number and words & (_START | _END)):
            continue
        if "percent" in words:
            percents.append(Limit(float(model_sampling.percent_to_sigma(float(value))), bool(words & _END)))
        elif "sigma" in words:
            sigmas.append(Limit(float(value), bool(words & _END)))
    return sigmas or percents


def _steps_at(limits: list[Limit], sigmas: Tensor) -> Iterator[int]:
    """A limit often lies on a step's own sigma, and then the step depends on the precision that the patch uses."""
    for limit in limits:
        for levels in (sigmas, sigmas.to(torch.float64)):
            step = int((levels >= limit.sigma if limit.is_end else levels > limit.sigma).sum())
            if 0 < step < len(sigmas):
                yield step


def _reads_time(code: CodeType) -> bool:
    names = [*code.co_names, *code.co_freevars, *(each for each in code.co_consts if isinstance(each, str))]
    return any(name.isidentifier() and _READS_TIME.search(name) for name in names)


def _name_of(patch: Any) -> str:
    """A node's class, for a function that the node has made."""
    name = getattr(getattr(patch, "func", patch), "__qualname__", type(patch).__name__)
    return str(name).split(".")[0]
