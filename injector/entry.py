"""`inject`, the entry point that puts faults into a model.

It turns its arguments into *sites*, checks them against the model, and returns an `Injection`. A
site is a `FaultSite`: one fault with the options that say where and when it acts.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from stuckat.core.chip import Chip, Place
from stuckat.core.errors import OptionError
from stuckat.core.trace import OPTIMIZER
from stuckat.core.validation import validated
from stuckat.core.workers.ranks import rank_and_world
from stuckat.injector.faults import AnyFault, look_up
from stuckat.injector.injection import Injection
from stuckat.injector.modes import DefaultMode, mode_implied_by
from stuckat.injector.parallel import refuse_unreachable
from stuckat.injector.site import OPTIONS, Count, FaultSite
from stuckat.intercept.labels import OUTSIDE
from stuckat.intercept.layers import find_layers
from stuckat.intercept.steps import Optimizers, StepCounter
from stuckat.signatures_db.database import Database

Fault = str | os.PathLike[str] | AnyFault | FaultSite


def _refuse_norms(model: nn.Module, site: FaultSite) -> None:
    """Refuse any entry of `layer` that matches only norms, if exact mode came by default.

    Exact mode leaves norms healthy, and a user who did not ask for it may not know that.
    """
    for pattern in (name for name in site.layer or () if name != OUTSIDE):
        if {layer.operation for layer in find_layers(model, [pattern], among="all")} == {"norm"}:
            raise OptionError(
                f"layer {pattern!r} is a norm, which has no matmul for exact mode to corrupt; "
                "pass mode='replay'"
            )


def _as_site(fault: Fault, db: Database | None, options: dict[str, Any]) -> FaultSite:
    """Turn one of `inject`'s faults into a site. An existing site must not clash with `options`."""
    if isinstance(fault, os.PathLike) or (
        isinstance(fault, str) and fault.lower().endswith(".json")
    ):
        fault = FaultSite.load(fault, db)
    if not isinstance(fault, FaultSite):
        if isinstance(fault, str):
            fault = look_up(fault, db, mode_implied_by(options))
        return FaultSite(fault, **options)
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
    duty: float = 1.0,
    density: float | None = None,
    spread: float | None = None,
    profile: str | None = None,
    target: str | None = None,
    mode: str | None = None,
    chip: Chip | None = None,
    place: Place | None = None,
) -> Injection:
    """Put faults into a model, for the length of a `with` block.

    There are three modes. In *exact mode*, the real operands of every matmul go through the faulty
    gates. In *replay*, errors are copied from the fault's signature, which is the record of what
    the fault did in simulation. In each step in which the fault is active, replay draws one phase
    and one layer, and corrupts one tile (a small rectangle) of that tensor. In *matched mode*, the
    gates decide which outputs are wrong, and `profile` decides by how much. That mode is for
    comparing error models.

    A step in which no fault acts is bit-identical to one without `inject`. In distributed training,
    call this on every rank, after wrapping or sharding the model.

    For example::

        fault = stuckat.open_db().signature("fma_bf16.9ee4f1.n586p0.sa1")
        with stuckat.inject(model, fault, optimizer=optimizer, start=2) as run:
            train(model, optimizer)
        print(run.events)

    Args:
        model: The model, compiled or not. It is not copied.
        fault: A `Signature`, a fault's ID, a `BitFlip`, a `GradientBias`, a `FaultSite`, or the
            path of a saved site. A list of these puts all of them in at once. A `FaultSite` brings
            its own options, and those given here must not contradict them.
        optimizer: One optimizer or a list. A step ends when each has stepped, or has been skipped
            by a loss scaler. Without one, each outermost call of the model or of a submodule is a
            step.
        db: A database in which to look up IDs, before the bundled one.
        seed: Decides every random draw, together with the fault and the step. Torch's generators
            are not used. To inject one fault twice, give it two seeds.
        rank: The rank of the one process that is faulty. The others only check the options.
        layer: The layers in which the fault acts, or None for all. Give names from
            `model.named_modules()`, globs, or the kinds "attention", "mlp", "norm", "linear",
            "conv" and "experts". A module's name also selects the layers within it.
        phase: "fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights", "optimizer", or a list of
            these. In exact mode, None means all four. In replay it means the first three, or only
            the first if there is no optimizer or if `target` is given.
        start: The first step in which the fault can act.
        stop: The first step in which it no longer acts. None means that it never stops.
        first_step: The number of the block's first step, for a resumed run.
        rate: The chance, from 0 to 1, that the fault acts in a step. A transient fault strikes
            one operation in such a step.
        duty: The chance, above 0 and at most 1, that a permanent fault acts in one operation of an
            active step. An operation is one step of one dot product. Below 1, the fault is a
            marginal defect: each execution of a matmul has its own draws, so a rerun differs. It
            does not go with `density`, `target="weights"`, a `BitFlip` or a `GradientBias`.
        density: Replay only. A fault reaches only a part of a tile, such as one row, and its
            signature records which part. This is the chance that each element of that part is
            corrupted. The default is the fault's own error rate, or one element for a `BitFlip`.
        spread: Replay only. Corrupt this share of the tiles of every chosen layer, instead of one
            tile of one layer.
        profile: How an element changes in replay and in matched mode. "chain" adds the error of a
            whole simulated dot product, and "mask" flips the bits that one faulty operation
            flipped. The default is "chain" if the fault's unit can compute dot products, and
            "mask" otherwise. Matched mode also takes "flip", which flips one random bit.
        target: Replay only. "outputs" corrupts the output of any module, such as an activation; a
            name in `layer` then chooses just that module. "weights" corrupts a stored weight, which
            is restored before each update and is healthy in checkpoints. None corrupts the results
            of matmuls, norms and attention.
        mode: "exact", "replay" or "matched". By default, `chip` or `place` selects exact mode, and
            `density`, `spread`, `profile`, `target` or `layer="norm"` selects replay. Without any
            of those, a fault gets exact mode if it is in a cache, a register file, or a unit that
            can compute a matmul. Any other fault gets replay, and so does a fault in storage that
            shows only when a value is overwritten or evicted.
        chip: Exact and matched mode only. The chip that computes the matmuls. The default is
            `Chip.h100()` for a model on a GPU, and `Chip()` for one on the CPU.
        place: Exact and matched mode only. The faulty unit's core, row and column on the chip. The
            default is (0, 0, 0).

    Returns:
        The context manager that holds the faults in the model. Its `events` say what they did, and
        it warns at the end of the block if a fault changed nothing or could not reach something.

    Raises:
        StuckatError: Before any training, if an option is out of range, if options contradict each
            other, if a fault or a layer is unknown, or if the model hides its matmuls, as
            TorchScript does.
    """
    options = {name: value for name, value in locals().items() if name in OPTIONS}
    steps = StepCounter(model, optimizer, validated(Count, first_step, "first_step"))
    if db is not None and not isinstance(db, Database):
        raise OptionError(f"db must be a Database; pass stuckat.open_db({db!r})")
    faults: list[Any] = list(fault) if isinstance(fault, list | tuple) else [fault]
    if not faults:
        raise OptionError("fault is an empty list; give at least one")
    accelerators = {weight.device.type for weight in steps.model.parameters()} - {"cpu", "meta"}
    sites = [_as_site(item, db, options) for item in faults]
    for site in sites:
        if isinstance(site.mode, DefaultMode):
            _refuse_norms(steps.model, site)
    sites = [site.for_device(is_accelerator=bool(accelerators)) for site in sites]
    _, world = rank_and_world()
    for site in sites:
        if site.rank >= world:
            raise OptionError(f"there is no rank {site.rank}: the world's size is {world}")
        if OPTIMIZER in (site.phase or ()) and not steps.optimizers:
            raise OptionError(f"the phase {OPTIMIZER!r} needs optimizer=")
    refuse_unreachable(steps.model)
    return Injection(steps, sites)
