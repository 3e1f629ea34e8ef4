"""The one driver of calibration. It takes requests one by one, and never needs an earlier one again."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from dbcache.adapters.distributed import SyncGroup
from dbcache.calibration.floor import COUNTS, Check, FloorSearch
from dbcache.calibration.scores import Scorer
from dbcache.calibration.shifts import Mixes, Plan
from dbcache.calibration.store import Store
from dbcache.calibration.trials import PROBED_STEPS, Probe, Trials
from dbcache.calibration.tuner import Setting, Tuner, plan_of
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.conditions import RequestRange
from dbcache.config.findings import FittedClock
from dbcache.config.profile import VERSION, Identity
from dbcache.forecast.plan import steps_within

MOST_WORK = 4  # uncached generations for each request, with its probe and its own uncached run


class Stages(NamedTuple):
    """Requests fit the plans up to the last decision but one, and check the floor after the last."""

    decisions: Sequence[int]  # the numbers of requests after which the tuner decides
    requests: int  # in all

    @classmethod
    def for_list(cls, tuning: int, checking: int) -> "Stages":
        """Half of the `tuning` requests fit, and the other half choose."""
        return cls([tuning // 2, tuning], tuning + checking)

    @classmethod
    def for_stream(cls, *, has_floor: bool) -> "Stages":
        """Nobody knows how many will come, so a profile is ready early, and gets better."""
        return cls([4, 8], 64) if has_floor else cls([1, 2, 4, 8, 16, 32], 32)

    def fits(self, index: int) -> bool:
        return index < self.decisions[-2]

    def tunes(self, index: int) -> bool:
        return index < self.decisions[-1]


class Cost(NamedTuple):
    runs: float
    computed_steps: float


class Trial(NamedTuple):
    """Settings that come to the same plan and mixes need only one run."""

    plan: Plan
    mixes: Mixes


class Calibrator:
    def __init__(
        self,
        experts: Mapping[str, Identity],
        ranks: SyncGroup,
        speedups: Sequence[float] | None,
        scorer: Scorer,
        stages: Stages,
    ) -> None:
        self.ranks = ranks
        self.floor = scorer.floor
        self.stages = stages
        self._experts = experts
        self._speedups = speedups
        self._scorer = scorer
        self._store = Store()
        self._probes: list[Probe] = []
        self._tuner: Tuner | None = None  # made with the first request
        self._floor_search: FloorSearch | None = None  # made with the first request that checks the floor

    @property
    def requests(self) -> int:
        return len(self._probes)

    @property
    def is_done(self) -> bool:
        return self.requests >= self.stages.requests

    @property
    def floor_samples(self) -> int:
        return self._floor_search.samples if self._floor_search else 0

    @property
    def profile(self) -> Profile:
        """So far."""
        if self._tuner is None:
            raise ValueError("no request has been calibrated on yet")
        floor = self._floor_search.result() if self._floor_search else None
        found = {"clock": self._tuner.clock, "tunings": self._tuner.tunings, "floor": floor}
        return self._profile_for(self._probes, self._probes[0], found)

    def has_seen(self, probe: Probe) -> bool:
        return any(probe.key == each.key for each in self._probes)

    def add(self, trials: Trials[Any], probe: Probe) -> None:
        """A request that fails or is cancelled leaves nothing behind."""
        tuner = self._tuner or Tuner(self._speedups, probe)
        if self.stages.tunes(self.requests):
            self._tune(tuner, trials, probe)
        else:
            self._check_floor(tuner, trials, probe)
        self._tuner = tuner
        self._probes.append(probe)
        if self.requests in self.stages.decisions:
            tuner.decide()

    def discard_trials(self) -> None:
        """Once no later calibration could want to resume from them."""
        for probe in self._probes if self.ranks.logs else ():
            self._store.discard(probe.key)

    def expected_cost(self, index: int, probe: Probe) -> Cost:
        """Of a request that will be added at this place, beyond its probe."""
        tuner = Tuner(self._speedups, probe)
        if self.stages.fits(index):
            counts = [len(trial.plan) for trial in _affordable(tuner, probe, fits=True)]
        elif self.stages.tunes(index):
            counts = 2 * [steps_within(probe.steps, speedup) for speedup in tuner.speedups_for(probe)]
        else:
            counts = 3 * [probe.steps // 2]
        return Cost(len(counts) + 1, min(sum(counts), _budget(probe)) + probe.steps)

    def _tune(self, tuner: Tuner, trials: Trials[Any], probe: Probe) -> None:
        fits = self.stages.fits(self.requests)
        # Ranks may round differently, and must still run the same trials.
        alike = list(self.ranks.of_first(_affordable(tuner, probe, fits=fits)).values())
        configs = [self._config_of(settings[0], probe) for settings in alike]
        outcomes = trials.measure(probe, configs, self._scorer, self.ranks, self._store)
        by_setting = {each: outcome for settings, outcome in zip(alike, outcomes, strict=True) for each in settings}
        tuner.add(probe, by_setting, fits=fits)

    def _check_floor(self, tuner: Tuner, trials: Trials[Any], probe: Probe) -> None:
        search = self._floor_search or FloorSearch(self.floor, self._counts_for_floor(probe))
        counts = search.counts_to_try(probe.steps, _budget(probe))
        found = self.ranks.of_first({"clock": tuner.clock, "tunings": tuner.tunings})
        profile = self._profile_for([probe], (self._probes or [probe])[0], found)
        configs = [DBCacheConfig(computed_steps=count, profile=profile) for count in counts]
        outcomes = trials.measure(probe, configs, self._scorer, self.ranks, self._store)
        search.add(Check(probe, {count: each.samples for count, each in zip(counts, outcomes, strict=True)}))
        self._floor_search = search

    def _counts_for_floor(self, probe: Probe) -> Sequence[int]:
        if self._speedups is None:
            return COUNTS
        steps = round(median(each.steps for each in [*self._probes, probe]))
        return list({max(steps_within(steps, speedup), PROBED_STEPS) for speedup in self._speedups})

    def _config_of(self, setting: Setting, probe: Probe) -> DBCacheConfig:
        clock = None if setting.clock is None else FittedClock(**setting.clock._asdict())
        profile = self._profile_for([probe], probe, {"clock": clock, "tunings": (setting.tuning(probe.steps),)})
        return DBCacheConfig(speedup=setting.speedup, profile=profile)

    def _profile_for(self, served: Sequence[Probe], schedule: Probe, found: Mapping[str, Any]) -> Profile:
        return Profile(
            version=VERSION,
            experts=tuple(self._experts.items()),
            range=RequestRange.around(probe.conditions for probe in served),
            requests=len(served),
            **dict(schedule.conditions),
            **found,
        )


def _budget(probe: Probe) -> int:
    """The computed steps that a request's trials may take in all."""
    return (MOST_WORK - 1) * probe.steps - PROBED_STEPS


def _affordable(tuner: Tuner, probe: Probe, *, fits: bool) -> dict[Trial, list[Setting]]:
    """The trials that a request's budget pays for, each with the settings that it stands for."""
    trials: dict[Trial, list[Setting]] = {}
    for setting in tuner.settings_to_try(probe, fits=fits):
        trial = Trial(plan_of(setting, probe), setting.mixes)
        if trial in trials or sum(len(each.plan) for each in [*trials, trial]) <= _budget(probe):
            trials.setdefault(trial, []).append(setting)
    return trials
