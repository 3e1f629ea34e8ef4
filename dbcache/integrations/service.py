"""Running a serving stack's requests. Importing this file does not import torch."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import dbcache
from dbcache.config import DBCacheConfig
from dbcache.config.fields import unquote
from dbcache.config.profile import check_replaceable
from dbcache.config.variables import CALIBRATE

T = TypeVar("T")


class Service:
    """Runs a worker's requests: it logs each, and calibrates on each if DBCACHE_CALIBRATE names a file."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._profile_path = _profile_path(os.environ)
        self._calibrations: dict[dbcache.Cache, dbcache.Calibration] = {}

    @property
    def calibrates(self) -> bool:
        return self._profile_path is not None

    def announce(self, config: DBCacheConfig) -> None:
        """The start-up line."""
        calibrating = f"; each request runs uncached, and calibrates {self._profile_path}" if self.calibrates else ""
        self._log(f"dbcache takes cache-dit's place, with {config.to_python()}{calibrating}")

    def run(self, cache: "dbcache.Cache", generate: Callable[[], T], generators: Iterable[Any] = ()) -> T:
        """Not for warm-ups. `generate` holds the `cache.request`, and draws any noise from `generators`."""
        if self._profile_path is None:
            before = cache.stats
            result = generate()
            self._log(f"dbcache: {'a single step is never cached' if cache.stats is before else cache.stats.summary}")
            return result

        latest: list[T] = []
        noise = [(generator, generator.get_state()) for generator in generators]

        def generate_again() -> None:
            for generator, state in noise:
                generator.set_state(state)
            latest[:] = [generate()]

        if cache not in self._calibrations:
            speedup = cache.config.speedup if cache.config.rule else None
            self._calibrations[cache] = dbcache.Calibration(cache, [speedup] if speedup and speedup > 1 else None)
        self._calibrations[cache].add(generate_again)
        self._log(f"dbcache: {self._calibrations[cache].stream.save(self._profile_path)}")
        return latest[0]


def _profile_path(variables: Mapping[str, str]) -> Path | None:
    if not unquote(variables.get(CALIBRATE, "")):
        return None
    path = Path(unquote(variables[CALIBRATE])).expanduser().absolute()
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{CALIBRATE} is {variables[CALIBRATE]!r}, but must name a file in a folder that is writable")
    check_replaceable(path, CALIBRATE)
    return path
