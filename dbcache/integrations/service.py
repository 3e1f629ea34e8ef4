"""Running a serving stack's requests. Importing this file does not import torch."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import dbcache
from dbcache.bench.floor import Floor
from dbcache.config import DBCacheConfig
from dbcache.config.fields import unquote
from dbcache.config.profile import Identity, check_replaceable
from dbcache.config.variables import CALIBRATE, FLOOR_LIMITS

if TYPE_CHECKING:
    from dbcache.calibration.own_loop import TrafficCalibration

T = TypeVar("T")


class Service:
    """Runs a worker's requests. It logs each, audits some, or calibrates on each if DBCACHE_CALIBRATE names a file."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._profile_path = _profile_path(os.environ)
        self._floor = _floor(os.environ)
        self._calibrations: dict[tuple[Identity, ...], TrafficCalibration] = {}  # a cache may be enabled anew

    @property
    def calibrates(self) -> bool:
        return self._profile_path is not None

    def may_replay(self, cache: "dbcache.Cache") -> bool:
        """Whether `run` may call `generate` more than once, so that it must restore what the request changes."""
        return self.calibrates or cache.config.audit > 0

    def announce(self, config: DBCacheConfig) -> None:
        """The start-up line."""
        line = f"dbcache takes cache-dit's place, with {config.to_python()}"
        if self.calibrates:
            line += f"; each request runs uncached, and calibrates {self._profile_path}"
        self._log(f"{line} for {self._floor}" if self._floor.limits else line)

    def run(
        self,
        cache: "dbcache.Cache",
        generate: Callable[[], T],
        *,
        pictures: Callable[[T], Any] | None = None,
    ) -> T:
        """Not for warm-ups. If `generate` is called several times, the last is uncached, and gives the result.

        Args:
            generate: It holds the `cache.request`. Each call gets the noise that the first one drew.
            pictures: Turns the result into a batch of pictures in [0, 1], and changes nothing. Every rank calls it.
        """
        if self._profile_path is not None:
            return self._calibrate(cache, generate, pictures, self._profile_path)
        before = cache.stats
        result = cache.audited(generate, pictures)
        self._log(f"dbcache: {'a single step is never cached' if cache.stats is before else cache.stats.summary}")
        return result

    def _calibrate(
        self, cache: "dbcache.Cache", generate: Callable[[], T], pictures: Callable[[T], Any] | None, path: Path
    ) -> T:
        """Only the uncached run can fail the request."""
        from dbcache.calibration.own_loop import trials_under

        trials = trials_under(cache, generate, pictures)
        try:
            calibration = self._calibration_of(cache)
            calibration.add(trials)
            self._log(f"dbcache: {calibration.save(path)}")
        except Exception as error:
            self._log(f"dbcache: WARNING: this request is answered uncached, but its calibration failed: {error}")
        return trials.uncached_result()

    def _calibration_of(self, cache: "dbcache.Cache") -> "TrafficCalibration":
        from dbcache.calibration.own_loop import TrafficCalibration

        target = cache._installation.target
        experts = target.ranks().of_first(target.identities())
        key = tuple(each.model_copy(update={"biases": ()}) for each in experts.values())  # offloading may hide those
        if key not in self._calibrations:
            speedup = cache.config.speedup if cache.config.rule == "speedup" and not self._floor.limits else None
            speedups = [speedup] if speedup and speedup > 1 else None
            self._calibrations[key] = TrafficCalibration(experts, target.ranks(), speedups, self._floor)
        return self._calibrations[key]


def _profile_path(variables: Mapping[str, str]) -> Path | None:
    if not unquote(variables.get(CALIBRATE, "")):
        return None
    path = Path(unquote(variables[CALIBRATE])).expanduser().absolute()
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{CALIBRATE} is {variables[CALIBRATE]!r}, but must name a file in a folder that is writable")
    check_replaceable(path, CALIBRATE)
    return path


def _floor(variables: Mapping[str, str]) -> Floor:
    limits = {}
    for name, metric in FLOOR_LIMITS.items():
        if not (text := unquote(variables.get(name, ""))):
            continue
        if not unquote(variables.get(CALIBRATE, "")):
            raise ValueError(
                f"{name} sets the floor of a calibration, and needs {CALIBRATE} beside it. To serve with a floor that "
                "was calibrated, set DBCACHE_PROFILE alone"
            )
        try:
            limits[metric] = float(text)
        except ValueError:
            limits[metric] = math.nan
        if not math.isfinite(limits[metric]):
            raise ValueError(f"{name} is {text!r}, but must be a number")
    return Floor(**limits)
