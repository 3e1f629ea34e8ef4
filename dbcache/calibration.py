"""`calibrate`: run a few calls without the cache and with it, and keep what they show in a `Profile`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from dbcache import hooks
from dbcache.adapters.calls import replay
from dbcache.api import target_of
from dbcache.config import DBCacheConfig
from dbcache.engine.budget import FEWEST_STEPS
from dbcache.engine.steering import Steering
from dbcache.engine.target import Target
from dbcache.forecast.motion import resample_gram
from dbcache.forecast.sampler import Array
from dbcache.hooks import Handling
from dbcache.profile import Profile

# The Gram matrix doesn't tell how errors grow, so real runs settle how far to trust it. Each way is tried at each
# speedup, which takes 1.75 times the uncached work.
_WAYS = ({"blend": 0.02, "search": True}, {"blend": 0.5, "search": True}, {"blend": 2.0, "search": False})
_TRIAL_SPEEDUPS = (3, 4)
_MOST_VALUES = 2**18  # of each tensor. Inner products need no more, and a 720p latent has five million


def calibrate(pipe: Any, calls: Sequence[Mapping[str, Any]], *, progress: bool = True) -> Profile:
    """Learn how this model's predictions move, at a cost of under three uncached generations for each call.

        profile = calibrate(pipe, [dict(prompt=p, num_inference_steps=40) for p in four_prompts])

    Args:
        calls: The keyword arguments of a few typical calls. Four are enough.
    """
    target = target_of(pipe)
    calls = _checked(target, calls)
    first_rank = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
    with Progress(console=Console(stderr=True), disable=not (progress and first_rank)) as bar:
        work = 1 + len(_WAYS) * sum(1 / speedup for speedup in _TRIAL_SPEEDUPS)
        task = bar.add_task("Calibrating", total=len(calls) * work)

        def record(index: int, speedup: float = 1, profile: Profile | None = None) -> Run:
            run, config = Run(), DBCacheConfig(speedup=speedup, profile=profile)
            run_with(target, calls[index], config, functools.partial(Recording, run), seed=index)
            if run.result is None:
                raise ValueError("calibrate needs calls that run a whole loop of several steps through pipe.scheduler")
            bar.advance(task, 1 / speedup)
            return run

        runs = [record(index).checked() for index in range(len(calls))]
        measured = _measured(target, runs)
        speedups = [speedup for speedup in _TRIAL_SPEEDUPS if len(measured.levels) // speedup >= FEWEST_STEPS]

        def error(profile: Profile) -> float:
            """In decibels, as PSNR is, or the hardest call alone would decide."""
            trials = ((record(i, speedup, profile), run) for speedup in speedups for i, run in enumerate(runs))
            return sum(np.log(np.nan_to_num(trial.distance(run), nan=np.inf) + 1e-12) for trial, run in trials)

        best = min((measured.model_copy(update=way) for way in _WAYS), key=error)
        bar.update(task, completed=len(calls) * work)
    return best


def run_with(
    target: Target, call: Mapping[str, Any], config: DBCacheConfig, steering: Callable[..., Steering], seed: int = 0
) -> Any:
    """Run one call with a `Steering` of one's own, past any cache that is on."""
    with target.pipeline_call(lambda schedule: target.open_request(config, schedule, steering)):
        return replay(functools.partial(hooks.plain_class(target.pipe).__call__, target.pipe), call, seed)


@dataclass
class Run:
    """A call's first loop, on the CPU."""

    steering: Any = None
    points: list[Array] = field(default_factory=list)  # the starting sample, then each clean prediction
    result: Any = None

    def checked(self) -> "Run":
        if len(self.points) <= self.steering.schedule.steps:
            raise ValueError("calibrate cannot follow how this pipeline uses its scheduler: use speedup= alone")
        if not np.isfinite(self.points).all():
            raise ValueError("the model gave NaN or infinity without the cache: check its dtype and the calls")
        return self

    def gram(self) -> Array:
        points = np.array(self.points, dtype=np.float64)
        return np.asarray(points @ points.T / points.shape[1])

    def distance(self, other: "Run") -> float:
        return float(np.square(self.result - other.result).mean())


class Recording(Steering):
    def __init__(self, run: Run, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self.active:
            raise ValueError(
                f"calibrate cannot follow {type(self.schedule.scheduler).__name__}. Use a scheduler such as "
                "flow-matching Euler, UniPC, DPM-Solver or DDIM, or use speedup= without a profile"
            )
        self._run = run if run.steering is None else Run()
        self._run.steering = self

    def remember(self, step: int, sample: Tensor, output: Tensor) -> None:
        super().remember(step, sample, output)
        self._run.points += map(_values, [self.known[-1]] if step else self.known)

    def step(self, step: int, *arguments: Any) -> Handling:
        result = yield from super().step(step, *arguments)
        if step + 1 == self.schedule.steps:
            self._run.result = _values(result[0])
        return result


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


def _measured(target: Target, runs: list[Run]) -> Profile:
    """On the first call's schedule."""
    first = runs[0].steering
    grams = [
        resample_gram(run.gram(), run.steering.sampler.level, run.steering.switch, first.sampler, first.switch)
        for run in runs
    ]
    return Profile(
        experts=tuple(target.identities().items()),
        scheduler=type(target.pipe.scheduler).__name__,
        levels=first.sampler.level.tolist(),
        switch=first.switch,
        gram=np.mean(grams, axis=0).tolist(),
    )


def _values(tensor: Tensor) -> Array:
    """The tensor on the CPU, or the same random part of any tensor of its size."""
    values = tensor.flatten()
    if len(values) > _MOST_VALUES:
        picks = torch.randint(len(values), (_MOST_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[picks.to(values.device)]
    return np.array(values.float().cpu().numpy())
