"""`calibrate`: run a few calls without the cache and with it, and keep what they show in a `Profile`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from dbcache import hooks
from dbcache.adapters.calls import check_call, replay
from dbcache.adapters.distributed import is_main
from dbcache.api import Cache
from dbcache.config import DBCacheConfig
from dbcache.config.profile import MeasuredResponse, Profile
from dbcache.engine import caller, routing
from dbcache.engine.installation import Installation
from dbcache.engine.target import Target
from dbcache.forecast.cache import FEWEST_STEPS
from dbcache.forecast.motion import bending_of, resample_gram
from dbcache.forecast.recording import Miss, Run
from dbcache.forecast.response import USUAL_GROWTH, fit_answers

_TRIAL_SPEEDUPS = (2.5, 3, 4, 5)  # cached runs show what the Gram matrix cannot: how the model answers an error
_GROWTHS = np.arange(0, 4.1, 0.25).tolist()
_BLEND = 0.3


def calibrate(pipe: Any, calls: Sequence[Mapping[str, Any]], *, progress: bool = True) -> Profile:
    """Learn how this model's predictions move, at a cost of under three uncached generations for each call.

        profile = calibrate(pipe, [dict(prompt=p, num_inference_steps=40) for p in four_prompts])

    Args:
        calls: The keyword arguments of a few typical calls. Four are enough.
    """
    target = Target(pipe)
    if target.keys[0] in routing.enabled:  # with the blocks and groups that `enable_cache` was told of
        target = routing.enabled[target.keys[0]].target
    calls = _checked(target, calls)
    with Progress(console=Console(stderr=True), disable=not (progress and is_main())) as bar:
        work = len(calls) * (1 + sum(1 / speedup for speedup in _TRIAL_SPEEDUPS))
        task = bar.add_task("Calibrating", total=work)

        def record(index: int, speedup: float = 1, profile: Profile | None = None) -> Run:
            run = Run(DBCacheConfig(speedup=speedup, profile=profile))
            with caller.changed(observer=run), routing.pipeline_call(Installation(run.config, target)):
                replay(functools.partial(hooks.plain_class(pipe).__call__, pipe), calls[index], seed=index)
            if run.result is None:
                raise ValueError("calibrate needs calls that run a whole loop of several steps through pipe.scheduler")
            bar.advance(task, 1 / speedup)
            return run

        references = [record(index).checked() for index in range(len(calls))]
        profile = _with_motion(target, references)
        misses = [
            reference.miss_of(record(index, speedup, profile))
            for index, reference in enumerate(references)
            for speedup in _trial_speedups(reference.steering.schedule.steps)
        ]
        bar.update(task, completed=work)
    return _with_response(profile, [miss for miss in misses if miss.answers and 0 < miss.error < np.inf])


class Calibration:
    """Calibrates on requests that you run yourself, as in a serving stack.

    profile = Calibration(cache).add(lambda: generate(prompt, seed=0))
    """

    def __init__(self, cache: Cache) -> None:
        self._target = cache._installation.target
        self._references: list[Run] = []
        self._misses: list[Miss] = []

    def add(self, generate: Callable[[], Any]) -> Profile:
        """The profile of all requests so far. `generate` runs five times from one noise, and uncached the last time."""

        def record(speedup: float) -> Run:
            with caller.changed(observer=(run := Run(DBCacheConfig(speedup=speedup)))):
                generate()
            if run.result is None:
                raise ValueError("calibration needs a whole loop of several steps through the request's scheduler")
            return run

        trials = [record(speedup) for speedup in _TRIAL_SPEEDUPS]
        self._references.append(record(1).checked())
        misses = map(self._references[-1].miss_of, trials)
        self._misses += [miss for miss in misses if miss.answers and 0 < miss.error < np.inf]
        profile = _with_response(_with_motion(self._target, self._references), self._misses)
        return next(iter(self._target.ranks().gather(profile).values()))  # ranks may hold different shards


def _checked(target: Target, calls: Any) -> list[dict[str, Any]]:
    if target.pipe is None:
        raise TypeError("calibrate takes a pipeline, since it has to run whole calls")
    calls = [] if isinstance(calls, Mapping | str) else list(calls)
    if not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of keyword arguments, such as [dict(prompt=p) for p in prompts]")
    for index, call in enumerate(calls):
        check_call(target.pipe, call, f"calls[{index}]")
    undecoded = {"output_type": "latent"} if "output_type" in inspect.signature(target.pipe.__call__).parameters else {}
    return [{**call, **undecoded} for call in calls]


def _trial_speedups(steps: int) -> list[float]:
    counts = {max(int(steps / speedup), FEWEST_STEPS) for speedup in _TRIAL_SPEEDUPS}
    return [steps / count for count in sorted(counts) if count < steps]


def _with_motion(target: Target, runs: list[Run]) -> Profile:
    """On the first call's schedule. Each call counts alike, however rough it is."""
    first = runs[0].steering
    grams = [
        resample_gram(run.gram(), run.steering.sampler.level, run.steering.switch, first.sampler, first.switch)
        for run in runs
    ]
    return Profile(
        experts=tuple(target.identities().items()),
        scheduler=type(first.schedule.scheduler).__name__,
        levels=first.sampler.level.tolist(),
        switch=first.switch,
        gram=np.average(grams, axis=0, weights=[1 / bending_of(gram) for gram in grams]).tolist(),
        blend=_BLEND,
    )


def _with_response(profile: Profile, misses: list[Miss]) -> Profile:
    """Single steps give the response. Its growth is the one that foretells the errors of the whole runs."""
    if not misses:
        return profile  # too few steps to skip any
    follows, scatters = fit_answers(np.array(profile.levels), [answer for miss in misses for answer in miss.answers])

    def growing(growth: float) -> Profile:
        response = MeasuredResponse(follows=follows.tolist(), scatters=scatters.tolist(), growth=growth)
        return profile.model_copy(update={"version": 2, "response": response})

    def surprise(growth: float) -> float:
        unblended = growing(growth).model_copy(update={"blend": 0.0})
        off_by = np.mean([np.log(miss.expected_by(unblended) / miss.error) for miss in misses])
        # Where early errors hardly count, the growth is not to blame for what else the estimate gets wrong.
        return float(off_by**2 + (growth - USUAL_GROWTH) ** 2 / 3)

    return growing(min(_GROWTHS, key=surprise))
