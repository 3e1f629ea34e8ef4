"""`enable_cache`, `disable_cache`, and the handle through which users steer and read the cache."""

import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn

from dbcache.adapters import private
from dbcache.adapters.schedulers import Schedule, check_scheduler
from dbcache.config import DBCacheConfig
from dbcache.config.model import given_config, unless_switched_off
from dbcache.config.variables import switched_off
from dbcache.engine import caller, routing
from dbcache.engine.installation import Installation
from dbcache.engine.steps import CountedSteps, MarkedSteps, SchedulerSteps, StepSource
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
        on_request: Called with each request's stats as it ends, also if it failed.
        settings: Any of the config's fields, such as `speedup=3`. They change `config`, if that is given too.
    """
    config = given_config(config, settings)
    found = Target(target, blocks, each_list, group, valid_tokens)
    source = _standing_source(found.pipe, scheduler, steps, calls_per_step)
    if not (on_request is None or callable(on_request)) or inspect.iscoroutinefunction(on_request):
        raise TypeError(f"on_request is {on_request!r}, but must be a plain function that takes a request's stats")
    found.describe(unless_switched_off(config))
    if config.enabled and switched_off():
        logger.warning("the cache is off, because DBCACHE_ENABLED is false")
    with routing.lock:
        installation = routing.enabled.get(found.keys[0])
        if installation is None or installation.target.keys != found.keys:
            disable_cache(target)
            installation = Installation(config, found)
        installation.config, installation.target = config, found
        routing.install(installation, source)
        installation.report_to(on_request)  # only now, so that a loop that this call ends is reported to the old one
        handle: Cache = installation.handle or Cache(installation)
        installation.handle = handle
    return handle


def disable_cache(target: Any) -> None:
    """Undo `enable_cache`. Does nothing where the cache is not on."""
    with routing.lock:
        for given in target if isinstance(target, list | tuple) else [target]:
            for key in (given, private.uncompiled(given)) if isinstance(given, nn.Module) else (given,):
                if key is not None and key in routing.enabled:
                    routing.uninstall(routing.enabled[key])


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
        with caller.changed(overrides=(*caller.current().overrides, (self._installation, changes))):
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
        source: StepSource
        if scheduler is None:
            source = MarkedSteps(_count("steps", steps))
        else:
            find = scheduler if callable(scheduler) and not hasattr(scheduler, "step") else lambda: scheduler
            check_scheduler(find())
            scales = {} if guidance is None or isinstance(guidance, bool) else {"guidance_scale": float(guidance)}
            guided = guidance is True or (guidance or 1) > 1
            source = SchedulerSteps(find, told=Schedule(0, boundary=boundary, guidance=scales, guided=guided))
        with routing.scope(self._installation, source) if self._enabled else nullcontext():
            yield

    def step(self, index: int) -> None:
        """Say that step `index`, counted from 0, of the request marked with `request(steps=...)` begins."""
        if not self._enabled:
            return
        session = routing.scope_of(*self._installation.target.models().values())
        if session is None or not isinstance(session.source, MarkedSteps):
            raise RuntimeError("cache.step(i) belongs inside `with cache.request(steps=n):`")
        session.source.mark(session, index)

    @property
    def _enabled(self) -> bool:
        return any(routing.enabled.get(key) is self._installation for key in self._installation.target.keys)


def _standing_source(pipe: Any, scheduler: Any, steps: int | None, calls_per_step: int) -> StepSource:
    """What tells a bare model its steps outside `Cache.request`."""
    if steps is not None:
        if pipe is not None or scheduler is not None:
            raise ValueError(
                "steps= is for a bare model with no scheduler: a scheduler tells the steps, so leave it out"
            )
        return CountedSteps(_count("steps", steps), _count("calls_per_step", calls_per_step))
    if calls_per_step != 1:
        raise ValueError("calls_per_step= needs steps= beside it")
    if scheduler is None:
        return StepSource()
    check_scheduler(scheduler)
    if pipe is not None and scheduler is not getattr(pipe, "scheduler", None):
        raise ValueError("scheduler= is for a bare model: a pipeline's own is found, so leave it out")
    return SchedulerSteps(weakref.ref(scheduler))


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from 1")
    return int(value)
