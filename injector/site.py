"""`FaultSite`: a fault, together with the options that say where and when it acts.

`inject` turns its arguments into such *sites*, and studies build them directly. A site checks its
options when it is made, and fills in the defaults of `mode`, `chip` and `profile`. So the code in
`exact/` and `replay/` gets only complete and valid sites. `site_file.py` defines the JSON that a
site is saved as. `modes.py` explains the modes and the profiles.
"""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, GetPydanticSchema, InstanceOf

from stuckat.core.chip import Chip, Place, checked_place
from stuckat.core.errors import OptionError, StuckatError, unknown_name_error
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import check_seed, uniform_list
from stuckat.core.trace import ALL_PHASES, GRAD_WEIGHTS, OPTIMIZER
from stuckat.core.validation import Number, OneOf, OneOrMore, Wanted, WholeNumber, validate_fields
from stuckat.injector.baselines import BitFlip, GradientBias
from stuckat.injector.faults import AnyFault, GateFault, is_transient, look_up, source_of
from stuckat.injector.hardware import why_not_exact
from stuckat.injector.modes import (
    MODES,
    OUTPUTS,
    PROFILES,
    TARGETS,
    WEIGHTS,
    DefaultMode,
    choose_profile,
    default_mode,
    mode_implied_by,
)
from stuckat.injector.site_file import (
    DEFAULT_CHIP_NAME,
    StoredChip,
    read_site_file,
    restore_fault,
    stored_form,
    write_site_file,
)
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.signature import Signature

# A site that was given no chip holds this object, so `is` can tell it from a `Chip()` that the user
# passed. `inject` swaps it for the real default once it knows the model's device.
_DEFAULT_CHIP = Chip()


def _seed_as_int(seed: Any) -> int:
    check_seed(seed)
    return int(seed)


def _share_as_float(value: Any) -> Any:
    """Convert any real number in range, such as NumPy's. A later check refuses other values."""
    is_real: bool = isinstance(value, numbers.Real)
    return float(value) if is_real and 0 <= value <= 1 else value


def _in_phase_order(phases: Sequence[str]) -> tuple[str, ...]:
    for phase in phases:
        if phase not in ALL_PHASES:
            raise unknown_name_error("phase", phase, ALL_PHASES)
    return tuple(phase for phase in ALL_PHASES if phase in phases)


# The types of a site's options, each with its checks.
Count = Annotated[
    int, WholeNumber(0, 2**62 - 1, from_float=False), Wanted("a whole number, 0 or more")
]
_Share = Annotated[float, Number(0, 1), BeforeValidator(_share_as_float), Wanted("between 0 and 1")]
_Duty = Annotated[
    float,
    Number(math.ulp(0), 1),
    BeforeValidator(_share_as_float),
    Wanted("above 0 and at most 1"),
]
_NameTuple = Annotated[
    tuple[Annotated[InstanceOf[str], Wanted("a name or a list of names")], ...],
    OneOrMore(distinct=False, if_empty="pass None to choose all"),
]
# Users give one name or a list. It is checked and stored as a `_NameTuple`.
_Names = Annotated[
    str | Sequence[str], GetPydanticSchema(lambda _, handler: handler.generate_schema(_NameTuple))
]


@dataclass(frozen=True, slots=True)
class FaultSite:
    """A fault, together with the options that say where and when it acts.

    Pass sites to `inject` to give several faults different options, or `save` one to repeat a run.
    A site is immutable; `dataclasses.replace` makes a changed copy. Each argument is also an
    attribute. `mode`, `profile`, `chip` and `place` then hold the values in use, and `layer` and
    `phase` are tuples or None. `inject` describes the options in more detail.

    Args:
        fault: A `Signature`, a `BitFlip`, a `GradientBias`, or the ID of a bundled unit's fault.
        seed: Decides every random draw, together with the fault and the step.
        rank: The rank of the one process that is faulty.
        layer: Names, globs or kinds of the layers in which the fault acts, or None for all.
        phase: "fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights", "optimizer", or a list of
            these. None means the mode's default.
        start: The first step in which the fault can act.
        stop: The first step in which it no longer acts. None means that it never stops.
        rate: The chance, from 0 to 1, that the fault acts in a step. For a transient fault,
            that is the chance of one strike.
        duty: The chance, above 0 and at most 1, that a permanent fault acts in one operation of an
            active step. Below 1, the fault is a marginal defect.
        density: Replay only. The chance that an element is corrupted, among those that the fault
            can reach within a tile.
        spread: Replay only. The share of the tiles of every chosen layer to corrupt, instead of one
            tile of one layer.
        profile: How an element changes in replay and in matched mode. "chain" adds the error of a
            whole simulated dot product, and "mask" flips the bits that one faulty operation
            flipped. Matched mode also takes "flip", which flips one random bit.
        target: Replay only. "outputs" corrupts any module's output, and "weights" a stored weight.
        mode: "exact" sends the model's own operands through the faulty gates. "replay" copies
            errors from the fault's signature. "matched" corrupts the same outputs as "exact", but
            with the errors of `profile`. None chooses by the other options and the fault.
        chip: Exact and matched mode only. The chip that computes the matmuls. If none is given, the
            attribute is `Chip()`, but `inject` uses `Chip.h100()` for a model on a GPU.
        place: Exact and matched mode only. The faulty unit's core, row and column on the chip. The
            default is (0, 0, 0).
        standard_layers_only: If true, replay never picks an integer layer, or a module that
            multiplies by bare weight matrices, such as a mixture's experts. Version 0.1.0 could not
            pick those, so `load` sets this for a file from that version, and the saved run repeats
            exactly.

    Raises:
        OptionError: If an option is out of range, or does not fit the fault or the other options.
        UnknownNameError: If the fault's ID, a phase, the mode, the profile or the target is
            unknown.
    """

    fault: AnyFault
    _: KW_ONLY
    seed: Annotated[int, BeforeValidator(_seed_as_int)] = 0
    rank: Count = 0
    layer: _Names | None = None
    phase: Annotated[_Names, AfterValidator(_in_phase_order)] | None = None
    start: Count = 0
    stop: Count | None = None
    rate: _Share = 1.0
    duty: _Duty = 1.0
    density: _Share | None = None
    spread: _Share | None = None
    profile: Annotated[str, OneOf(PROFILES, any_case=False)] | None = None
    target: Annotated[str, OneOf(TARGETS, any_case=False)] | None = None
    mode: Annotated[str, OneOf(MODES, any_case=False)] | None = None
    chip: Chip | None = None
    place: Place | None = None
    standard_layers_only: bool = dataclasses.field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.stop is not None and self.stop <= self.start:
            raise OptionError(f"stop ({self.stop}) must come after start ({self.start})")
        self._forget_defaults()
        self._settle_fault_and_mode()
        if self.profile == "flip" and self.mode != "matched":
            raise OptionError("profile='flip' needs mode='matched'; to replay flips, use BitFlip()")
        self._check_timing()
        # Matched mode both runs the gates and replays errors, so it takes both sets of checks.
        if self.mode != "replay":
            self._check_gates_can_run()
            self._settle_chip_and_place()
        elif self.chip is not None or self.place is not None:
            raise OptionError("chip and place have a meaning only with mode='exact' or 'matched'")
        if self.mode != "exact":
            self._check_can_replay()
        if isinstance(self.fault, GradientBias):
            self._set("phase", (GRAD_WEIGHTS,))
        if self.mode == "exact":
            self._set("profile", None)
        else:
            self._set("profile", choose_profile(self.fault, self.profile, self.duty))

    def draws(self, step: int) -> tuple[float, float] | None:
        """Draw whether the fault acts in a step. The draw does not depend on earlier steps.

        Returns:
            None if it does not act. Otherwise two random numbers from 0 to 1, with which replay
            picks the phase and the layer.
        """
        if step < self.start or (self.stop is not None and step >= self.stop):
            return None
        chance, phase_pick, layer_pick = uniform_list(self.seed, f"{self.fault} steps", 3, 3 * step)
        return (phase_pick, layer_pick) if chance < self.rate else None

    def for_device(self, *, is_accelerator: bool) -> Self:
        """Return the site with the default chip for its device, unless the user gave it a chip.

        An accelerator gets a large chip. On the CPU's small chip, a single unit would compute so
        many of a large model's outputs that a step would take minutes.
        """
        if self.chip is not _DEFAULT_CHIP:
            return self
        return dataclasses.replace(self, chip=Chip.h100() if is_accelerator else Chip())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the site to a JSON file, which `load` and `inject` can read.

        A signature is stored as its ID and a digest of its stimulus (the inputs it was measured
        on). A site that was given no chip will take the default of the device that it next runs on.
        To keep the chip that a run used, save that run's `sites[0]`.

        Args:
            path: Where to write. An existing file is replaced.
        """
        options = {name: getattr(self, name) for name in (*OPTIONS, "standard_layers_only")}
        if self.chip is _DEFAULT_CHIP:
            options["chip"] = DEFAULT_CHIP_NAME
        elif self.chip is not None:
            options["chip"] = dataclasses.asdict(self.chip)
        write_site_file(Path(path), stored_form(self.fault), options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], db: Database | None = None) -> Self:
        """Read a site that `save` wrote. On the same model, it repeats the same corruptions.

        Args:
            path: The JSON file. One that names no mode means replay.
            db: A database in which to look the fault up, before the bundled one.

        Returns:
            The site.

        Raises:
            StuckatError: If the file is not a valid site, or is from a newer release, or if the
                database's signature comes from another stimulus than the saved one did.
        """
        stored = read_site_file(Path(path), OPTIONS)
        # A key that is left out keeps the meaning that it had in the first release.
        options = dict(stored.model_extra or {})
        options["mode"] = options.get("mode") or "replay"
        try:
            fault = restore_fault(stored.fault, db or Database([]))
            options["chip"] = _restore_chip(stored.chip, options["mode"])
            return cls(fault, standard_layers_only=stored.standard_layers_only, **options)
        except StuckatError as error:
            raise type(error)(f"{path}: {error}") from None

    def _set(self, name: str, value: object) -> None:
        """Set a field while the frozen site is being made."""
        object.__setattr__(self, name, value)

    def _forget_defaults(self) -> None:
        """Clear the defaults that `dataclasses.replace` passes on as if the user had given them."""
        if self.chip is _DEFAULT_CHIP:
            self._set("chip", None)
            if self.place == (0, 0, 0):
                self._set("place", None)
        if isinstance(self.mode, DefaultMode):
            self._set("mode", None)

    def _settle_fault_and_mode(self) -> None:
        mode = mode_implied_by({name: getattr(self, name) for name in OPTIONS})
        if isinstance(self.fault, str):
            self._set("fault", look_up(self.fault, None, mode))
        if not isinstance(self.fault, AnyFault):
            raise OptionError(
                "a fault is a Signature or its ID, a BitFlip or a GradientBias, "
                f"not {type(self.fault).__name__}"
            )
        self._set("mode", mode or default_mode(self.fault, self.duty))

    def _has_density_spread_or_target(self) -> bool:
        return any(option is not None for option in (self.density, self.spread, self.target))

    def _check_timing(self) -> None:
        """Refuse options that contradict how often a marginal or a transient fault acts."""
        if is_transient(self.fault):
            if self.duty < 1:
                raise OptionError(
                    f"{self.fault} is transient, and acts once in an active step; duty is for "
                    "permanent faults, so use rate, the chance of a strike in a step"
                )
            if self.density is not None or self.spread is not None:
                raise OptionError(
                    f"{self.fault} is transient, and corrupts one operation in an active step; "
                    "leave out density and spread"
                )
        if self.duty == 1:
            return
        if isinstance(self.fault, BitFlip | GradientBias):
            instead = "rate or density" if isinstance(self.fault, BitFlip) else "rate"
            raise OptionError(
                f"duty is a share of a faulty unit's operations, and {self.fault} is in no unit; "
                f"use {instead}"
            )
        if self.target == WEIGHTS:
            raise OptionError(
                "duty is a share of operations, and a stored weight is wrong in all that read it; "
                "use rate or density"
            )
        if self.density is not None:
            raise OptionError("duty and density both set the share of wrong elements; give one")

    def _check_gates_can_run(self) -> None:
        """Refuse a fault or an option that does not work in exact or matched mode."""
        if isinstance(self.fault, BitFlip | GradientBias):
            raise OptionError(
                f"{self.fault} has no gates to simulate; leave out chip and place, and use "
                "mode='replay'"
            )
        is_exact = self.mode == "exact"
        if (is_exact and self.profile == "mask") or self._has_density_spread_or_target():
            names = "profile, density, spread" if is_exact else "density, spread"
            raise OptionError(
                f"in {self.mode} mode the chip and the operands decide what changes; "
                f"leave out {names} and target, or use mode='replay' without chip and place"
            )
        record, identifier = source_of(self.fault)
        if reason := why_not_exact(record, identifier, self.duty):
            raise OptionError(f"exact mode cannot run a matmul on {record.name}: {reason}")

    def _settle_chip_and_place(self) -> None:
        chip = _DEFAULT_CHIP if self.chip is None else self.chip
        if not isinstance(chip, Chip):
            raise OptionError(f"chip must be a stuckat.Chip, such as Chip.h100(), not {chip!r}")
        requested = (0, 0, 0) if self.place is None else self.place
        place = None
        if chip is _DEFAULT_CHIP:  # The device is not known yet, so the place may be a GPU chip's.
            with contextlib.suppress(OptionError):
                place = checked_place(Chip.h100(), requested)
        self._set("place", place or checked_place(chip, requested))
        self._set("chip", chip)

    def _check_can_replay(self) -> None:
        """Refuse a fault that has no errors to replay, or options that do not fit together."""
        fault = self.fault
        if isinstance(fault, GateFault):
            raise OptionError(f"{fault} has no signature to replay; use mode='exact'")
        if self.target == WEIGHTS and self.phase is not None:
            raise OptionError("a stored weight is wrong in every phase; leave out phase")
        if self.target == OUTPUTS and {GRAD_WEIGHTS, OPTIMIZER} & set(self.phase or ()):
            raise OptionError(
                "target='outputs' acts on a module's output, or on the gradient of its input; "
                "choose the phase 'fwd_outputs' or 'bwd_grad_inputs'"
            )
        if isinstance(fault, GradientBias):
            if self.phase not in (None, (GRAD_WEIGHTS,)) or self._has_density_spread_or_target():
                raise OptionError(
                    f"a gradient bias acts on whole gradients in {GRAD_WEIGHTS!r}; "
                    "leave out phase, density, spread and target"
                )
        elif isinstance(fault, Signature) and fault["result_format"] not in FORMATS:
            fmt = fault["result_format"]
            fix = f"its result is {fmt}" if fmt else "extract it with a --format for its result"
            raise OptionError(f"{fault} has no floating-point result to meet a tensor with; {fix}")
        elif isinstance(fault, Signature) and fault["wrong"] == 0:
            is_refused = why_not_exact(*source_of(fault), self.duty)
            hint = "" if is_refused else ", and mode='exact' can run this one"
            raise OptionError(
                f"{fault} is {fault['outcome']}, and never changed a result, so there is nothing "
                f"to replay; `Database.sample` draws faults that do{hint}"
            )


# The names of the options that `FaultSite` and `inject` share.
OPTIONS = [field.name for field in dataclasses.fields(FaultSite) if field.kw_only and field.compare]


def _restore_chip(stored: StoredChip | str | None, mode: object) -> Chip | None:
    if isinstance(stored, StoredChip):
        return Chip(**stored.model_dump(exclude_unset=True))
    if stored == DEFAULT_CHIP_NAME:
        return _DEFAULT_CHIP
    return None if mode == "replay" else Chip()
