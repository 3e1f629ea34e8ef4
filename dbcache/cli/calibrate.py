"""`dbcache calibrate`: make a profile for a model, and say what it gains."""

import math
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from dbcache.cli import options
from dbcache.cli.shared import Workload, with_shared_options
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.profile import check_replaceable
from dbcache.files import keep_copy

FEWEST_CALLS = 16  # unless the seeds are given
SEED_GAP = 1000  # between two prompts' seeds, so that no two requests start from one noise
REPORTED_CALLS = 4
USUAL_SPEEDUP = 3.0


@with_shared_options
def calibrate(
    workload: Workload,
    out: Annotated[Path, Option(help="The profile to write.")] = Path("profile.json"),
    speedups: Annotated[
        str | None, Option(help="Those to measure at, such as 3,5.", show_default="3,4, or less for a short run")
    ] = None,
    report: Annotated[Path | None, Option(help="Also benchmark the profile, and write report.html here.")] = None,
    seeds: Annotated[
        str | None,
        Option(
            help="Each prompt runs with each.", show_default=f"enough for {FEWEST_CALLS} requests, or one for a floor"
        ),
    ] = None,
) -> None:
    """Fit a profile on some requests, and check it on the others. Exits 1 if no speedup holds a floor."""
    floor = workload.floor
    seed_list = None if seeds is None else options.read_seeds(seeds)
    asked = _read_speedups(speedups)
    if floor.limits and len(workload.rows) == 1:
        raise ValueError(f"a floor is checked on prompts that were not fitted: put more in {workload.given.prompts}")
    out = out.expanduser()
    check_replaceable(out, "--out")
    options.make_folder(out.parent)
    report = report and options.make_folder(report)

    from dbcache import bench, calibration
    from dbcache.adapters.distributed import is_main
    from dbcache.bench.ulysses import leave
    from dbcache.calibration.floor import FloorMissed

    pipe = workload.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    requests = workload.requests_for(pipe)
    # The share that a floor promises assumes independent samples, which repeats of one row are not.
    repeats = 1 if floor.limits else math.ceil(FEWEST_CALLS / len(requests))
    seed_list = seed_list or list(range(repeats))

    try:
        profile = calibration.calibrate(
            pipe,
            _calls_of(requests, seed_list),
            speedups=asked,
            min_psnr=floor.psnr,
            min_ssim=floor.ssim,
            max_perceptual=floor.perceptual,
        )
    except FloorMissed as error:
        if is_main():
            typer.echo(f"dbcache: {error}. No profile was written.")
        leave()
        raise typer.Exit(1) from None
    speedup_list = asked or [tuning.speedup for tuning in profile.tunings] or [USUAL_SPEEDUP]
    if is_main():
        _write(profile, out, speedup_list[0])
    if report:
        used = out if is_main() else profile  # the other ranks may not see the file
        unseeded = [{name: value for name, value in each.items() if name != "seed"} for each in requests]
        unseen = _calls_of(unseeded, [seed + SEED_GAP // 2 for seed in seed_list])[-REPORTED_CALLS:]
        bench.run(pipe, unseen, _configs_to_report(profile, used, speedup_list), out=report, repeats=0, floor=floor)
    leave()


def _calls_of(requests: list[dict[str, Any]], seeds: list[int]) -> list[dict[str, Any]]:
    from dbcache.bench.pipelines import make_calls

    calls = []
    for index, request in enumerate(requests):
        calls += make_calls([request], [seed + SEED_GAP * index for seed in seeds])
    return calls


def _configs_to_report(profile: Profile, used: Profile | Path, speedups: list[float]) -> list[dict[str, Any]]:
    """Each budget without the profile, and with it."""
    if profile.floor:
        return [profile.floor.budget, {"profile": used}]
    return [{"speedup": speedup, "profile": each} for speedup in speedups for each in (None, used)]


def _read_speedups(text: str | None) -> list[float] | None:
    if text is None:
        return None
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", word) and float(word) > 1 for word in words):
        raise ValueError(f"--speedups is {text!r}: give numbers above 1, such as 3,5")
    return list(map(float, words))


def _write(profile: Profile, out: Path, speedup: float) -> None:
    if out.exists() and out.stat().st_size:
        typer.echo(f"{out} is kept as {keep_copy(out).name}.")
    profile.save(out)
    typer.echo(f"{profile.finding}\nWrote {out}.")
    config = DBCacheConfig.model_validate({"speedup": None if profile.floor else speedup, "profile": out})
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in config.to_env().items())
    typer.echo(f"\n    enable_cache(pipe, {config.to_python()})\n    {variables}")
