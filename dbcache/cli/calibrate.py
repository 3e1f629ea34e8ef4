"""`dbcache calibrate`: make a profile for a model, and say what it gains."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from dbcache.bench.floor import Floor
from dbcache.bench.lora import Lora
from dbcache.cli import options
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.profile import check_replaceable
from dbcache.files import keep_copy

FEWEST_CALLS = 8  # unless the seeds are given
SEED_GAP = 1000  # between two prompts' seeds, so that no two calls start from one noise
REPORTED_CALLS = 4


def calibrate(
    model: options.Model = None,
    prompts: options.Prompts = None,
    out: Annotated[Path, Option(help="The profile to write.")] = Path("profile.json"),
    speedups: Annotated[
        str | None, Option(help="Those to measure, such as 3,5.", show_default="3,4; with a floor, from 1.25 up")
    ] = None,
    report: Annotated[Path | None, Option(help="Also benchmark the profile, and write report.html here.")] = None,
    min_psnr: options.MinPsnr = None,
    min_ssim: options.MinSsim = None,
    max_perceptual: options.MaxPerceptual = None,
    seeds: Annotated[str | None, Option(help="Each prompt runs with each.", show_default="enough for 8 calls")] = None,
    image: options.Image = None,
    steps: options.Steps = None,
    size: options.Size = None,
    frames: options.Frames = None,
    arguments: options.Arguments = None,
    pipeline: options.Pipeline = None,
    lora: options.Loras = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    offload: options.Offload = None,
    compile: options.Compile = False,
    ulysses: options.Ulysses = 1,
) -> None:
    """Fit a profile on some prompts, and check it on the others. Exits 1 if no speedup holds a floor."""
    texts, numbers = options.read_prompts(prompts, image), None if seeds is None else options.read_seeds(seeds)
    shared = options.read_arguments(steps, size, frames, image, arguments)
    loras, asked = [Lora.parse(text) for text in lora or ()], _read_speedups(speedups)
    floor = Floor(psnr=min_psnr, ssim=min_ssim, perceptual=max_perceptual)
    if floor.limits and len(texts) == 1:
        raise ValueError(f"a floor is checked on prompts that were not fitted: put at least two in {prompts}")
    check_replaceable(out := out.expanduser(), "--out")
    options.make_folder(out.parent)
    report = report and options.make_folder(report)

    from dbcache import bench, calibration
    from dbcache.adapters.distributed import is_main
    from dbcache.bench import pipelines
    from dbcache.bench.ulysses import leave
    from dbcache.calibration.floor import FloorMissed

    pipe = pipelines.load_pipeline(
        model,
        pipeline=pipeline,
        dtype=dtype,
        device=device,
        offload=offload,
        compile=compile,
        ulysses=ulysses,
        loras=loras,
    )
    pipe.set_progress_bar_config(disable=True)
    texts, shared = texts or pipelines.default_prompts(model, pipe), pipelines.usual_steps(pipe) | shared
    numbers = numbers or list(range(-(-FEWEST_CALLS // len(texts))))
    calls = [
        call
        for index, text in enumerate(texts)
        for call in pipelines.make_calls([text], [seed + SEED_GAP * index for seed in numbers], **shared)
    ]
    limits: dict[str, Any] = {"min_psnr": min_psnr, "min_ssim": min_ssim, "max_perceptual": max_perceptual}
    try:
        profile = calibration.calibrate(pipe, calls, speedups=asked, **limits)
    except FloorMissed as error:
        if is_main():
            typer.echo(f"dbcache: {error}. No profile was written.")
        leave()
        raise typer.Exit(1) from None
    if is_main():
        _write(profile, out)
    if report:  # the other ranks may not see the file
        configs = [
            {"speedup": tuning.speedup, "profile": each}
            for tuning in profile.tunings
            for each in (None, out if is_main() else profile)
        ]
        bench.run(pipe, calls[len(calls) // 2 :][-REPORTED_CALLS:], configs, out=report, repeats=0, floor=floor)
    leave()


def _read_speedups(text: str | None) -> list[float] | None:
    if text is None:
        return None
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", word) and float(word) > 1 for word in words):
        raise ValueError(f"--speedups is {text!r}: give numbers above 1, such as 3,5")
    return list(map(float, words))


def _write(profile: Profile, out: Path) -> None:
    if out.exists() and out.stat().st_size:
        typer.echo(f"{out} is kept as {keep_copy(out).name}.")
    profile.save(out)
    typer.echo(f"{profile.finding}\nWrote {out}.")
    if best := profile.floor or next(iter(profile.tunings), None):
        config = DBCacheConfig.model_validate({"speedup": None if profile.floor else best.speedup, "profile": out})
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in config.to_env().items())
        typer.echo(f"\n    enable_cache(pipe, {config.to_python()})\n    {variables}")
