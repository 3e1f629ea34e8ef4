"""Tuning the plans: some requests fit a clock and shifts, and later ones choose between those and the default."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from dbcache.calibration import verdict
from dbcache.calibration.clocks import CLOCKS, ClockFit
from dbcache.calibration.shifts import Mixes, Plan, ShiftFit
from dbcache.calibration.trials import Outcome, Probe
from dbcache.calibration.verdict import Pair
from dbcache.config.conditions import MAX_STEPS
from dbcache.config.findings import FittedClock, Tuning
from dbcache.forecast.plan import best_plan, steps_within
from dbcache.forecast.prior import Clock, Prior, default_clock
from dbcache.stepcache.planner import FEWEST_OF_A_LONG_RUN, FEWEST_STEPS

SPEEDUPS = (3.0, 4.0)
FOR_FEW_STEPS = (2.0, 1.33)  # where the usual speedups would leave too few
MILD_SPEEDUP = 2.0


class Setting(NamedTuple):
    """Of one trial."""

    speedup: float
    clock: Clock | None = None
    plan: Plan = ()  # only beside mixes
    mixes: Mixes = ()

    def tuning(self, steps: int) -> Tuning:
        digits = "".join("1" if step in self.plan else "0" for step in range(steps)) if self.plan else ""
        return Tuning(speedup=self.speedup, plan=digits, mixes=self.mixes)


def read_speedups(speedups: Any) -> list[float] | None:
    if speedups is None:
        return None
    given = list(speedups) if isinstance(speedups, Iterable) else []
    if not given or not all(isinstance(each, Real) and 1 < float(each) <= MAX_STEPS for each in given):
        raise ValueError(f"speedups is {speedups!r}, but must be a list of numbers above 1, such as [3, 5]")
    return list(dict.fromkeys(map(float, given)))


def plan_of(setting: Setting, probe: Probe) -> Plan:
    """The steps that it will compute. Two clocks often give one plan, which then needs only one trial."""
    if setting.plan:
        return setting.plan
    count = max(steps_within(probe.steps, setting.speedup), 2 if probe.path.switch else 1)
    prior = Prior(probe.path, probe.conditions.size, setting.clock)
    return (0, *best_plan(prior, 0, 1, count - 1, probe.required))


class Tuner:
    """At each `decide`, the candidates of the time before meet the default on the requests that have come since."""

    def __init__(self, speedups: Sequence[float] | None, first: Probe) -> None:
        """Shifts are fitted for the schedule of the `first` request."""
        self._speedups = speedups
        self._first = first
        self._requests = 0
        self._on_schedule = 0  # the requests that share the first one's
        self._clock_fit = ClockFit(default_clock(first.conditions.size))
        self._shift_fits = {speedup: ShiftFit() for speedup in self.speedups_for(first)}
        self._candidate_clock: Clock | None = None
        self._candidate_shifts: list[Setting] = []
        self._clock_pairs: list[Pair] = []
        self._many_step_pairs: list[Pair] = []  # of the clock's trials that computed as many steps as a long run needs
        self._shift_pairs: dict[Setting, list[Pair]] = {}
        self._clock_pairs_at: dict[float, list[Pair]] = {}  # on the shifts' schedule, by speedup
        self.clock: FittedClock | None = None
        self._winners: dict[float, Tuning] = {}

    @property
    def tunings(self) -> tuple[Tuning, ...]:
        """For each speedup, unless the requests share no schedule."""
        if 2 * self._on_schedule <= self._requests:
            return ()
        return tuple(self._winners.get(speedup, Tuning(speedup=speedup)) for speedup in self._shift_fits)

    def speedups_for(self, probe: Probe) -> list[float]:
        if self._speedups is not None:
            return list(self._speedups)
        usual = [each for each in SPEEDUPS if steps_within(probe.steps, each) >= FEWEST_STEPS]
        return usual or [each for each in FOR_FEW_STEPS if steps_within(probe.steps, each) >= FEWEST_STEPS][:1]

    def settings_to_try(self, probe: Probe, *, fits: bool) -> Iterator[Setting]:
        """The most needed come first: those that check a candidate, and then those that the fits learn from."""
        speedups = self._speedups_in_turn(probe)
        shifts = self._candidate_shifts if self._has_schedule(probe) else []
        for speedup in speedups:
            candidates = [each for each in shifts if each.speedup == speedup]
            if self._candidate_clock is not None:
                candidates.append(Setting(speedup, self._candidate_clock))
            if candidates:
                yield from [Setting(speedup), *candidates]
        if self._candidate_clock is not None and (milder := self._speedup_with_many_steps(probe)):
            yield from [Setting(milder), Setting(milder, self._candidate_clock)]
        if not fits or not speedups:
            return
        yield Setting(speedups[0])
        if self._has_schedule(probe):
            yield from self._fitted_shifts()
        yield from (Setting(speedups[0], clock) for clock in self._clock_fit.most_promising_first())

    def add(self, probe: Probe, outcomes: Mapping[Setting, Outcome], *, fits: bool) -> None:
        speedups = self._speedups_in_turn(probe)
        if self._candidate_clock is not None:
            checked = [Setting(speedup, self._candidate_clock) for speedup in speedups]
            self._clock_pairs += _pairs(outcomes, checked)
            if milder := self._speedup_with_many_steps(probe):
                self._many_step_pairs += _pairs(outcomes, [Setting(milder, self._candidate_clock)])
            for setting in checked if self._has_schedule(probe) else ():
                self._clock_pairs_at.setdefault(setting.speedup, []).extend(_pairs(outcomes, [setting]))
        for setting in self._candidate_shifts:
            self._shift_pairs.setdefault(setting, []).extend(_pairs(outcomes, [setting]))
        for clock in CLOCKS if fits and speedups else ():
            self._clock_fit.add(clock, verdict.quality_gains(_pairs(outcomes, [Setting(speedups[0], clock)])))
        for setting, outcome in outcomes.items() if fits and self._has_schedule(probe) else ():
            if setting.speedup in self._shift_fits:
                plan = tuple(outcome.plan.tolist())
                self._shift_fits[setting.speedup].add(probe.key, plan, outcome.gram, setting.mixes)
        self._requests += 1
        self._on_schedule += not self._first.conditions.differences(probe.conditions)

    def decide(self) -> None:
        self.clock = self._winning_clock()
        self._winners = {}
        for setting, pairs in self._shift_pairs.items():
            if verdict.wins(pairs) and (gain := verdict.gain_of(pairs)).gain > self._gain_so_far(setting.speedup):
                self._winners[setting.speedup] = setting.tuning(self._first.steps).model_copy(update=dict(gain))
        self._candidate_clock = self._clock_fit.leader
        self._candidate_shifts = [each for each in self._fitted_shifts() if each.mixes]
        self._clock_pairs = []
        self._many_step_pairs = []
        self._clock_pairs_at = {}
        self._shift_pairs = {}

    def _winning_clock(self) -> FittedClock | None:
        """With very few computed steps, other clocks do best. One that was only seen to gain there is kept to those."""
        if self._candidate_clock is None or not verdict.wins(self._clock_pairs):
            return None
        carries_over = bool(self._many_step_pairs) and verdict.quality_gains(self._many_step_pairs).mean() > 0
        return FittedClock(
            **self._candidate_clock._asdict(),
            **dict(verdict.gain_of(self._clock_pairs)),
            most_computed_steps=None if carries_over else FEWEST_OF_A_LONG_RUN - 1,
        )

    def _gain_so_far(self, speedup: float) -> float:
        """Of what has won at this speedup, on the schedule of the shifts."""
        if speedup in self._winners:
            return self._winners[speedup].gain
        pairs = self._clock_pairs_at.get(speedup)
        return verdict.gain_of(pairs).gain if self.clock and pairs else 0

    def _speedup_with_many_steps(self, probe: Probe) -> float | None:
        speedups = [*sorted(self.speedups_for(probe)), MILD_SPEEDUP]
        return next((each for each in speedups if steps_within(probe.steps, each) >= FEWEST_OF_A_LONG_RUN), None)

    def _has_schedule(self, probe: Probe) -> bool:
        """Whether a request has the schedule of the shifts, as at least half of those before it had."""
        return 2 * self._on_schedule >= self._requests and not self._first.conditions.differences(probe.conditions)

    def _speedups_in_turn(self, probe: Probe) -> list[float]:
        """Each request begins with another, since its budget may not reach them all."""
        speedups = self.speedups_for(probe)
        start = self._requests % max(len(speedups), 1)
        return speedups[start:] + speedups[:start]

    def _fitted_shifts(self) -> list[Setting]:
        """For the plans of the leading clock and of the default. Until a plan has shifts, it stands alone."""
        settings = []
        for clock in (self._clock_fit.leader, None):
            for speedup, fit in self._shift_fits.items():
                plan = plan_of(Setting(speedup, clock), self._first)
                mixes = fit.mixes(plan)
                settings.append(Setting(speedup, plan=plan, mixes=mixes) if mixes else Setting(speedup, clock))
        return list(dict.fromkeys(settings))


def _pairs(outcomes: Mapping[Setting, Outcome], settings: Sequence[Setting]) -> list[Pair]:
    """For each sample, over those of the settings that were tried beside their default."""
    tried = [each for each in settings if each in outcomes and Setting(each.speedup) in outcomes]
    own = zip(*(outcomes[each].samples for each in tried), strict=True)
    default = zip(*(outcomes[Setting(each.speedup)].samples for each in tried), strict=True)
    return list(map(Pair, own, default))
