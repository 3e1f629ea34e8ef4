"""A Python generator has no context of its own, so a block that it leaves open would take its thread's other calls."""

import contextlib
import inspect
import sys
import threading
from types import FrameType
from typing import NamedTuple

from typing_extensions import Self

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class GeneratorFrame(NamedTuple):
    frame: FrameType
    thread: int

    @classmethod
    def of_caller(cls) -> Self | None:
        """From within a context manager: the generator that holds the `with` block, if one does."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and _only_enters(frame):
            frame = frame.f_back
        return cls(frame, threading.get_ident()) if frame and frame.f_code.co_flags & _GENERATORS else None

    @property
    def is_suspended(self) -> bool:
        """Work that it has handed to another thread is still its own."""
        return self.frame.f_back is None and self.thread == threading.get_ident()


def _only_enters(frame: FrameType) -> bool:
    """Whether it is part of a context manager, whose block lies further up the stack."""
    is_run_by_contextlib = frame.f_back is not None and frame.f_back.f_code.co_filename == contextlib.__file__
    is_manager = is_run_by_contextlib and frame.f_code.co_flags & _GENERATORS
    return bool(is_manager) or frame.f_code.co_filename == contextlib.__file__ or frame.f_code.co_name == "__enter__"
