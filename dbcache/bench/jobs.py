"""The generations that a run still needs, and what each adds to the results."""

import gc
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from dbcache.bench import measure, report
from dbcache.bench.frontier import envelope, points
from dbcache.bench.methods import BASELINE, Setting
from dbcache.bench.metrics import score
from dbcache.bench.perceptual import Perceptual
from dbcache.bench.pipelines import Call, generate
from dbcache.bench.results import DBCACHE, Clock, Results, Row, Sample, Timing, Work
from dbcache.bench.ulysses import from_main
from dbcache.distributed import is_main

Redo = Literal["timings", "dbcache", "peers"]
Job = tuple[Setting, int]  # and the index of a call

UNFINISHED = "not finished"
NOT_RUN = Work(per_step=[], steps={}, passes=0)


@dataclass
class Bench:
    """The state of one run. Every rank generates; the main one scores and writes, and the rest follow it."""

    pipe: Any
    calls: Sequence[Call]
    out: Path
    results: Results
    distance: Perceptual | None
    warm: set[str] = field(default_factory=set)  # the methods that have run in this process
    uncached: Clock | None = None  # of the current round

    def row(self, setting: Setting) -> Row:
        if (row := self.results.find(setting.method, setting.name)) is None:
            self.results.rows.append(row := setting.new_row())
        return row

    def quality_jobs(self, settings: list[Setting], redo: Collection[Redo], perceptual: bool) -> list[Job]:
        """What is missing, failed before or is to be redone; the references come first."""
        dropped = [*(self.results.peers if "peers" in redo else ()), *({DBCACHE} & set(redo))]
        self.results.rows = [row for row in self.results.rows if row.method not in dropped]
        jobs = []
        for setting in settings:
            row = self.row(setting)
            if "timings" in redo:
                row.timings = []
            if perceptual:
                row.samples = {i: each for i, each in row.samples.items() if each.perceptual is not None}
            if setting is BASELINE:
                kept = from_main([i for i in row.samples if self.reference(i).exists()])
                row.samples = {i: row.samples[i] for i in kept}
            missing = [(setting, index) for index in range(len(self.calls)) if index not in row.samples]
            row.error = UNFINISHED if missing else None
            jobs += missing
        return jobs

    def timing_jobs(self, settings: list[Setting], repeats: int, timed_peers: int) -> list[Job]:
        """Rounds of the uncached run and each setting in turn, so that a slow minute slows all alike."""
        rows = [self.row(BASELINE), *self.results.of(DBCACHE)]
        for method in self.results.peers:
            line = envelope(points(self.results.of(method)))
            line.sort(key=lambda point: abs(math.log(point.speedup / 3.5)))
            rows += [point.row for point in line[:timed_peers]]
        timed = [each for each in settings if (row := self.row(each)) in rows and not row.error]
        jobs: list[Job] = []
        for turn in range(repeats):
            if due := [each for each in timed if len(self.row(each).timings) <= turn]:
                jobs += [(each, 0) for each in (BASELINE, *(each for each in due if each is not BASELINE))]
        return jobs

    def attempt(self, job: Callable[[Setting, int], None], setting: Setting, index: int) -> None:
        """Run a job. A failure, such as running out of memory, ends one row alone."""
        row = self.row(setting)
        if row.error not in (None, UNFINISHED):
            return
        try:
            job(setting, index)
            self.warm.add(setting.method)
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            if setting is BASELINE:
                raise ValueError(f"the uncached run of call {index + 1} failed: {reason}") from error
            row.error = f"missing: {error}" if isinstance(error, ImportError) else f"failed: {reason}"
        if row.error not in (None, UNFINISHED):
            gc.collect()
            torch.cuda.empty_cache()
        self.save()

    def score(self, setting: Setting, index: int) -> None:
        row, loops = self.row(setting), self.results.loops
        with setting.applied(self.pipe, self.calls[index], loops.get(index, NOT_RUN)) as (call, cache):
            frames, work = measure.count(self.pipe, call)
            stats = cache.stats if cache else None
        if not is_main():
            return
        if setting is BASELINE:
            loops[index] = work
            np.save(self.reference(index), frames)
        reference = np.load(self.reference(index), mmap_mode="r")
        row.samples[index] = Sample(
            **dict(score(reference, frames)),
            work=sum(work.per_step),
            uncached_work=sum(loops[index].per_step),
            perceptual=self.distance(reference, frames) if self.distance else None,
            cache_bytes=stats.bytes_held if stats else None,
        )
        if index == 0 and setting is not BASELINE:
            row.timeline = str(stats) if stats else report.timeline(work, loops[0])
            report.save_preview(report.preview_file(self.results, self.out, row), reference, frames)
        if len(row.samples) == len(self.calls):
            row.error = None

    def time(self, setting: Setting, index: int) -> None:
        with setting.applied(self.pipe, self.calls[index], self.results.loops[index]) as (call, _):
            if setting.method not in self.warm or measure.is_compiled(self.pipe):
                generate(self.pipe, call)  # new hooks can mean a new compilation
            clock = measure.clock(self.pipe, call)
        if setting is BASELINE or self.uncached is None:
            self.uncached = clock
        timing = Timing(**dict(clock), uncached_loop=self.uncached.loop, uncached_total=self.uncached.total)
        self.row(setting).timings.append(timing)

    def reference(self, index: int) -> Path:
        return self.results.frames_file(self.out, f"reference {index}", ".npy")

    def save(self) -> None:
        if is_main():
            self.results.save(self.out / "results.json")
        self.results = from_main(self.results)
