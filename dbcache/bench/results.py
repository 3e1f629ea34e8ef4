"""The contents of results.json: what was measured, and the summaries that follow from it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

from pydantic import BaseModel, computed_field
from typing_extensions import Self

from dbcache.bench.floor import DEFAULT_FLOOR, SIGNS, Floor
from dbcache.bench.metrics import Score
from dbcache.files import whole

UNCACHED = "uncached"
DBCACHE = "dbcache"
FEWER_STEPS = "fewer steps"


class Work(BaseModel):
    """What ran in one generation."""

    per_step: list[int]  # multiply-adds inside the blocks
    steps: dict[str, int]  # of each expert
    passes: int  # calls of an expert


class Sample(Score):
    """One call under one setting, against the same call uncached."""

    work: int
    uncached_work: int
    perceptual: float | None = None
    cache_bytes: int | None = None


class Clock(BaseModel):
    """One timed generation, in seconds."""

    loop: float
    total: float
    stages: dict[str, float]
    steps: int
    peak_bytes: int | None


class Timing(Clock):
    """A timed generation, and the uncached one of the same round."""

    uncached_loop: float
    uncached_total: float


class Spread(BaseModel):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> Self:
        return cls(median=median(values), low=min(values), high=max(values))

    def __str__(self) -> str:
        return f"{self.median:.2f}x" + (f" ({self.low:.2f}-{self.high:.2f})" if self.low < self.high else "")


class Quality(BaseModel):
    """Means over the calls, and the worst of them."""

    counted_speedup: float
    psnr: float
    ssim: float
    detail: float | None  # None unless every call has it, so that all the means are of the same calls
    worst_psnr: float
    worst_ssim: float
    worst_call: int
    worst_frame_psnr: float
    flicker: float | None
    perceptual: float | None
    worst_perceptual: float | None
    cache_bytes: int | None


class Speed(BaseModel):
    """Medians over the rounds."""

    loop_speedup: Spread
    total_speedup: Spread
    seconds_per_step: float
    stages: dict[str, float]
    peak_bytes: int | None


class Row(BaseModel):
    """One setting of one method."""

    method: str
    name: str
    default_warmup: bool = True
    python: str | None = None
    environment: dict[str, str] = {}
    error: str | None = None
    timeline: str = ""
    samples: dict[int, Sample] = {}
    timings: list[Timing] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> str:
        if self.error or not self.samples:
            return self.error or "not run"
        skipped = any(each.work < each.uncached_work for each in self.samples.values())
        return "ok" if skipped or self.method == UNCACHED else "skips nothing"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def quality(self) -> Quality | None:
        if self.error or not (samples := list(self.samples.values())):
            return None

        def known(name: str) -> list[Any]:
            return [value for each in samples if (value := getattr(each, name)) is not None]

        return Quality(
            counted_speedup=sum(known("uncached_work")) / sum(known("work")),
            psnr=fmean(known("psnr")),
            ssim=fmean(known("ssim")),
            detail=fmean(known("detail")) if len(known("detail")) == len(samples) else None,
            worst_psnr=min(known("psnr")),
            worst_ssim=min(known("ssim")),
            worst_call=min(self.samples, key=lambda call: self.samples[call].psnr),
            worst_frame_psnr=min(known("worst_frame_psnr")),
            flicker=fmean(known("flicker")) if known("flicker") else None,
            perceptual=fmean(known("perceptual")) if known("perceptual") else None,
            worst_perceptual=max(known("perceptual"), default=None),
            cache_bytes=max(known("cache_bytes"), default=None),
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speed(self) -> Speed | None:
        if self.error or not (rounds := self.timings):
            return None
        return Speed(
            loop_speedup=Spread.of([each.uncached_loop / each.loop for each in rounds]),
            total_speedup=Spread.of([each.uncached_total / each.total for each in rounds]),
            seconds_per_step=median(each.loop / each.steps for each in rounds),
            stages={name: median(each.stages.get(name, 0) for each in rounds) for name in rounds[0].stages},
            peak_bytes=max(each.peak_bytes or 0 for each in rounds) or None,
        )

    @property
    def title(self) -> str:
        return f"{self.method} {self.name}".strip()

    def holds(self, floor: Floor) -> bool:
        """Whether every call ran, and none breaks a limit."""
        return self.quality is not None and not any(map(floor.misses, self.samples.values()))

    def worst_first(self, floor: Floor) -> list[int]:
        """The calls' indices, by the number of limits that they break and then by the floor's first metric."""
        metric = next(iter(floor.limits), "psnr")

        def merit(index: int) -> tuple[int, float]:
            sample = self.samples[index]
            return -len(floor.misses(sample)), SIGNS[metric] * (getattr(sample, metric) or 0)

        return sorted(self.samples, key=merit)


class Results(BaseModel):
    version: Literal[1, 2, 3] = 3
    model: dict[str, str]
    calls: list[dict[str, Any]]
    packages: dict[str, str]
    hardware: dict[str, str]
    code: str  # a digest of the cache's source
    loops: dict[int, Work] = {}  # of each call, uncached
    rows: list[Row] = []
    floor: Floor = DEFAULT_FLOOR
    recommended: str | None = None  # the name of a dbcache row

    @classmethod
    def load(cls, path: str | Path) -> Self:
        results = cls.model_validate_json(Path(path).read_bytes())
        if results.version == 1:  # it had the default floor, and stored no recommendation
            best = results.fastest(results.of(DBCACHE))
            results.recommended = best.name if best else None
        results.version = 3  # it only adds each sample's detail, which may be absent
        return results

    def save(self, path: Path) -> None:
        with whole(path) as file:
            file.write(self.model_dump_json(indent=1).encode())

    def of(self, method: str) -> list[Row]:
        return [row for row in self.rows if row.method == method]

    def find(self, method: str, name: str) -> Row | None:
        return next((row for row in self.of(method) if row.name == name), None)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(row.method for row in self.rows if row.method not in (UNCACHED, DBCACHE)))

    @property
    def recommendation(self) -> Row | None:
        return self.find(DBCACHE, self.recommended) if self.recommended else None

    def fastest(self, rows: Iterable[Row]) -> Row | None:
        """Of the rows that skip work and hold the floor, the one with the highest counted speedup."""
        held = [(row.quality, row) for row in rows if row.quality and row.status == "ok" and row.holds(self.floor)]
        return max(held, key=lambda pair: (pair[0].counted_speedup, pair[0].psnr))[1] if held else None

    def label(self, index: int) -> str:
        """A call's number, seed and prompt."""
        call = self.calls[index]
        seed = f", {call['generator']}" if str(call.get("generator")).startswith("seed") else ""
        return f"#{index + 1}{seed}: {call.get('prompt') or 'no prompt'}"

    def frames_file(self, out: Path, name: str, suffix: str) -> Path:
        """The path of a reference or a preview. Its name depends on the model and the calls."""
        run = self.model_dump_json(include={"model", "calls"}) + self.packages.get("diffusers", "")
        return out / "frames" / (digest(f"{run}{name}".encode()) + suffix)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
