"""Finding out what a scheduler computes, by running a copy of it on a few numbers.

No scheduler is known by name. Its config suggests how noise and picture are mixed, and a trial confirms it.
"""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.solver import Array, LinearSolver

STEP_ARGUMENTS = ("model_output", "timestep", "sample")
_MOST_REMEMBERED = 64
_measured: dict[object, LinearSolver | None] = {}


def measure_sampler(schedule: Schedule) -> LinearSolver | None:
    """None if the scheduler is of a kind that we don't understand. Call this before its first step."""
    scheduler = schedule.scheduler
    if scheduler is None or not hasattr(scheduler, "config"):
        return None
    levels = tuple(tuple(_listed(getattr(scheduler, name, None))) for name in ("timesteps", "sigmas"))
    settings = repr(sorted(item for item in _config_of(scheduler).items() if not item[0].startswith("_")))
    key = type(scheduler), settings, levels, schedule.begin
    if key not in _measured:
        if len(_measured) >= _MOST_REMEMBERED:
            _measured.clear()
        try:
            with np.errstate(all="raise", under="ignore"):
                _measured[key] = _measure(schedule)
        except Exception:  # whatever a foreign scheduler raises, it means that the trial doesn't suit it
            _measured[key] = None
    return _measured.get(key)


def step_arguments(scheduler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(scheduler.step).parameters if len(args) > len(STEP_ARGUMENTS) else STEP_ARGUMENTS
    return dict(zip(names, args, strict=False)) | kwargs


def with_sample(result: Any, sample: torch.Tensor) -> Any:
    """What `step` returned, with another next sample."""
    if isinstance(result, tuple):
        return sample.to(result[0].dtype), *result[1:]
    return replace(result, prev_sample=sample.to(result.prev_sample.dtype))


def adds_noise(arguments: dict[str, Any]) -> bool:
    """Whether arguments of `step`, such as DDIM's `eta`, make it other than the scheduler that was measured."""
    harmless = (*STEP_ARGUMENTS, "return_dict", "generator", "s_tmin", "s_tmax", "s_noise")
    return any(torch.is_tensor(value) or value for name, value in arguments.items() if name not in harmless)


def _measure(schedule: Schedule) -> LinearSolver | None:
    if tuple(inspect.signature(schedule.scheduler.step).parameters)[:3] != STEP_ARGUMENTS:
        return None
    guess, steps = replace(_read_config(schedule), begins_late=schedule.begin > 0), schedule.steps
    # A model that always sees the same clean picture must get that picture in the share that we read.
    still = _run(schedule, guess, np.zeros(1), np.zeros((steps, 1)))
    lit = _run(schedule, guess, guess.signal[:1] / 2, np.full((steps, 1), 0.5))
    if not np.allclose(2 * (lit - still)[:-1, 0], guess.signal, atol=0.03) or (np.diff(guess.level) > 1e-6).any():
        return None
    if np.abs(still).max() > 1e-6:
        return replace(guess, stochastic=True)
    # One column for the starting sample and for each step's prediction, and a large mix of all as a check.
    mix = np.random.default_rng(0).normal(0, 5, (steps + 1, 1))
    impulses = np.hstack([np.eye(steps + 1), mix])
    path = _run(schedule, guess, impulses[0], impulses[1:])
    linear = np.allclose(path[:, :-1] @ mix, path[:, -1:], atol=1e-2, rtol=1e-2)
    return replace(guess, path=path[:, :-1]) if linear else guess


def _read_config(schedule: Schedule) -> LinearSolver:
    scheduler, config = schedule.scheduler, _config_of(schedule.scheduler)
    steps = slice(schedule.begin, schedule.begin + schedule.steps)
    sigmas = _listed(getattr(scheduler, "sigmas", None))
    sigma = np.array(sigmas if len(sigmas) <= len(scheduler.timesteps) + 1 else [])[steps]
    if config.get("use_flow_sigmas") or not hasattr(scheduler, "alphas_cumprod"):
        if config.get("invert_sigmas"):
            return LinearSolver(sigma, 1 - sigma, np.ones_like(sigma), 1 - sigma)
        return LinearSolver.flow(sigma)
    if not len(sigma):
        signal = np.sqrt(np.array(_listed(scheduler.alphas_cumprod))[_listed(scheduler.timesteps)[steps]])
        noise = np.sqrt(1 - signal**2)
    elif float(scheduler.init_noise_sigma) == 1:
        signal, noise = 1 / np.hypot(1, sigma), sigma / np.hypot(1, sigma)
    else:
        signal, noise = np.ones_like(sigma), sigma
    length = np.hypot(signal, noise)
    match config["prediction_type"]:
        case "epsilon":
            return LinearSolver(signal, noise, 1 / signal, -noise / signal)
        case "v_prediction":
            return LinearSolver(signal, noise, signal / length**2, -noise / length)
    return LinearSolver(signal, noise, np.zeros_like(signal), np.ones_like(signal))


@torch.random.fork_rng(devices=[])  # some schedulers ignore the generator, and the user's noise must not change
def _run(schedule: Schedule, sampler: LinearSolver, start: Array, clean: Array) -> Array:
    """The samples that a copy of the scheduler goes through, if the model predicts `clean[step]`."""
    scheduler = copy.deepcopy(schedule.scheduler)
    for name, value in list(vars(scheduler).items()):  # a GPU might round these few numbers to TF32
        if torch.is_tensor(value):
            setattr(scheduler, name, value.cpu())
    seeded = "generator" in inspect.signature(scheduler.step).parameters
    options = {"generator": torch.Generator().manual_seed(0)} if seeded else {}
    scheduler.is_scale_input_called = True  # or some warn that it wasn't
    samples = [torch.tensor(start, dtype=torch.float32).view(1, 1, 1, -1)]
    predictions = torch.tensor(clean, dtype=torch.float32)
    for step, timestep in enumerate(scheduler.timesteps[schedule.begin :]):
        output = (predictions[step] - sampler.from_sample[step] * samples[-1]) / sampler.from_output[step]
        samples.append(scheduler.step(output, timestep, samples[-1], return_dict=False, **options)[0])
    return torch.cat(samples).flatten(1).double().numpy()


def _config_of(scheduler: Any) -> Mapping[str, Any]:
    """A serving stack's scheduler may keep its config in a plain object."""
    config = scheduler.config
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values.tolist() if hasattr(values, "tolist") else values)
