"""The hook registry: intercept methods of one object, and of no other instance of its class.

A hooked object gets a subclass of its class, of the same name, shared by all hooked objects of that class. That
sits outside `forward`, so offloading and parallelism hooks come and go beneath it. A handler is a generator:

    def handler(obj, args, kwargs):
        output = yield      # runs the real method; return before this to skip it
        return output
"""

import copyreg
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, cast

import torch

Handling = Generator[None, Any, Any]
Handler = Callable[[Any, list[Any], dict[str, Any]], Handling]

RUN = object()
prepared: ContextVar[dict[int, Any] | None] = ContextVar("dbcache_prepared", default=None)
"""Answers for the next call of some objects, by their ids: an output, or `RUN`. They spare it the handler."""

_WHY_UNTRACED = (
    "dbcache decides here, between graphs. With fullgraph=True, use compile_repeated_blocks, or compile a "
    "pipeline's whole transformer and use DBCacheConfig(speedup=...)"
)
_UNTRACED = {"reason": _WHY_UNTRACED} if "reason" in inspect.signature(torch.compiler.disable).parameters else {}
_keep_untraced: Callable[..., Any] = torch.compiler.disable

_lock = threading.RLock()
_users: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def attach(obj: object, **handlers: Handler) -> Callable[[], None]:
    """Hook the named methods of `obj`, and return the function that undoes it. Users are counted."""
    with _lock:
        if not hasattr(type(obj), "_unhooked_class"):
            present = tuple((name, handler) for name, handler in handlers.items() if hasattr(obj, name))
            _set_class(obj, _hooked_class(cast(Any, type(obj)), present))
        _users[obj] = _users.get(obj, 0) + 1
    return functools.partial(_detach, weakref.ref(obj))


def plain_class(obj: object) -> Any:
    return getattr(type(obj), "_unhooked_class", type(obj))


def _detach(reference: weakref.ref[Any]) -> None:
    if (obj := reference()) is None:
        return
    with _lock:
        _users[obj] -= 1
        # If FSDP has since put a class on top of ours, ours stays. Handlers do nothing outside a request.
        if _users[obj] == 0 and "_unhooked_class" in vars(type(obj)):
            _set_class(obj, type(obj)._unhooked_class)


def _set_class(obj: object, cls: type) -> None:
    object.__setattr__(obj, "__class__", cls)  # a compiled module would pass plain assignment on to its model


@functools.cache
def _hooked_class(base: Any, handlers: tuple[tuple[str, Handler], ...]) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        """Copies and pickles are of the plain class."""
        build, args, *state = base.__reduce_ex__(self, max(protocol, 2))
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            return copyreg._reconstructor, (base, object, None), *state  # type: ignore[attr-defined]
        build, *args = (base if part is type(self) else part for part in (build, *args))
        return build, tuple(args), *state

    members = {name: _intercept(base, name, handler) for name, handler in handlers}
    identity = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return _passing_for_base(base.__class__)(  # type: ignore[no-any-return]
        base.__name__, (base,), {**members, **identity, "__reduce_ex__": reduce, "_unhooked_class": base}
    )


@functools.cache
def _passing_for_base(metaclass: Any) -> Any:
    """`from_pipe` drops a model whose type is not `==` the one it expects. The hash differs, for caches by class."""

    def equal(cls: type, other: object) -> bool:
        return other is cls or other is vars(cls).get("_unhooked_class", cls)

    return type("Hooked", (metaclass,), {"__eq__": equal, "__hash__": type.__hash__})


def _intercept(base: Any, name: str, handler: Handler) -> Callable[..., Any]:
    defined = any(name in vars(cls) for cls in base.__mro__)

    def method(self: Any, /, *positional: Any, **kwargs: Any) -> Any:
        if (answers := prepared.get()) and id(self) in answers:
            answer = answers.pop(id(self))
            return getattr(base, name)(self, *positional, **kwargs) if answer is RUN else answer
        args = list(positional)
        handling = handler(self, args, kwargs)
        done, output = _resume(handling.send, None)
        if done:
            return output
        try:
            if defined:
                output = getattr(base, name)(self, *args, **kwargs)
            else:  # a wrapper, such as a compiled module, forwards the method
                output = base.__getattr__(self, name)(*args, **kwargs)
        except BaseException as error:
            _resume(handling.throw, error)
            raise
        return _resume(handling.send, output)[1]

    untraced: Callable[..., Any] = _keep_untraced(method, recursive=False, **_UNTRACED)
    # Or the compiler looks at it again in each call, which the stance "fail_on_recompile" takes for a recompilation.
    torch._dynamo.eval_frame.skip_code(method.__code__)
    return functools.wraps(getattr(base, name), updated=())(untraced) if defined else untraced


def _without_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler is kept out of the handlers alone. It still compiles the real method, if it was asked to."""
    frames: Any = torch._dynamo.eval_frame
    if not hasattr(frames, "FrameExecStrategy"):
        return _keep_untraced(function)  # type: ignore[no-any-return]
    # Marking the code has the same effect as that wrapper, and costs nothing in a call.
    skip = frames.FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(skip, skip))
    return function


@_without_compiler
def _resume(advance: Callable[[Any], Any], value: Any) -> tuple[bool, Any]:
    try:
        return False, advance(value)
    except StopIteration as stop:
        return True, stop.value
