"""Seeing every matmul-like operation of the process, and no other, on its way to its kernel.

A dispatch mode would see these too, but takes every other operation through Python as well, which
doubles a small model's step and changes the rounding of a few. So we register kernels for just
these, under BackendSelect: a key that all calls carry, below autograd, autocast and DTensor.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from stuckat.injector.trace_matmuls import is_composite, may_multiply

# It takes an operation, its arguments, and a function that runs it; it gives the result.
Listener = Callable[[Any, Sequence[Any], dict[str, Any], Callable[[], Any]], Any]

_KEY = torch._C.DispatchKey.BackendSelect

_listeners: list[Listener] = []
_libraries: dict[str, Any] = {}
_changing = threading.Lock()


class _State(threading.local):
    hidden = False


_state = _State()


@contextmanager
def unseen() -> Iterator[None]:
    """Within the block, this thread's operations run as they are written, on healthy hardware."""
    before, _state.hidden = _state.hidden, True
    try:
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            yield
    finally:
        _state.hidden = before


def _kernel(operation: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(operation.redispatch, keys.remove(_KEY), *args, **kwargs)
    if _state.hidden or any(isinstance(each, Tensor) and each.is_meta for each in args):
        return run()
    for listener in _listeners:
        run = functools.partial(listener, operation, args, kwargs, run)
    return run()


@functools.cache
def _operation(name: str) -> Any:
    """Give the operation of this name, if it is one to tap."""
    namespace, _, overload = name.partition("::")
    base, _, overload = overload.partition(".")
    found = getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)
    if found is None or not may_multiply(found) or is_composite(found):
        return None
    return None if torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY) else found


def _install() -> None:
    for operation in filter(None, map(_operation, torch._C._dispatch_get_all_op_names())):
        if (namespace := operation.namespace) not in _libraries:
            _libraries[namespace] = Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
        kernel = functools.partial(_kernel, operation)
        _libraries[namespace].impl(operation, kernel, _KEY.name, with_keyset=True)


@contextmanager
def tapped(listener: Listener) -> Iterator[None]:
    try:
        with _changing:
            _listeners.append(listener)
            if not _libraries:
                _install()
        yield
    finally:
        with _changing:
            _listeners.remove(listener)
            while _libraries and not _listeners:
                _libraries.popitem()[1]._destroy()
