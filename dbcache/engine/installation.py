"""What `enable_cache` has set up on a pipeline or on bare models: the settings, and the standing sessions."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from dbcache import hooks
from dbcache.adapters.schedulers import Schedule
from dbcache.config import DBCacheConfig
from dbcache.config.model import overridden, plain_values, unless_switched_off
from dbcache.engine import caller
from dbcache.engine.request import Request
from dbcache.engine.session import Session
from dbcache.engine.target import Target
from dbcache.stats import Stats


@dataclass(eq=False)
class Installation:
    config: DBCacheConfig
    target: Target
    find_callback: Callable[[], Callable[[Stats], object] | None] = lambda: None
    handle: Any = None  # the `Cache` that users hold
    latest_stats: Stats = field(default_factory=Stats)  # of any caller
    standing: dict[int, Session] = field(default_factory=dict)  # a bare model's, by the id of their scheduler
    undo: ExitStack = field(default_factory=ExitStack)  # removes the lasting hooks

    def config_in_force(self) -> DBCacheConfig:
        """For the caller's next request."""
        current, config = caller.current(), self.config
        if current.tape is not None:
            return current.tape.config
        for installation, changes in current.overrides:
            if installation is self:
                config = overridden(config, changes)
        return unless_switched_off(config)

    def stats_of_caller(self) -> Stats:
        own = (session.stats for session in caller.current().sessions if session.installation is self)
        return next(filter(None, own), self.latest_stats)

    def blank_stats(self) -> Stats:
        """For a request that failed before its first step."""
        return Stats(config=plain_values(self.config_in_force()))

    def open_request(self, schedule: Schedule, *, standing: bool) -> Request | None:
        """None for a single step, which is a server's warm-up and leaves no trace."""
        config = self.config_in_force()
        experts, ranks = self.target.describe_on_all_ranks(config), self.target.ranks()
        if schedule.steps <= 1:
            ranks.require_same({"the number of steps": schedule.steps, "an error": None})
            return None
        return Request(config, schedule, experts, ranks, self.target.valid_tokens, standing=standing)

    def close_standing(self, *keys: int) -> None:
        for key in keys:
            if session := self.standing.pop(key, None):
                session.close()

    def report_to(self, on_request: Callable[[Stats], object] | None) -> None:
        """The callback may refer to the pipeline or model, so it is they that own it."""
        owned = None if on_request is None else functools.partial(on_request)
        self.find_callback = (lambda: None) if owned is None else weakref.ref(owned)
        for key in self.target.keys:
            hooks.keep(key, owned)
