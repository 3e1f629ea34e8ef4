"""Progress and tables in the terminal."""

import textwrap
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

from rich import box, progress
from rich.console import Console
from rich.table import Table

from dbcache.bench import tables
from dbcache.bench.methods import Setting
from dbcache.bench.results import Results


def work_through(
    console: Console, phase: str, jobs: Sequence[tuple[Setting, int]], do: Callable[[Setting, int], object]
) -> None:
    """Run the jobs under a bar with the time left; without a terminal, print a line every few seconds."""
    text = progress.TextColumn("{task.description}", markup=False)
    # A refresh thread would compete with the timed run.
    bar = progress.Progress(progress.BarColumn(20), text, console=console, auto_refresh=False, transient=True)
    task = bar.add_task("", total=len(jobs))
    start = time.monotonic()
    logged = -float("inf")
    with bar if console.is_terminal else nullcontext():
        for done, (setting, index) in enumerate(jobs):
            elapsed = time.monotonic() - start
            left = f", {timedelta(seconds=round(elapsed / done * (len(jobs) - done)))} left" if done else ""
            line = f"{phase} {done + 1}/{len(jobs)}{left}: {setting.method} {setting.name}".strip()
            bar.update(task, completed=done, description=line, refresh=True)
            if not console.is_terminal and elapsed - logged > 5:
                logged = elapsed
                console.print(line, soft_wrap=True)
            do(setting, index)


def show(console: Console, results: Results, out: Path) -> None:
    rows = tables.notable(results)
    main = tables.main_table([row for row in rows if row.quality], results)
    speed = ("setting", "loop, wall-clock", "end to end", "blocks, counted")
    quality = ["setting", *(name for name in tables.columns(main) if name not in (*speed, "note"))]
    stages = tables.stage_table(results)
    for heading, table, names in (
        ("Stages in seconds, and memory", stages, tables.columns(stages)),
        ("Speedup: median (range)", main, [name for name in tables.columns(main) if name in speed]),
        ("Quality against the uncached run", main, quality),
    ):
        if table:
            console.print(draw(heading, table, names))
    for row in rows:
        if row.status != "ok":
            console.print(f"{row.title}: {row.status}", soft_wrap=True)
    console.print(f"Wrote {out / 'results.json'} and {out / 'report.html'}.", soft_wrap=True)
    recommend(console, results)


def recommend(console: Console, results: Results) -> None:
    console.print(f"\n{tables.verdict(results)}", soft_wrap=True)
    if row := results.recommendation:
        console.print("", *(f"    {line}" for line in tables.lines_to_copy(row)), sep="\n", soft_wrap=True)


def draw(heading: str, table: tables.Table, names: list[str]) -> Table:
    """Headings wrap to the width of their figures, which leaves the most room for the settings' names."""
    drawn = Table(title=heading, title_justify="left", box=box.SIMPLE_HEAD, padding=0)
    drawn.add_column(names[0], overflow="fold")
    for name in names[1:]:
        width = max(len(cells.get(name, "")) for cells in table)
        lines = textwrap.wrap(name, max(width, 5), break_long_words=False)
        drawn.add_column("\n".join(lines), justify="right", no_wrap=True)
    for cells in table:
        drawn.add_row(*(cells.get(name, "") for name in names))
    return drawn
