"""`inject`: fault sites in a model, for the length of a `with` block."""

import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, Self

import pyarrow as pa
import torch
from torch import nn

from stuckat.core.chip import Chip, Place
from stuckat.core.errors import OptionError, listed
from stuckat.core.trace import OPTIMIZER
from stuckat.core.workers.ranks import rank_and_world
from stuckat.injector.events import Log
from stuckat.injector.exact.handler import ExactHandler
from stuckat.injector.exact.site import ExactSite
from stuckat.injector.parallel import refuse_unreachable
from stuckat.injector.replay.handler import ReplayHandler
from stuckat.injector.replay.site import ReplaySite
from stuckat.injector.replay.stored_weights import check_weights
from stuckat.injector.site import (
    OPTIONS,
    WEIGHTS,
    DefaultMode,
    FaultModel,
    FaultSite,
    look_up,
    mode_implied_by,
    whole_number,
)
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import OUTSIDE
from stuckat.intercept.layers import find_layers, without_fast_path
from stuckat.intercept.steps import Optimizers, StepCounter
from stuckat.signatures_db.database import Database

Fault = str | os.PathLike[str] | FaultModel | FaultSite


def _share_draws(one: FaultSite, other: FaultSite) -> bool:
    apart = any(a.stop is not None and a.stop <= b.start for a, b in ((one, other), (other, one)))
    if {one.mode, other.mode} != {"replay"}:  # nothing is drawn, so only a copy is a mistake
        return one == other
    same = all(getattr(one, name) == getattr(other, name) for name in ("seed", "target"))
    return same and str(one.fault) == str(other.fault) and not apart


class _Guard(Handler):
    """Stops a run in which the faults would silently do something else than was asked."""

    stage, is_idle = Stage.CORRUPT, True

    def __init__(self, steps: StepCounter) -> None:
        self._steps = steps
        self.model_ran = False  # in the running step
        self.calls: Counter[int] = Counter()  # the outermost ones, by their module's id
        self._awaiting_backward = 0  # calls of the model, if there is no optimizer

    def begin_call(self, module: nn.Module | None) -> None:
        self.model_ran = True
        self.calls[id(module)] += 1
        self._awaiting_backward += torch.is_grad_enabled() or self._steps.model.training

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
    """Faults in a model, for the length of a `with` block. Get one from `inject`."""

    _active: ClassVar[list[tuple[nn.Module, FaultSite]]] = []

    def __init__(self, steps: StepCounter, sites: Sequence[FaultSite]) -> None:
        self._steps, self._sites, self._log = steps, tuple(sites), Log()
        # Every rank looks at every site, so that a bad one stops them all.
        numbered, (rank, _) = list(enumerate(sites)), rank_and_world()
        exact = [ExactSite(site, at, steps.model) for at, site in numbered if site.mode != "replay"]
        replayed = [
            ReplaySite(site, at, steps, self._log) for at, site in numbered if site.mode == "replay"
        ]
        for site in replayed:
            _check_replayed_layers(site)
        self._exact = ExactHandler([s for s in exact if s.site.rank == rank], steps, self._log)
        self._replay = ReplayHandler([s for s in replayed if s.site.rank == rank], steps)
        for site in self._replay.sites:  # now, so that no step pays for it
            if not site.adds_bias:
                _ = site.pattern
        self._guard = _Guard(steps)
        self._exits, self._step_exits, self._entered = ExitStack(), ExitStack(), False
        steps.on_step, steps.before_update = self._begin_step, self._replay.restore_weights

    @property
    def sites(self) -> tuple[FaultSite, ...]:
        """The faults, with the mode, the chip and all other options that are in use. An event's
        `site` indexes these."""
        return self._sites

    @property
    def step(self) -> int:
        """The number of the running step."""
        return self._steps.step

    @property
    def events(self) -> pa.Table:
        """A row for each tensor that a fault met on this rank, or was due to meet and did not."""
        return self._log.table(self.step if self._entered else None)

    def skip_step(self) -> None:
        """Count a step in which your own code did not call the optimizer."""
        self._steps.advance()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            for site in self._sites:
                others = (other for model, other in self._active if model is self._steps.model)
                if any(_share_draws(site, other) for other in others):
                    raise OptionError(
                        f"{site.fault} is already in this model with this seed, so the two "
                        "would act in the same steps, and undo or repeat each other's changes; "
                        "give the second another seed, or in exact mode another place"
                    )
                self._active.append((self._steps.model, site))
                exits.callback(self._active.remove, (self._steps.model, site))
            handlers = [handler for handler in (self._exact, self._replay) if handler.sites]
            exits.enter_context(self._steps.attached(self._guard, *handlers))
            exits.callback(self._replay.close)
            exits.callback(self._end_step)
            self._entered = self._replay.is_running = True
            if self._steps.optimizers:
                self._begin_step()
                self._steps.wake_handlers()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        draws = self._log.draws
        while not self._guard.model_ran and draws and draws[-1].step == self.step:
            if draws[-1].ran:
                break
            draws.pop()  # it was drawn for the step after the last
        self._exits.close()
        self._entered = self._replay.is_running = False
        if error_type is not None:
            return
        stalled = self._steps.count == 0 and max(self._guard.calls.values(), default=0) > 1
        problems = [
            (s.site, self._log.problems(s.number, stalled=stalled)) for s in self._replay.sites
        ]
        problems += ((site.site, site.problems(stalled=stalled)) for site in self._exact.sites)
        for site, own in problems:
            for problem in own:
                warnings.warn(f"the fault {site.fault} {problem}", stacklevel=2)

    def _end_step(self) -> None:
        self._step_exits.close()
        self._replay.end_step()
        self._log.count()

    def _begin_step(self) -> None:
        self._end_step()
        self._guard.model_ran = False
        if self._entered and (self._replay.begin_step() | bool(self._exact.active_in(self.step))):
            self._step_exits.enter_context(without_fast_path())


def _check_replayed_layers(site: ReplaySite) -> None:
    for layer in site.layers if site.site.target == WEIGHTS else ():
        check_weights(layer)
    integer = [layer.name for layer in site.layers if layer.operation == "integer"]
    if integer and not site.site.target:
        warnings.warn(
            f"the fault {site.site.fault} could not reach the quantised layers "
            f"{listed(integer, 3)}: they multiply integers, and there is no integer unit yet; "
            "target='outputs' reaches their floating-point outputs",
            stacklevel=4,
        )


def _refuse_norms(model: nn.Module, site: FaultSite) -> None:
    """A user who did not ask for exact mode may not know that it passes a norm by."""
    for pattern in (name for name in site.layer or () if name != OUTSIDE):
        if {layer.operation for layer in find_layers(model, [pattern], among="all")} == {"norm"}:
            raise OptionError(
                f"layer {pattern!r} is a norm, which has no matmul for exact mode to corrupt; "
                "pass mode='replay'"
            )


def _site_of(fault: Fault, db: Database | None, options: dict[str, Any]) -> FaultSite:
    if isinstance(fault, os.PathLike) or (
        isinstance(fault, str) and fault.lower().endswith(".json")
    ):
        fault = FaultSite.load(fault, db)
    if not isinstance(fault, FaultSite):
        found = look_up(fault, db, mode_implied_by(options)) if isinstance(fault, str) else fault
        return FaultSite(found, **options)
    for field in dataclasses.fields(fault):
        name = field.name
        if name in OPTIONS and options[name] not in (field.default, getattr(fault, name)):
            raise OptionError(
                f"a fault site has its own {name}; change it with dataclasses.replace"
            )
    return fault


def inject(
    model: nn.Module,
    fault: Fault | Sequence[Fault],
    *,
    optimizer: Optimizers = None,
    db: Database | None = None,
    seed: int = 0,
    rank: int = 0,
    layer: str | Sequence[str] | None = None,
    phase: str | Sequence[str] | None = None,
    start: int = 0,
    stop: int | None = None,
    first_step: int = 0,
    rate: float = 1.0,
    density: float | None = None,
    spread: float | None = None,
    profile: str | None = None,
    target: str | None = None,
    mode: str | None = None,
    chip: Chip | None = None,
    place: Place | None = None,
) -> Injection:
    """Put faults into a model, within a `with` block. Call it on every rank.

    In exact mode, every matmul of an active step runs on a chip with one faulty unit. In replay,
    each active step draws one phase and one layer, and one tile there takes the fault's errors.
    A fault that could not reach something, or that changed nothing, warns when the block ends.

    Args:
        model: The model, compiled or not.
        fault: A signature or a fault's ID, a `BitFlip`, a `GradientBias`, a `FaultSite` or its
            saved file; or a list of those.
        optimizer: One optimizer or a list. A step ends when each has stepped. Without one, each
            outermost call of the model or of a part of it is a step.
        db: A database in which to look IDs up, before the bundled one.
        seed: With the fault and the step, it decides every draw. Torch's generators are not used.
        rank: The one faulty process.
        layer: Names, globs, or the kinds "attention", "mlp", "norm", "linear", "conv" and
            "experts". None means all.
        phase: "fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights", "optimizer", or a list. None
            means all in exact mode. In replay it means the first three, or only the first if there
            is no optimizer or a `target`.
        start: The first step in which the fault can act.
        stop: The first step in which it no longer can.
        first_step: The number of the block's first step, for a resumed run.
        rate: The chance that the fault acts in a step.
        density: For replay: the chance that it reaches an element within its shape. The default is
            the signature's own.
        spread: For replay: the share of the tiles of every chosen layer that it corrupts, in place
            of one tile of one layer.
        profile: For replay: "chain" adds the errors of whole dot products, and "mask" flips bits.
            The default is "chain" where the fault has one. Matched mode also takes "flip".
        target: For replay: "outputs" aims at the output of any module that `layer` names.
            "weights" aims at stored weights, which are restored when the block ends.
        mode: "exact", "replay" or "matched". The default is "exact" for a compute unit's fault
            that exact mode can run, unless `layer` has the kind "norm" or an option for replay
            is given. Otherwise it is "replay".
        chip: For exact and matched mode. The default is `Chip.h100()` for a model on a GPU, and
            `Chip()` for one on the CPU.
        place: The faulty unit's core, row and column. The default is (0, 0, 0).

    Raises:
        StuckatError: For a bad argument, before any training.
    """
    options = {name: value for name, value in locals().items() if name in OPTIONS}
    steps = StepCounter(model, optimizer, whole_number("first_step", first_step))
    if db is not None and not isinstance(db, Database):
        raise OptionError(f"db must be a Database; pass stuckat.open_db({db!r})")
    faults: list[Any] = list(fault) if isinstance(fault, list | tuple) else [fault]
    if not faults:
        raise OptionError("fault is an empty list; give at least one")
    devices = {weight.device.type for weight in steps.model.parameters()} - {"cpu", "meta"}
    sites = [_site_of(one, db, options) for one in faults]
    for site in (site for site in sites if isinstance(site.mode, DefaultMode)):
        _refuse_norms(steps.model, site)
    sites = [site.for_device(is_accelerator=bool(devices)) for site in sites]
    _, world = rank_and_world()
    for site in sites:
        if site.rank >= world:
            raise OptionError(f"there is no rank {site.rank}: the world's size is {world}")
        if OPTIMIZER in (site.phase or ()) and not steps.optimizers:
            raise OptionError(f"the phase {OPTIMIZER!r} needs optimizer=")
    refuse_unreachable(steps.model)
    return Injection(steps, sites)
