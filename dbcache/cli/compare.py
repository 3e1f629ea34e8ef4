"""`dbcache compare`: how close two images, videos or folders are."""

import json
from pathlib import Path
from typing import Annotated

import typer

from dbcache.bench.floor import Floor
from dbcache.cli import options


def compare(
    a: Annotated[Path, typer.Argument(help="An image, a video (mp4, gif) or a folder of them.")],
    b: Annotated[Path, typer.Argument(help="The one to score against it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    min_psnr: options.MinPsnr = None,
    min_ssim: options.MinSsim = None,
) -> None:
    """Score two images, videos or folders. Exits 1 below a floor, and 2 on bad input."""
    from dbcache.bench import media

    score, files = media.compare(a.expanduser(), b.expanduser())
    misses = Floor(psnr=min_psnr, ssim=min_ssim).misses(score)
    if as_json:
        each = {"files": {name: dict(pair) for name, pair in files.items()}} if files else {}
        print(json.dumps(dict(score) | {"passed": not misses} | each))
    else:
        for name, pair in files.items():
            print(f"{pair.psnr:6.2f} dB  {pair.ssim:.4f}  {pair.detail:5.2f}  {name}")
        print(f"PSNR {score.psnr:.2f} dB, SSIM {score.ssim:.4f}, detail {score.detail:.2f}")
        if score.frames > 1:
            flicker = "" if score.flicker is None else f"; flicker {score.flicker:.4f}"
            worst = f"PSNR {score.worst_frame_psnr:.2f} dB, SSIM {score.worst_frame_ssim:.4f}"
            print(f"Worst of {score.frames} frames: {worst}{flicker}")
    if misses:
        typer.echo(f"dbcache: {', and '.join(misses)}", err=True)
        raise typer.Exit(1)
