"""The hooks on pipelines, models and schedulers. They hold no state: each finds its session by `_sessions_of`."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from dbcache import hooks
from dbcache.adapters import schedulers
from dbcache.adapters.calls import guidance_of
from dbcache.adapters.models import parameters_of
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import named_arguments
from dbcache.engine.entry import Arguments
from dbcache.engine.installation import Installation
from dbcache.engine.request import ModelCall
from dbcache.engine.session import Session, callers_sessions
from dbcache.engine.steps import MarkedSession, SchedulerSession
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Stats

lock = threading.RLock()
_branch = ContextVar[str | None]("dbcache_branch", default=None)  # the name that the pipeline gave to `cache_context`


class Owned(NamedTuple):
    """What a hooked object owns. Nothing else keeps it, so it is freed with the object."""

    installation: Installation | None = None
    on_request: Callable[[Stats], object] | None = None
    standing: tuple[Session, ...] = ()  # a bare model's sessions, one for each scheduler; or a scheduler's


def installation_of(obj: object) -> Installation | None:
    return _owned(obj).installation


def install(installation: Installation, session: Session, on_request: Callable[[Stats], object] | None) -> None:
    """Hook a pipeline. Or hook bare models, and stand `session` on them."""
    target, callback = installation.target, on_request and functools.partial(on_request)
    with ExitStack() as stack:
        for key in target.keys:
            stack.callback(hooks.attach(key, **(_MODEL_HOOKS if target.pipe is None else _PIPELINE_HOOKS)))
        if target.pipe is None:
            _stand(session)
        installation.undo.close()
        installation.undo = stack.pop_all()
    # Only now, so that a loop that this has ended was reported to the old callback.
    installation.find_callback = (lambda: None) if callback is None else weakref.ref(callback)
    for key in target.keys:
        _own(key, installation=installation, on_request=callback)


def uninstall(installation: Installation) -> None:
    for key in installation.target.keys:
        for session in _owned(key).standing:
            session.close()
        hooks.keep(key, None)
    installation.undo.close()


@contextmanager
def scope(session: Session) -> Iterator[None]:
    """Route the caller's model calls to a new session. Its hooks last no longer than the block."""
    session.models = (*session.installation.target.models().values(), *session.installation.target.controlnets())
    session.enter()
    try:
        for model in session.models:
            session.hooks.callback(hooks.attach(model, **_MODEL_HOOKS))
        if session.entry is not None:
            session.hooks.enter_context(session.entry.intercepted(functools.partial(_call_entry, session)))
        _watch(session, session.scheduler)
        yield
    except BaseException:
        session.close(failed=True)
        raise
    session.close()


@contextmanager
def pipeline_call(installation: Installation, guidance: dict[str, float]) -> Iterator[None]:
    target, pipe = installation.target, installation.target.pipe
    if isinstance(scope_of(*target.models().values()), MarkedSession):
        yield
        return
    told = Schedule(0, guidance=guidance)  # the scheduler tells the steps later
    with scope(SchedulerSession(installation, lambda: getattr(pipe, "scheduler", None), told, pipe)):
        target.describe_on_all_ranks(installation.config_in_force())  # refuse before the text is encoded
        yield


def scope_of(*objects: object) -> Session | None:
    """The caller's innermost scoped session on any of these models or schedulers."""
    return next((session for session in callers_sessions() if any(map(session.takes, objects))), None)


def _sessions_of(obj: object) -> list[Session]:
    """The caller's scoped session on a model or a scheduler, or else those that stand on it."""
    if scoped := scope_of(obj):
        return [scoped]
    return [session for session in _owned(obj).standing if not scope_of(*session.installation.target.keys)]


def _owned(obj: object) -> Owned:
    return hooks.kept(obj) or Owned()


def _own(obj: object, **changes: Any) -> None:
    hooks.keep(obj, owned if any(owned := _owned(obj)._replace(**changes)) else None)


def _stand(session: Session) -> None:
    """In place of the session on the same scheduler, or on none. Those on others stay: threads may be running them."""
    models, scheduler = session.installation.target.keys, session.scheduler
    with lock:
        replaced = [each for each in _owned(models[0]).standing if _replaces(session, each)]
        if session.thread is not None:
            session.hooks.callback(weakref.finalize(threading.current_thread(), session.close).detach)
        if scheduler is not None:
            session.hooks.callback(hooks.attach(scheduler, **_SCHEDULER_HOOKS))
        for owner in models if scheduler is None else [*models, scheduler]:
            _own(owner, standing=(*_owned(owner).standing, session))
            session.hooks.callback(_disown, weakref.ref(owner), weakref.ref(session))
            # An abandoned loop's tensors go with its model, or with its scheduler.
            session.hooks.callback(weakref.finalize(owner, session.close if owner is scheduler else session.end).detach)
        session.enter()
        for each in replaced:
            each.close()


def _replaces(new: Session, old: Session) -> bool:
    if new.thread is not None and old.thread is not None:
        return new.thread == old.thread
    return old.scheduler is None or old.scheduler is new.scheduler


def _disown(owner: weakref.ref[Any], session: weakref.ref[Session]) -> None:
    with lock:
        if (obj := owner()) is not None:
            _own(obj, standing=tuple(each for each in _owned(obj).standing if each is not session()))


def _watch(session: Session, scheduler: Any) -> None:
    if not (isinstance(session, SchedulerSession) and session.models):
        return
    if scheduler is not None and not any(scheduler is each for each in session.watched):
        session.watched.append(scheduler)
        session.hooks.callback(hooks.attach(scheduler, **_SCHEDULER_HOOKS))


def _call_pipeline(method: Method, pipe: Any, args: Args, kwargs: Kwargs) -> Any:
    if (installation := installation_of(pipe)) is None:
        return method(*args, **kwargs)
    with pipeline_call(installation, guidance_of(hooks.plain_class(pipe).__call__, (pipe, *args), kwargs)):
        return method(*args, **kwargs)


def _call_model(method: Method, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    sessions, arguments = _sessions_of(model), named_arguments(parameters_of(model), args, kwargs)
    run = functools.partial(method, *args, **kwargs)
    if sessions and (entry := sessions[0].entry) is not None:
        return run() if entry.methods else _call_entry(sessions[0], arguments, run, model)
    timestep = schedulers.timestep_of(arguments)
    # The one whose timesteps this is a view of, or else the caller's own, or else one with no scheduler.
    owners = [
        *(each for each in sessions if schedulers.position_of(each.scheduler, timestep) is not None),
        *(each for each in callers_sessions() if each in sessions),
        *(each for each in reversed(sessions) if each.scheduler is None),
    ]
    if owners:
        _watch(owners[0], owners[0].scheduler)  # a pipeline may replace it as it runs
        return owners[0].on_model_call(ModelCall(model, arguments, timestep, _branch.get(), run))
    if sessions:
        sessions[-1].count_stray_call()
    return run()


def _call_entry(session: Session, given: Arguments, run: Method, model: nn.Module | None = None) -> Any:
    assert session.entry is not None
    if session.is_in_call or session not in callers_sessions():
        return run()
    arguments = session.entry.view(given)
    if arguments is None:
        return run()
    _watch(session, session.scheduler)
    timestep = schedulers.timestep_of(arguments)
    call = ModelCall(session.models[0] if model is None else model, arguments, timestep, _branch.get(), run)
    session.is_in_call = True
    try:
        return session.on_model_call(call)
    finally:
        session.is_in_call = False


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
        if session.models and session.scheduler is scheduler:
            session.restart()
        elif not session.models and session.installation.target.keys:  # the next loop is this caller's
            _stand(SchedulerSession(session.installation, session.find, session.told))
    return method(*args, **kwargs)


def _step_scheduler(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    for session in reversed(_clocked_by(scheduler)):
        method = functools.partial(session.on_scheduler_step, method)
    return method(*args, **kwargs)


_PIPELINE_HOOKS: dict[str, hooks.Handler] = {"__call__": _call_pipeline}
_MODEL_HOOKS: dict[str, hooks.Handler] = {"__call__": _call_model, "cache_context": _name_branch}
_SCHEDULER_HOOKS = {"step": _step_scheduler, "set_timesteps": _set_timesteps}
