"""Finding the schedulers that a host's loop keeps in local variables."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dbcache.patches import wrapped


@contextmanager
def local_schedulers(scheduler_class: type[Any]) -> Iterator[Callable[[], list[Any]]]:
    """Gives a function for `cache.request(scheduler=)`.

    It lists the schedulers of this class whose timesteps the caller has set for its present loop, in that order.
    """
    thread = threading.get_ident()
    found: list[Any] = []

    def note(scheduler: Any) -> None:
        if found and getattr(found[0], "step_index", None):  # that loop has run, and this is another's
            found.clear()
        if not any(scheduler is each for each in found):
            found.append(scheduler)

    def noting(set_timesteps: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(set_timesteps)
        def note_and_set(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                note(scheduler)
            return set_timesteps(scheduler, *args, **kwargs)

        return note_and_set

    with wrapped(scheduler_class, "set_timesteps", noting):
        yield found.copy
