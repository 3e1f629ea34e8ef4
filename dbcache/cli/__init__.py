"""The `dbcache` command. Commands import torch and diffusers only when they run."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer
from pydantic import ValidationError

from dbcache.cli.bench import bench
from dbcache.cli.calibrate import calibrate
from dbcache.cli.compare import compare
from dbcache.cli.config import config
from dbcache.cli.demo import demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(config)
app.command()(bench)
app.command()(calibrate)
app.command()(compare)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dbcache {version('dbcache-dit')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Faster diffusion transformers, by not recomputing what barely changed since the last step."""


def main() -> None:
    """Run a command. Bad input is one line on stderr, and exit status 2."""
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        app(prog_name="dbcache")
    except (ValueError, OSError) as error:
        print(f"dbcache: {_one_line(error)}", file=sys.stderr)
        sys.exit(2)


def _one_line(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ValidationError):
        faults = ([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")] for each in error.errors())
        text = "; ".join(map(": ".join, faults))
    return " ".join(line.strip() for line in text.splitlines())
