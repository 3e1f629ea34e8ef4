"""`dbcache calibrate`: make a profile for a model, and tell what each speedup costs with it."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dbcache.cli import options
from dbcache.config import DBCacheConfig

FITTED_PROMPTS = 4


def calibrate(
    model: options.Model = None,
    prompts: options.Prompts = None,
    out: Annotated[Path, Option(help="The profile to write.")] = Path("profile.json"),
    min_psnr: options.MinPsnr = None,
    min_ssim: options.MinSsim = None,
    image: options.Image = None,
    steps: options.Steps = None,
    size: options.Size = None,
    frames: options.Frames = None,
    arguments: options.Arguments = None,
    pipeline: options.Pipeline = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    offload: options.Offload = None,
    compile: options.Compile = False,
    ulysses: options.Ulysses = 1,
) -> None:
    """Fit a profile on the first four prompts, and score it on the others. Exits 1 if no speedup holds a floor."""
    texts = options.read_prompts(prompts) if prompts else None
    shared = options.read_arguments(steps, size, frames, image, arguments)
    gated = min_psnr is not None or min_ssim is not None
    if gated and texts is not None and len(texts) < 2:
        raise ValueError(f"a floor is checked on prompts that were not fitted: put at least two in {prompts}")
    if (out := out.expanduser()).is_dir():
        raise ValueError(f"--out {out} is a folder: name a file, such as {out / 'profile.json'}")
    options.make_folder(out.parent)

    import dbcache
    from dbcache.bench import pipelines
    from dbcache.bench.tradeoff import Tradeoff
    from dbcache.bench.ulysses import leave
    from dbcache.distributed import is_main

    pipe = pipelines.load_pipeline(
        model, pipeline=pipeline, dtype=dtype, device=device, offload=offload, compile=compile, ulysses=ulysses
    )
    pipe.set_progress_bar_config(disable=True)
    texts = texts or list(pipelines.default_prompts(model))
    count = min(FITTED_PROMPTS, len(texts) - gated)
    calls = [call for seed, text in enumerate(texts) for call in pipelines.make_calls([text], [seed], **shared)]
    profile = dbcache.calibrate(pipe, calls[:count])
    if is_main():
        profile.save(out)

    def say(text: str = "") -> None:
        if is_main():
            typer.echo(text)

    unseen = calls[count:] or pipelines.make_calls(texts[:1], [len(texts)], **shared)
    scored = (
        f"{len(unseen)} not fitted" if calls[count:] else "the first with a new seed (add prompts for a better test)"
    )
    say(f"Wrote {out}. Prompts: {count} fitted, and scored on {scored}.")
    tradeoff = Tradeoff(pipe, profile, unseen, fine=gated)
    say(tradeoff.table())
    fastest = tradeoff.fastest(min_psnr, min_ssim, also=calls[:count]) if gated else None
    if fastest is not None:
        config = DBCacheConfig.model_validate({"speedup": fastest, "profile": out}) if is_main() else DBCacheConfig()
        say(f"\nThe fastest setting that holds the floor on every prompt:\n\n    {config.to_python()}")
        say("    " + " ".join(f"{name}={shlex.quote(value)}" for name, value in config.to_env().items()))
    elif gated:
        say("\nNo speedup holds the floor on every prompt: lower it, or run uncached.")
    leave()
    if gated and fastest is None:
        raise typer.Exit(1)
