"""Finding out what a scheduler computes, by running a copy of it on a few numbers. None is known by name."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dbcache.adapters.schedulers import Schedule, listed
from dbcache.forecast.path import Array, Path
from dbcache.forecast.prediction import Conversion, Prediction, predicts_minus_v

# The three arguments of a scheduler's `step`, in diffusers' order, each with the names that others give it.
_ROLES = {
    "model_output": re.compile("output|pred|noise|veloc|flow|^v$|^eps"),
    "timestep": re.compile("time|^t$"),
    "sample": re.compile("sample|latent|^x(_?t)?$"),
}
_MOST_REMEMBERED = 64
_measured: dict[object, "Measured"] = {}


class Measured(NamedTuple):
    path: Path | None  # None if the scheduler does not even tell its sigmas
    failure: str | None = None  # why its weights are unknown, so that the path has those of Euler's method


class _Mixing(NamedTuple):
    """How a scheduler's sample and the output that it takes give x and v, at each step."""

    sigma: Array
    to_x: Array  # x = to_x * sample
    from_x: Array  # v = from_x * x + from_output * output
    from_output: Array
    is_preconditioned: bool = False

    def path(self, input_scale: Array) -> Path:
        """The model's input is `input_scale` times the sample."""
        euler = Path.euler(np.append(self.sigma, 0))
        if not self.from_x.any():
            return euler if self.from_output[0] > 0 else replace(euler, prediction=predicts_minus_v)
        blur = np.abs(np.append(self.from_output, self.from_output[-1]))
        unscaled = self._prediction(self.to_x)  # a loop may leave out `scale_model_input`
        return replace(
            euler, blur=blur, prediction=self._prediction(self.to_x / input_scale), other_prediction=unscaled
        )

    def _prediction(self, to_x: Array) -> Prediction:
        rows = np.stack([to_x, self.from_x, self.from_output], 1).tolist()
        conversions = [Conversion(*row)._replace(is_preconditioned=self.is_preconditioned) for row in rows]
        return lambda step, sigma: conversions[min(step, len(conversions) - 1)]


def measure_solver(schedule: Schedule, options: Mapping[str, Any] = {}) -> Measured:
    """Call this before the scheduler's first step, with the `options` of that step."""
    scheduler = schedule.scheduler
    levels = tuple(tuple(listed(getattr(scheduler, name, None))) for name in ("timesteps", "sigmas"))
    settings = sorted(item for item in _config_of(scheduler).items() if not item[0].startswith("_"))
    key = type(scheduler), repr(settings), levels, schedule.begin, repr(options)
    found = _measured.get(key)
    if found is None:
        on_cpu = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")  # the latter doubles the time
        with on_cpu, torch.autocast("cpu", enabled=False), np.errstate(all="raise", under="ignore"):
            found = _measure(schedule, options)
        if len(_measured) >= _MOST_REMEMBERED:
            _measured.clear()
        if settings:  # without a config, nothing tells two schedulers of one class apart
            _measured[key] = found
    return found


def step_arguments(scheduler: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a call of `step`, by name. The output, the timestep and the sample have diffusers' names."""
    names = list(inspect.signature(scheduler.step).parameters)
    roles = {name: role for role, name in _names_of_roles(names).items()}
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return {roles.get(name, name): value for name, value in given.items()}


def step_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `step` that may change its arithmetic, such as DDIM's `eta`. A tensor stands as `...`."""
    given = {name: ... if torch.is_tensor(value) else value for name, value in arguments.items() if value is not None}
    return {name: value for name, value in given.items() if name not in (*_ROLES, "return_dict", "generator")}


def _names_of_roles(names: list[str]) -> dict[str, str]:
    """A parameter that its name does not tell is known by its place."""
    found: dict[str, str] = {}
    for role, pattern in _ROLES.items():
        likely = [name for name in names if pattern.search(name) and name not in found.values()]
        if role in names or likely:
            found[role] = role if role in names else likely[0]
    others = [name for name in names if name not in found.values()]
    return found | dict(zip([role for role in _ROLES if role not in found], others, strict=False))


def _measure(schedule: Schedule, options: Mapping[str, Any]) -> Measured:
    """Whatever a foreign scheduler raises, it means that the trial does not suit it."""
    try:
        mixing = _read_config(schedule)
    except Exception as error:
        return Measured(None, f"its sigmas cannot be read: {error!r}")
    try:
        return Measured(_try(schedule, options, mixing))
    except Exception as error:
        return Measured(mixing.path(np.ones(schedule.steps)), f"a trial of its step raised {error!r:.300}")


def _try(schedule: Schedule, options: Mapping[str, Any], mixing: _Mixing) -> Path:
    if any(map(callable, options.values())):  # someone else takes the step, and must not see a trial's
        raise ValueError("it is given a function, which a trial must not call")
    # A column for the first sample and for each step's v; then a large mix of those, and a column of zeros.
    mix = np.random.default_rng(0).normal(0, 5, (schedule.steps + 1, 1))
    samples, input_scale = _run(schedule, options, mixing, np.hstack([np.eye(schedule.steps + 1), mix, 0 * mix]))
    adds_noise = bool(np.abs(samples[:, -1]).max() > 1e-6)
    samples -= samples[:, -1:]
    if samples[1, 1] > 0:  # a step against v is what lowers sigma, so the output is the negative of v
        mixing = mixing._replace(from_x=-mixing.from_x, from_output=-mixing.from_output)
        samples[:, 1:-2] *= -1
        mix[1:] *= -1
    path = mixing.path(input_scale)
    if adds_noise or not np.allclose(samples[:, :-2] @ mix, samples[:, -2:-1], atol=1e-2, rtol=1e-2):
        return replace(path, clips=not adds_noise, adds_noise=adds_noise)
    return replace(path, weight=samples[-1, 1:-2] / samples[-1, 0] * mixing.to_x[0])


def _are_of_the_steps(sigmas: list[float], timesteps: list[float]) -> bool:
    """Some schedulers list all their training sigmas. Others only add some past the last step, as LTX-2's may."""
    if len(sigmas) <= len(timesteps) + 1:
        return True
    return bool(np.allclose(1000 * np.array(sigmas[: len(timesteps)]), timesteps, rtol=1e-4))


def _read_config(schedule: Schedule) -> _Mixing:
    """How signal and noise are mixed, and what the model predicts. The weights are measured, whatever this says."""
    scheduler = schedule.scheduler
    config = _config_of(scheduler)
    steps = slice(schedule.begin, schedule.begin + schedule.steps)
    sigmas = listed(getattr(scheduler, "sigmas", None))
    sigma = np.array(sigmas if _are_of_the_steps(sigmas, listed(scheduler.timesteps)) else [])[steps]
    one = np.ones(schedule.steps)
    if config.get("use_flow_sigmas") or (not hasattr(scheduler, "alphas_cumprod") and max(sigmas) < 1.01):
        sigma = sigma.clip(0, 1)
        return _checked(_Mixing(1 - sigma if config.get("invert_sigmas") else sigma, one, 0 * one, one))
    if not len(sigma):
        alpha = np.sqrt(np.array(listed(scheduler.alphas_cumprod))[listed(scheduler.timesteps)[steps]])
        sigma = np.sqrt(1 - alpha**2)
    elif hasattr(scheduler, "alphas_cumprod") and float(scheduler.init_noise_sigma) == 1:
        alpha = 1 / np.hypot(1, sigma)
        sigma = sigma * alpha
    else:
        alpha = one
    # x0 = of_sample * sample + of_output * model_output
    if hasattr(scheduler, "precondition_outputs"):  # EDM
        of_sample, of_output = (scheduler.precondition_outputs(*unit, sigma) for unit in ((1, 0), (0, 1)))
    elif (predicts := config.get("prediction_type", "epsilon")) == "epsilon":
        of_sample = 1 / alpha
        of_output = -sigma / alpha
    elif predicts == "v_prediction":
        of_sample = alpha / (alpha**2 + sigma**2)
        of_output = -sigma / np.hypot(alpha, sigma)
    else:
        of_sample = 0 * one
        of_output = one
    to_x = 1 / (alpha + sigma)
    level = sigma * to_x
    is_preconditioned = config.get("prediction_type") == "v_prediction"
    return _checked(_Mixing(level, to_x, (1 - of_sample / to_x) / level, -of_output / level, is_preconditioned))


def _checked(mixing: _Mixing) -> _Mixing:
    if len(mixing.sigma) != len(mixing.to_x) or (np.diff(mixing.sigma) > 1e-6).any():
        raise ValueError("they do not fall, with one for each timestep")
    return mixing


def _run(schedule: Schedule, options: Mapping[str, Any], mixing: _Mixing, columns: Array) -> tuple[Array, Array]:
    """The samples that a copy of the scheduler goes through, and the factor on each that gives the model's input.

    Row 0 of `columns` is the first sample. The others are each step's v.
    """
    scheduler = _copy_on_cpu(schedule.scheduler)
    parameters = list(inspect.signature(scheduler.step).parameters)
    names = _names_of_roles(parameters)
    start, *velocities = torch.tensor(columns, dtype=torch.float32)
    samples = [start.view(1, 1, 1, -1)]
    scales = np.ones(schedule.steps)
    with _NoRandomDraws():
        for step, timestep in enumerate(scheduler.timesteps[schedule.begin :][: schedule.steps]):
            if mixing.from_x.any() and hasattr(scheduler, "scale_model_input"):
                scales[step] = scheduler.scale_model_input(torch.ones(1, 1, 1, 1), timestep).item()
            output = (velocities[step] - mixing.from_x[step] * mixing.to_x[step] * samples[-1]) / mixing.from_output[
                step
            ]
            given = {names["model_output"]: output, names["timestep"]: timestep, names["sample"]: samples[-1].clone()}
            # A tensor among the options is a timestep for each token, or noise. One number stands for either.
            given |= {name: timestep.view(1, 1) if value is ... else value for name, value in options.items()}
            result = scheduler.step(**given)
            samples.append(result if isinstance(result, Tensor) else getattr(result, "prev_sample", None))
            if samples[-1] is None:
                samples[-1] = result[0]
    return torch.cat(samples).flatten(1).double().numpy(), scales


def _copy_on_cpu(scheduler: Any) -> Any:
    models = {id(value): value for value in vars(scheduler).values() if isinstance(value, nn.Module)}
    twin = copy.deepcopy(scheduler, models)  # which shares those
    for name, value in list(vars(twin).items()):  # a GPU might round these few numbers to TF32
        if torch.is_tensor(value):
            setattr(twin, name, value.cpu())
    return twin


class _NoRandomDraws(TorchFunctionMode):
    """In this thread, noise is all ones. Some schedulers draw from the global generator, which other threads use."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if re.fullmatch("rand(n|int)?_like", name):
            return torch.ones_like(args[0])
        if re.fullmatch("rand(n|int|perm)?|(normal|uniform|random|bernoulli|exponential)_?|multinomial", name):
            return function(*args, **(kwargs or {}) | {"generator": torch.Generator()}).fill_(1)
        return function(*args, **kwargs or {})


def _config_of(scheduler: Any) -> Mapping[str, Any]:
    """A serving stack's scheduler may keep its config in a plain object."""
    config = getattr(scheduler, "config", {})
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
