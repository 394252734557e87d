"""The base class of the injection callbacks.

A trainer owns the training loop, so the user cannot put a `with inject(...)` block around the
steps. Instead, a callback opens that block when training begins, and closes it when training ends.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.injector.entry import Fault, inject
from stuckat.injector.events import EVENT_SCHEMA
from stuckat.injector.injection import Injection, expect_micro_batches
from stuckat.intercept.steps import Optimizers


class InjectionDuringTraining:
    """Holds an `inject` block open from the start of a trainer's run to its end.

    A subclass calls `_begin` and `close` from its trainer's hooks.
    """

    def __init__(self, fault: Fault | Sequence[Fault], **options: Any) -> None:
        if reserved := sorted(options.keys() & {"model", "optimizer", "first_step"}):
            raise OptionError(f"the trainer gives {reserved[0]}; leave it out")
        self._fault, self._options = fault, options
        self._exits = ExitStack()
        self.run: Injection | None = None  # None until training begins

    @property
    def events(self) -> pa.Table:
        """The log of what the faults did, as in `Injection.events`. It is empty before training."""
        return self.run.events if self.run else EVENT_SCHEMA.empty_table()

    def close(self) -> None:
        """Take the faults out of the model. It is safe to call this more than once."""
        self._exits.close()

    def _begin(
        self, model: nn.Module, optimizer: Optimizers, step: int, micro_batches: int
    ) -> None:
        """Put the faults into a model, whose next step has the number `step`."""
        self.close()
        self.run = inject(model, self._fault, optimizer=optimizer, first_step=step, **self._options)
        expect_micro_batches(self.run, micro_batches)
        self._exits.enter_context(self.run)
