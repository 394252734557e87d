"""Seeing the torch functions that a layer calls, for the length of that layer's call only."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

Arguments = tuple[Sequence[Any], dict[str, Any]]

_BATCHED = ("matmul", "bmm", "einsum", "__matmul__")
WEIGHTED = (
    "linear",
    "bilinear",
    "addmm",
    "matmul",
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"),
)
_FUSED_ATTENTION = "scaled_dot_product_attention"


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[nn.Module, ExitStack]] = []


class CallHooks:
    """Within its block, runs each module's calls within their contexts, and lets `after` replace
    their outputs. It may be entered again and again.

    The hooks are global: one on a layer would stay in every copy and checkpoint of the model. They
    keep their keys, since torch compiles any compiled module again for keys that it has not seen.
    """

    def __init__(
        self,
        contexts_for: Callable[[nn.Module], Sequence[AbstractContextManager[object]]],
        after: Callable[[nn.Module, Any, Any, Any], Any] = lambda *_: None,
    ) -> None:
        self._contexts_for, self._calls = contexts_for, _Calls()
        before, ending, replacing = (RemovableHandle(OrderedDict()).id for _ in range(3))
        self._entries: list[tuple[dict[int, Any], int, Any]] = [
            (modules._global_forward_pre_hooks, before, self.begin),
            (modules._global_forward_hooks, ending, self._end),
            (modules._global_forward_hooks_always_called, ending, True),
            (modules._global_forward_hooks, replacing, after),
            (modules._global_forward_hooks_with_kwargs, replacing, True),
        ]

    def begin(self, module: nn.Module, *_: object) -> None:
        if contexts := self._contexts_for(module):
            self._calls.open.append((module, ExitStack()))
            for context in contexts:
                self._calls.open[-1][1].enter_context(context)

    def is_within(self, module: nn.Module) -> bool:
        return bool(self._calls.open) and self._calls.open[-1][0] is module

    def _end(self, module: nn.Module, *_: object) -> None:
        if self.is_within(module):
            self._calls.open.pop()[1].close()

    def __enter__(self) -> None:
        for table, key, entry in self._entries:
            table[key] = entry

    def __exit__(self, *_: object) -> None:
        for table, key, _entry in self._entries:
            del table[key]
        while self._calls.open:  # Ctrl-C skips even the hooks that are always called
            self._calls.open.pop()[1].close()


class OnProduct(TorchFunctionMode):
    """Hands one product's arguments and result to `replace`: the first, or with `of_attention`,
    the one that applies the attention weights, whether that is fused or follows a softmax."""

    def __init__(
        self, replace: Callable[[Arguments, Tensor], Tensor], *, of_attention: bool
    ) -> None:
        super().__init__()
        self._replace = replace
        self._awaited: tuple[str, ...] = (_FUSED_ATTENTION,) if of_attention else WEIGHTED

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in self._awaited:
            self._awaited = ()
            return self._replace((args, kwargs or {}), result)
        if name == "softmax" and self._awaited:
            self._awaited = _BATCHED
        return result
