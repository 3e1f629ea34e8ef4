"""A session is one caller's use of the models: a pipeline call, a `cache.request` block, or a bare model's loop."""

import weakref
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from dbcache.adapters.replay import outside_replay
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.timesteps import Position, TimestepReader
from dbcache.engine.callers import GeneratorFrame
from dbcache.engine.calls import ModelCall
from dbcache.engine.entry import Entry
from dbcache.engine.installation import Installation
from dbcache.engine.request import Request
from dbcache.stats import Stats, logger

_NO_STEPS = (
    "the model computes in full, because nothing tells dbcache its steps. Pass the scheduler that the loop uses to "
    "enable_cache or cache.request as scheduler=, or put the loop in `with cache.request(sigmas=sigmas):`"
)
_STRAY_CALLS = 3
_STRAY_CALLS_WITH_SCHEDULER = 10
_entered = ContextVar[tuple[weakref.ref["Session"], ...]]("dbcache_sessions", default=())


@dataclass(frozen=True)
class Scope:
    """The block of code that a session lasts for: a pipeline's call, or a `with cache.request(...)` block."""

    models: tuple[nn.Module, ...]  # all its caller's calls of these are the session's
    generator: GeneratorFrame | None = None  # that holds the block
    entry: Entry | None = None


def callers_sessions() -> list["Session"]:
    """The open ones that this thread or asyncio task has entered, the latest first.

    Generators share their thread's context, so a session that waits in one is left out, or else comes last.
    """
    sessions = _open_sessions()
    running = [each for each in sessions if not each.waits_in_generator]
    waiting = [each for each in sessions if each.waits_in_generator and not each.calls_from_generator]
    return running + waiting


def _open_sessions() -> list["Session"]:
    return [session for each in _entered.get() if (session := each()) is not None and session.is_open]


class Session:
    """Holds one request at a time. A subclass tells when one begins and when its step moves on: this class opens none.

    A session with a `scope` lasts for that block of code. One without belongs to a bare model, whose loop has no block
    around it, and lasts until its scheduler is set anew or dropped.
    """

    def __init__(self, installation: Installation, scope: Scope | None) -> None:
        self.installation = installation
        self.scope = scope
        self.is_open = True
        self.request: Request | None = None
        self.timesteps = TimestepReader()
        self.calls_from_generator = False  # whether its generator calls the model, and does not just mark the steps
        self.hooks = ExitStack()  # those that last no longer than the session
        self._model_was_called = False
        self._stray_calls = 0
        self._unreported: Stats | None = None

    @property
    def is_scoped(self) -> bool:
        return self.scope is not None

    @property
    def generator(self) -> GeneratorFrame | None:
        return None if self.scope is None else self.scope.generator

    @property
    def waits_in_generator(self) -> bool:
        return self.generator is not None and self.generator.is_suspended

    @property
    def thread(self) -> int | None:
        """The one that an unscoped session serves, if it has no scheduler to be known by."""
        return None

    @property
    def scheduler(self) -> Any:
        return None

    def takes(self, obj: object) -> bool:
        """Whether the calls of this model or scheduler are a scoped session's."""
        return self.scope is not None and any(obj is model for model in self.scope.models)

    def enter(self) -> None:
        _entered.set(tuple(map(weakref.ref, dict.fromkeys([self, *_open_sessions()]))))

    def begin(self, schedule: Schedule | None) -> None:
        self.end()
        if schedule is None:
            return
        self._report()
        try:
            self.request = self.installation.open_request(schedule, self.timesteps, is_scoped=self.is_scoped)
        except Exception:
            self._unreported = self.installation.publish(None)
            self.end()
            raise
        if self.request is not None:
            self._unreported = self.installation.publish(self.request.stats)
            self.enter()

    def move_to(self, position: Position) -> None:
        if self.request is not None:
            step, part = position
            self.request.move_to(step, self.request.clock.stage + 1 if part else 0, part)
            if step >= self.request.schedule.steps:
                self.end()

    def end(self) -> None:
        """End the request. A scoped session reports it later, since the rest of its block may still fail."""
        request = self.request
        self.request = None
        if request is not None:
            request.close()
        if not self.is_scoped:
            self._report()

    def close(self, *, failed: bool = False) -> None:
        try:
            self.end()
            if failed:
                self._unreported = self.installation.publish(self._unreported)
                self._unreported.completed = False
            elif self.generator is not None and self._unreported is not None:  # another may have begun meanwhile
                self.installation.publish(self._unreported)
            self._report()
        finally:
            self.is_open = False
            if self.scope is not None:  # a generator's frame holds its variables
                self.scope = replace(self.scope, generator=None)
            self.hooks.close()

    def on_model_call(self, call: ModelCall) -> Any:
        self._model_was_called = True
        if self.generator is not None and not self.generator.is_suspended:
            self.calls_from_generator = True
        if self.request is None:
            self.count_stray_call()
            return call.run()
        self._stray_calls = 0
        with outside_replay():
            return self.request.on_model_call(call)

    def count_stray_call(self) -> None:
        """A few calls outside any request are a server's warm-up. More are a loop that we fail to see."""
        self._stray_calls += 1
        if self._stray_calls == (_STRAY_CALLS if self.scheduler is None else _STRAY_CALLS_WITH_SCHEDULER):
            logger.warning(_NO_STEPS)

    def _report(self) -> None:
        stats = self._unreported
        self._unreported = None
        if stats is not None:
            self.installation.report(stats)
