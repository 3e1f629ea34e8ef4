"""The hooks on pipelines, models and schedulers. They hold no state: each finds the caller's session."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from dbcache import hooks
from dbcache.engine.session import Session, session_of_caller
from dbcache.hooks import Handling

T = TypeVar("T")


@dataclass(frozen=True)
class Scope:
    """A session that the caller opened, by calling a pipeline or with `cache.request`."""

    session: Session
    models: tuple[nn.Module, ...]
    watch: Callable[[Any], None]


_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("dbcache_scopes", default=())
_branch_name: ContextVar[str | None] = ContextVar("dbcache_branch_name", default=None)

pipelines: weakref.WeakKeyDictionary[Any, Callable[[], AbstractContextManager[Any]]] = weakref.WeakKeyDictionary()
"""How each enabled pipeline opens a session."""

loops: weakref.WeakKeyDictionary[nn.Module, list[Session]] = weakref.WeakKeyDictionary()
"""The standing sessions of each bare model, one for each scheduler that it was enabled with."""


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def scope(session: Session, models: Iterable[nn.Module]) -> Iterator[None]:
    """Route this thread's calls of `models` to `session`. The hooks last no longer than that."""
    with ExitStack() as stack:
        watched: list[Any] = []

        def watch(scheduler: Any) -> None:
            if scheduler is not None and id(scheduler) not in map(id, watched):
                watched.append(scheduler)
                stack.callback(hook_scheduler(scheduler))

        opened = Scope(session, tuple(models), watch)
        for model in opened.models:
            stack.callback(hook_model(model))
        watch(session.scheduler())
        stack.enter_context(setting(_scopes, (opened, *_scopes.get())))
        stack.callback(session.end, completed=False)
        yield


def scope_of(model: nn.Module) -> Scope | None:
    return next((scope for scope in _scopes.get() if id(model) in map(id, scope.models)), None)


def hook_pipeline(pipe: Any) -> Callable[[], None]:
    return hooks.attach(pipe, __call__=_call_pipeline)


def hook_model(model: nn.Module) -> Callable[[], None]:
    return hooks.attach(model, __call__=_call_model, cache_context=_name_branch)


def hook_scheduler(scheduler: Any) -> Callable[[], None]:
    return hooks.attach(scheduler, step=_step_scheduler, set_timesteps=_set_timesteps)


def _call_pipeline(pipe: Any, args: list[Any], kwargs: dict[str, Any]) -> Handling:
    if pipe not in pipelines:
        return (yield)
    with pipelines[pipe]():
        return (yield)


def _call_model(model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Handling:
    if opened := scope_of(model):
        session = opened.session
        opened.watch(session.scheduler())  # a pipeline may replace its scheduler as it runs
    elif standing := session_of_caller(loops.get(model, ()), model, args, kwargs):
        session = standing
    else:
        for unclaimed in loops.get(model, [])[-1:]:
            unclaimed.count_stray_call()
        return (yield)
    return (yield from session.on_model_call(model, _branch_name.get(), args, kwargs))


def _name_branch(model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Handling:
    return _named(args[0] if args else kwargs.get("name"), (yield))


@contextmanager
def _named(name: str | None, context: AbstractContextManager[Any]) -> Iterator[Any]:
    with setting(_branch_name, name), context as value:
        yield value


def _set_timesteps(scheduler: Any, args: list[Any], kwargs: dict[str, Any]) -> Handling:
    for session in _sessions_on(scheduler):
        session.claim()
        session.restart()
    return (yield)


def _step_scheduler(scheduler: Any, args: list[Any], kwargs: dict[str, Any]) -> Handling:
    return _step_through(_sessions_on(scheduler), scheduler, args, kwargs)


def _step_through(sessions: list[Session], *call: Any) -> Handling:
    """No closure: one that calls itself is a cycle, which would keep each step's tensors until a collection."""
    if not sessions:
        return (yield)
    scheduler, args, kwargs = call
    return (yield from sessions[0].on_scheduler_step(scheduler, args, kwargs, _step_through(sessions[1:], *call)))


def _sessions_on(scheduler: Any) -> list[Session]:
    """More than one only where two experts were enabled apart, with one scheduler."""
    if scoped := [scope.session for scope in _scopes.get() if scope.session.scheduler() is scheduler]:
        return scoped[:1]
    models = [model for reference in loops.keyrefs() if (model := reference()) is not None]
    standing = (session for model in models if not scope_of(model) for session in loops.get(model, ()))
    return list(dict.fromkeys(session for session in standing if session.scheduler() is scheduler))
