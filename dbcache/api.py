"""`enable_cache`, `disable_cache`, and the handle through which users steer and read the cache."""

import logging
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from dbcache.adapters import private, schedulers
from dbcache.adapters.schedulers import Schedule
from dbcache.config import DBCacheConfig
from dbcache.config.environment import switched_off
from dbcache.engine import routing
from dbcache.engine.request import Request, logger
from dbcache.engine.session import Session
from dbcache.engine.steering import Steering
from dbcache.engine.target import Target
from dbcache.stats import Stats

_caches: weakref.WeakKeyDictionary[Any, "Cache"] = weakref.WeakKeyDictionary()
_overrides: ContextVar[tuple[tuple["Cache", dict[str, Any]], ...]] = ContextVar("dbcache_overrides", default=())
recording: ContextVar[tuple[DBCacheConfig, Callable[..., Steering]] | None] = ContextVar("dbcache_run", default=None)
_lock = threading.RLock()


def enable_cache(
    target: Any,
    config: DBCacheConfig | Mapping[str, Any] | None = None,
    *,
    scheduler: Any = None,
    blocks: Any = None,
    group: dist.ProcessGroup | Sequence[dist.ProcessGroup] | None = None,
    valid_tokens: int | Callable[[], int] | None = None,
) -> "Cache":
    """Cache a pipeline, a bare model, or a list of two experts. A second call replaces the first.

        cache = enable_cache(pipe, DBCacheConfig(speedup=3))

    Args:
        config: A config or a dictionary of settings. Without one, the environment gives the settings.
        scheduler: For a bare model, the diffusers scheduler of your loop. See `Cache.request` if there is none.
        blocks: The model's blocks, where dbcache cannot find them: modules, their names, or lists of either.
        group: Where you shard the model yourself, the process group over which you split the tokens, or a list of
            that and any others that the blocks use.
        valid_tokens: How many of this rank's tokens are not padding, or a function that tells.
    """
    config = DBCacheConfig.from_env() if config is None else DBCacheConfig.model_validate(config)
    found = Target(target, blocks, group, valid_tokens)
    if scheduler is not None:
        schedulers.check_scheduler(scheduler)
        if found.pipe is not None and scheduler is not getattr(target, "scheduler", None):
            raise ValueError("scheduler= is for a bare model: a pipeline's own is found, so leave it out")
    found.check(_in_force(config))
    if config.enabled and switched_off():
        logger.warning("the cache is off, because DBCACHE_ENABLED is false")
    with _lock:
        cache = _caches.get(found.keys[0])
        if cache is None or cache._target.keys != found.keys:
            disable_cache(target)
            cache = Cache(config, found)
        cache._install(config, found, scheduler)
    return cache


def disable_cache(target: Any) -> None:
    """Undo `enable_cache`. Does nothing where the cache is not on."""
    with _lock:
        for key in target if isinstance(target, list | tuple) else [target]:
            for enabled in (key, private.uncompiled(key)) if isinstance(key, nn.Module) else (key,):
                if enabled is not None and enabled in _caches:
                    _caches[enabled]._uninstall()


def target_of(pipe: Any) -> Target:
    """With the blocks and groups that `enable_cache` was told of, if it was."""
    found = Target(pipe, None, None, None)
    return _caches[found.keys[0]]._target if found.keys[0] in _caches else found


class Cache:
    """What `enable_cache` returns. It does not keep the pipeline alive."""

    def __init__(self, config: DBCacheConfig, target: Target) -> None:
        self._config, self._target = config, target
        self._installed = ExitStack()
        self._loops: list[Session] = []
        self._latest = Stats()
        self._thread = threading.local()

    @property
    def config(self) -> DBCacheConfig:
        """The settings that this thread's next request would use."""
        config = self._config
        for cache, changes in _overrides.get():
            if cache is self:
                config = config.replace(**changes)
        return _in_force(config)

    @property
    def stats(self) -> Stats:
        """Of this thread's latest request, or of any thread's if this one has made none."""
        return getattr(self._thread, "stats", self._latest)

    @contextmanager
    def override(self, **changes: Any) -> Iterator[None]:
        """Change settings for the requests that this thread starts within the block."""
        with routing.setting(_overrides, (*_overrides.get(), (self, changes))):
            self._target.check(self.config)
            yield

    @contextmanager
    def request(
        self, steps: int | None = None, *, scheduler: Any = None, boundary: float | None = None
    ) -> Iterator[None]:
        """Mark one request of this thread, in a loop of your own. Give either its `steps` or its `scheduler`.

            with cache.request(steps=30):
                for i in range(30):
                    cache.step(i)
                    ...

        Args:
            scheduler: The loop's scheduler, or a function that gives it, if the loop may replace it.
            boundary: The timestep below which the second expert takes over. It lets `speedup=` plan for the switch.
        """
        if (steps is None) == (scheduler is None):
            raise ValueError("cache.request needs either steps=, with cache.step(i) in the loop, or scheduler=")
        if boundary is not None and scheduler is None:
            raise ValueError("boundary= is a timestep, so it needs scheduler=")
        current = scheduler if callable(scheduler) and not hasattr(scheduler, "step") else lambda: scheduler
        if scheduler is not None:
            schedulers.check_scheduler(current())
        elif isinstance(steps, bool) or not hasattr(steps, "__index__") or operator.index(steps) < 1:  # type: ignore[arg-type]
            raise ValueError(f"steps is {steps!r}, but must be a whole number from 1")
        if not self._enabled:
            yield  # disabled: the loop runs in full
            return
        session = Session(lambda schedule: self._open_request(replace(schedule, boundary=boundary)), current)
        with routing.scope(session, self._target.models().values()):
            if steps is not None:
                session.begin(Schedule(int(steps)))
            yield
            if (
                steps is not None
                and (request := session.request)
                and request.clock.step == 0
                and request.clock.calls > 3
            ):
                request.note("cache.step(i) was never called, so every call counted as step 0", logging.WARNING)
            session.end(completed=steps is not None)

    def step(self, index: int) -> None:
        """Say that step `index`, counted from 0, of the request marked with `request(steps=...)` begins."""
        if not self._enabled:
            return
        opened = routing.scope_of(next(iter(self._target.models().values())))
        if opened is None or opened.session.scheduler() is not None:
            raise RuntimeError("cache.step(i) belongs inside `with cache.request(steps=n):`")
        if request := opened.session.request:
            clock = request.clock
            if not clock.step <= operator.index(index) < clock.steps:
                raise ValueError(f"step is {index}, but must be from {clock.step} to {clock.steps - 1}")
            clock.move_to(int(index))

    @property
    def _enabled(self) -> bool:
        return any(_caches.get(key) is self for key in self._target.keys)

    def _open_request(self, schedule: Schedule) -> Request | None:
        config, steering = recording.get() or (self.config, Steering)
        if request := self._target.open_request(config, schedule, steering):
            self._thread.stats = self._latest = request.stats
        return request

    @contextmanager
    def _pipeline_call(self) -> Iterator[None]:
        opened = routing.scope_of(next(iter(self._target.models().values())))
        if opened and opened.session.scheduler() is None:
            yield  # the user marks the steps
            return
        with self._target.sharing_errors():
            self._target.check(self.config)
        with self._target.pipeline_call(self._open_request):
            yield

    def _install(self, config: DBCacheConfig, target: Target, scheduler: Any) -> None:
        # Other threads may be running loops with other schedulers on the same model.
        others = [loop for loop in self._loops if loop.scheduler() not in (None, scheduler)]
        for loop in self._loops:
            if loop not in others:
                loop.end(completed=False)
        self._config, self._target = config, target
        with ExitStack() as stack:
            if target.pipe is not None:
                stack.callback(routing.hook_pipeline(target.pipe))
                routing.pipelines[target.pipe] = self._pipeline_call
            else:
                own = Session(self._open_request, (lambda: None) if scheduler is None else weakref.ref(scheduler))
                own.claim()
                self._loops = [*others, own]
                for loop in self._loops:
                    if (watched := loop.scheduler()) is not None:
                        stack.callback(routing.hook_scheduler(watched))
                for model in target.keys:
                    stack.callback(routing.hook_model(model))
                    routing.loops[model] = self._loops
            _caches.update(dict.fromkeys(target.keys, self))
            self._installed.close()
            self._installed = stack.pop_all()

    def _uninstall(self) -> None:
        for loop in self._loops:
            loop.end(completed=False)
        for key in self._target.keys:
            for registry in (_caches, routing.pipelines, routing.loops):
                registry.pop(key, None)
        self._installed.close()


def _in_force(config: DBCacheConfig) -> DBCacheConfig:
    return config.replace(enabled=False) if config.enabled and switched_off() else config
