"""What `enable_cache` has set up on a pipeline or on bare models: the settings, and where each request is reported."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from dbcache import hooks
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.timesteps import TimestepReader
from dbcache.config import DBCacheConfig
from dbcache.config.model import plain_values, unless_switched_off
from dbcache.engine.request import Request
from dbcache.engine.target import Target
from dbcache.stats import Note, Reason, Stats, logger
from dbcache.stepcache.profiles import outside_floor
from dbcache.stepcache.recording import current_recording

# These follow the caller: the thread or the asyncio task.
_overrides = ContextVar[tuple[tuple["Installation", Mapping[str, Any]], ...]]("dbcache_overrides", default=())
_stats = ContextVar[Mapping["Installation", Stats]]("dbcache_stats")
_held_reports = ContextVar[Mapping["Installation", list[Stats]]]("dbcache_held_reports")
auditable = ContextVar[tuple["Installation", ...]]("dbcache_auditable", default=())  # whose request can be run again

_NOT_AUDITED = Note(
    "audit_unavailable", "this loop is never audited, since dbcache cannot run it again. Run it by cache.audited(...)"
)


@dataclass(eq=False)
class Installation:
    config: DBCacheConfig
    target: Target
    find_callback: Callable[[], Callable[[Stats], object] | None] = lambda: None  # weakly: it may refer to the target
    handle: Any = None  # the `Cache` that users hold
    latest_stats: Stats = field(default_factory=Stats)  # of any caller
    undo: ExitStack = field(default_factory=ExitStack)  # removes the lasting hooks

    def override(self, changes: Mapping[str, Any]) -> AbstractContextManager[None]:
        return hooks.bound(_overrides, (*_overrides.get(), (self, changes)))

    def config_in_force(self) -> DBCacheConfig:
        """For the caller's next request."""
        if (recording := current_recording.get()) is not None:
            return recording.config
        config = self.config
        for installation, changes in _overrides.get():
            if installation is self:
                config = config.overridden(changes)
        return unless_switched_off(config)

    def stats_of_caller(self) -> Stats:
        return _stats.get({}).get(self, self.latest_stats)

    def publish(self, stats: Stats | None) -> Stats:
        """Make these the caller's stats. A request that failed before its first step has none, and gets blank ones."""
        self.latest_stats = stats = stats or Stats(config=plain_values(self.config_in_force()))
        _stats.set(WeakKeyDictionary({**_stats.get({}), self: stats}))
        return stats

    @contextmanager
    def holding_reports(self, held: list[Stats]) -> Iterator[None]:
        """Within the block, the caller's stats go to this list, and not to `on_request`."""
        token = _held_reports.set({**_held_reports.get({}), self: held})
        try:
            yield
        finally:
            _held_reports.reset(token)

    def report(self, stats: Stats) -> None:
        """Give a request's stats to `on_request`. Whoever replays a request holds them back, to report it once."""
        if (held := _held_reports.get({}).get(self)) is not None:
            held.append(stats)
        elif (on_request := self.find_callback()) is not None:
            try:
                on_request(stats)
            except Exception:
                logger.exception("the on_request callback failed; the request is not affected")

    def open_request(self, schedule: Schedule, timesteps: TimestepReader, *, is_scoped: bool) -> Request | None:
        """None for a single step, which is a server's warm-up and leaves no trace."""
        config = self.config_in_force()
        experts = self.target.describe_on_all_ranks(config)
        ranks = self.target.ranks(config)
        if schedule.steps <= 1:
            ranks.require_same({"the number of steps": schedule.steps, "an error": None})
            return None
        request = Request(
            config,
            schedule,
            experts,
            ranks=ranks,
            valid_tokens=self.target.valid_tokens(config),
            timesteps=timesteps,
            recording=current_recording.get(),
            may_be_abandoned=not is_scoped,
        )
        if config.enabled and config.audit and self not in auditable.get():
            request.note(_NOT_AUDITED)
        check_floor(request, config, self.target)
        return request


def check_floor(request: Request, config: DBCacheConfig, target: Target) -> None:
    """A request runs uncached if its floor was checked with other weights, such as without its LoRA."""
    if config.enabled and config.floor and (checked_with := config.floor.difference(target.weights())):
        request.note(outside_floor(f"the floor was checked with {checked_with}"))
        request.stop_caching(Reason.OUTSIDE_FLOOR)
