"""The hooks on pipelines, models and schedulers. They hold no state: each finds its session by `_sessions_of`."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from dbcache import hooks
from dbcache.adapters import schedulers
from dbcache.adapters.calls import guidance_of
from dbcache.adapters.models import parameters_of
from dbcache.adapters.replay import copy_arguments
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import named_arguments
from dbcache.engine.audit import run_audited
from dbcache.engine.calls import ModelCall
from dbcache.engine.entry import Arguments
from dbcache.engine.installation import Installation
from dbcache.engine.ownership import give, keep_unscoped, lock, owned_by
from dbcache.engine.session import Scope, Session, callers_sessions
from dbcache.engine.steps import MarkedSession, SchedulerSession
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Stats

_within_entry = ContextVar("dbcache_within_entry", default=False)
_branch = ContextVar[str | None]("dbcache_branch", default=None)  # the name that the pipeline gave to `cache_context`


def installation_of(obj: object) -> Installation | None:
    return owned_by(obj).installation


def install(installation: Installation, session: Session, on_request: Callable[[Stats], object] | None) -> None:
    """Hook a pipeline. Or hook bare models, and give them the unscoped `session`."""
    target = installation.target
    callback = on_request and functools.partial(on_request)  # unlike a bound method, this can be held weakly
    with ExitStack() as stack:
        for key in target.keys:
            stack.callback(hooks.attach(key, **(_MODEL_HOOKS if target.pipe is None else _PIPELINE_HOOKS)))
        if target.pipe is None:
            _open_unscoped(session)
        installation.undo.close()
        installation.undo = stack.pop_all()
    # Only now, so that a loop that this has ended was reported to the old callback.
    installation.find_callback = (lambda: None) if callback is None else weakref.ref(callback)
    for key in target.keys:
        give(key, installation=installation, on_request=callback)


def uninstall(installation: Installation) -> None:
    for key in installation.target.keys:
        for session in owned_by(key).sessions:
            session.close()
        hooks.keep(key, None)
    installation.undo.close()


@contextmanager
def scoped(session: Session) -> Iterator[None]:
    """Route the caller's model calls to a new session that has a scope. Its hooks last no longer than the block."""
    scope = session.scope
    assert scope is not None
    session.enter()
    try:
        for model in scope.models:
            session.hooks.callback(hooks.attach(model, **_MODEL_HOOKS))
        if scope.entry is not None:
            session.hooks.enter_context(
                scope.entry.intercepted(functools.partial(_call_entry, session, scope.models[0]))
            )
        _watch(session, session.scheduler)
        yield
    except BaseException:
        session.close(failed=True)
        raise
    session.close()


@contextmanager
def pipeline_call(installation: Installation, guidance: dict[str, float]) -> Iterator[None]:
    target = installation.target
    pipe = installation.target.pipe
    if isinstance(scope_of(*target.models().values()), MarkedSession):
        yield
        return
    told = Schedule(0, guidance=guidance)  # the scheduler tells the steps later
    session = SchedulerSession(
        installation,
        Scope(target.called_models()),
        lambda: getattr(pipe, "scheduler", None),
        told,
        pipe=pipe,
        find_others=lambda: schedulers.further_schedulers(pipe),
    )
    with scoped(session):
        target.describe_on_all_ranks(installation.config_in_force())  # refuse before the text is encoded
        yield


def scope_of(*objects: object) -> Session | None:
    """The caller's innermost scoped session on any of these models or schedulers."""
    return next((session for session in callers_sessions() if any(map(session.takes, objects))), None)


def _sessions_of(obj: object) -> list[Session]:
    """The caller's scoped session on a model or a scheduler, or else the unscoped ones that it owns."""
    if session := scope_of(obj):
        return [session]
    return [session for session in owned_by(obj).sessions if not scope_of(*session.installation.target.keys)]


def _open_unscoped(session: Session) -> None:
    with lock:
        if session.scheduler is not None:
            session.hooks.callback(hooks.attach(session.scheduler, **_SCHEDULER_HOOKS))
        keep_unscoped(session)


def _watch(session: Session, scheduler: Any) -> None:
    if not (isinstance(session, SchedulerSession) and session.is_scoped):
        return
    if scheduler is not None and not any(scheduler is each for each in session.watched):
        session.watched.append(scheduler)
        session.hooks.callback(hooks.attach(scheduler, **_SCHEDULER_HOOKS))


def _call_pipeline(method: Method, pipe: Any, args: Args, kwargs: Kwargs) -> Any:
    if (installation := installation_of(pipe)) is None:
        return method(*args, **kwargs)
    guidance = guidance_of(hooks.plain_class(pipe).__call__, (pipe, *args), kwargs)

    def generate(args: Args, kwargs: Kwargs) -> Any:
        with pipeline_call(installation, guidance):
            return method(*args, **kwargs)

    return run_audited(
        installation,
        functools.partial(generate, args, kwargs),
        copy=lambda: functools.partial(generate, copy_arguments(args), copy_arguments(kwargs)),
    )


def _call_model(method: Method, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    sessions = _sessions_of(model)
    arguments = named_arguments(parameters_of(model), args, kwargs)
    run = functools.partial(method, *args, **kwargs)
    if sessions and (scope := sessions[0].scope) is not None and scope.entry is not None:
        return run() if scope.entry.methods else _call_entry(sessions[0], model, arguments, run)
    timestep = schedulers.timestep_of(arguments)
    session = _owner_of_call(sessions, timestep)
    if session is not None:
        _watch(session, session.scheduler)  # a pipeline may replace it as it runs
        return session.on_model_call(ModelCall(model, arguments, timestep, _branch.get(), run))
    if sessions:
        sessions[-1].count_stray_call()
    return run()


def _owner_of_call(sessions: list[Session], timestep: Tensor | None) -> Session | None:
    """The one whose timesteps this is a view of, or else the caller's own, or else one with no scheduler."""
    owners = itertools.chain(
        (each for each in sessions if schedulers.position_of(each.scheduler, timestep) is not None),
        (each for each in callers_sessions() if each in sessions),
        (each for each in reversed(sessions) if each.scheduler is None),
    )
    return next(owners, None)


def _call_entry(session: Session, model: nn.Module, given: Arguments, run: Method) -> Any:
    assert session.scope is not None and session.scope.entry is not None
    if _within_entry.get() or session not in callers_sessions():
        return run()
    arguments = session.scope.entry.view(given)
    if arguments is None:
        return run()
    _watch(session, session.scheduler)
    with hooks.bound(_within_entry, True):
        return session.on_model_call(ModelCall(model, arguments, schedulers.timestep_of(arguments), _branch.get(), run))


def _name_branch(method: Method, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return _named(args[0] if args else kwargs.get("name"), method(*args, **kwargs))


@contextmanager
def _named(name: str | None, context: AbstractContextManager[Any]) -> Iterator[Any]:
    with hooks.bound(_branch, name), context as value:
        yield value


def _clocked_by(scheduler: Any) -> list[SchedulerSession]:
    """More than one only where two experts were enabled apart, with one scheduler."""
    return [session for session in _sessions_of(scheduler) if isinstance(session, SchedulerSession)]


def _set_timesteps(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    for session in _clocked_by(scheduler):
        if session.is_scoped and session.scheduler is scheduler:
            session.restart()
        elif not session.is_scoped and session.installation.target.keys:  # the next loop is this caller's
            _open_unscoped(SchedulerSession(session.installation, None, session.find, session.told))
    return method(*args, **kwargs)


def _step_scheduler(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    for session in reversed(_clocked_by(scheduler)):
        method = functools.partial(session.on_scheduler_step, method)
    return method(*args, **kwargs)


_PIPELINE_HOOKS: dict[str, hooks.Handler] = {"__call__": _call_pipeline}
_MODEL_HOOKS: dict[str, hooks.Handler] = {"__call__": _call_model, "cache_context": _name_branch}
_SCHEDULER_HOOKS = {"step": _step_scheduler, "set_timesteps": _set_timesteps}
