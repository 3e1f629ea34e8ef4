"""Calibration on requests that come one by one, as in your own loop or in a server."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dbcache import hooks
from dbcache.adapters.distributed import SyncGroup
from dbcache.bench.floor import Floor
from dbcache.calibration.calibrator import Calibrator, Stages
from dbcache.calibration.scores import Scorer
from dbcache.calibration.trials import Trials
from dbcache.calibration.tuner import read_speedups
from dbcache.config import Profile
from dbcache.config.profile import FEWEST_REQUESTS, Identity
from dbcache.files import keep_copy
from dbcache.stats import logger
from dbcache.stepcache.recording import Recording, current_recording

if TYPE_CHECKING:
    from dbcache.api import Cache

T = TypeVar("T")


class Calibration:
    """Calibrates on requests that you run yourself. The arguments are those of `calibrate`.

    calibration = Calibration(cache, min_psnr=30)
    profile = calibration.add(lambda: generate(prompt, seed=0))
    """

    def __init__(
        self,
        cache: "Cache",
        speedups: Iterable[float] | None = None,
        *,
        min_psnr: float | None = None,
        min_ssim: float | None = None,
        max_perceptual: float | None = None,
    ) -> None:
        target = cache._installation.target
        floor = Floor(psnr=min_psnr, ssim=min_ssim, perceptual=max_perceptual)
        self._traffic = TrafficCalibration(target.identities(), target.ranks(), speedups, floor)
        self._cache = cache

    def add(self, generate: Callable[[], T], pictures: Callable[[T], Any] | None = None) -> Profile:
        """Returns the profile so far.

        Args:
            generate: Runs the whole request. It is called many times, the last uncached, and gets the same noise.
            pictures: Turns its result into pictures, if that holds latents. A floor needs pictures.
        """
        trials = trials_under(self._cache, generate, pictures)
        self._traffic.add(trials)
        trials.uncached_result()
        return self._traffic.profile


def trials_under(cache: "Cache", generate: Callable[[], T], pictures: Callable[[T], Any] | None) -> Trials[T]:
    def generate_recorded(recording: Recording) -> T:
        reports = nullcontext() if recording.is_last else cache._installation.holding_reports([])
        with hooks.bound(current_recording, recording), reports:
            return generate()

    return Trials(generate_recorded, cache._installation.target.weights, pictures=pictures)


class TrafficCalibration:
    """What `Calibration`, the serving stacks and ComfyUI share: a profile that grows, and its file."""

    def __init__(
        self, experts: Mapping[str, Identity], ranks: SyncGroup, speedups: Iterable[float] | None, floor: Floor
    ) -> None:
        stages = Stages.for_stream(has_floor=bool(floor.limits))
        self._calibrator = Calibrator(experts, ranks, read_speedups(speedups), Scorer(floor), stages)
        self._has_saved = False

    @property
    def profile(self) -> Profile:
        return self._calibrator.profile

    def add(self, trials: Trials[Any]) -> bool:
        """Returns False for a request that repeats an earlier one."""
        calibrator = self._calibrator
        if calibrator.is_done:
            return True
        probe = trials.probe(calibrator.floor, calibrator.ranks)
        if calibrator.has_seen(probe):
            logger.warning("this request does not calibrate, since it repeats an earlier one: change its seed")
            return False
        calibrator.add(trials, probe)
        if calibrator.is_done:
            calibrator.discard_trials()
        return True

    def save(self, path: Path) -> str:
        """Returns a line for the log. An older profile stays until this one has had a fair trial."""
        calibrator = self._calibrator
        profile = calibrator.profile
        lacks_floor = bool(calibrator.floor.limits) and profile.floor is None
        progress = f"calibrated on {calibrator.requests} requests"
        finding = f"{profile.finding}\n{self._why_no_floor()}" if lacks_floor else profile.finding
        replaces = not self._has_saved and path.exists() and path.stat().st_size > 0
        if replaces and lacks_floor:
            return f"{progress}; the older {path} stays until there is a floor. {self._why_no_floor()}"
        if replaces and calibrator.requests < FEWEST_REQUESTS:
            return f"{progress}; the older {path} stays until the {FEWEST_REQUESTS}th"
        kept = f", and kept the older as {keep_copy(path).name}" if replaces and calibrator.ranks.logs else ""
        if calibrator.ranks.logs:
            profile.save(path)
        self._has_saved = True
        return f"{progress}, wrote {path}{kept}: {finding}"

    def _why_no_floor(self) -> str:
        calibrator = self._calibrator
        if calibrator.floor_samples:
            return f"No speedup held {calibrator.floor} on all {calibrator.floor_samples} samples: lower the floor"
        return f"The floor is checked on the requests after the {calibrator.stages.decisions[-1]}th"
