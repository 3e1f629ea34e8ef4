"""The fastest speedup at which every unseen picture holds a floor, and what that says of future requests."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from dbcache.bench.floor import Floor
from dbcache.bench.metrics import score
from dbcache.bench.perceptual import Perceptual
from dbcache.calibration.trials import Case, measured
from dbcache.config.findings import AIMED_SHARE, CONFIDENCE, Held, Tuning
from dbcache.forecast.path import Array

LADDER = (1.25, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0)
LEAST_TUNED = 2  # below this speedup little is gained by tuning, and each trial is dear
MOST_TUNING_CALLS = 16
ENOUGH_SAMPLES = math.ceil(math.log(1 - CONFIDENCE, AIMED_SHARE))


class FloorMissed(ValueError):
    """No speedup held the floor."""


class Scores(NamedTuple):
    psnr: float
    ssim: float
    perceptual: float


def judge_by(floor: Floor) -> Callable[[Any, Any], Array]:
    """Gives each sample's `Scores`. Pictures are arrays of samples, frames, height, width and channels."""
    distance = Perceptual() if floor.perceptual is not None else None

    def scores(reference: Any, frames: Any) -> Scores:
        if not np.isfinite(frames).all():
            return Scores(-math.inf, -math.inf, math.inf)
        found = score(reference, frames)
        return Scores(found.psnr, found.ssim, distance(np.array(reference), frames) if distance else math.inf)

    return lambda references, pictures: np.array(list(map(scores, references, pictures)))


def climb(floor: Floor, rungs: Sequence[Callable[[], Tuning]], unseen: Sequence[Case], calls: int) -> Held:
    """Going from slow to fast and stopping at the first miss is what keeps the confidence, however many are tried."""
    held, samples = None, sum(len(case.rows) for case in unseen)
    for tune in rungs:
        tuning = tune()
        if any(floor.misses(Scores(*each)) for case in unseen for each in measured([case], tuning, "scores")):
            break
        held = tuning.speedup
    if held is None:
        raise FloorMissed(
            f"no speedup held {floor} on all {samples} unseen samples: lower the floor, try a lower speedup, or run "
            "this model uncached"
        )
    enough = next(n for n in count(calls + 1) if _unseen_of(n) * unseen[0].call.samples >= ENOUGH_SAMPLES)
    missing = enough - calls if samples < ENOUGH_SAMPLES else 0
    return Held(speedup=held, limits=str(floor), samples=samples, missing_calls=missing)


def _unseen_of(calls: int) -> int:
    return calls - min(calls // 2, MOST_TUNING_CALLS)
