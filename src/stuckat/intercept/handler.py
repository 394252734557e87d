"""`Handler`: what a user of an attachment may be told, and the order in which users are told."""

import enum
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor, nn

from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul, UnreachableError


class Stage(enum.IntEnum):
    """Handlers run in this order, so a detector sees what a fault did."""

    COUNT = enum.auto()
    QUANTISE = enum.auto()
    COMPUTE = enum.auto()  # may put another healthy result in the place of the device's
    CORRUPT = enum.auto()
    OBSERVE = enum.auto()


class Handler:
    """A user of an attachment overrides what it needs of these. None of them is ever compiled."""

    stage: ClassVar[Stage]
    reads_matmuls: ClassVar[bool] = False

    @property
    def is_idle(self) -> bool:
        """Whether it needs only the outermost calls, until the next step begins."""
        return False

    @property
    def in_update(self) -> bool:
        """Whether the running operation is an optimizer's own."""
        return False

    def begin_call(self, module: nn.Module | None) -> None:
        """An outermost call begins: of the model, of a part of it, or (None) of a compiled graph
        that holds some of its layers."""

    def end_call(self, output: Any) -> None:
        """An outermost call has returned."""

    def on_new_modules(self) -> None:
        """Modules have been added to the model, or have replaced others."""

    def begin_recomputation(self) -> None:
        """The backward pass calls a part of the model, as activation checkpointing does."""

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        """Give the contexts that a call of one of the model's modules must run within.

        Args:
            module: The module.
            is_compiled: Its `forward` may be compiled, and so may any hook that is added to it.
        """
        return ()

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        """A compiled graph is about to run.

        Args:
            modules: Those of the model that were inlined into it, and so will not be called.
            why_opaque: Set if its matmuls will have no labels, or will not be seen at all.
        """

    def wants(self, module: nn.Module | None) -> bool:
        """Tell whether a layer's matmuls are worth reading now. None stands for all outside the
        model. The methods below may also get those that only another handler wanted."""
        return False

    def wants_gradients(self, module: nn.Module | None) -> bool:
        """Tell whether the backward pass of a layer's running matmul will be worth reading."""
        return self.wants(module)

    def wants_attention(self, label: Label) -> bool:
        """Tell whether `on_matmuls` needs the products within this call of a fused attention
        kernel. They have to be computed again."""
        return False

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        """The operation of this name has computed one result, with these matmuls."""

    def on_attention(self, results: Sequence[Tensor | None], label: Label) -> None:
        """A fused attention kernel has computed its output, or its inputs' gradients."""

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        """The operation of this full name has run, and its matmuls could not be read."""
