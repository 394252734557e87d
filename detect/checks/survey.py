"""Find out what a call of the model computes: which layers multiply, and how much.

The checks need this to give each matmul its turn, and to set their default budget. Looking at every
matmul takes time, so a call is surveyed only if it looks new. A call is recognised by its first
matmul's layer and shape, which tell a long prompt from a single token.
"""

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

Site = tuple[int, int]  # a layer's `id`, and an operation's number among those that the layer runs
Work = Counter[tuple[torch.device, torch.dtype]]  # the multiply-adds with each type of result

_MAX_KINDS_OF_CALL = 1024


@dataclass(slots=True)
class _Call:
    """What a call that is being surveyed has computed so far."""

    kind: Hashable = None
    work: Work = field(default_factory=Counter)
    operations: Counter[int] = field(default_factory=Counter)  # their count, by the layer's `id`


class Survey:
    """What the model's forward passes have been seen to compute.

    Attributes:
        calls: The calls that are being surveyed, by their thread. A server may run several at once.
        sites: Every operation that has been seen, in the order in which each first ran.
        work: The work of the latest call that multiplied at all.
    """

    def __init__(self) -> None:
        self.calls: dict[int, _Call] = {}
        self.sites: list[Site] = []
        self.work: Work = Counter()
        self._work_by_kind: dict[Hashable, Work] = {}

    @property
    def is_running(self) -> bool:
        """Whether `add` needs the forward operations of this thread."""
        return threading.get_ident() in self.calls

    def begin_call(self, *, counts: bool) -> None:
        """Begin an outermost call of the model. It is left out unless it `counts`."""
        if not counts:
            self.calls.pop(threading.get_ident(), None)  # An error may have cut the last one short.
            return
        self.calls[threading.get_ident()] = _Call()
        if len(self._work_by_kind) > _MAX_KINDS_OF_CALL:
            self.forget_calls()

    def forget_calls(self) -> None:
        """Survey each kind of call once more. Calls that look alike may run different layers."""
        self._work_by_kind = {}

    def add(self, layer: int, result: torch.Tensor, macs: int) -> None:
        """Count one forward operation of the layer with this `id`."""
        call = self.calls[threading.get_ident()]
        if call.kind is None:
            call.kind = layer, result.shape, result.dtype, result.device
            if (known := self._work_by_kind.get(call.kind)) is not None:
                self.work = known
                del self.calls[threading.get_ident()]
                return
        call.work[result.device, result.dtype] += macs
        call.operations[layer] += 1

    def end_call(self) -> None:
        """End the call, and keep what it computed."""
        call = self.calls.pop(threading.get_ident(), None)
        if call is not None and call.kind is not None:
            self.work = self._work_by_kind[call.kind] = call.work
            counts = call.operations.items()
            seen = [(layer, number) for layer, count in counts for number in range(count)]
            self.sites = list(dict.fromkeys([*self.sites, *seen]))
