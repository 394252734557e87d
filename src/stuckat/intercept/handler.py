"""The interface through which a tool hears what a model does.

The tools `inject`, `emulate`, `watch` and `record` each subclass `Handler`. `attachment.py` calls
the methods about modules and graphs, and `dispatch.py` calls those about matmuls. Each matmul comes
with a `Label`, which gives its layer and its phase, such as the forward pass.
"""

import enum
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from stuckat.intercept.attention.kernels import Attention
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Indices, Matmul, Part, UnreachableError

RowFinder = Callable[[tuple[int, int, int], Part | None], Indices]  # see `AttentionNeeds`


class HandlerOrder(enum.IntEnum):
    """The order in which handlers get each matmul, so that a detector sees what a fault did."""

    COUNT = enum.auto()  # counts steps
    QUANTISE = enum.auto()  # rounds to an emulated number format
    COMPUTE = enum.auto()  # may replace the device's result with another fault-free one
    CORRUPT = enum.auto()  # injects a fault
    OBSERVE = enum.auto()  # checks or records the result


class AttentionNeeds(NamedTuple):
    """How much of a fused attention kernel's matmuls a handler must be shown at a time.

    Attributes:
        max_scores: A matmul may come in parts that hold about this many scores. With None, it must
            come whole, which takes memory for all the scores.
        row_multiple: A part must begin at a multiple of this many rows.
        row_finders: Each takes a matmul's (batch, m, n) and its `Matmul.part`. It returns the rows
            of A and of the product that the handler will read, as a (2, count) array of matrices
            and rows. The other rows may then be left uninitialised. None asks for all rows.
        is_repeatable: The handler changes a matmul in the same way each time, so the backward pass
            may reuse the forward pass's scores, instead of computing them again as a kernel does.
    """

    max_scores: int | None = None
    row_multiple: int = 1
    row_finders: tuple[RowFinder, ...] | None = None
    is_repeatable: bool = True

    def joined(self, other: "AttentionNeeds") -> "AttentionNeeds":
        """Return needs that meet both these and `other`."""
        return AttentionNeeds(
            self.max_scores and other.max_scores and min(self.max_scores, other.max_scores),
            math.lcm(self.row_multiple, other.row_multiple),
            self.row_finders and other.row_finders and (*self.row_finders, *other.row_finders),
            self.is_repeatable and other.is_repeatable,
        )


class Handler:
    """A listener on a model. A subclass overrides the methods that it needs; none is ever compiled.

    Attributes:
        stage: Its place in the order in which a model's handlers run.
        reads_matmuls: Whether it gets matmuls at all. If not, `wants` and the methods defined below
            `wants` are never called.
    """

    stage: ClassVar[HandlerOrder]
    reads_matmuls: ClassVar[bool] = False

    @property
    def is_idle(self) -> bool:
        """Whether, until the next step, this handler needs no matmuls and no nested calls."""
        return False

    @property
    def focus(self) -> Collection[int] | None:
        """The `id`s of the only layers whose matmuls it may want for now, or None for any layer.

        If all of a model's handlers have a focus, its other layers run almost at full speed. A
        focus may grow only when a step or an outermost call begins.
        """
        return None

    @property
    def in_update(self) -> bool:
        """Whether the running operation is part of an optimizer's update of the weights."""
        return False

    def begin_call(self, module: nn.Module | None) -> None:
        """Hear that code outside the model calls the model or a part of it: an outermost call.

        Args:
            module: The model or a part of it, or None for a compiled graph that holds some of its
                layers.
        """

    def end_call(self, output: Any) -> None:
        """Hear that an outermost call has returned this output."""

    def on_new_modules(self) -> None:
        """Hear that modules have been added to the model, or have replaced others."""

    def begin_recomputation(self) -> None:
        """Hear that the backward pass calls part of the model, as in activation checkpointing."""

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        """Give the contexts that a call of one of the model's modules must run within.

        Args:
            module: The module.
            is_compiled: Whether its `forward` may be compiled, along with any hook added to it.
        """
        return ()

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        """Hear that a compiled graph is about to run.

        Args:
            modules: The model's modules that were inlined into the graph, and so will not be
                called.
            why_opaque: Why the graph's matmuls cannot be intercepted or labelled, or None if they
                can.
        """

    def wants(self, module: nn.Module | None) -> bool:
        """Tell whether this handler needs a layer's matmuls now.

        The `on_` methods below may also get matmuls that only another handler wanted.

        Args:
            module: The layer, or None for all matmuls outside the model.
        """
        return False

    def wants_gradients(self, module: nn.Module | None) -> bool:
        """Tell whether this handler will need the backward pass of a layer's running matmul."""
        return self.wants(module)

    def attention_needs(self, label: Label) -> AttentionNeeds | None:
        """Ask for the matmuls within this call of a fused attention kernel, or return None.

        Asking is costly, because those matmuls then have to be computed again.
        """
        return None

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        """Receive the matmuls that have computed one result of an operation.

        Args:
            name: The operation's short name, such as "addmm".
            matmuls: Usually one. A grouped matmul has one for each group.
            label: Their layer and phase.
        """

    def on_attention(
        self, results: Sequence[Tensor | None], label: Label, read_call: Callable[[], Attention]
    ) -> None:
        """Receive what a fused attention kernel has computed.

        Args:
            results: Its output in the forward pass. In the backward pass, the gradients of its
                query, key and value.
            label: Its layer and phase.
            read_call: Gives the kernel's inputs, or raises `UnreachableError`.
        """

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        """Hear of an operation that has run, and whose matmuls could not be read.

        Args:
            name: The operation's full name, such as "aten::mm".
            reason: Why its matmuls could not be read, in words for the user.
            label: As much of its layer and phase as is known.
            result: What it returned, where that is available.
        """
