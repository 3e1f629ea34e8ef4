"""Measure what a cache gains in speed and costs in quality: `dbcache.bench.run(pipe, calls, configs)`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dbcache.bench.runner import run

__all__ = ["run"]


def __getattr__(name: str) -> Any:
    """`run` needs torch, which the metrics and `dbcache compare` do without."""
    if name != "run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dbcache.bench.runner import run

    return run
