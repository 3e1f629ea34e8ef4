"""`calibrate`: run a few calls without the cache and with it, and keep what they show in a `Profile`."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from dbcache.adapters.schedulers import Schedule
from dbcache.api import target_of
from dbcache.config import DBCacheConfig
from dbcache.engine import routing
from dbcache.engine.budget import FEWEST_STEPS
from dbcache.engine.session import Session
from dbcache.engine.steering import Steering
from dbcache.engine.target import Target
from dbcache.forecast.fitting import Fitter
from dbcache.forecast.motion import resample_gram
from dbcache.forecast.sampler import Array
from dbcache.profile import Fit, Profile

SPEEDUPS = (2, 2.5, 3, 4, 5, 6)  # these get fitted weights, which takes under twice the uncached work
_MOST_VALUES = 2**18  # of each tensor. Inner products need no more, and a 720p latent has five million


def calibrate(pipe: Any, calls: Sequence[Mapping[str, Any]], *, progress: bool = True) -> Profile:
    """Learn how this model's predictions move, at a cost of about three uncached generations for each call.

        profile = calibrate(pipe, [dict(prompt=p, num_inference_steps=40) for p in four_prompts])

    Args:
        calls: The keyword arguments of a few typical calls. Four are enough. The first one's schedule is fitted.
    """
    target = target_of(pipe)
    calls = _checked(target, calls)
    with Progress(console=Console(stderr=True), disable=not (progress and _is_first_rank())) as bar:
        task = bar.add_task("Calibrating", total=len(calls) * (1 + sum(1 / speedup for speedup in SPEEDUPS)))

        def run(index: int, config: DBCacheConfig, steering: Callable[..., Steering]) -> None:
            _replay(target, calls[index], index, config, steering)
            bar.advance(task, 1 / (config.speedup or 1))

        runs = [Run() for _ in calls]
        for index, recorded in enumerate(runs):
            run(index, DBCacheConfig(speedup=1), functools.partial(Recording, recorded))
            recorded.require_complete()
        profile, first = _measured(target, runs), runs[0].steering
        counts = {math.floor(len(profile.levels) / speedup) for speedup in SPEEDUPS}
        fits = []
        for count in sorted(counts if first.sampler.path is not None else ()):
            if count < FEWEST_STEPS:
                continue
            fitter = Fitter()
            config = DBCacheConfig(speedup=len(profile.levels) / count, profile=profile)
            for index, recorded in enumerate(runs):
                if recorded.steering.sampler is first.sampler:
                    run(index, config, functools.partial(Fitting, recorded, fitter))
            if (fit := fitter.result()) is not None:
                fits.append(Fit(steps=fit[0], weights=fit[1]))
        bar.update(task, completed=bar.tasks[0].total)
    return profile.model_copy(update={"fits": tuple(fits)})


@dataclass
class Run:
    """An uncached run, on the CPU: the sample before each step and after the last, and each clean prediction."""

    steering: Any = None
    samples: list[Array] = field(default_factory=list)
    predictions: list[Array] = field(default_factory=list)

    def require_complete(self) -> None:
        if self.steering is None or len(self.predictions) < len(self.steering.sampler.level):
            raise ValueError("calibrate needs calls that run a whole loop of several steps through pipe.scheduler")
        if not np.isfinite(self.predictions).all():
            raise ValueError("the model gave NaN or infinity without the cache: check its dtype and the calls")

    def gram(self) -> Array:
        points = np.array([self.samples[0], *self.predictions], dtype=np.float64)
        return np.asarray(points @ points.T / points.shape[1])


class Recording(Steering):
    def __init__(self, run: Run, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self.active:
            raise ValueError(
                f"calibrate cannot follow {type(self.schedule.scheduler).__name__}. Use a scheduler such as "
                "flow-matching Euler, UniPC, DPM-Solver or DDIM, or use speedup= without a profile"
            )
        self._run = run if run.steering is None else Run()  # of a call with several loops, the first alone
        self._run.steering = self

    def remember(self, step: int, sample: Tensor, output: Tensor) -> None:
        super().remember(step, sample, output)
        self._run.samples.append(_values(sample))
        self._run.predictions.append(_values(self.known[-1]))

    def next_sample(self, step: int, sample: Tensor, schedulers_own: Tensor) -> Tensor:
        if step + 1 == self.schedule.steps:
            self._run.samples.append(_values(schedulers_own))
        return schedulers_own


class Fitting(Steering):
    """A cached run that knows where the uncached one went, and fits its weights on the way."""

    def __init__(self, run: Run, fitter: Fitter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._run, self._fitter, self._first_loop = run, fitter, fitter.begin(run)

    def next_sample(self, step: int, sample: Tensor, schedulers_own: Tensor) -> Tensor:
        self._sample = sample
        return super().next_sample(step, sample, schedulers_own)

    def weights(self, step: int) -> Array:
        expected = super().weights(step)
        if not self._first_loop or step not in (*self.planned, self.schedule.steps):
            return expected
        known = np.array([_values(tensor) for tensor in self.known], dtype=np.float64)
        wanted = self._run.samples[step] - _values(self._sample) + self.applied @ known
        return self._fitter.fit(tuple(self.computed), step, known, wanted, expected)


def _checked(target: Target, calls: Any) -> list[dict[str, Any]]:
    if target.pipe is None:
        raise TypeError("calibrate takes a pipeline, since it has to run whole calls")
    calls = [] if isinstance(calls, Mapping | str) else list(calls)
    if not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of keyword arguments, such as [dict(prompt=p) for p in prompts]")
    signature = inspect.signature(target.pipe.__call__)
    for index, call in enumerate(calls):
        try:
            signature.bind(**call)
        except TypeError as error:
            raise ValueError(f"calls[{index}] does not fit {type(target.pipe).__name__}: {error}") from None
    undecoded = {"output_type": "latent"} if "output_type" in signature.parameters else {}
    return [{**call, **undecoded} for call in calls]


def _replay(
    target: Target, call: dict[str, Any], seed: int, config: DBCacheConfig, steering: Callable[..., Steering]
) -> None:
    """Run a call with the same noise each time and on each rank, and leave the caller's generators as they were."""
    pipe = target.pipe

    def open_request(schedule: Schedule) -> Any:
        return target.open_request(config, schedule, steering)

    session = Session(open_request, lambda: getattr(pipe, "scheduler", None), pipe)
    session.ignore_present_timesteps()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices), routing.scope(session, target.models().values()):
        torch.manual_seed(seed)
        getattr(type(pipe), "_unhooked_class", type(pipe)).__call__(pipe, **{k: _fresh(v) for k, v in call.items()})


def _fresh(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if type(value) in (list, tuple):
        return type(value)(map(_fresh, value))
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if isinstance(value, dict) else value


def _measured(target: Target, runs: list[Run]) -> Profile:
    first = runs[0].steering
    grams = [
        resample_gram(run.gram(), run.steering.sampler.level, run.steering.switch, first.sampler, first.switch)
        for run in runs
    ]
    return Profile(
        experts=tuple(target.identities().items()),
        scheduler=type(target.pipe.scheduler).__name__,
        levels=first.sampler.level.tolist(),
        shares=first.sampler.shares.tolist(),
        switch=first.switch,
        gram=np.mean(grams, axis=0).tolist(),
    )


def _values(tensor: Tensor) -> Array:
    """The tensor on the CPU, or the same random part of any tensor of its size."""
    values = tensor.flatten()
    if len(values) > _MOST_VALUES:
        picks = torch.randint(len(values), (_MOST_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[picks.to(values.device)]
    return values.float().cpu().numpy().copy()


def _is_first_rank() -> bool:
    return not (
        torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank()
    )
