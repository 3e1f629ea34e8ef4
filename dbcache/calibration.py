"""Calibration: try the forecaster on a few requests, and keep in a `Profile` only what is shown to be better."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from dbcache import hooks
from dbcache.adapters.calls import check_call, guidance_of, replay
from dbcache.adapters.distributed import is_main
from dbcache.api import Cache
from dbcache.config import DBCacheConfig, Profile
from dbcache.engine import caller, routing
from dbcache.engine.installation import Installation
from dbcache.engine.target import Target
from dbcache.forecast.path import Array
from dbcache.stats import logger
from dbcache.stepcache.corrector import Corrector

SPEEDUPS = (2.3, 4.6)
LATER = (1, 1 / 3, 3)  # factors on the prior's onset; the first is no change
LEAST_GAIN = 0.5  # dB, at each speedup, beyond twice the standard error


def calibrate(pipe: Any, calls: Sequence[Mapping[str, Any]], *, progress: bool = True) -> Profile:
    """Fit the plan and the error estimate to this model, at a cost of under three uncached generations for each call.

        profile = calibrate(pipe, [dict(prompt=p, num_inference_steps=40) for p in four_prompts])

    Args:
        calls: The keyword arguments of a few typical calls. Half of them choose a plan, and the others check it.
    """
    target = Target(pipe)
    if target.keys[0] in routing.enabled:  # with the blocks and groups that `enable_cache` was told of
        target = routing.enabled[target.keys[0]].target
    calls = _checked(target, calls)
    installation = Installation(DBCacheConfig(), target)  # one of our own, past any cache that is on
    plain_call = functools.partial(hooks.plain_class(pipe).__call__, pipe)
    calibration = Calibration(Cache(installation))

    def generate(index: int) -> None:
        with routing.pipeline_call(installation, guidance_of(plain_call, (), calls[index])):
            replay(plain_call, calls[index], seed=index)

    quiet = not (progress and is_main())
    for index in track(range(len(calls)), "Calibrating", console=Console(stderr=True), disable=quiet):
        profile = calibration.add(functools.partial(generate, index))
    logger.info("%s", profile.finding)
    return profile


@dataclass
class Run:
    """Observes a call's first loop."""

    config: DBCacheConfig
    corrector: Corrector | None = None
    result: Array | None = None  # a row for each sample

    def after_step(self, corrector: Corrector, step: int, result: Any) -> None:
        self.corrector = self.corrector or corrector
        if corrector is self.corrector and corrector.solver is None:
            raise ValueError(
                f"calibrate cannot follow {type(corrector.schedule.scheduler).__name__} in this loop. Use a scheduler "
                "such as flow-matching Euler, UniPC, DPM-Solver or DDIM, or use speedup= without a profile"
            )
        if corrector is self.corrector and step + 1 == corrector.schedule.steps:
            self.result = result[0].reshape(len(result[0]) if corrector.batched else 1, -1).float().cpu().numpy().copy()


class Calibration:
    """Calibrates on requests that you run yourself, as in a serving stack.

    profile = Calibration(cache).add(lambda: generate(prompt, seed=0))
    """

    def __init__(self, cache: Cache) -> None:
        self._target = cache._installation.target
        self._plain: Profile | None = None  # names the model and the conditions, and changes nothing
        self._errors: list[Array] = []  # for each request: (true, estimated) x LATER x SPEEDUPS x samples

    def add(self, generate: Callable[[], Any]) -> Profile:
        """The profile of all requests so far. `generate` runs seven times from one noise, and last uncached."""

        def run(speedup: float, later: float = 1) -> tuple[Corrector, Array]:
            profile = self._plain.model_copy(update={"later": later}) if self._plain and later != 1 else None
            with caller.changed(observer=(observer := Run(DBCacheConfig(speedup=speedup, profile=profile)))):
                generate()
            if observer.corrector is None or observer.result is None:
                raise ValueError("calibrate needs calls that run a whole loop of several steps through the scheduler")
            self._plain = self._plain or self._describe(observer.corrector)
            return observer.corrector, observer.result

        trials = [run(speedup, later) for later in LATER for speedup in SPEEDUPS]
        reference = run(1)[1]
        if not np.isfinite(reference).all():
            raise ValueError("the model gave NaN or infinity without the cache: check its dtype and the calls")
        true = [np.linalg.norm(result - reference, axis=1) / np.linalg.norm(reference, axis=1) for _, result in trials]
        estimated = [corrector.estimated_error or [0] * len(reference) for corrector, _ in trials]
        self._errors.append(np.reshape([true, estimated], (2, len(LATER), len(SPEEDUPS), -1)))
        assert self._plain is not None
        profile = self._plain.model_copy(update=fit(self._errors))
        return next(iter(self._target.ranks().gather(profile).values()))  # ranks may hold different shards

    def _describe(self, corrector: Corrector) -> Profile:
        return Profile(
            version=3,
            experts=tuple(self._target.identities().items()),
            scheduler=type(corrector.schedule.scheduler).__name__,
            levels=corrector.path.sigma[:-1].tolist(),
            switch=corrector.path.switch,
            size=corrector.size,
            guided=corrector.guided,
            guidance=tuple(corrector.schedule.guidance.items()),
        )


def fit(errors: Sequence[Array]) -> dict[str, float]:
    """The even requests choose an onset. It is kept if it also wins on the odd ones, and clearly so over all."""
    logs = [np.log(np.nan_to_num(each, nan=1e3).clip(1e-9, 1e3)) for each in errors]
    gains = [20 / np.log(10) * (true[0] - true) for true, _ in logs]  # in dB: LATER x SPEEDUPS x samples
    best, gain = int(np.concatenate(gains[::2], -1).mean((1, 2)).argmax()), 0.0
    if len(gains) > 1:
        unseen, every = np.concatenate(gains[1::2], -1)[best], np.concatenate(gains, -1)[best]
        assured = every.mean(1) - 2 * every.std(1, ddof=1) / np.sqrt(every.shape[1])
        gain = float(unseen.mean()) if min(*assured, *unseen.mean(1)) > LEAST_GAIN else 0.0
    best = best if gain else 0
    fitted = {"later": LATER[best], "gain": round(gain, 2)}
    has_estimate = np.concatenate(errors, -1)[1, best] > 0  # a trial that computed one step has none
    if not has_estimate.any():
        return fitted
    true, estimated = np.concatenate(logs, -1)[:, best][:, has_estimate]
    # A straight line through the logarithms. Few points tell its slope poorly, so that is drawn towards 1.
    x, y = estimated - estimated.mean(), true - true.mean()
    power = float(np.clip((x @ y + 2) / (x @ x + 2), 0.25, 3))
    scale = float(np.exp(np.median(true - power * estimated)))
    return fitted | {"error_scale": scale, "error_power": power}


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
