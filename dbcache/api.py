"""`enable_cache`, `disable_cache`, and the handle through which users control and read the cache."""

import inspect
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from dbcache.adapters import private
from dbcache.adapters.schedulers import Schedule, can_be_watched, check_scheduler
from dbcache.adapters.sigmas import read_sigma_lists
from dbcache.config import DBCacheConfig
from dbcache.config.model import given_config, unless_switched_off
from dbcache.config.variables import switched_off
from dbcache.engine import ownership, routing
from dbcache.engine.audit import run_audited
from dbcache.engine.callers import GeneratorFrame
from dbcache.engine.entry import Entry
from dbcache.engine.installation import Installation
from dbcache.engine.session import Scope, Session
from dbcache.engine.steps import CountedSession, MarkedSession, SchedulerSession, SigmaSession
from dbcache.engine.target import Target
from dbcache.stats import Stats, logger

MakeSession = Callable[[Installation, Scope | None], Session]
T = TypeVar("T")


def enable_cache(
    target: Any,
    config: DBCacheConfig | Mapping[str, Any] | None = None,
    *,
    scheduler: Any = None,
    steps: int | Sequence[int] | None = None,
    calls_per_step: int = 1,
    blocks: Any = None,
    each_list: bool = False,
    group: dist.ProcessGroup | Sequence[dist.ProcessGroup] | None = None,
    valid_tokens: int | Callable[[], int] | None = None,
    guidance_group: dist.ProcessGroup | None = None,
    on_request: Callable[[Stats], object] | None = None,
    boundary: float | None = None,
    **settings: Any,
) -> "Cache":
    """Cache a pipeline, a bare model, or a list of two experts. A second call replaces the first.

        cache = enable_cache(pipe, speedup=3)

    Args:
        config: A config or a dictionary of settings. With none, and no `settings`, the environment gives them.
        scheduler: For a bare model, your loop's scheduler: any object that has `sigmas`.
        steps: For a bare model whose loop you cannot touch: count its calls, `calls_per_step` to a step. For
            two experts it may be a pair, with the steps of each.
        blocks: The model's blocks, where dbcache cannot find them: modules, their names, or lists of either.
        each_list: Under the threshold rule, give each list of blocks a probe and a decision of its own.
        group: Where you shard the model yourself, the process group over which you split the tokens, or a list of
            that and any others that the blocks use.
        valid_tokens: How many of this rank's tokens are not padding, or a function that tells.
        guidance_group: Where each rank runs another guidance branch, their process group.
        on_request: Called with each request's stats as it ends, also if it failed.
        boundary: For two bare experts, the sigma or timestep below which the second takes over.
        settings: Any of the config's fields, such as `speedup=3`. They change `config`, if that is given too.
    """
    config = given_config(config, settings)
    found = Target(target, blocks, each_list, group, valid_tokens, guidance_group)
    unscoped_session = _unscoped_session(found.pipe, scheduler, steps, calls_per_step, _told(boundary))
    if not (on_request is None or callable(on_request)) or inspect.iscoroutinefunction(on_request):
        raise TypeError(f"on_request is {on_request!r}, but must be a plain function that takes a request's stats")
    found.describe(unless_switched_off(config))
    if config.enabled and switched_off():
        logger.warning("the cache is off, because DBCACHE_ENABLED is false")
    with ownership.lock:
        installation = routing.installation_of(found.keys[0])
        if installation is None or installation.target.keys != found.keys:
            disable_cache(target)
            installation = Installation(config, found)
        installation.config = config
        installation.target = found
        routing.install(installation, unscoped_session(installation, None), on_request)
        handle: Cache = installation.handle or Cache(installation)
        installation.handle = handle
    return handle


def disable_cache(target: Any) -> None:
    """Undo `enable_cache`. Does nothing where the cache is not on."""
    with ownership.lock:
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
        guidance: float | Mapping[str, float] | None = None,
        sigmas: Any = None,
        entry: Entry | None = None,
    ) -> Iterator[None]:
        """Mark one request of the caller, in a loop of your own. Give its `sigmas`, its `scheduler` or its `steps`.

            with cache.request(sigmas=sigmas):
                for sigma, next_sigma in itertools.pairwise(sigmas):
                    x = x + (next_sigma - sigma) * model(x, 1000 * sigma)

        Args:
            steps: Their number. Mark each with `cache.step(i)`.
            scheduler: Any object that has `sigmas`, or a function that gives it, if the loop may replace it. The
                function may give a list, with a scheduler for each output, that is empty until the loop makes them.
            boundary: The sigma or timestep below which the second expert takes over, so that the plan allows for it.
            guidance: The scale of classifier-free guidance, several by their names, or just True. It tells of branches
                on other ranks, and a profile fits only the scales that it was made with.
            sigmas: A flow's falling noise levels, one for each step and one for the end, or such a list for each of
                the model's outputs. Steps are told by the model's timestep, or by `cache.step(i)`.
            entry: For a host whose loop does not call `model(...)` with a latent and a timestep.
        """
        if sum(each is not None for each in (steps, scheduler, sigmas)) != 1:
            raise ValueError("cache.request needs one of sigmas=, scheduler=, or steps= with cache.step(i) in the loop")
        told = _told(boundary, guidance)
        scope = Scope(self._installation.target.called_models(), GeneratorFrame.of_caller(), entry)
        if steps is not None:
            told = replace(told, steps=_count("steps", steps))
            session: Session = MarkedSession(self._installation, scope)
        elif sigmas is not None:
            lists = read_sigma_lists(sigmas)
            session = SigmaSession(self._installation, scope, lambda: (sigmas, lists), told)
        else:
            is_function = callable(scheduler) and not (hasattr(scheduler, "step") or hasattr(scheduler, "sigmas"))
            session = _session_on(scheduler if is_function else lambda: scheduler, told)(self._installation, scope)
        with routing.scoped(session) if self._enabled else nullcontext():
            if self._enabled and steps is not None:
                session.begin(told)
            yield

    def audited(self, generate: Callable[[], T], pictures: Callable[[T], Any] | None = None) -> T:
        """Run a request of your own loop. For the share that `audit` sets, it runs twice: cached, and then uncached.

        Args:
            generate: Runs the whole request from its start, and returns its result.
            pictures: Turns that result into pictures, if it holds latents. The audit compares those.
        """
        return run_audited(self._installation, generate, pictures=pictures) if self._enabled else generate()

    def step(self, index: int) -> None:
        """Say that step `index`, counted from 0, of the request marked with `steps=` or `sigmas=` begins."""
        if not self._enabled:
            return
        session = routing.scope_of(*self._installation.target.models().values())
        if not isinstance(session, MarkedSession):
            raise RuntimeError("cache.step(i) belongs inside `with cache.request(steps=n):` or `(sigmas=sigmas):`")
        session.mark(index)

    @property
    def _enabled(self) -> bool:
        return any(routing.installation_of(key) is self._installation for key in self._installation.target.keys)


def _unscoped_session(pipe: Any, scheduler: Any, steps: Any, calls_per_step: int, told: Schedule) -> MakeSession:
    """What tells a bare model its steps outside `Cache.request`."""
    if steps is not None:
        if pipe is not None or scheduler is not None:
            raise ValueError(
                "steps= is for a bare model with no scheduler: a scheduler tells the steps, so leave it out"
            )
        if isinstance(steps, list | tuple):
            told = replace(told, first_expert_steps=_first_of_pair(steps))
            steps = sum(steps)
        told = replace(told, steps=_count("steps", steps))
        return partial(CountedSession, told=told, calls_per_step=_count("calls_per_step", calls_per_step))
    if calls_per_step != 1:
        raise ValueError("calls_per_step= needs steps= beside it")
    if told.boundary is not None and (scheduler is None or pipe is not None):
        raise ValueError("boundary= is for bare models, beside steps= or scheduler=. Or give it to cache.request")
    if scheduler is None:
        return Session
    check_scheduler(scheduler)
    if pipe is not None and scheduler is not getattr(pipe, "scheduler", None):
        raise ValueError("scheduler= is for a bare model: a pipeline's own is found, so leave it out")
    return _session_on(weakref.ref(scheduler) if can_be_watched(scheduler) else lambda: scheduler, told)


def _session_on(find: Callable[[], Any], told: Schedule) -> MakeSession:
    """A scheduler that is not like diffusers' own only gives its sigmas. Of a list, the first tells the steps."""
    if isinstance(find(), list):
        return partial(
            SchedulerSession, find=lambda: next(iter(find()), None), told=told, find_others=lambda: find()[1:]
        )
    check_scheduler(find())
    if can_be_watched(find()):
        return partial(SchedulerSession, find=find, told=told)
    return partial(SigmaSession, find=lambda: (sigmas := find().sigmas, read_sigma_lists(sigmas)), told=told)


def _told(boundary: Any, guidance: Any = None) -> Schedule:
    """What a caller says of its requests, beside their steps."""
    if boundary is not None:
        is_number = isinstance(boundary, Real) or getattr(boundary, "ndim", None) == 0
        if not (is_number and 0 <= float(boundary) < math.inf):
            raise ValueError(f"boundary is {boundary!r}, but must be a sigma or a timestep, such as 0.875 or 875")
        boundary = float(boundary)
    if guidance is None or isinstance(guidance, bool):
        return Schedule(0, boundary=boundary, guided=guidance is True)
    named = guidance if isinstance(guidance, Mapping) else {"guidance_scale": guidance}
    scales = {name: float(scale) for name, scale in named.items()}
    # Beside a true_cfg_scale, as in FLUX, the guidance_scale is an input of the model, and makes no branch.
    largest = scales.get("true_cfg_scale", max(scales.values(), default=1))
    return Schedule(0, boundary=boundary, guidance=scales, guided=largest > 1)


def _first_of_pair(steps: Sequence[Any]) -> int:
    if len(steps) != 2 or not all(isinstance(each, Integral) and int(each) >= 0 for each in steps):
        raise ValueError(f"steps is {steps!r}, but must be a whole number, or one for each of two experts")
    return int(steps[0])


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from 1")
    return int(value)
