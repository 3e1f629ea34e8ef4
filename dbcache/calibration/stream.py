"""Calibration on requests that come one by one, and cannot be run again later."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dbcache.calibration.trials import Call, Case, Generate, Workshop, unfit
from dbcache.calibration.tuner import ROUNDS, SPEEDUPS, Tuner, read_speedups, tuners_for
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.findings import Tuning
from dbcache.files import keep_copy
from dbcache.hooks import bound
from dbcache.stats import logger
from dbcache.stepcache.recording import Recording, current_recording

if TYPE_CHECKING:
    from dbcache.api import Cache

FEWEST_TO_REPLACE, MOST_REQUESTS = 8, 32


class Calibration:
    """Calibrates on requests that you run yourself, as in a serving stack.

    profile = Calibration(cache, speedups=[3]).add(lambda: generate(prompt, seed=0))
    """

    def __init__(self, cache: "Cache", speedups: Iterable[float] | None = None) -> None:
        target = cache._installation.target
        self.stream = Stream(Workshop(target.identities(), target.ranks()), speedups)

    def add(self, generate: Callable[[], Any]) -> Profile:
        """The profile so far. `generate` is called many times, the last uncached, and must start from one noise."""

        def run(recording: Recording, decode: bool) -> None:
            with bound(current_recording, recording):
                generate()

        return self.stream.add(run)


class Stream:
    """Each request checks what earlier ones have found, and then adds to it.

    A verdict falls after 2, 4, 8, 16 and 32 requests, on the later half of them.
    """

    def __init__(self, shop: Workshop, speedups: Iterable[float] | None) -> None:
        tuners = tuners_for(read_speedups(SPEEDUPS if speedups is None else speedups), shop)
        self._shop, self._cases, self._has_saved = shop, list[Case](), False
        self._challengers: dict[Tuner, list[Tuning]] = {tuner: [] for tuner in tuners}
        self._chosen = {tuner: tuner.default for tuner in tuners}

    @property
    def requests(self) -> int:
        return len(self._cases)

    def add(self, generate: Generate) -> Profile:
        if self.requests < MOST_REQUESTS:
            call = Call(generate, self._shop)
            if why := unfit(call, self._cases):
                logger.warning("this request does not calibrate, since %s", why)
            else:
                self._learn_whole(Case.of(call))
        generate(Recording(DBCacheConfig(enabled=False)), False)
        return self.profile

    @property
    def profile(self) -> Profile:
        return self._cases[0].call.profile.model_copy(update={"tunings": tuple(self._chosen.values())})

    def save(self, path: Path) -> str:
        """Returns a line for the log. An older profile stays until this one has had a fair trial."""
        older = not self._has_saved and path.exists() and path.stat().st_size > 0
        if older and self.requests < FEWEST_TO_REPLACE:
            return f"calibrated on {self.requests} requests; the older {path} stays until the {FEWEST_TO_REPLACE}th"
        kept = f", and kept the older as {keep_copy(path).name}" if older and self._shop.ranks.logs else ""
        if self._shop.ranks.logs:
            self.profile.save(path)
        self._has_saved = True
        return f"calibrated on {self.requests} requests, wrote {path}{kept}: {self.profile.finding}"

    def _learn_whole(self, case: Case) -> None:
        """A request that fails or is cancelled leaves nothing behind."""
        try:
            self._learn(case)
        except BaseException:
            for tuner in self._chosen:
                tuner.forget(case)
            raise
        finally:
            case.call.close()

    def _learn(self, case: Case) -> None:
        cases, found = [*self._cases, case], {}
        decides = len(cases).bit_count() == 1
        for tuner, challengers in self._challengers.items():
            for tuning in challengers:
                case.call.trial(tuning)
            trials = int(tuner.trials_for(case.call, last_uncached=True)) - 1 - len(challengers)
            found[tuner] = tuner.learn(
                [case], trials, max(min(ROUNDS, trials - 1), 0) if decides and self._cases else 0
            )
        if decides:
            unseen = cases[len(cases) // 2 :]
            if self._cases:
                self._chosen = {tuner: tuner.choose(each, unseen) for tuner, each in self._challengers.items()}
            self._challengers = found
        self._cases = cases
        for each in cases if len(cases) == MOST_REQUESTS else ():
            each.call.discard()
