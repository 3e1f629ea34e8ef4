"""What a hooked object owns. Nothing else keeps these things, so they are freed with the object."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from dbcache import hooks
from dbcache.engine.installation import Installation
from dbcache.engine.session import Session
from dbcache.stats import Stats

lock = threading.RLock()


class Owned(NamedTuple):
    installation: Installation | None = None
    on_request: Callable[[Stats], object] | None = None
    sessions: tuple[Session, ...] = ()  # the unscoped ones of a bare model, or of its scheduler


def owned_by(obj: object) -> Owned:
    return hooks.kept(obj) or Owned()


def give(obj: object, **changes: Any) -> None:
    owned = owned_by(obj)._replace(**changes)
    hooks.keep(obj, owned if any(owned) else None)


def keep_unscoped(session: Session) -> None:
    """Have the models and the scheduler own a session, in place of the last one on that scheduler or in that thread."""
    models = session.installation.target.keys
    scheduler = session.scheduler
    with lock:
        replaced = [each for each in owned_by(models[0]).sessions if _replaces(session, each)]
        for model in models:
            _share(session, model, when_freed=session.end)
        if scheduler is not None:
            _share(session, scheduler, when_freed=session.close)
        if session.thread is not None:
            session.hooks.callback(weakref.finalize(threading.current_thread(), session.close).detach)
        session.enter()
        for each in replaced:
            each.close()


def _replaces(new: Session, old: Session) -> bool:
    if new.thread is not None and old.thread is not None:
        return new.thread == old.thread
    return old.scheduler is None or old.scheduler is new.scheduler


def _share(session: Session, owner: object, *, when_freed: Callable[[], None]) -> None:
    """Until the session closes. An abandoned loop's tensors go with the owner."""
    give(owner, sessions=(*owned_by(owner).sessions, session))
    session.hooks.callback(_take_back, weakref.ref(owner), weakref.ref(session))
    session.hooks.callback(weakref.finalize(owner, when_freed).detach)


def _take_back(owner: weakref.ref[Any], session: weakref.ref[Session]) -> None:
    with lock:
        if (obj := owner()) is not None:
            give(obj, sessions=tuple(each for each in owned_by(obj).sessions if each is not session()))
