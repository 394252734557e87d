"""Counting the steps of a training run, for the injector and the recorder alike."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from stuckat.core.errors import OptionError


def in_backward() -> bool:
    """Tell a forward pass that activation checkpointing repeats from the first one."""
    return torch._C._current_graph_task_id() != -1


class StepCounter:
    """A step ends with each step of the optimizer or, without one, begins with each model call."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        if not isinstance(model, nn.Module):
            raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise OptionError(
                f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}"
            )
        self.model, self.optimizer = model, optimizer
        self.count = 0
        self._depth = 0  # a subclass's step may call its parent's, and a model may call itself

    @property
    def current(self) -> int:
        """The running step, from 0."""
        return self.count if self.optimizer is not None else max(self.count - 1, 0)

    @property
    def in_optimizer(self) -> bool:
        return self.optimizer is not None and self._depth > 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Install the hooks. None sits on a module, where a copy or a checkpoint would keep it."""
        self._depth = 0
        with ExitStack() as hooks:
            if self.optimizer is None:
                hooks.enter_context(register_module_forward_pre_hook(self._begin_call))
                hooks.enter_context(register_module_forward_hook(self._end_call, always_call=True))
            else:
                hooks.enter_context(self.optimizer.register_step_pre_hook(self._begin_update))
                hooks.enter_context(self.optimizer.register_step_post_hook(self._end_update))
            yield

    def _begin_call(self, module: nn.Module, *_: object) -> None:
        if module is self.model:
            self.count += self._depth == 0 and not in_backward()
            self._depth += 1

    def _end_call(self, module: nn.Module, *_: object) -> None:
        if module is self.model:
            self._depth = max(self._depth - 1, 0)

    def _begin_update(self, *_: object) -> None:
        self._depth += 1

    def _end_update(self, *_: object) -> None:
        self._depth -= 1
        self.count += self._depth == 0
