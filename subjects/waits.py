"""Count the waits for the device that dbcache's own code causes. Those of the model and the scheduler are left out."""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import dbcache
from dbcache.adapters.models import find_experts
from dbcache.kernels import cpu
from subjects.builders import generate

OURS = str(Path(dbcache.__file__).parent)
BETWEEN = (str(Path(torch.__file__).parent), warnings.__file__, __file__)  # between a wait's cause and its count

READS = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__", "__contains__"}
DEPEND_ON_VALUES = {"equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique"}
UPLOADS = {"tensor", "as_tensor", "new_tensor"}  # torch waits for a copy from the host, too


class _WouldWait(TorchFunctionMode):
    """Reports the operations that would wait if their tensors were on a GPU."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
        if masked or name in READS or name in DEPEND_ON_VALUES or name in UPLOADS:
            self.report()
        return function(*args, **kwargs or {})


@contextmanager
def _real_waits(report):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "called a synchronizing" in str(message) and report()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _caused_by_us():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(BETWEEN):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return file.startswith(OURS) and file != cpu.__file__  # a GPU runs other kernels


@contextmanager
def waits(device):
    """Yields a list that grows by one entry for each wait."""
    seen = []

    def report():
        if _caused_by_us():
            seen.append(None)

    with _real_waits(report) if device == "cuda" else _WouldWait(report):
        yield seen


def waits_by_step(pipe, call):
    """Run the call. Returns the waits as its request opens, and a list of those in each step."""
    marks = []

    def begin_loop(*_):
        if not marks:
            marks.append(len(seen))

    def end_step(pipe, step, timestep, tensors):
        marks.append(len(seen))
        return tensors

    with ExitStack() as stack:
        for model in find_experts(pipe).values():
            stack.enter_context(model.register_forward_pre_hook(begin_loop))
        seen = stack.enter_context(waits(pipe.device.type))
        generate(pipe, call | {"callback_on_step_end": end_step})
    return marks[0], [end - start for start, end in pairwise([*marks[:-1], len(seen)])]
