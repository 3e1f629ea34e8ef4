"""`enable_cache`, `disable_cache`, and the handle through which users steer and read the cache."""

import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from dbcache.adapters import private
from dbcache.adapters.schedulers import Schedule, check_scheduler
from dbcache.config import DBCacheConfig
from dbcache.config.model import given_config, unless_switched_off
from dbcache.config.variables import switched_off
from dbcache.engine import routing
from dbcache.engine.installation import Installation
from dbcache.engine.session import Session
from dbcache.engine.steps import CountedSession, MarkedSession, SchedulerSession
from dbcache.engine.target import Target
from dbcache.stats import Stats, logger


def enable_cache(
    target: Any,
    config: DBCacheConfig | Mapping[str, Any] | None = None,
    *,
    scheduler: Any = None,
    steps: int | None = None,
    calls_per_step: int = 1,
    blocks: Any = None,
    each_list: bool = False,
    group: dist.ProcessGroup | Sequence[dist.ProcessGroup] | None = None,
    valid_tokens: int | Callable[[], int] | None = None,
    guidance_group: dist.ProcessGroup | None = None,
    on_request: Callable[[Stats], object] | None = None,
    **settings: Any,
) -> "Cache":
    """Cache a pipeline, a bare model, or a list of two experts. A second call replaces the first.

        cache = enable_cache(pipe, speedup=3)

    Args:
        config: A config or a dictionary of settings. With none, and no `settings`, the environment gives them.
        scheduler: For a bare model, the diffusers scheduler of your loop. See `Cache.request` if there is none.
        steps: For a bare model whose loop you cannot touch: count its calls, `calls_per_step` to a step.
        blocks: The model's blocks, where dbcache cannot find them: modules, their names, or lists of either.
        each_list: Under the threshold rule, give each list of blocks a probe and a decision of its own.
        group: Where you shard the model yourself, the process group over which you split the tokens, or a list of
            that and any others that the blocks use.
        valid_tokens: How many of this rank's tokens are not padding, or a function that tells.
        guidance_group: Where each rank runs another guidance branch, their process group.
        on_request: Called with each request's stats as it ends, also if it failed.
        settings: Any of the config's fields, such as `speedup=3`. They change `config`, if that is given too.
    """
    config = given_config(config, settings)
    found = Target(target, blocks, each_list, group, valid_tokens, guidance_group)
    standing_session = _standing_session(found.pipe, scheduler, steps, calls_per_step)
    if not (on_request is None or callable(on_request)) or inspect.iscoroutinefunction(on_request):
        raise TypeError(f"on_request is {on_request!r}, but must be a plain function that takes a request's stats")
    found.describe(unless_switched_off(config))
    if config.enabled and switched_off():
        logger.warning("the cache is off, because DBCACHE_ENABLED is false")
    with routing.lock:
        installation = routing.installation_of(found.keys[0])
        if installation is None or installation.target.keys != found.keys:
            disable_cache(target)
            installation = Installation(config, found)
        installation.config, installation.target = config, found
        routing.install(installation, standing_session(installation), on_request)
        handle: Cache = installation.handle or Cache(installation)
        installation.handle = handle
    return handle


def disable_cache(target: Any) -> None:
    """Undo `enable_cache`. Does nothing where the cache is not on."""
    with routing.lock:
        for given in target if isinstance(target, list | tuple) else [target]:
            for key in (given, private.uncompiled(given)) if isinstance(given, nn.Module) else (given,):
                if installation := routing.installation_of(key):
                    routing.uninstall(installation)


class Cache:
    """What `enable_cache` returns. It does not keep the pipeline alive. The caller is a thread or an asyncio task."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation

    @property
    def config(self) -> DBCacheConfig:
        """The settings that the caller's next request would use."""
        return self._installation.config_in_force()

    @property
    def stats(self) -> Stats:
        """Of the caller's latest request, or of anyone's if the caller has made none."""
        return self._installation.stats_of_caller()

    @contextmanager
    def override(self, **changes: Any) -> Iterator[None]:
        """Change the named settings for the requests that the caller starts within the block."""
        with self._installation.override(changes):
            self._installation.target.describe(self.config)
            yield

    @contextmanager
    def request(
        self,
        steps: int | None = None,
        *,
        scheduler: Any = None,
        boundary: float | None = None,
        guidance: float | None = None,
    ) -> Iterator[None]:
        """Mark one request of the caller, in a loop of your own. Give either its `steps` or its `scheduler`.

            with cache.request(steps=30):
                for i in range(30):
                    cache.step(i)
                    ...

        Args:
            scheduler: The loop's scheduler, or a function that gives it, if the loop may replace it.
            boundary: The timestep below which the second expert takes over. It lets `speedup=` plan for the switch.
            guidance: The scale of classifier-free guidance, or just True. It tells of branches on other ranks.
        """
        if (steps is None) == (scheduler is None):
            raise ValueError("cache.request needs either steps=, with cache.step(i) in the loop, or scheduler=")
        if scheduler is None and (boundary is not None or guidance is not None):
            raise ValueError("boundary= and guidance= are for the corrector, which needs scheduler=")
        if scheduler is None:
            schedule = Schedule(_count("steps", steps))
            session: Session = MarkedSession(self._installation)
        else:
            find = scheduler if callable(scheduler) and not hasattr(scheduler, "step") else lambda: scheduler
            check_scheduler(find())
            scales = {} if guidance is None or isinstance(guidance, bool) else {"guidance_scale": float(guidance)}
            guided = guidance is True or (guidance or 1) > 1
            told = Schedule(0, boundary=boundary, guidance=scales, guided=guided)
            session = SchedulerSession(self._installation, find, told)
        with routing.scope(session) if self._enabled else nullcontext():
            if self._enabled and scheduler is None:
                session.begin(schedule)
            yield

    def step(self, index: int) -> None:
        """Say that step `index`, counted from 0, of the request marked with `request(steps=...)` begins."""
        if not self._enabled:
            return
        session = routing.scope_of(*self._installation.target.models().values())
        if not isinstance(session, MarkedSession):
            raise RuntimeError("cache.step(i) belongs inside `with cache.request(steps=n):`")
        session.mark(index)

    @property
    def _enabled(self) -> bool:
        return any(routing.installation_of(key) is self._installation for key in self._installation.target.keys)


def _standing_session(pipe: Any, scheduler: Any, steps: Any, calls_per_step: int) -> Callable[[Installation], Session]:
    """What tells a bare model its steps outside `Cache.request`."""
    if steps is not None:
        if pipe is not None or scheduler is not None:
            raise ValueError(
                "steps= is for a bare model with no scheduler: a scheduler tells the steps, so leave it out"
            )
        return partial(
            CountedSession, steps=_count("steps", steps), calls_per_step=_count("calls_per_step", calls_per_step)
        )
    if calls_per_step != 1:
        raise ValueError("calls_per_step= needs steps= beside it")
    if scheduler is None:
        return Session
    check_scheduler(scheduler)
    if pipe is not None and scheduler is not getattr(pipe, "scheduler", None):
        raise ValueError("scheduler= is for a bare model: a pipeline's own is found, so leave it out")
    return partial(SchedulerSession, find=weakref.ref(scheduler), told=Schedule(0))


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from 1")
    return int(value)
