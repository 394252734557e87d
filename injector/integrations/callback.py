"""What the injection callbacks of every trainer share."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.injector.events import EVENTS
from stuckat.injector.injection import Fault, Injection, inject
from stuckat.intercept.steps import Optimizers


class InjectionDuringTraining:
    def __init__(self, fault: Fault | Sequence[Fault], **options: Any) -> None:
        """
        Args:
            fault: As for `inject`.
            options: Those of `inject`, except `model`, `optimizer` and `first_step`.
        """
        if taken := sorted(options.keys() & {"model", "optimizer", "first_step"}):
            raise OptionError(f"the trainer gives {taken[0]}; leave it out")
        self._fault, self._options = fault, options
        self._exits = ExitStack()
        self.run: Injection | None = None  # once training has begun

    @property
    def events(self) -> pa.Table:
        """As `Injection.events`."""
        return self.run.events if self.run else EVENTS.empty_table()

    def close(self) -> None:
        """Take the faults out."""
        self._exits.close()

    def _begin(self, model: nn.Module, optimizer: Optimizers, step: int) -> None:
        self.close()
        self.run = inject(model, self._fault, optimizer=optimizer, first_step=step, **self._options)
        self._exits.enter_context(self.run)
