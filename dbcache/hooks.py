"""Intercept methods of one object, and of no other instance of its class.

A hooked object gets a subclass of its class, of the same name, shared by all hooked objects of that class. That
sits outside `forward`, so offloading and parallelism hooks come and go beneath it. A handler wraps the real method:

    def handler(method, obj, args, kwargs):
        return method(*args, **kwargs)
"""

import copyreg
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

T = TypeVar("T")
Method = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Method, Any, Args, Kwargs], Any]

_WHY_UNTRACED = (
    "dbcache decides here, between graphs. With fullgraph=True, use compile_repeated_blocks, or compile a "
    "pipeline's whole transformer and use DBCacheConfig(speedup=...)"
)
_UNTRACED = {"reason": _WHY_UNTRACED} if "reason" in inspect.signature(torch.compiler.disable).parameters else {}
_keep_untraced: Method = torch.compiler.disable

_KEPT = "_dbcache_kept"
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


def keep(obj: object, value: object) -> None:
    """Have a hooked object own `value`, or nothing. Its copies and pickles leave that out."""
    if value is None:
        vars(obj).pop(_KEPT, None)
    else:
        vars(obj)[_KEPT] = id(obj), value


def kept(obj: object) -> Any:
    """An object that was made from another's `__dict__` does not own what that one keeps."""
    owner, value = getattr(obj, "__dict__", {}).get(_KEPT, (None, None))
    return value if owner == id(obj) else None


@contextmanager
def bound(variable: ContextVar[T], value: T) -> Iterator[None]:
    """How a handler passes something to those beneath it. The block may end in another context than it began."""
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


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
        if state and isinstance(state[0], dict):
            state[0] = {name: value for name, value in state[0].items() if name != _KEPT}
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


def _intercept(base: Any, name: str, handler: Handler) -> Method:
    """torch.compile is kept out of the handler. It still compiles the real method, if it was asked to."""
    defined = any(name in vars(cls) for cls in base.__mro__)

    def real(compiler: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper, such as a compiled module, does not define the method but forwards it.
        method = getattr(base, name).__get__(self) if defined else base.__getattr__(self, name)
        outer = set_eval_frame(compiler)
        try:
            return method(*args, **kwargs)
        finally:
            set_eval_frame(outer)

    def hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return handler(functools.partial(real, compiler, self), self, args, kwargs)
        finally:
            set_eval_frame(compiler)

    untraced: Method = _keep_untraced(hooked, recursive=False, **_UNTRACED)
    # Otherwise the compiler inspects the frame in each call, which "fail_on_recompile" takes for a recompilation.
    torch._dynamo.eval_frame.skip_code(hooked.__code__)
    return functools.wraps(getattr(base, name), updated=())(untraced) if defined else untraced
