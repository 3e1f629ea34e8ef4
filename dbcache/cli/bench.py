"""`dbcache bench`: what the cache gains and costs on a model."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dbcache.cli import options
from dbcache.cli.shared import Workload, with_shared_options


class Redo(str, Enum):
    timings = "timings"
    dbcache = "dbcache"
    peers = "peers"


@with_shared_options
def bench(
    workload: Workload,
    config: Annotated[
        list[str] | None,
        Option(help="Settings such as 'threshold=0.3 payback=true', or a config file. Repeatable."),
    ] = None,
    peers: Annotated[bool, Option("--peers", help="Also sweep fewer steps and the other caches.")] = False,
    quick: Annotated[bool, Option("--quick", help="Fewer prompts, settings and repeats.")] = False,
    out: Annotated[Path, Option(help="The folder for the results; a run there resumes.")] = Path("dbcache-bench"),
    repeats: Annotated[int | None, Option(min=0, help="Timed rounds.", show_default="3; 2 if quick")] = None,
    perceptual: Annotated[bool, Option("--perceptual", help="Also measure a DINOv2 distance.")] = False,
    redo: Annotated[list[Redo] | None, Option(help="Run this part of the folder's results again.")] = None,
    seeds: options.Seeds = "0",
) -> None:
    """Measure speedup and quality, and recommend a config. Exits 1 if a config misses a floor that you set."""
    floor = workload.floor
    configs = [options.read_config(text) for text in config or ()]
    seed_list = options.read_seeds(seeds)
    out = options.make_folder(out)

    from dbcache.adapters.distributed import is_main
    from dbcache.bench import methods, pipelines, run
    from dbcache.bench.ulysses import leave

    pipe = workload.load_pipeline()
    requests = workload.requests_for(pipe)
    calls = pipelines.make_calls(requests[:1] if quick and not workload.rows else requests, seed_list)
    chosen = configs or methods.suited(pipe, methods.QUICK if quick else methods.USUAL_CONFIGS)
    if workload.given.steps is None and pipelines.usual_steps(pipe) and is_main():
        typer.echo(
            f"Running {calls[0]['num_inference_steps']} steps, not all that the model was trained on: see --steps."
        )
    results = run(
        pipe,
        calls,
        chosen,
        out=out,
        peers="quick" if peers and quick else peers,
        repeats=repeats if repeats is not None else 2 if quick else 3,
        perceptual=perceptual,
        redo=[part.value for part in redo or ()],
        floor=floor,
    )
    names = {methods.ours(each).name for each in chosen}  # the folder may hold other runs' configs too
    rows = [row for row in results.of("dbcache") if row.name in names]
    misses = [row.name for row in rows if floor.limits and not row.holds(floor)]
    if misses and is_main():
        typer.echo(f"dbcache: exit status 1, since a config misses a floor: {'; '.join(misses)}", err=True)
    leave()
    if misses or not any(row.quality for row in rows):
        raise typer.Exit(1)
