"""`calibrate`: calibration on a pipeline, whose calls can all be run again at any time."""

import functools
import inspect
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from rich.console import Console

from dbcache import hooks
from dbcache.adapters.calls import check_call, guidance_of, replay
from dbcache.adapters.distributed import is_main
from dbcache.bench.floor import Floor
from dbcache.calibration import floor as floors
from dbcache.calibration.trials import Call, Case, Workshop, halves, unfit
from dbcache.calibration.tuner import FIRST_WORK, MORE_WORK, SPEEDUPS, read_speedups, tuners_for
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.findings import Tuning
from dbcache.engine import routing
from dbcache.engine.installation import Installation
from dbcache.engine.target import Target
from dbcache.forecast.plan import steps_within
from dbcache.stats import logger
from dbcache.stepcache.planner import FEWEST_STEPS
from dbcache.stepcache.recording import Recording, current_recording

MOST_FITTED_CALLS = 16
FOR_FEW_STEPS = (2.0, 1.33)  # where the usual speedups would leave too few


def calibrate(
    pipe: Any,
    calls: Sequence[Mapping[str, Any]],
    *,
    speedups: Iterable[float] | None = None,
    min_psnr: float | None = None,
    min_ssim: float | None = None,
    max_perceptual: float | None = None,
    progress: bool = True,
) -> Profile:
    """Measure which steps this model should compute, and how to mend the others. If killed, it resumes.

        profile = calibrate(pipe, [dict(prompt=p, num_inference_steps=40) for p in prompts], speedups=[3, 5])

    Args:
        calls: The keyword arguments of typical calls, 8 or more. They may differ in prompt, image and seed.
        speedups: Those to measure: by default 3 and 4, or with a floor, from 1.25 up until it is missed.
        min_psnr: A floor for each picture, as are `min_ssim` and `max_perceptual`. The profile then holds the fastest
            speedup that kept it on unseen calls. ValueError if none did.
    """
    target = Target(pipe)
    if enabled := routing.installation_of(target.keys[0]):  # with the blocks and groups that `enable_cache` was told of
        target = enabled.target
    floor = Floor(psnr=min_psnr, ssim=min_ssim, perceptual=max_perceptual)
    ladder = read_speedups((floors.LADDER if floor.limits else SPEEDUPS) if speedups is None else speedups)
    calls = _checked(target, calls, decodes=bool(floor.limits))
    judge = floors.judge_by(floor)
    meter = Meter(len(calls) * (FIRST_WORK + MORE_WORK * (len(ladder) - 1)), progress and is_main(), bool(floor.limits))
    shop = Workshop(target.identities(), target.ranks(), on_run=meter.add)
    installation = Installation(DBCacheConfig(), target)  # one of our own, past any cache that is on
    cases: list[Case] = []
    for index, arguments in enumerate(calls):
        call = Call(functools.partial(_generate, installation, arguments, index), shop, _name(arguments, floor))
        if why := unfit(call, cases):
            logger.warning("calls[%d] is left out, since %s", index, why)
        else:
            cases.append(Case.of(call))
    if len({case.call.noise.tobytes() for case in cases}) < len(cases):
        logger.warning("some calls start from the same noise, which overstates what is found: give each its own seed")
    steps = cases[0].call.steps
    if speedups is None:
        ladder = [each for each in ladder if steps_within(steps, each) >= FEWEST_STEPS]
        ladder = ladder or [each for each in FOR_FEW_STEPS if steps_within(steps, each) >= FEWEST_STEPS][:1]
    ladder = list({steps_within(steps, each): each for each in (sorted(ladder) if floor.limits else ladder)}.values())
    found = _hold(floor, judge, ladder, cases, shop) if floor.limits else _tune(ladder, cases, shop)
    for case in cases:  # not after a missed floor, so that a lower one costs no trial
        case.call.discard()
    profile = cases[0].call.profile.model_copy(update=found)
    logger.info("%s", profile.finding)
    return profile


def _tune(speedups: Sequence[float], cases: Sequence[Case], shop: Workshop) -> dict[str, Any]:
    fitted, unseen = halves(cases, MOST_FITTED_CALLS)
    return {"tunings": tuple(tuner.tune(fitted, unseen) for tuner in tuners_for(speedups, shop))}


def _hold(floor: Floor, judge: Any, ladder: Sequence[float], cases: Sequence[Case], shop: Workshop) -> dict[str, Any]:
    """The calls that check the floor have chosen nothing."""
    tuning_cases, unseen = halves(cases, floors.MOST_TUNING_CALLS)
    for case in unseen:
        case.call.judge = judge
    tuned = [each for each in ladder if each >= floors.LEAST_TUNED]
    tuners, tunings = dict(zip(tuned, tuners_for(tuned, shop), strict=True)), list[Tuning]()

    def tune(speedup: float) -> Tuning:
        tuner = tuners.get(speedup)
        tunings.append(tuner.tune(*halves(tuning_cases, MOST_FITTED_CALLS)) if tuner else Tuning(speedup=speedup))
        return tunings[-1]

    held = floors.climb(floor, [functools.partial(tune, each) for each in ladder], unseen, len(cases))
    return {"tunings": tuple(tunings), "floor": held}


class Meter:
    """Says the cost before the work starts, and how far it is every few seconds."""

    def __init__(self, most: float, shown: bool, may_stop: bool) -> None:
        self._most, self._done, self._began, self._said = most, 0.0, time.monotonic(), time.monotonic()
        self._console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        sooner = ", and stops at the first speedup that misses the floor" if may_stop else ""
        self._console.print(f"Calibration takes at most the work of {most:.0f} uncached generations{sooner}.")

    def add(self, work: float) -> None:
        self._done += work
        if (now := time.monotonic()) - self._said > 10:
            left = timedelta(seconds=round((now - self._began) * max(self._most / self._done - 1, 0)))
            self._console.print(f"Calibrating: {self._done:.1f} of at most {self._most:.0f}, under {left} left")
            self._said = now


def _generate(
    installation: Installation, call: Mapping[str, Any], seed: int, recording: Recording, decode: bool
) -> Any:
    pipe = installation.target.pipe
    plain_call = functools.partial(hooks.plain_class(pipe).__call__, pipe)
    output_type = {"output_type": "np" if decode else "latent"} if _takes_output_type(pipe) else {}
    with (
        hooks.bound(current_recording, recording),
        routing.pipeline_call(installation, guidance_of(plain_call, (), call)),
    ):
        output = replay(plain_call, {**call, **output_type}, seed)
    if not decode or not recording.is_complete:
        return None
    frames = np.asarray(output[0], dtype=np.float32).clip(0, 1)
    return frames.reshape(len(recording.x[0]), -1, *frames.shape[-3:])


def _name(call: Mapping[str, Any], floor: Floor) -> str | None:
    """Its plain arguments. Tensors, images and weights show in the first step, but a callback may act at any."""
    if any(map(callable, call.values())):
        return None
    facts = [call, floor.perceptual is not None]
    return json.dumps(facts, sort_keys=True, default=lambda value: type(value).__name__, skipkeys=True)


def _takes_output_type(pipe: Any) -> bool:
    return "output_type" in inspect.signature(pipe.__call__).parameters


def _checked(target: Target, calls: Any, *, decodes: bool) -> list[dict[str, Any]]:
    if target.pipe is None:
        raise TypeError("calibrate takes a pipeline, since it has to run whole calls")
    calls = [] if isinstance(calls, Mapping | str) else list(calls)
    if not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of keyword arguments, such as [dict(prompt=p) for p in prompts]")
    for index, call in enumerate(calls):
        check_call(target.pipe, call, f"calls[{index}]")
    if decodes and not _takes_output_type(target.pipe):
        raise ValueError("a floor is checked on pictures, so the pipeline must take output_type='np'")
    # In a loop of calls, a shared generator would give each a noise of its own. Here each starts from a copy.
    checked = [dict(call) for call in calls]
    for index, call in enumerate(checked):
        shared = call.get("generator")
        if isinstance(shared, torch.Generator) and any(shared is each.get("generator") for each in calls[:index]):
            call["generator"] = torch.Generator(shared.device).manual_seed((shared.initial_seed() + index) % 2**63)
    return checked
