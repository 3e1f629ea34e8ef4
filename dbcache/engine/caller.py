"""The caller's sessions and overrides, in the one context variable. It follows the thread or the asyncio task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from dbcache.hooks import Handler
from dbcache.stepcache.tape import Tape

if TYPE_CHECKING:
    from dbcache.engine.installation import Installation
    from dbcache.engine.session import Session


class Caller(NamedTuple):
    sessions: tuple["Session", ...] = ()  # the latest first; a closed one stays for its stats
    overrides: tuple[tuple["Installation", dict[str, Any]], ...] = ()
    tape: Tape | None = None  # during a trial of calibration
    branch: str | None = None  # the name that the pipeline gave to `cache_context`
    on_block: Handler | None = None  # during a model call under the block cache


_caller = ContextVar("dbcache_caller", default=Caller())  # noqa: B039  (it is immutable)
current = _caller.get


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    before = current()
    _caller.set(before._replace(**fields))
    try:
        yield
    finally:
        _caller.set(current()._replace(**{name: getattr(before, name) for name in fields}))


def enter(session: "Session") -> None:
    """Make this the caller's latest session, and drop those that are closed and have no stats worth keeping."""
    kept, with_stats = [], set()
    for each in dict.fromkeys((session, *current().sessions)):
        has_latest_stats = each.stats is not None and each.installation not in with_stats
        if (each.is_open or has_latest_stats) and each.installation.target.keys:
            kept.append(each)
        if has_latest_stats:
            with_stats.add(each.installation)
    _caller.set(current()._replace(sessions=tuple(kept)))
