"""Score settings on every call and time them, saving each result as it comes."""

import gc
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from filelock import FileLock, Timeout
from rich.console import Console

from dbcache.adapters.calls import check_call
from dbcache.adapters.distributed import is_main
from dbcache.adapters.models import find_blocks, find_experts
from dbcache.adapters.private import other_cache
from dbcache.bench import measure, report, terminal
from dbcache.bench.floor import DEFAULT_FLOOR, Floor
from dbcache.bench.frontier import envelope, points
from dbcache.bench.methods import BASELINE, USUAL_CONFIGS, Configs, Setting, fewer_steps, ours, suited
from dbcache.bench.metrics import score
from dbcache.bench.peers import sweep
from dbcache.bench.perceptual import Perceptual
from dbcache.bench.pipelines import Call, run_plainly
from dbcache.bench.results import DBCACHE, Clock, Results, Row, Sample, Timing
from dbcache.bench.store import open_results
from dbcache.bench.ulysses import from_main
from dbcache.config.variables import switched_off
from dbcache.engine import routing
from dbcache.files import whole

Redo = Literal["timings", "dbcache", "peers"]

UNFINISHED = "not finished"


def run(
    pipe: Any,
    calls: Sequence[Call],
    configs: Configs | None = None,
    *,
    out: str | Path = "dbcache-bench",
    peers: bool | Literal["quick"] = False,
    repeats: int = 3,
    timed_peers: int = 5,
    perceptual: bool = False,
    redo: Collection[Redo] = (),
    quiet: bool = False,
    floor: Floor | Mapping[str, float] | None = None,
) -> Results:
    """Measure each config's speed and quality, and write results.json and report.html to `out`.

        run(pipe, [dict(prompt=p) for p in prompts], [DBCacheConfig(speedup=3)], floor={"psnr": 25}).recommendation

    Args:
        calls: The keyword arguments of each call. What `out` holds for them is not run again, unless `redo` names it.
        repeats: How often the first call is timed, under each config and each peer's `timed_peers` best settings.
        floor: The lowest "psnr", lowest "ssim" and highest "perceptual" distance that every call must hold.
    """
    given = list(
        {each.name: each for each in map(ours, suited(pipe, USUAL_CONFIGS) if configs is None else configs)}.values()
    )
    if unknown := set(redo) - set(get_args(Redo)):
        raise ValueError(f"redo has {sorted(unknown)}: choose from {get_args(Redo)}")
    floor = Floor.model_validate(floor or {})
    with open_runner(pipe, calls, out, floor=floor, perceptual=perceptual, quiet=quiet) as runner:
        runner.check(given)
        runner.forget(redo)
        runner.score(given)
        others = sweep(quick=peers == "quick") if peers else []
        others += map(fewer_steps, _factors([runner.row(each) for each in given]))
        others = list({(each.method, each.name): each for each in others}.values())
        runner.score(others)
        runner.time(given + runner.best_of(others, timed_peers), repeats)
        runner.recommend(given)
    if is_main():
        report.write(runner.results, runner.out)
        terminal.show(runner.console, runner.results, runner.out)
    return runner.results


def _factors(rows: list[Row]) -> list[float]:
    """The step reductions that cost about as much as the rows. Below 1.5x, the nearest half would be too far off."""
    speedups = [point.speedup for point in points(rows)]
    return sorted({round(each, 2) if 1 < each < 1.5 else max(1.5, round(2 * each) / 2) for each in speedups} or {2})


@contextmanager
def open_runner(
    pipe: Any, calls: Sequence[Call], out: str | Path, *, floor: Floor, perceptual: bool = False, quiet: bool = False
) -> Iterator["Runner"]:
    """A runner that holds the lock on `out`, and starts from the results there that are still valid."""
    check_input(pipe, calls)
    out = Path(out).expanduser()
    console = Console(quiet=quiet or not is_main(), markup=False, highlight=False)
    perceptual |= floor.perceptual is not None
    distance = Perceptual() if perceptual and is_main() else None
    results: Any = None
    with ExitStack() as stack:
        if is_main():
            (out / "frames").mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(out / "frames" / ".lock", timeout=0))
            except Timeout:
                raise ValueError(f"another run is writing to {out}: wait for it, or choose another folder") from None
            results = open_results(out, pipe, calls, partial(console.print, soft_wrap=True))
            results.floor = floor if floor.limits else DEFAULT_FLOOR
        stack.callback(pipe.set_progress_bar_config, **getattr(pipe, "_progress_bar_config", {}))
        pipe.set_progress_bar_config(disable=True)
        runner = Runner(pipe, calls, out, from_main(results), console, perceptual, distance)
        yield runner
        runner.save()


def check_input(pipe: Any, calls: Sequence[Call]) -> None:
    """Raise for what can be found wrong without generating."""
    if not calls or isinstance(calls, Mapping | str) or not all(isinstance(c, Mapping) for c in calls):
        raise ValueError('calls must be a list of keyword arguments, such as [dict(prompt="a fox")]')
    if switched_off():
        raise ValueError("DBCACHE_ENABLED=false switches the cache off: unset it to measure the cache")
    for expert in find_experts(pipe).values():
        if fix := other_cache(expert, find_blocks(expert)):
            raise ValueError(f"the baseline must be uncached, but {fix}")
    if routing.installation_of(pipe):
        raise ValueError("the baseline must be uncached, but dbcache is on: call disable_cache(pipe) first")
    for call in calls:
        check_call(pipe, call)


@dataclass
class Runner:
    """Every rank generates. The main rank scores and writes, and broadcasts its results after each generation."""

    pipe: Any
    calls: Sequence[Call]
    out: Path
    results: Results
    console: Console
    perceptual: bool
    distance: Perceptual | None  # on the main rank only
    warm: set[str] = field(default_factory=set)  # the methods that have run in this process
    uncached: Clock | None = None  # of the current round

    def row(self, setting: Setting) -> Row:
        if (row := self.results.find(setting.method, setting.name)) is None:
            self.results.rows.append(row := setting.new_row())
        if setting.config is not None:  # a profile may have moved since the row was made
            row.python = setting.config.to_python()
            row.environment = setting.config.to_env()
        return row

    def check(self, settings: Sequence[Setting]) -> None:
        """Raise if a config does not fit the model."""
        for setting in settings:
            with setting.applied(self.pipe, self.calls[0]):
                pass

    def forget(self, parts: Collection[Redo]) -> None:
        methods = (self.results.peers if "peers" in parts else []) + ([DBCACHE] if "dbcache" in parts else [])
        self.results.rows = [row for row in self.results.rows if row.method not in methods]
        for row in self.results.rows if "timings" in parts else ():
            row.timings = []

    def score(self, settings: Sequence[Setting]) -> None:
        """Run each call that the uncached row or a setting's row lacks."""
        jobs = []
        for setting in (BASELINE, *settings):
            row = self.row(setting)
            valid = [index for index, sample in row.samples.items() if self._is_valid(setting, index, sample)]
            row.samples = {index: row.samples[index] for index in from_main(valid)}
            missing = [(setting, index) for index in range(len(self.calls)) if index not in row.samples]
            row.error = UNFINISHED if missing else None
            jobs += missing
        terminal.work_through(self.console, "quality", jobs, partial(self._attempt, self._score))

    def time(self, settings: Sequence[Setting], rounds: int) -> None:
        """Each round times the first call uncached and then under each setting, so that drift affects all alike."""
        timed = [setting for setting in settings if not self.row(setting).error]
        jobs = []
        for turn in range(rounds):
            due = [setting for setting in timed if len(self.row(setting).timings) <= turn]
            if due or len(self.row(BASELINE).timings) <= turn:
                jobs += [(setting, 0) for setting in (BASELINE, *due)]
        terminal.work_through(self.console, "timing", jobs, partial(self._attempt, self._time))

    def best_of(self, settings: Sequence[Setting], count: int) -> list[Setting]:
        """For each peer, the `count` settings on its envelope that lie nearest to 3.5x."""
        best = []
        for method in self.results.peers:
            line = envelope(points(self.results.of(method)))
            best += [point.row for point in sorted(line, key=lambda each: abs(math.log(each.speedup / 3.5)))[:count]]
        return [setting for setting in settings if self.row(setting) in best]

    def recommend(self, settings: Sequence[Setting]) -> None:
        """Choose among these alone: the folder's older rows may name a profile that has since been rewritten."""
        best = self.results.fastest([self.row(setting) for setting in settings])
        self.results.recommended = best.name if best else None

    def save(self) -> None:
        if is_main():
            self.results.save(self.out / "results.json")
        self.results = from_main(self.results)

    def _is_valid(self, setting: Setting, index: int, sample: Sample) -> bool:
        if self.perceptual and sample.perceptual is None:
            return False
        try:
            return setting is not BASELINE or np.load(self._reference(index), mmap_mode="r").size > 0
        except (OSError, ValueError, EOFError):  # deleted, or cut short
            return False

    def _attempt(self, job: Callable[[Setting, int], None], setting: Setting, index: int) -> None:
        """A failure, such as running out of memory, ends only this setting's row."""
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
        if row.error not in (None, UNFINISHED):  # after the except block, whose traceback holds the tensors
            gc.collect()
            torch.cuda.empty_cache()
        self.save()

    def _score(self, setting: Setting, index: int) -> None:
        row = self.row(setting)
        loops = self.results.loops
        with setting.applied(self.pipe, self.calls[index], loops.get(index)) as (call, cache):
            frames, work = measure.count(self.pipe, call)
            stats = cache.stats if cache else None
        if not is_main():
            return
        if setting is BASELINE:
            loops[index] = work
            with whole(self._reference(index)) as file:
                np.save(file, frames)
        reference = np.load(self._reference(index), mmap_mode="r")
        row.samples[index] = Sample(
            **dict(score(reference, frames)),
            work=sum(work.per_step),
            uncached_work=sum(loops[index].per_step),
            perceptual=self.distance(reference, frames) if self.distance else None,
            cache_bytes=stats.bytes_held if stats else None,
        )
        if setting is not BASELINE:
            report.save_preview(report.preview_file(self.results, self.out, row, index), reference, frames)
            if index == 0:
                row.timeline = str(stats) if stats else report.timeline(work, loops[0])
        if len(row.samples) == len(self.calls):
            row.error = None

    def _time(self, setting: Setting, index: int) -> None:
        with setting.applied(self.pipe, self.calls[index], self.results.loops[index]) as (call, cache):
            if setting.method not in self.warm or measure.is_compiled(self.pipe):
                run_plainly(self.pipe, call)  # a warm-up; new hooks can also cause a recompilation
            clock = measure.clock(self.pipe, call)
            if cache is not None:  # in a pipeline with no callback, the clock sees only the steps that compute
                clock.steps = len(self.results.loops[index].per_step)
        if setting is BASELINE or self.uncached is None:
            self.uncached = clock
        timing = Timing(**dict(clock), uncached_loop=self.uncached.loop, uncached_total=self.uncached.total)
        self.row(setting).timings.append(timing)

    def _reference(self, index: int) -> Path:
        return self.results.frames_file(self.out, f"reference {index}", ".npy")
