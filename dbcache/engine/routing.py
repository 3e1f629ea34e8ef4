"""The hooks on pipelines, models and schedulers. They hold no state: each finds the caller's session."""

import copy
import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from torch import Tensor, nn

from dbcache import hooks
from dbcache.adapters import schedulers
from dbcache.adapters.calls import guidance_of
from dbcache.adapters.models import parameters_of
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import named_tensors
from dbcache.engine import caller
from dbcache.engine.installation import Installation
from dbcache.engine.session import Session
from dbcache.engine.steps import MarkedSteps, SchedulerSteps, StepSource
from dbcache.hooks import Args, Kwargs, Method

enabled: weakref.WeakKeyDictionary[Any, Installation] = weakref.WeakKeyDictionary()
"""The pipelines and bare models that the cache is on."""

lock = threading.RLock()


def install(installation: Installation, source: StepSource) -> None:
    """Hook a pipeline. Or hook bare models, and give them a standing session with this source."""
    target, standing = installation.target, installation.standing
    with ExitStack() as stack:
        if target.pipe is not None:
            stack.callback(hooks.attach(target.pipe, __call__=_call_pipeline))
        else:
            # Sessions on other schedulers stay: other threads may be running them.
            installation.close_standing(id(None), id(source.scheduler))
            standing[id(source.scheduler)] = Session(installation, source)
            for session in list(standing.values()):
                if (scheduler := session.source.scheduler) is not None:
                    _hook_scheduler(stack, scheduler)
                    stack.callback(weakref.finalize(scheduler, installation.close_standing, id(scheduler)).detach)
            for model in target.keys:
                _hook_model(stack, model)
                stack.callback(weakref.finalize(model, _end_standing, installation).detach)
        enabled.update(dict.fromkeys(target.keys, installation))
        installation.undo.close()
        installation.undo = stack.pop_all()


def uninstall(installation: Installation) -> None:
    installation.close_standing(*installation.standing)
    for key in installation.target.keys:
        enabled.pop(key, None)
        hooks.keep(key, None)
    installation.undo.close()


@contextmanager
def scope(installation: Installation, source: StepSource) -> Iterator[None]:
    """Route the caller's model calls to a new session. Its hooks last no longer than the block."""
    session = Session(installation, source, tuple(installation.target.models().values()))
    try:
        for model in session.models:
            _hook_model(session.hooks, model)
        _watch_scheduler(session)
        source.on_open(session)
        yield
    except BaseException:
        session.close(failed=True)
        raise
    session.close()


@contextmanager
def pipeline_call(installation: Installation, guidance: dict[str, float]) -> Iterator[None]:
    target = installation.target
    pipe, outer = target.pipe, scope_of(*target.models().values())
    if outer is not None and isinstance(outer.source, MarkedSteps):
        yield
        return
    told = Schedule(0, guidance=guidance)  # the scheduler tells the steps later
    with scope(installation, SchedulerSteps(lambda: getattr(pipe, "scheduler", None), pipe, told)):
        for name, other in vars(pipe).items():
            if name.endswith("_scheduler") and hasattr(other, "step") and other is not getattr(pipe, "scheduler", None):
                _watch_follower(caller.current().sessions[0], other)
        target.describe_on_all_ranks(installation.config_in_force())  # refuse before the text is encoded
        yield


def scope_of(*models: nn.Module) -> Session | None:
    """The caller's innermost scoped session on any of these models."""
    return next((each for each in caller.current().sessions if any(model in each.models for model in models)), None)


def _hook_model(stack: ExitStack, model: nn.Module) -> None:
    stack.callback(hooks.attach(model, __call__=_call_model, cache_context=_name_branch))


def _hook_scheduler(stack: ExitStack, scheduler: Any) -> None:
    if scheduler is not None:
        stack.callback(
            hooks.attach(scheduler, step=_step_scheduler, set_timesteps=_set_timesteps, __deepcopy__=_copy_scheduler)
        )


def _watch_scheduler(session: Session) -> None:
    scheduler = session.source.scheduler
    if session.is_scoped and not any(scheduler is each for each in session.watched):
        session.watched.append(scheduler)
        _hook_scheduler(session.hooks, scheduler)


def _watch_follower(session: Session, scheduler: Any) -> None:
    """A second scheduler of the same loop, for audio or for a part of the frames, is corrected as the first is."""
    config = session.installation.config_in_force()
    if config.skips_steps or config.payback:
        session.followers[scheduler] = None
        session.hooks.callback(hooks.attach(scheduler, step=_step_follower))


def _end_standing(installation: Installation) -> None:
    """Free an abandoned loop's tensors along with its model."""
    for session in list(installation.standing.values()):
        session.end()


def _call_pipeline(method: Method, pipe: Any, args: Args, kwargs: Kwargs) -> Any:
    if pipe not in enabled:
        return method(*args, **kwargs)
    with pipeline_call(enabled[pipe], guidance_of(hooks.plain_class(pipe).__call__, (pipe, *args), kwargs)):
        return method(*args, **kwargs)


def _call_model(method: Method, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    timestep = schedulers.timestep_of(named_tensors(parameters_of(model), args, kwargs))
    standing = list(enabled[model].standing.values()) if model in enabled else []
    if session := scope_of(model) or _owner_among(standing, timestep):
        _watch_scheduler(session)  # a pipeline may replace it as it runs
        return session.on_model_call(method, model, args, kwargs, timestep)
    if standing:
        standing[-1].count_stray_call()
    return method(*args, **kwargs)


def _owner_among(standing: list[Session], timestep: Tensor | None) -> Session | None:
    """The session whose timesteps this one is a view of, or else the caller's own, or else one with no scheduler."""
    owners = [
        *(each for each in standing if schedulers.position_of(each.source.scheduler, timestep) is not None),
        *(each for each in caller.current().sessions if each in standing),
        *(each for each in standing if each.source.scheduler is None),
    ]
    return owners[0] if owners else None


def _name_branch(method: Method, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return _named(args[0] if args else kwargs.get("name"), method(*args, **kwargs))


@contextmanager
def _named(name: str | None, context: AbstractContextManager[Any]) -> Iterator[Any]:
    with caller.changed(branch=name), context as value:
        yield value


def _set_timesteps(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    for session in _sessions_on(scheduler):
        source = cast(SchedulerSteps, session.source)
        if session.is_scoped:
            source.restart(session)
        else:  # the next loop is this caller's
            session.close()
            session.installation.standing[id(scheduler)] = Session(session.installation, SchedulerSteps(source.find))
    return method(*args, **kwargs)


def _step_scheduler(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    for session in reversed(_sessions_on(scheduler)):
        method = functools.partial(session.on_scheduler_step, method)
    return method(*args, **kwargs)


def _copy_scheduler(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    (memo,) = args
    twin = memo[id(scheduler)] = copy.copy(scheduler)
    vars(twin).update(copy.deepcopy(vars(scheduler), memo))
    for session in _sessions_on(scheduler):
        if session.is_scoped:
            _watch_follower(session, twin)
    return twin


def _step_follower(method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    session = next((each for each in caller.current().sessions if scheduler in each.followers), None)
    return session.on_follower_step(method, scheduler, args, kwargs) if session else method(*args, **kwargs)


def _sessions_on(scheduler: Any) -> list[Session]:
    """More than one only where two experts were enabled apart, with one scheduler."""
    for session in caller.current().sessions:
        if session.is_scoped and session.source.scheduler is scheduler:
            return [session]
    with lock:
        bare = dict.fromkeys(each for key, each in enabled.items() if each.standing and not scope_of(key))
    sessions = (installation.standing.get(id(scheduler)) for installation in bare)
    return [each for each in sessions if each is not None and each.source.scheduler is scheduler]
