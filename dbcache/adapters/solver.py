"""Finding out what a scheduler computes, by running a copy of it on a few numbers. None is known by name."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dbcache.adapters.schedulers import Schedule
from dbcache.forecast.path import Array, Path

STEP_ARGUMENTS = ("model_output", "timestep", "sample")
_MOST_REMEMBERED = 64
_measured: dict[object, "LinearSolver | None"] = {}


@dataclass(frozen=True, eq=False)
class LinearSolver:
    """A scheduler over one request, in the terms of flow matching: x = (1 - sigma) x0 + sigma noise, v = noise - x0.

    `scale` and `weight` are None if the scheduler adds noise or clips, since its result is then no weighted sum.
    """

    sigma: Array
    from_sample: Array  # v = from_sample * sample + from_output * model_output
    from_output: Array
    to_x: Array  # x = to_x * sample
    scale: Array | None = None  # the sample before each step, and at the end, while x stays 1
    weight: Array | None = None  # of each step's v in the last x
    stochastic: bool = False

    @property
    def path(self) -> Path:
        """With no weights of its own, it is taken for Euler's method, and what else it does for a change of x."""
        euler = replace(Path.euler(np.append(self.sigma, 0)), blur=np.abs(self.from_output))
        if self.weight is None:
            return replace(euler, clips=not self.stochastic, adds_noise=self.stochastic)
        return replace(euler, weight=self.weight)


def measure_solver(schedule: Schedule, options: Mapping[str, Any] = {}) -> LinearSolver | None:
    """None for a scheduler that we cannot follow. Call this before its first step, with its `step_options`."""
    scheduler = schedule.scheduler
    if scheduler is None or not hasattr(scheduler, "config"):
        return None
    if any(map(callable, options.values())):  # someone else takes the step, and must not see a trial's
        return None
    levels = tuple(tuple(_listed(getattr(scheduler, name, None))) for name in ("timesteps", "sigmas"))
    settings = repr(sorted(item for item in _config_of(scheduler).items() if not item[0].startswith("_")))
    key = type(scheduler), settings, levels, schedule.begin, repr(options)
    if key not in _measured:
        if len(_measured) >= _MOST_REMEMBERED:
            _measured.clear()
        on_cpu = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")  # the latter doubles the time
        try:
            with on_cpu, torch.autocast("cpu", enabled=False), np.errstate(all="raise", under="ignore"):
                _measured[key] = _measure(schedule, options)
        except Exception:  # whatever a foreign scheduler raises, it means that the trial doesn't suit it
            _measured[key] = None
    return _measured.get(key)


def step_arguments(scheduler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(scheduler.step).parameters if len(args) > len(STEP_ARGUMENTS) else STEP_ARGUMENTS
    return dict(zip(names, args, strict=False)) | kwargs


def step_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `step` that may change its arithmetic, such as DDIM's `eta`. A tensor stands as `...`."""
    given = {name: ... if torch.is_tensor(value) else value for name, value in arguments.items() if value is not None}
    return {name: value for name, value in given.items() if name not in (*STEP_ARGUMENTS, "return_dict", "generator")}


def with_sample(result: Any, sample: torch.Tensor) -> Any:
    """What `step` returned, with another next sample."""
    return (sample, *result[1:]) if isinstance(result, tuple) else replace(result, prev_sample=sample)


def _measure(schedule: Schedule, options: Mapping[str, Any]) -> LinearSolver | None:
    if tuple(inspect.signature(schedule.scheduler.step).parameters)[:3] != STEP_ARGUMENTS:
        return None
    solver, steps = _read_config(schedule), schedule.steps
    if len(solver.sigma) != steps or (np.diff(solver.sigma) > 1e-6).any():
        return None
    # A column for the first sample and for each step's v; then a large mix of those, and a column of zeros.
    mix = np.random.default_rng(0).normal(0, 5, (steps + 1, 1))
    impulses = np.hstack([np.eye(steps + 1), mix, 0 * mix])
    path = _run(schedule, options, solver, impulses)
    if stochastic := np.abs(path[:, -1]).max() > 1e-6:
        path -= _run(schedule, options, solver, 0 * impulses)
    if path[1, 1] > 0:  # a step against v is what lowers sigma, so the output is the negative of v
        solver = replace(solver, from_sample=-solver.from_sample, from_output=-solver.from_output)
        path[:, 1:-2] *= -1
        mix[1:] *= -1
    if stochastic or not np.allclose(path[:, :-2] @ mix, path[:, -2:-1], atol=1e-2, rtol=1e-2):
        return replace(solver, stochastic=bool(stochastic))
    scale = path[:, 0] / solver.to_x[0]
    return replace(solver, scale=scale, weight=path[-1, 1:-2] / scale[-1])


def _read_config(schedule: Schedule) -> LinearSolver:
    """How signal and noise are mixed, and what the model predicts. The weights are measured, whatever this says."""
    scheduler, config = schedule.scheduler, _config_of(schedule.scheduler)
    steps = slice(schedule.begin, schedule.begin + schedule.steps)
    sigmas = _listed(getattr(scheduler, "sigmas", None))
    sigma = np.array(sigmas if len(sigmas) <= len(scheduler.timesteps) + 1 else [])[steps]
    one = np.ones(schedule.steps)
    if config.get("use_flow_sigmas") or (not hasattr(scheduler, "alphas_cumprod") and max(sigmas) < 1.01):
        sigma = sigma.clip(0, 1)
        return LinearSolver(1 - sigma if config.get("invert_sigmas") else sigma, 0 * one, one, one)
    if not len(sigma):
        alpha = np.sqrt(np.array(_listed(scheduler.alphas_cumprod))[_listed(scheduler.timesteps)[steps]])
        sigma = np.sqrt(1 - alpha**2)
    elif hasattr(scheduler, "alphas_cumprod") and float(scheduler.init_noise_sigma) == 1:
        alpha, sigma = 1 / np.hypot(1, sigma), sigma / np.hypot(1, sigma)
    else:
        alpha = one
    # x0 = of_sample * sample + of_output * model_output
    if hasattr(scheduler, "precondition_outputs"):  # EDM
        of_sample, of_output = (scheduler.precondition_outputs(*unit, sigma) for unit in ((1, 0), (0, 1)))
    elif (predicts := config.get("prediction_type", "epsilon")) == "epsilon":
        of_sample, of_output = 1 / alpha, -sigma / alpha
    elif predicts == "v_prediction":
        of_sample, of_output = alpha / (alpha**2 + sigma**2), -sigma / np.hypot(alpha, sigma)
    else:
        of_sample, of_output = 0 * one, one
    to_x = 1 / (alpha + sigma)
    return LinearSolver(sigma * to_x, (to_x - of_sample) / (sigma * to_x), -of_output / (sigma * to_x), to_x)


@torch.random.fork_rng(devices=[])  # some schedulers ignore the generator, and the user's noise must not change
def _run(schedule: Schedule, options: Mapping[str, Any], solver: LinearSolver, columns: Array) -> Array:
    """The samples that a copy of the scheduler goes through. Row 0 is the start; the others are each step's v."""
    scheduler = copy.deepcopy(copy.copy(schedule.scheduler))  # the shallow copy is unhooked
    for name, value in list(vars(scheduler).items()):  # a GPU might round these few numbers to TF32
        if torch.is_tensor(value):
            setattr(scheduler, name, value.cpu())
    scheduler.is_scale_input_called = True  # or some warn that it wasn't
    torch.default_generator.manual_seed(0)
    start, *velocities = torch.tensor(columns, dtype=torch.float32)
    samples = [start.view(1, 1, 1, -1)]
    for step, timestep in enumerate(scheduler.timesteps[schedule.begin :][: schedule.steps]):
        output = (velocities[step] - solver.from_sample[step] * samples[-1]) / solver.from_output[step]
        # A tensor among the options is a timestep for each token, or noise. One number stands for either.
        given = {name: timestep.view(1, 1) if value is ... else value for name, value in options.items()}
        samples.append(scheduler.step(output, timestep, samples[-1], return_dict=False, **given)[0])
    return torch.cat(samples).flatten(1).double().numpy()


def _config_of(scheduler: Any) -> Mapping[str, Any]:
    """A serving stack's scheduler may keep its config in a plain object."""
    config = scheduler.config
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values.tolist() if hasattr(values, "tolist") else values)
