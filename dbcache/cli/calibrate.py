"""`dbcache calibrate`: make a profile for a model, and score each speedup with it and without."""

import shutil
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dbcache.bench.floor import LABELS, SIGNS, Floor
from dbcache.bench.lora import Lora
from dbcache.cli import options
from dbcache.files import keep_copy

if TYPE_CHECKING:
    from dbcache.bench.results import Row
    from dbcache.bench.runner import Runner
    from dbcache.config.profile import Profile

FITTED_PROMPTS = 4
SPEEDUPS = (2, 3, 4, 5)
FINER = {1: (1.25, 1.5), 2: (2.5,), 3: (3.5,), 5: (6, 8)}  # tried next, above the highest speedup that holds the floor


def calibrate(
    model: options.Model = None,
    prompts: options.Prompts = None,
    out: Annotated[Path, Option(help="The profile to write.")] = Path("profile.json"),
    report: Annotated[Path | None, Option(help="A folder for report.html and results.json.")] = None,
    min_psnr: options.MinPsnr = None,
    min_ssim: options.MinSsim = None,
    max_perceptual: options.MaxPerceptual = None,
    seeds: options.Seeds = "0",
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
    """Fit a profile on the first four prompts, and score it on the others. Exits 1 if no speedup holds a floor."""
    texts, numbers = options.read_prompts(prompts, image), options.read_seeds(seeds)
    shared = options.read_arguments(steps, size, frames, image, arguments)
    loras = [Lora.parse(text) for text in lora or ()]
    floor = Floor(psnr=min_psnr, ssim=min_ssim, perceptual=max_perceptual)
    gated = bool(floor.limits)
    if gated and len(texts) == 1:
        raise ValueError(f"a floor is checked on prompts that were not fitted: put at least two in {prompts}")
    if (out := out.expanduser()).is_dir():
        raise ValueError(f"--out {out} is a folder: name a file, such as {out / 'profile.json'}")
    options.make_folder(out.parent)
    report = report and options.make_folder(report)

    import dbcache
    from dbcache.adapters.distributed import is_main
    from dbcache.bench import pipelines, terminal
    from dbcache.bench.report import write
    from dbcache.bench.runner import check_input, open_runner
    from dbcache.bench.ulysses import from_main, leave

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
    texts = texts or pipelines.default_prompts(model, pipe)
    shared = pipelines.usual_steps(pipe) | shared
    count = max(min(FITTED_PROMPTS, len(texts) - gated), 1)
    # Each fitted prompt has a seed of its own, and no scored call uses it.
    fitted = [pipelines.make_calls([text], [max(numbers) + 1 + i], **shared)[0] for i, text in enumerate(texts[:count])]
    unseen = pipelines.make_calls(texts[count:] or texts[:1], numbers, **shared)
    calls = unseen + (pipelines.make_calls(texts[:count], numbers, **shared) if gated and texts[count:] else [])
    check_input(pipe, calls)

    scratch = out.with_name(f".dbcache-{out.name}")  # what a killed run leaves here, the next one uses
    with open_runner(pipe, calls, report or scratch, floor=floor) as runner:
        profile = dbcache.calibrate(pipe, fitted)
        if is_main():
            if out.exists():
                typer.echo(f"{out} is kept as {keep_copy(out).name}.")
            profile.save(out)
            typer.echo(f"Calibration: {profile.finding}.")
        rest = len(texts) - count
        scored = f"{rest} not fitted" if rest else "the first with other seeds (give more for a better test)"
        runner.console.print(f"Wrote {out}. Prompts: {count} fitted, and scored on {scored}.", soft_wrap=True)
        # The main rank's rows name the file. The other ranks may not see it, so they get its contents.
        profile = from_main(dbcache.Profile.load(out) if is_main() else profile)
        _compare(runner, out if is_main() else profile, len(profile.levels), len(unseen), refine=gated)
    if not report and is_main():
        shutil.rmtree(scratch)
    if report and is_main():
        write(runner.results, report)
        runner.console.print(f"Wrote {report / 'report.html'}.", soft_wrap=True)
    if gated:
        terminal.recommend(runner.console, runner.results)
    leave()
    if gated and not runner.results.recommended:
        raise typer.Exit(1)


def _compare(runner: "Runner", profile: "Path | Profile", steps: int, unseen: int, refine: bool) -> None:
    """Score each speedup without the profile, with it and as fewer steps, and print them side by side."""
    from dbcache.bench import terminal
    from dbcache.bench.methods import Setting, fewer_steps, ours
    from dbcache.stepcache.cache import FEWEST_STEPS

    tried: dict[float, dict[str, Setting]] = {}

    def score(speedups: tuple[float, ...]) -> None:
        for speedup in speedups:
            if (computed := steps // speedup) >= FEWEST_STEPS and computed not in [steps // each for each in tried]:
                tried[speedup] = {
                    "without a profile": ours({"speedup": speedup}),
                    "with the profile": ours({"speedup": speedup, "profile": profile}),
                    "fewer steps": fewer_steps(speedup),
                }
        settings = [setting for each in tried.values() for setting in each.values()]
        runner.score(settings)
        runner.recommend([setting for setting in settings if setting.config])

    score(SPEEDUPS)
    if refine:
        best = runner.results.recommendation
        score(FINER.get(int(float(best.environment["DBCACHE_SPEEDUP"])) if best else 1, ()))
    if not tried:
        runner.console.print(f"{steps} steps are too few for any speedup.")
        return
    for metric in ("psnr", "ssim", "perceptual") if runner.perceptual else ("psnr", "ssim"):
        table = [
            {"speedup": f"{speedup:g}"} | {name: _cell(runner.row(each), metric, unseen) for name, each in row.items()}
            for speedup, row in sorted(tried.items())
        ]
        runner.console.print(terminal.draw(f"{LABELS[metric]}: mean (worst)", table, list(table[0])))
    for row in runner.results.rows:
        if row.error:
            runner.console.print(f"{row.title}: {row.error}", soft_wrap=True)
    runner.console.print("The speedup is counted work. `dbcache bench` measures the clock.", soft_wrap=True)


def _cell(row: "Row", metric: str, unseen: int) -> str:
    """The mean over the first `unseen` calls, whose prompts were not fitted, and the worst of all calls."""
    if row.error:
        return "failed"
    values = [getattr(row.samples[index], metric) for index in sorted(row.samples)]
    worst, digits = min(values, key=lambda value: SIGNS[metric] * value), 1 if metric == "psnr" else 4
    return f"{fmean(values[:unseen]):.{digits}f} ({worst:.{digits}f})"
