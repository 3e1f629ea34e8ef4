"""The audit: a share of the requests runs twice from the same noise, cached and uncached, and the two are compared."""

import logging
import math
import random
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dbcache import hooks
from dbcache.adapters.pictures import (
    IDENTICAL,
    Sample,
    are_finite,
    are_pictures,
    on_unit_scale,
    read_samples,
    sample_psnr,
)
from dbcache.adapters.replay import Replay
from dbcache.config.findings import HeldFloor
from dbcache.engine.installation import Installation, auditable
from dbcache.stats import Note, Stats, logger
from dbcache.stepcache.profiles import OUTSIDE_FLOOR

T = TypeVar("T")

WINDOW = 50  # the latest audited samples, on which a floor is judged
FALSE_ALARM = 0.01  # the chance of so many misses under a floor that still holds

_chance = random.SystemRandom()  # which no seed reaches
_lock = threading.Lock()
_misses: dict[HeldFloor, deque[bool]] = {}  # by floor, since a server may enable the cache anew for each request


class Comparison(NamedTuple):
    psnr: list[float]
    of_pictures: bool


def run_audited(
    installation: Installation,
    generate: Callable[[], T],
    *,
    pictures: Callable[[T], Any] | None = None,
    copy: Callable[[], Callable[[], T]] | None = None,
) -> T:
    """Run a request, and audit it if its turn has come. The result is then the uncached one.

    A request that has a `copy` runs first, as if there were no audit, and its copy is then cached. Any other runs
    uncached last, since it may leave its result in its host's state.
    """
    if installation in auditable.get():  # an outer caller has decided
        return generate()
    with hooks.bound(auditable, (*auditable.get(), installation)):
        if not _is_due(installation):
            return generate()
        audit = _Audit(installation, pictures)
        if copy is None:
            audit.run_cached(generate)
            result = audit.run_uncached(generate)
        else:
            generate_copy = copy()
            result = audit.run_uncached(generate)
            audit.run_cached(generate_copy)
        audit.report()
        return result


def chance_of_misses(misses: int, samples: int, share: float) -> float:
    """Of so many or more, if a `share` of all samples holds."""
    counts = range(misses, samples + 1)
    return sum(math.comb(samples, count) * (1 - share) ** count * share ** (samples - count) for count in counts)


def _is_due(installation: Installation) -> bool:
    config = installation.config_in_force()
    if not (config.enabled and config.audit):
        return False
    ranks = installation.target.ranks()
    ranks.require_same({"audit": config.audit})
    return ranks.of_first(_chance.random()) < config.audit


class _Audit:
    """Only the uncached run can fail the request. Any other fault becomes a note."""

    def __init__(self, installation: Installation, pictures: Callable[[Any], Any] | None) -> None:
        self._installation = installation
        self._config = installation.config_in_force()
        self._ranks = installation.target.ranks()
        self._pictures = pictures
        self._replay = Replay()
        self._cached_stats: list[Stats] = []
        self._uncached_stats: list[Stats] = []
        self._cached: list[Sample] = []
        self._uncached: list[Sample] = []
        self._fault: str | None = None

    def run_cached(self, generate: Callable[[], Any]) -> None:
        if not all(stats.completed for stats in self._uncached_stats):  # the caller has interrupted it
            return
        try:
            with self._installation.holding_reports(self._cached_stats):
                result = self._replay.run(generate)
        except Exception as error:
            self._cached_stats = []
            self._fault = f"the cached run raised {type(error).__name__}: {error}"
            return
        self._cached = self._read(result)

    def run_uncached(self, generate: Callable[[], T]) -> T:
        installation = self._installation
        try:
            with installation.holding_reports(self._uncached_stats), installation.override({"enabled": False}):
                result = self._replay.run(generate)
        except BaseException:
            self._publish(self._uncached_stats)
            raise
        self._uncached = self._read(result)
        return result

    def report(self) -> None:
        """The stats are those of the cached run, since that is what the PSNR is of."""
        loops = self._cached_stats + self._uncached_stats
        comparison, fault = self._ranks.of_first((self._compare(), self._fault))
        if not loops or not all(stats.completed for stats in loops):
            self._publish(self._uncached_stats)
            return
        reported = self._cached_stats or self._uncached_stats
        stats = reported[-1]
        if comparison is None:
            self._note(stats, Note("audit_failed", f"the audit measured nothing, since {fault}"))
        elif any(each.blocks_run < each.blocks_total for each in reported) or min(comparison.psnr) < IDENTICAL:
            # A request that the cache left alone says nothing of it, and would only raise the audits' mean.
            stats.audited_psnr = comparison.psnr
            if self._ranks.logs:
                logger.info("audit: %s", stats.summary)
            self._check_floor(stats, comparison)
        self._publish(reported)

    def _read(self, result: Any) -> list[Sample]:
        """Every rank takes part in decoding, and the first one compares."""
        pictures = self._pictures
        try:
            decoded = result if pictures is None else self._replay.run(lambda: pictures(result))
            return read_samples(decoded) if self._ranks.logs else []
        except Exception as error:
            self._fault = f"its result could not be read ({error})"
            return []

    def _compare(self) -> Comparison | None:
        if not self._cached or not self._uncached:
            return None
        if [each.shape for each in self._cached] != [each.shape for each in self._uncached]:
            self._fault = "the two runs gave results of different shapes"
            return None
        if not are_finite(self._uncached):
            self._fault = "the uncached result holds NaN or infinity"
            return None
        of_pictures = are_pictures(self._uncached)
        pairs = zip(self._uncached, self._cached, strict=True)
        return Comparison([sample_psnr(*on_unit_scale(*pair, is_picture=of_pictures)) for pair in pairs], of_pictures)

    def _check_floor(self, stats: Stats, comparison: Comparison) -> None:
        floor = self._config.floor
        if floor is None or floor.promised_psnr is None or OUTSIDE_FLOOR in stats.note_codes:
            return
        if not comparison.of_pictures:
            text = "the audit compared latents, so it cannot tell whether the floor holds. Have it compare pictures"
            self._note(stats, Note("audit_of_latents", text))
            return
        missed = [psnr < floor.promised_psnr for psnr in comparison.psnr]
        with _lock:
            window = _misses.setdefault(floor, deque(maxlen=WINDOW))
            window.extend(missed)
            misses = sum(window)
            samples = len(window)
        if not any(missed):
            return
        limit = f"{floor.promised_psnr:g} dB"
        self._note(stats, Note("floor_missed", f"an audited sample was below {limit}", warns=False))
        if chance_of_misses(misses, samples, floor.share) < FALSE_ALARM:
            text = (
                f"the floor no longer holds: {misses} of the last {samples} audited samples were below {limit}, where "
                f"{math.floor(100 * floor.share)}% should hold it. Calibrate again, on today's requests"
            )
            self._note(stats, Note("floor_broken", text))

    def _note(self, stats: Stats, note: Note) -> None:
        if stats.add(note) and self._ranks.logs:
            logger.log(logging.WARNING if note.warns else logging.INFO, "%s", note.text)

    def _publish(self, reported: list[Stats]) -> None:
        for stats in reported:
            self._installation.report(self._installation.publish(stats))
