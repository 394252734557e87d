"""`Injection`, which holds faults in a model for the length of a `with` block.

It attaches two *handlers* (listeners that are told of the model's calls and matmuls), and tells
them when a step begins. One handler serves exact and matched mode, and the other serves replay.
When the block ends, it warns about any fault that did not act as asked.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import ClassVar, Self

import pyarrow as pa
import torch
from torch import nn

from stuckat.core.errors import OptionError, join_names
from stuckat.core.validation import validated
from stuckat.core.workers.ranks import rank_and_world
from stuckat.injector.events import ALL_STEPS, EventLog
from stuckat.injector.exact.handler import ExactHandler
from stuckat.injector.exact.site import ExactSite
from stuckat.injector.replay.draws import DrawLog
from stuckat.injector.replay.handler import ReplayHandler
from stuckat.injector.replay.site import ReplaySite
from stuckat.injector.replay.stored_weights import check_weights
from stuckat.injector.site import Count, FaultSite
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.layers import without_fast_path
from stuckat.intercept.steps import StepCounter


def _ends_before(first: FaultSite, second: FaultSite) -> bool:
    return first.stop is not None and first.stop <= second.start


def _would_collide(one: FaultSite, other: FaultSite) -> bool:
    """Tell whether two sites would corrupt the same elements, and so undo or repeat each other."""
    if {one.mode, other.mode} != {"replay"}:
        return one == other  # Exact mode draws no elements, so only an identical site collides.
    if _ends_before(one, other) or _ends_before(other, one):
        return False
    return (str(one.fault), one.seed, one.target) == (str(other.fault), other.seed, other.target)


class _MisuseGuard(Handler):
    """Raises an error where the faults would otherwise silently act differently than asked.

    Attributes:
        model_ran: Whether the model has been called in the running step.
        calls: How often each module was called from outside the model, by the module's id.
    """

    stage = HandlerOrder.CORRUPT  # It is called together with the handlers that it guards.
    is_idle = True  # It needs no matmul to be intercepted for its own sake.

    def __init__(self, steps: StepCounter) -> None:
        self._steps = steps
        self.model_ran = False
        self.calls: Counter[int] = Counter()
        # How many calls of the model still await their backward pass. If there are several, a
        # layer that activation checkpointing recomputes cannot tell which one it repeats.
        self._awaiting_backward = 0

    def begin_call(self, module: nn.Module | None) -> None:
        self.model_ran = True
        self.calls[id(module)] += 1
        if torch.is_grad_enabled() or self._steps.model.training:
            self._awaiting_backward += 1

    def begin_recomputation(self) -> None:
        if self._awaiting_backward > 1 and not self._steps.optimizers:
            raise OptionError(
                "with activation checkpointing and several calls of the model before backward(), "
                "pass optimizer= to inject: a recomputed layer cannot tell which call it repeats"
            )
        self._awaiting_backward = 0

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        if why_opaque:
            raise OptionError(f"a fault cannot be injected into this compiled model: {why_opaque}")


class Injection:
    """Faults in a model, for the length of a `with` block. Get one from `inject`.

    Entering the block puts the faults in, and leaving it takes them out. `sites` and `events` can
    be read during the block and after it.

    When the block ends without an error, a fault warns if it changed nothing or could not reach
    some operation. A replayed fault, which draws a layer and a phase for each step, also warns if
    it drew a layer that never ran, or if over a fifth of its draws corrupted no tensor, as happens
    when most of the model is frozen.

    Raises:
        OptionError: On entry, if the model already has the same fault with the same seed, so that
            the two would undo or repeat each other's changes.
    """

    _open_sites: ClassVar[list[tuple[nn.Module, FaultSite]]] = []  # those of every open block

    def __init__(self, steps: StepCounter, sites: Sequence[FaultSite]) -> None:
        log = EventLog()
        self._steps, self._sites, self._draws = steps, tuple(sites), DrawLog(log)
        # Every rank checks every site against its model, so that a bad site stops all the ranks.
        exact = [
            ExactSite(site, index, steps)
            for index, site in enumerate(sites)
            if site.mode != "replay"
        ]
        replayed = [
            ReplaySite(site, index, steps, self._draws)
            for index, site in enumerate(sites)
            if site.mode == "replay"
        ]
        for site in replayed:
            _check_replayed_layers(site)

        rank, _ = rank_and_world()
        exact = [site for site in exact if site.config.rank == rank]
        replayed = [site for site in replayed if site.config.rank == rank]
        self._exact = ExactHandler(exact, steps, log)
        self._replay = ReplayHandler(replayed, steps)
        for site in replayed:  # Prepare each fault's errors now, so that no step has to wait.
            if not site.adds_bias:
                _ = site.pattern
        self._guard = _MisuseGuard(steps)
        self._exits, self._step_exits = ExitStack(), ExitStack()
        self._is_open = False
        steps.on_step = self._begin_step
        steps.before_update = self._replay.restore_weights

    @property
    def sites(self) -> tuple[FaultSite, ...]:
        """The `FaultSite` of each fault, with the mode, the chip and every other option filled in.

        An event's `site` column is an index into this tuple.
        """
        return self._sites

    @property
    def step(self) -> int:
        """The number of the running step. The block's first step has the number `first_step`."""
        return self._steps.step

    @property
    def events(self) -> pa.Table:
        """What the faults did on this rank, as a pyarrow Table that is sorted by step.

        Exact and matched mode log a row for each matmul, and replay logs one for each corrupted
        tensor. A transient fault logs one row in an active step. The matmuls that a detector runs
        for its own checks are left out. On a GPU, reading this property waits for the device.

        A long log is kept in a temporary file. Each reading of this property builds the whole table
        in memory, so read a long log in pieces, with `events_between`.

        The columns are:

        - `step`, `rank`, `layer`, `phase`: where it happened. The layer of a loss or of an
          optimizer is "<outside>".
        - `site`, `fault`: an index into `sites`, and the fault's name.
        - `mode`, `chip`: the site's mode, and its chip as cores, rows and columns, such as
          "528x8x4".
        - `outcome`: "hit" if some element changed, and "masked" if none did. It is "not_reached" if
          the tensor was never computed or the faulty unit had no part in it, and "unreachable" if
          the operation ran where no fault can be injected.
        - `elements`, `non_finite`, `max_error`: how many elements changed, how many stopped being
          finite, and the largest finite change.
        - `fault_format`, `tensor_format`: the number formats of the fault's errors and of the
          tensor.
        - `tile_row`, `tile_column`: in replay, the top left corner of the corrupted tile. They are
          null if `spread` was given.
        - `operation`: in exact mode, the name of torch's operation, such as "addmm". In an
          "unreachable" row of any mode, what could not be reached.
        - `severity`: in exact mode, the largest error divided by the RMS of the healthy tensor.
        - `strike`: for a transient fault in exact or matched mode, the number of the operation that
          it struck, among those of the faulty unit in that matmul.
        - `recomputed`: whether the backward pass was computing a forward result again. Only a
          marginal or a transient fault logs such rows, since any other repeats its first errors.
        """
        return self._events_in(ALL_STEPS)

    def events_between(self, start: int, stop: int) -> pa.Table:
        """Return the rows of `events` for some steps, without building the rest of that table.

        Args:
            start: The first step to return.
            stop: The first step to leave out.
        """
        steps = range(validated(Count, start, "start"), validated(Count, stop, "stop"))
        return self._events_in(steps)

    def _events_in(self, steps: range) -> pa.Table:
        return self._draws.table(steps, self.step if self._is_open else None)

    def skip_step(self) -> None:
        """End the running step without an update. Call it where your code skips `optimizer.step()`.

        Steps that `GradScaler`, DeepSpeed or Megatron skip are counted without this.
        """
        self._steps.advance()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            for site in self._sites:
                others = (other for model, other in self._open_sites if model is self._steps.model)
                if any(_would_collide(site, other) for other in others):
                    raise OptionError(
                        f"{site.fault} is already in this model with this seed, so the two "
                        "would act in the same steps, and undo or repeat each other's changes; "
                        "give the second another seed, or in exact mode another place"
                    )
                self._open_sites.append((self._steps.model, site))
                exits.callback(self._open_sites.remove, (self._steps.model, site))
            handlers = [handler for handler in (self._exact, self._replay) if handler.sites]
            exits.enter_context(self._steps.attached(self._guard, *handlers))
            exits.callback(self._replay.close)
            exits.callback(self._end_step)
            self._is_open = True
            self._replay.open()
            if self._steps.optimizers:
                self._begin_step()
                self._steps.wake_handlers()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # The optimizer's last update began one more step. If the model never ran in that step,
        # forget the layers that replay drew for it.
        if not self._guard.model_ran:
            self._draws.forget_unused_draws(self.step)
        self._exits.close()
        self._is_open = False
        if error_type is None:
            for site, problem in self._problems():
                warnings.warn(f"the fault {site.fault} {problem}", stacklevel=2)

    def _problems(self) -> Iterator[tuple[FaultSite, str]]:
        """Yield each way in which a site did not act as asked."""
        no_step_ended = self._steps.count == 0 and max(self._guard.calls.values(), default=0) > 1
        for replayed in self._replay.sites:
            cause = replayed.why_no_change
            for problem in self._draws.problems(replayed.index, cause, no_step_ended=no_step_ended):
                yield replayed.config, problem
        for exact in self._exact.sites:
            for problem in exact.problems(no_step_ended=no_step_ended):
                yield exact.config, problem

    def _end_step(self) -> None:
        self._step_exits.close()
        self._exact.end_step()
        self._replay.end_step()
        self._draws.end_step()

    def _begin_step(self) -> None:
        self._end_step()
        self._guard.model_ran = False
        if not self._is_open:
            return
        has_replay_targets = self._replay.begin_step()
        if self._exact.timing.active_in(self.step) or has_replay_targets:
            # The fused inference path of torch's Transformer layers would hide their matmuls.
            self._step_exits.enter_context(without_fast_path())


def expect_micro_batches(injection: Injection, count: int) -> None:
    """Say how many passes a trainer's step has, so that a first strike may fall in any of them."""
    for site in injection._exact.sites:
        if site.strikes:
            site.strikes.passes_per_step = count


def _check_replayed_layers(site: ReplaySite) -> None:
    """Refuse stored weights that cannot be corrupted, and warn about integer layers."""
    if site.corrupts_weights:
        for layer in site.layers:
            check_weights(layer)
    integer_layers = [layer.name for layer in site.layers if layer.operation == "integer"]
    if integer_layers and not site.config.target:
        warnings.warn(
            f"the fault {site.config.fault} could not reach the quantised layers "
            f"{join_names(integer_layers, 3)}: they multiply integers, and there is no integer "
            "unit yet; target='outputs' reaches their floating-point outputs",
            stacklevel=4,
        )
