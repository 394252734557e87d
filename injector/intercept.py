"""Seeing the torch functions that a layer calls, for the length of that layer's call only."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

Arguments = tuple[Sequence[Any], dict[str, Any]]

_PRODUCTS = ("matmul", "bmm", "einsum", "__matmul__")
_FUSED_ATTENTION = "scaled_dot_product_attention"


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[nn.Module, ExitStack]] = []


@contextmanager
def around_calls(
    contexts_for: Callable[[nn.Module], Sequence[AbstractContextManager[object]]],
) -> Iterator[None]:
    """Run each module's calls within its contexts.

    The hooks are global: one on a layer would stay in every copy and checkpoint of the model.
    """
    calls = _Calls()

    def begin(module: nn.Module, _: object) -> None:
        if contexts := contexts_for(module):
            calls.open.append((module, ExitStack()))
            for context in contexts:
                calls.open[-1][1].enter_context(context)

    def end(module: nn.Module, *_: object) -> None:
        if calls.open and calls.open[-1][0] is module:
            calls.open.pop()[1].close()

    try:
        with (
            register_module_forward_pre_hook(begin),
            register_module_forward_hook(end, always_call=True),
        ):
            yield
    finally:
        while calls.open:  # Ctrl-C skips even the hooks that are always called
            calls.open.pop()[1].close()


class OnProduct(TorchFunctionMode):
    """Hands one product's arguments and result to `replace`: the first, or with `of_attention`,
    the one that applies the attention weights, whether that is fused or follows a softmax."""

    def __init__(
        self, replace: Callable[[Arguments, Tensor], Tensor], *, of_attention: bool
    ) -> None:
        super().__init__()
        self._replace = replace
        self._awaited: tuple[str, ...] = (_FUSED_ATTENTION,) if of_attention else _PRODUCTS

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in self._awaited:
            self._awaited = ()
            return self._replace((args, kwargs or {}), result)
        if name == "softmax" and self._awaited:
            self._awaited = _PRODUCTS
        return result
