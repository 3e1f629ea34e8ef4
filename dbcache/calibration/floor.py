"""The fewest computed steps with which every unseen sample holds a floor."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from dbcache.bench.floor import Floor
from dbcache.calibration.scores import Score
from dbcache.calibration.trials import Probe
from dbcache.config.conditions import MAX_STEPS, RequestRange
from dbcache.config.findings import StepFloor

_COARSE = takewhile(lambda steps: steps < MAX_STEPS, (round(10 * 1.17**power) for power in count()))
COUNTS = (3, 4, 5, 6, 7, 8, *_COARSE)  # of computed steps
_NEAREST = 4  # the counts that a request tries first. Beyond them, it begins with every second one


class FloorMissed(ValueError):
    """Only the uncached run held the floor."""


class Check(NamedTuple):
    probe: Probe
    scores: Mapping[int, Sequence[Score]]  # of each sample, by the number of computed steps


class FloorSearch:
    """Each request starts at the count that the earlier ones need, and tries as many higher ones as it can afford.

    The floor is the highest count that any request needs. A request that held the floor with fewer steps is taken to
    hold it with more, unless it was seen to miss.
    """

    def __init__(self, floor: Floor, counts: Sequence[int]) -> None:
        self._floor = floor
        self._counts = sorted(counts)
        self._checks: list[Check] = []
        self._needed = self._counts[0]

    @property
    def samples(self) -> int:
        return sum(len(check.probe.noise) for check in self._checks)

    def counts_to_try(self, steps: int, budget: int) -> list[int]:
        """The most useful ones that add up to no more than the `budget`."""
        counts = [each for each in self._counts if self._needed <= each < steps]
        chosen: list[int] = []
        for each in [*counts[:_NEAREST], *counts[_NEAREST + 1 :: 2], *counts[_NEAREST::2]]:
            if sum(chosen) + each <= budget:
                chosen.append(each)
        return chosen

    def add(self, check: Check) -> None:
        self._checks.append(check)
        missed = [steps for steps, scores in check.scores.items() if any(map(self._floor.misses, scores))]
        held = [steps for steps in check.scores if steps > max(missed, default=0)]
        self._needed = max(self._needed, min(held, default=check.probe.steps))

    def result(self) -> StepFloor | None:
        """None if no request could skip a step."""
        probes = [check.probe for check in self._checks]
        speedup = sum(each.steps for each in probes) / max(sum(min(each.steps, self._needed) for each in probes), 1)
        if speedup <= 1:
            return None
        return StepFloor(
            computed_steps=self._needed,
            speedup=round(speedup, 3),
            limits=str(self._floor),
            samples=self.samples,
            promised_psnr=self._promised_psnr(),
            range=RequestRange.around(each.conditions for each in probes),
            weights=tuple(dict.fromkeys(each.weights for each in probes)),
        )

    def _promised_psnr(self) -> float:
        """An audit measures the PSNR alone. The lowest that was seen is promised for the same share as the floor."""
        if self._floor.psnr is not None:
            return self._floor.psnr
        seen = []
        for check in self._checks:
            tried = [steps for steps in check.scores if steps <= self._needed < check.probe.steps]
            seen += [score.psnr for score in check.scores[max(tried)]] if tried else []
        return round(min(seen, default=0), 1)
