"""`calibrate`: calibration on a list of a pipeline's requests."""

import functools
import inspect
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from dbcache import hooks
from dbcache.adapters.calls import check_call, guidance_of
from dbcache.adapters.distributed import is_main
from dbcache.adapters.replay import copy_arguments
from dbcache.bench.floor import Floor
from dbcache.calibration.calibrator import Calibrator, Stages
from dbcache.calibration.floor import FloorMissed
from dbcache.calibration.progress import Progress
from dbcache.calibration.scores import Scorer
from dbcache.calibration.trials import Probe, Trials
from dbcache.calibration.tuner import read_speedups
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.conditions import RequestRange
from dbcache.engine import routing
from dbcache.engine.installation import Installation
from dbcache.engine.target import Target
from dbcache.stats import logger
from dbcache.stepcache.recording import Recording, current_recording

MOST_TUNING_BESIDE_FLOOR = 16  # requests. The others check the floor

Probed = tuple[Trials[Any], Probe]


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
    """Measure which steps this model should compute, on typical requests. If killed, it resumes.

        profile = calibrate(pipe, [dict(prompt=p, num_inference_steps=n) for p, n in traffic], min_psnr=30)

    Args:
        calls: The keyword arguments of each request: 16 or more, and 38 for a floor that promises 90%. They may differ
            in anything, such as the steps, the size and the guidance.
        speedups: Those to measure at, by default 3 and 4. If they are given, a floor chooses among them.
        min_psnr: A floor for each picture, as are `min_ssim` and `max_perceptual`. The profile then holds the fewest
            computed steps that kept it on unseen requests. ValueError if only the uncached run did.
    """
    target = Target(pipe)
    if enabled := routing.installation_of(target.keys[0]):  # with the blocks and groups that `enable_cache` was told of
        target = enabled.target
    floor = Floor(psnr=min_psnr, ssim=min_ssim, perceptual=max_perceptual)
    has_floor = bool(floor.limits)
    speedups = read_speedups(speedups)
    calls = _checked(target, calls, has_floor=has_floor)
    scorer = Scorer(floor)
    meter = Progress(len(calls), shown=progress and is_main())
    requests = _probed(Installation(DBCacheConfig(), target), calls, floor)  # past any cache that is on
    random.Random(0).shuffle(requests)  # so that each stage sees the whole mix, however the list was sorted
    tuning, checking = _divide_for_floor(requests) if has_floor else (requests, [])
    requests = tuning + checking
    stages = Stages.for_list(len(tuning), len(checking))
    calibrator = Calibrator(target.identities(), target.ranks(), speedups, scorer, stages)
    meter.announce([(probe, calibrator.expected_cost(index, probe)) for index, (_, probe) in enumerate(requests)])
    for trials, probe in requests:
        calibrator.add(trials, probe)
        trials.release()
        meter.advance()
    profile = calibrator.ranks.of_first(calibrator.profile)
    if has_floor and profile.floor is None:  # the trials stay, for a try with a lower floor
        raise FloorMissed(
            f"no speedup held {floor} on all {calibrator.floor_samples} unseen samples: lower the floor, leave out the "
            "hardest kind of request, or run this model uncached"
        )
    calibrator.discard_trials()
    logger.info("%s", profile.finding)
    return profile


def _probed(installation: Installation, calls: Sequence[Mapping[str, Any]], floor: Floor) -> list[Probed]:
    """Any request that cannot run fails here, before the costly work begins."""
    weights = functools.cache(installation.target.weights)
    requests: dict[str, Probed] = {}
    for index, call in enumerate(calls):
        trials = Trials(functools.partial(_generate, installation, call), weights, seed=index)
        probe = trials.probe(floor, installation.target.ranks())
        if probe.key in requests:
            logger.warning("calls[%d] is left out, since it repeats an earlier one: change its prompt or seed", index)
        requests.setdefault(probe.key, (trials, probe))
    if len({probe.noise.tobytes() for _, probe in requests.values()}) < len(requests):
        logger.warning("some calls start from the same noise, which overstates what is found: give each its own seed")
    return list(requests.values())


def _divide_for_floor(requests: list[Probed]) -> tuple[list[Probed], list[Probed]]:
    """Those that tune, and those that check. A request that would widen the floor's range checks, so that it does."""
    count = min(len(requests) // 2, MOST_TUNING_BESIDE_FLOOR)
    tuning = []
    checking = requests[count:]
    for trials, probe in requests[:count]:
        if RequestRange.around(each.conditions for _, each in checking).differences(probe.conditions):
            checking.append((trials, probe))
        else:
            tuning.append((trials, probe))
    return (tuning, checking) if len(tuning) > 1 else ([], tuning + checking)  # one alone can choose nothing


def _generate(installation: Installation, call: Mapping[str, Any], recording: Recording) -> Any:
    pipe = installation.target.pipe
    plain_call = functools.partial(hooks.plain_class(pipe).__call__, pipe)
    guidance = guidance_of(plain_call, (), call)
    with hooks.bound(current_recording, recording), routing.pipeline_call(installation, guidance):
        return plain_call(**copy_arguments(dict(call)))


def _checked(target: Target, calls: Any, *, has_floor: bool) -> list[dict[str, Any]]:
    if target.pipe is None:
        raise TypeError("calibrate takes a pipeline, since it has to run whole requests. For a loop, use Calibration")
    calls = [] if isinstance(calls, Mapping | str) else list(calls)
    if not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of keyword arguments, such as [dict(prompt=p) for p in prompts]")
    takes_output_type = "output_type" in inspect.signature(target.pipe.__call__).parameters
    checked = []
    for index, call in enumerate(calls):
        check_call(target.pipe, call, f"calls[{index}]")
        own = dict(call)
        if takes_output_type and (has_floor or call.get("output_type") != "latent"):
            own["output_type"] = "np"
        # In a loop of calls, a shared generator would give each a noise of its own. Here each starts from a copy.
        shared = call.get("generator")
        if isinstance(shared, torch.Generator) and any(shared is each.get("generator") for each in calls[:index]):
            own["generator"] = torch.Generator(shared.device).manual_seed((shared.initial_seed() + index) % 2**63)
        checked.append(own)
    return checked
