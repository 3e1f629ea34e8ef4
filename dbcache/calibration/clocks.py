"""Fitting the clock on all requests together: which clocks to try, and which one leads."""

import math
from collections.abc import Iterable

from dbcache.calibration.verdict import USUAL_SPREAD
from dbcache.forecast.prior import Clock

# From plans that compute late to plans that compute early. They span the default's clocks for every size of latent,
# and go beyond those at both ends. Finer steps would be lost in the spread between samples, which is 2 to 6 dB.
CLOCKS = (
    Clock(onset=0.3, growth=0.1, detail=0, tail=0.05),
    Clock(onset=0.12, growth=0.4, detail=0, tail=0.05),
    Clock(onset=0.04, growth=0.8, detail=0, tail=0.02),
    Clock(onset=0.022, growth=1.5, detail=1.2, tail=0.1),
    Clock(onset=0.012, growth=2.9, detail=120, tail=0.1),
    Clock(onset=0.012, growth=2.9, detail=20, tail=0.1),
    Clock(onset=0.012, growth=2.9, detail=3, tail=0.1),
)
CAUTION = 0.4  # dB for each unit of distance from the default. Of two that gain alike, the nearer carries over better


class ClockFit:
    def __init__(self, default: Clock) -> None:
        self._default = default
        self._gains: dict[Clock, list[float]] = {clock: [] for clock in CLOCKS}  # over the default, for each sample

    def add(self, clock: Clock, gains: Iterable[float]) -> None:
        self._gains[clock].extend(gains)

    @property
    def leader(self) -> Clock | None:
        """None while the default leads."""
        gaining = [clock for clock in CLOCKS if self._expected_gain(clock) > 0]
        return max(gaining, key=lambda each: self._expected_gain(each) - CAUTION * self._distance(each), default=None)

    def most_promising_first(self) -> list[Clock]:
        """A request may have the budget for only some. Those that were seldom tried get the benefit of the doubt."""

        def best_case(clock: Clock) -> float:
            samples = len(self._gains[clock])
            return self._expected_gain(clock) + 2 * USUAL_SPREAD / math.sqrt(samples) if samples else math.inf

        return sorted(CLOCKS, key=best_case, reverse=True)

    def _expected_gain(self, clock: Clock) -> float:
        """One more sample with no gain is counted, so that a single lucky one does not lead."""
        return sum(self._gains[clock]) / (len(self._gains[clock]) + 1)

    def _distance(self, clock: Clock) -> float:
        return abs(math.log(clock.onset / self._default.onset)) + abs(clock.growth - self._default.growth)
