"""Finding the schedulers that a host's loop keeps in local variables."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def local_schedulers(scheduler_class: type[Any]) -> Iterator[Callable[[], list[Any]]]:
    """Gives a function for `cache.request(scheduler=)`.

    It lists the schedulers of this class whose timesteps the caller has set for its present loop, in that order.
    """
    set_timesteps = scheduler_class.set_timesteps
    thread = threading.get_ident()
    found: list[Any] = []

    @functools.wraps(set_timesteps)
    def set_and_list(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            if found and getattr(found[0], "step_index", None):  # that loop has run, and this is another's
                found.clear()
            if not any(scheduler is each for each in found):
                found.append(scheduler)
        return set_timesteps(scheduler, *args, **kwargs)

    with mock.patch.object(scheduler_class, "set_timesteps", set_and_list):
        yield found.copy
