"""The quality that a profile gives at each speedup, and the fastest that holds a floor."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from rich.console import Console
from rich.progress import track

from dbcache.api import disable_cache, enable_cache
from dbcache.bench.metrics import Array, Score, score
from dbcache.bench.pipelines import Call, generate
from dbcache.config import DBCacheConfig
from dbcache.distributed import is_main
from dbcache.engine.budget import FEWEST_STEPS
from dbcache.profile import Profile

SPEEDUPS = (2, 3, 4, 5)
_FINE = (1.25, 1.5, 2.5, 3.5, 6, 8)  # tried as well where a floor is to be met


class Tradeoff:
    def __init__(self, pipe: Any, profile: Profile, calls: Sequence[Call], *, fine: bool) -> None:
        self._pipe, self._profile = pipe, profile
        steps = len(profile.levels)
        by_count = {int(steps / speedup): speedup for speedup in (*(_FINE if fine else ()), *SPEEDUPS)}
        speedups = sorted(speedup for count, speedup in by_count.items() if count >= FEWEST_STEPS)
        self._scores: dict[float, list[Score]] = {speedup: [] for speedup in speedups}
        for call in track(calls, "Scoring", console=Console(stderr=True), disable=not is_main()):
            reference = generate(pipe, call)
            for speedup, scores in self._scores.items():
                scores.append(self._score(speedup, call, reference))

    def table(self) -> str:
        if not self._scores:
            return f"{len(self._profile.levels)} steps are too few for any speedup."
        lines = ["", "speedup   PSNR, dB   worst     SSIM   worst"]
        for speedup, scores in self._scores.items():
            psnr, ssim = [each.psnr for each in scores], [each.ssim for each in scores]
            lines.append(f"{speedup:7g} {mean(psnr):10.1f} {min(psnr):7.1f} {mean(ssim):8.3f} {min(ssim):7.3f}")
        return "\n".join([*lines, "", "The speedup is counted work. `dbcache bench` measures the clock."])

    def fastest(self, min_psnr: float | None, min_ssim: float | None, also: Sequence[Call]) -> float | None:
        """The highest speedup that holds the floors on every scored call, and on those in `also`."""

        def holds(found: Score) -> bool:
            return (min_psnr is None or found.psnr >= min_psnr) and (min_ssim is None or found.ssim >= min_ssim)

        passing = [speedup for speedup, scores in self._scores.items() if all(map(holds, scores))]
        references = [generate(self._pipe, call) for call in also] if passing else []
        for speedup in reversed(passing):
            if all(holds(self._score(speedup, *pair)) for pair in zip(also, references, strict=True)):
                return speedup
        return None

    def _score(self, speedup: float, call: Call, reference: Array) -> Score:
        enable_cache(self._pipe, DBCacheConfig(speedup=speedup, profile=self._profile))
        try:
            return score(reference, generate(self._pipe, call))
        finally:
            disable_cache(self._pipe)
