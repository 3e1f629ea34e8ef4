"""Run every setting on every call, then time them, saving each result as it comes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout
from rich.console import Console

from dbcache.adapters.calls import check_call
from dbcache.adapters.models import find_blocks, find_experts
from dbcache.adapters.private import other_cache
from dbcache.bench import report, terminal
from dbcache.bench.jobs import NOT_RUN, Bench, Redo
from dbcache.bench.methods import BASELINE, LADDER, Configs, Setting, ours
from dbcache.bench.peers import sweep
from dbcache.bench.perceptual import Perceptual
from dbcache.bench.pipelines import Call
from dbcache.bench.results import Results
from dbcache.bench.store import open_results
from dbcache.bench.ulysses import from_main
from dbcache.distributed import is_main
from dbcache.engine import routing
from dbcache.env import switched_off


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
) -> Results:
    """Measure each config's speed and quality, and write results.json and report.html to `out`.

        run(pipe, [dict(prompt=p, num_inference_steps=40) for p in prompts], [DBCacheConfig(speedup=3)])

    `calls` are keyword arguments of pipeline calls. What `out` already holds for them is not run again,
    unless `redo` names it. The first call is timed `repeats` times, under each config and under the
    `timed_peers` best settings of each peer. See docs/bench.md.
    """
    given = [ours(config) for config in (LADDER if configs is None else configs)]
    settings = [BASELINE, *{each.name: each for each in given}.values()]
    settings += sweep(quick=peers == "quick") if peers else []
    _check(pipe, calls, given, redo)
    out = Path(out).expanduser()
    console = Console(quiet=quiet or not is_main(), markup=False, highlight=False)
    tell = partial(console.print, soft_wrap=True)
    distance = Perceptual() if perceptual and is_main() else None
    with _alone_in(out), _without_progress_bars(pipe):
        results: Any = open_results(out, pipe, calls, tell) if is_main() else None
        bench = Bench(pipe, calls, out, from_main(results), distance)
        jobs = bench.quality_jobs(settings, redo, perceptual)
        terminal.work_through(console, "quality", jobs, partial(bench.attempt, bench.score))
        jobs = bench.timing_jobs(settings, repeats, timed_peers)
        terminal.work_through(console, "timing", jobs, partial(bench.attempt, bench.time))
        bench.save()
    if is_main():
        report.write(bench.results, out)
        terminal.show(console, bench.results)
        tell(f"Wrote {out / 'results.json'} and {out / 'report.html'}.")
    return bench.results


def _check(pipe: Any, calls: Sequence[Call], given: list[Setting], redo: Collection[Redo]) -> None:
    """All that can be found wrong without generating."""
    if not calls or isinstance(calls, Mapping | str) or not all(isinstance(c, Mapping) for c in calls):
        raise ValueError('calls must be a list of keyword arguments, such as [dict(prompt="a fox")]')
    if unknown := set(redo) - set(get_args(Redo)):
        raise ValueError(f"redo has {sorted(unknown)}: choose from {get_args(Redo)}")
    if given and switched_off():
        raise ValueError("DBCACHE_ENABLED=false switches the cache off: unset it to measure the cache")
    for expert in find_experts(pipe).values():
        if mend := other_cache(expert, find_blocks(expert)):
            raise ValueError(f"the baseline must be uncached, but {mend}")
    if pipe in routing.pipelines:
        raise ValueError("the baseline must be uncached, but dbcache is on: call disable_cache(pipe) first")
    for call in calls:
        check_call(pipe, call)
    for setting in given:
        with setting.applied(pipe, calls[0], NOT_RUN):
            pass


def _alone_in(out: Path) -> AbstractContextManager[object]:
    """Two runs in one folder would overwrite each other's results."""
    if not is_main():
        return nullcontext()
    (out / "frames").mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(out / "frames" / ".lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is writing to {out}: wait for it, or choose another folder") from None


@contextmanager
def _without_progress_bars(pipe: Any) -> Iterator[None]:
    before = vars(pipe).get("_progress_bar_config")
    pipe.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        pipe._progress_bar_config = before
        if before is None:
            del pipe._progress_bar_config
