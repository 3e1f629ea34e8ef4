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
_TO_PYTHON = {"item", "float", "tolist"}
_MODEL_WRAPPERS = ("calc_cond_batch", "apply_model", "diffusion_model")
_GUIDANCE = ("sampler_pre_cfg_function", "sampler_post_cfg_function", "sampler_calc_cond_batch_function")


class Limit(NamedTuple):
    sigma: float
    is_end: bool


class Ranges(NamedTuple):
    of_model: dict[int, str]  # the steps at which a patch of the model starts or ends, and its name
    of_guidance: list[int]  # the same for guidance that calls the model itself, as skip-layer guidance does
    unseen: list[str]  # the patches of the model that read the time, but show no range


def find_ranges(job: Job, sigmas: Tensor) -> Ranges:
    """`sigmas` has one for each step."""
    transformer = dict(job.options.get("transformer_options", {}))
    wrappers = transformer.pop("wrappers", {})
    transformer.pop("callbacks", None)
    objects = [patch for patch in job.guider.model_patcher.object_patches.values() if not isinstance(patch, nn.Module)]
    beneath = [transformer, objects, job.options.get("model_function_wrapper"), *map(wrappers.get, _MODEL_WRAPPERS)]
    above = [wrappers.get("predict_noise"), *map(job.options.get, _GUIDANCE)]

    found = Ranges({}, [], [])
    for patch in _callables(beneath):
        values, words = _contents(patch)
        limits = _limits(values, job.model_sampling)
        found.of_model.update(dict.fromkeys(_steps_at(limits, sigmas, words), _name_of(patch)))
        if not limits and any(map(_READS_TIME.search, words)):
            found.unseen.append(_name_of(patch))
    for patch in _callables(above):
        values, words = _contents(patch)
        if "calc_cond_batch" in words:
            found.of_guidance.extend(_steps_at(_limits(values, job.model_sampling), sigmas, words))
    # A guider may patch the network itself, as NAG's does.
    own = _steps_at(_limits(vars(job.guider), job.model_sampling), sigmas, set())
    found.of_model.update(dict.fromkeys(own, type(job.guider).__name__))
    return found


def _contents(patch: Any) -> tuple[dict[str, Any], set[str]]:
    """The values that a patch holds, by name, and the names and keys that its code uses."""
    members = list(_members(patch, _DEPTH))
    codes = [value for _, value in members if isinstance(value, CodeType)]
    words = (word for code in codes for word in (*code.co_names, *code.co_freevars, *code.co_consts))
    return dict(members), {word for word in words if isinstance(word, str) and word.isidentifier()}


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
        parameters = inspect.signature(patch, follow_wrapped=False).parameters
        held = {name: each.default for name, each in parameters.items()}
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


def _steps_at(limits: list[Limit], sigmas: Tensor, words: set[str]) -> list[int]:
    """A limit often lies on a step's own sigma, and then it matters whether the patch compares a tensor or a float."""
    levels = sigmas.to(torch.float64) if words & _TO_PYTHON else sigmas
    steps = [int((levels >= limit.sigma if limit.is_end else levels > limit.sigma).sum()) for limit in limits]
    return [step for step in steps if 0 < step < len(sigmas)]


def _name_of(patch: Any) -> str:
    """A node's class, for a function that the node has made."""
    name = getattr(getattr(patch, "func", patch), "__qualname__", type(patch).__name__)
    return str(name).split(".")[0]
