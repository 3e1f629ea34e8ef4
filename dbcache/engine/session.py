"""A session is one caller's use of the models: a pipeline call, a `cache.request` block, or a bare model's loop."""

import weakref
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from torch import nn

from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.timesteps import Position, TimestepReader
from dbcache.engine.callers import Generator
from dbcache.engine.entry import Entry
from dbcache.engine.installation import Installation
from dbcache.engine.request import Clock, ModelCall, Request
from dbcache.stats import Stats, logger

_NO_STEPS = (
    "the model computes in full, because nothing tells dbcache its steps. Pass the scheduler that the loop uses to "
    "enable_cache or cache.request as scheduler=, or put the loop in `with cache.request(sigmas=sigmas):`"
)
_entered = ContextVar[tuple[weakref.ref["Session"], ...]]("dbcache_sessions", default=())


def callers_sessions() -> list["Session"]:
    """The open ones that this thread or asyncio task has entered, the latest first.

    Generators share their thread's context, so a session that waits in one is left out, or else comes last.
    """
    waiting = {each: each.generator is not None and each.generator.is_suspended for each in _open_sessions()}
    return sorted(
        (each for each in waiting if not (waiting[each] and each.calls_from_generator)), key=waiting.__getitem__
    )


def _open_sessions() -> list["Session"]:
    return [session for each in _entered.get() if (session := each()) is not None and session.is_open]


class Session:
    """Holds one request at a time. A subclass tells when one begins and when its step moves on: this class opens none.

    A scoped session lasts for a block of code, and takes all its caller's calls of `models`. A standing one belongs
    to a bare model, and lasts until its scheduler is set anew or dropped.
    """

    def __init__(self, installation: Installation) -> None:
        self.installation, self.is_open = installation, True
        self.models: tuple[nn.Module, ...] = ()  # of a scoped session
        self.request: Request | None = None
        self.timesteps = TimestepReader()
        self.thread: int | None = None  # of a standing session that serves one, and has no scheduler to tell it by
        self.generator: Generator | None = None  # that holds a scoped session's block
        self.calls_from_generator = False  # whether it calls the model itself, and does not just mark the steps
        self.entry: Entry | None = None  # of a scoped session
        self.is_in_call = False  # of the entry
        self.hooks = ExitStack()  # those that last no longer than the session
        self._model_was_called, self._stray_calls = False, 0
        self._unreported: Stats | None = None

    @property
    def scheduler(self) -> Any:
        return None

    def takes(self, obj: object) -> bool:
        """Whether the calls of this model or scheduler are a scoped session's."""
        return any(obj is model for model in self.models)

    def enter(self) -> None:
        _entered.set(tuple(map(weakref.ref, dict.fromkeys([self, *_open_sessions()]))))

    def begin(self, schedule: Schedule | None) -> None:
        self.end()
        if schedule is None:
            return
        self._report()
        try:
            self.request = self.installation.open_request(schedule, self.timesteps, standing=not self.models)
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
            self.request.clock = Clock(step, self.request.clock.stage + 1 if part else 0, part)
            if step >= self.request.schedule.steps:
                self.end()

    def end(self) -> None:
        """End the request. A scoped session reports it later, since the rest of its block may still fail."""
        request, self.request = self.request, None
        if request is not None:
            request.close()
        if not self.models:
            self._report()

    def close(self, *, failed: bool = False) -> None:
        self.end()
        if failed:
            self._unreported = self.installation.publish(self._unreported)
            self._unreported.completed = False
        elif self.generator is not None and self._unreported is not None:  # another may have begun meanwhile
            self.installation.publish(self._unreported)
        self._report()
        self.is_open = False
        self.generator = None
        self.hooks.close()

    def on_model_call(self, call: ModelCall) -> Any:
        self._model_was_called = True
        if self.generator is not None and not self.generator.is_suspended:
            self.calls_from_generator = True
        if self.request is None:
            self.count_stray_call()
            return call.run()
        self._stray_calls = 0
        return self.request.on_model_call(call)

    def count_stray_call(self) -> None:
        """A few calls outside any request are a server's warm-up. More are a loop that we fail to see."""
        self._stray_calls += 1
        if self._stray_calls == (3 if self.scheduler is None else 10):
            logger.warning(_NO_STEPS)

    def _report(self) -> None:
        stats, self._unreported = self._unreported, None
        if stats is not None and (on_request := self.installation.find_callback()) is not None:
            try:
                on_request(stats)
            except Exception:
                logger.exception("the on_request callback failed; the request is not affected")
