"""A fault site: a fault, with where and when it acts. It is checked on creation, and saved."""

import contextlib
import dataclasses
import json
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

from stuckat.core.chip import Chip, Place, checked_place
from stuckat.core.errors import OptionError, StuckatError, UnknownNameError, unknown_name
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import read_text
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import check_seed, few_uniform
from stuckat.core.trace import ALL_PHASES, GRAD_WEIGHTS, OPTIMIZER
from stuckat.injector.baselines import BitFlip, GradientBias
from stuckat.injector.hardware import why_not_exact
from stuckat.signatures_db.database import Database, find_fault
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

KIND, VERSION = "fault site", 1
_MAX_FILE_BYTES = 1 << 20

MODES, PROFILES = ("replay", "exact", "matched"), ("chain", "mask", "flip")
TARGETS = OUTPUTS, WEIGHTS = "outputs", "weights"
REPLAY_ONLY = ("density", "spread", "profile", "target")  # options that imply mode="replay"

# A site that was given no chip holds this very object, until `inject` sees the model's device.
_DEFAULT_CHIP, _DEFAULT_CHIP_NAME = Chip(), "default"


class DefaultMode(str):
    """A mode that the user did not name. `dataclasses.replace` then chooses it anew."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class GateFault:
    """A fault that has no signature, since it was not sampled, or no vector exposed it."""

    id: str
    record: UnitRecord = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.id


FaultModel = Signature | GateFault | BitFlip | GradientBias


def look_up(identifier: str, db: Database | None, mode: object) -> Signature | GateFault:
    """Find an ID in `db`, then in the bundled database. Exact mode needs no signature."""
    db = db or Database([])
    try:
        return db.signature(identifier)
    except UnknownNameError as error:
        if mode not in ("exact", None):
            hint = "; mode='exact' needs none" if "has no signature" in str(error) else ""
            raise UnknownNameError(f"{error}{hint}") from None
    return GateFault(identifier, find_fault(db, identifier)[0])


def mode_implied_by(options: Mapping[str, Any]) -> str | None:
    """Give the mode that some options ask for, or None if they leave it to the fault."""
    if options["mode"] is not None:
        return str(options["mode"])
    if options["chip"] is not None or options["place"] is not None:
        return "exact"
    layers = options["layer"] if isinstance(options["layer"], list | tuple) else [options["layer"]]
    has_norms = any(str(name).lower() == "norm" for name in layers)
    return "replay" if has_norms or any(options[name] is not None for name in REPLAY_ONLY) else None


def _default_mode(fault: FaultModel) -> str:
    """Exact mode would overstate a storage fault, since our arrays are far smaller than a GPU's."""
    if isinstance(fault, Signature):
        record = record_of(fault)
        is_storage = record.info["family"] in STORAGE_FAMILIES
        return "replay" if is_storage or why_not_exact(record) else DefaultMode("exact")
    return DefaultMode("exact") if isinstance(fault, GateFault) else "replay"


def source_of(fault: FaultModel) -> tuple[UnitRecord, str]:
    """Give the unit and the ID of a fault that is no baseline."""
    assert isinstance(fault, Signature | GateFault)
    return (record_of(fault) if isinstance(fault, Signature) else fault.record), fault.id


def whole_number(name: str, value: object) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or int(value) not in range(2**62)
    ):
        raise OptionError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return int(value)


def _share(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise OptionError(f"{name} must lie between 0 and 1, not {value!r}")
    return float(value)


def _names(name: str, value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not names:
        raise OptionError(f"{name} is an empty list; pass None to draw among all")
    for item in names:
        if not isinstance(item, str):
            raise OptionError(f"{name} takes names, not {type(item).__name__}")
    return names


def _phases(name: str, value: object) -> tuple[str, ...]:
    for phase in (names := _names(name, value)):
        if phase not in ALL_PHASES:
            raise unknown_name("phase", phase, ALL_PHASES)
    return tuple(phase for phase in ALL_PHASES if phase in names)


_REQUIRED = {"rank": whole_number, "start": whole_number, "rate": _share}
_OPTIONAL = {
    "stop": whole_number,
    "density": _share,
    "spread": _share,
    "layer": _names,
    "phase": _phases,
}


@dataclass(frozen=True, slots=True)
class FaultSite:
    """A fault, with the options that say where and when it acts. `inject` describes them.

    Args:
        fault: A signature, a `BitFlip`, a `GradientBias`, or the ID of a bundled unit's fault.
        standard_layers_only: Replay draws neither bare matrices, such as a mixture's experts, nor
            integer layers. It is set in a site that was saved before replay could draw those, so
            that the site keeps its draws.
    """

    fault: FaultModel
    _: KW_ONLY
    seed: int = 0
    rank: int = 0
    layer: str | Sequence[str] | None = None
    phase: str | Sequence[str] | None = None
    start: int = 0
    stop: int | None = None
    rate: float = 1.0
    density: float | None = None
    spread: float | None = None
    profile: str | None = None
    target: str | None = None
    mode: str | None = None
    chip: Chip | None = None
    place: Place | None = None
    standard_layers_only: bool = dataclasses.field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        object.__setattr__(self, "seed", int(self.seed))
        for name, check in (_REQUIRED | _OPTIONAL).items():
            if name in _REQUIRED or getattr(self, name) is not None:
                object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.stop is not None and self.stop <= self.start:
            raise OptionError(f"stop ({self.stop}) must come after start ({self.start})")
        for name, known in (("mode", MODES), ("profile", PROFILES), ("target", TARGETS)):
            if (value := getattr(self, name)) not in (None, *known):
                raise unknown_name(name, str(value), known)
        # `dataclasses.replace` hands us the defaults that we chose, as if the user had given them.
        if self.chip is _DEFAULT_CHIP:
            object.__setattr__(self, "chip", None)
            if self.place == (0, 0, 0):
                object.__setattr__(self, "place", None)
        if isinstance(self.mode, DefaultMode):
            object.__setattr__(self, "mode", None)
        mode = mode_implied_by({name: getattr(self, name) for name in OPTIONS})
        if isinstance(self.fault, str):
            object.__setattr__(self, "fault", look_up(self.fault, None, mode))
        if not isinstance(self.fault, FaultModel):
            raise OptionError(
                "a fault is a Signature or its ID, a BitFlip or a GradientBias, "
                f"not {type(self.fault).__name__}"
            )
        object.__setattr__(self, "mode", mode or _default_mode(self.fault))
        if self.profile == "flip" and self.mode != "matched":
            raise OptionError("profile='flip' needs mode='matched'; to replay flips, use BitFlip()")
        if self.mode != "replay":
            self._check_chip()
        elif self.chip is not None or self.place is not None:
            raise OptionError("chip and place have a meaning only with mode='exact' or 'matched'")
        if self.mode != "exact":
            self._check_replay()
        profile = None if self.mode == "exact" else self._best_profile()
        object.__setattr__(self, "profile", profile)  # a saved site keeps it

    def draws(self, step: int) -> tuple[float, float] | None:
        """If the site acts in a step, give two numbers from 0 to 1. Earlier steps have no part."""
        if step < self.start or (self.stop is not None and step >= self.stop):
            return None
        chance, first, second = few_uniform(self.seed, f"{self.fault} steps", 3, 3 * step)
        return (first, second) if chance < self.rate else None

    def for_device(self, *, is_accelerator: bool) -> Self:
        """Give the site with its default chip settled. The small chip's one unit would have so many
        of a GPU-sized model's outputs to compute that a step took minutes."""
        if self.chip is not _DEFAULT_CHIP:
            return self
        return dataclasses.replace(self, chip=Chip.h100() if is_accelerator else Chip())

    def _check_chip(self) -> None:
        if isinstance(self.fault, BitFlip | GradientBias):
            raise OptionError(
                f"{self.fault} has no gates to simulate; leave out chip and place, and use "
                "mode='replay'"
            )
        exact, others = self.mode == "exact", {self.density, self.spread, self.target}
        if (exact and self.profile == "mask") or others != {None}:
            names = "profile, density, spread" if exact else "density, spread"
            raise OptionError(
                f"in {self.mode} mode the chip and the operands decide what changes; "
                f"leave out {names} and target, or use mode='replay' without chip and place"
            )
        record, _ = source_of(self.fault)
        if reason := why_not_exact(record):
            raise OptionError(f"exact mode cannot run a matmul on {record.name}: {reason}")
        chip = _DEFAULT_CHIP if self.chip is None else self.chip
        if not isinstance(chip, Chip):
            raise OptionError(f"chip must be a stuckat.Chip, such as Chip.h100(), not {chip!r}")
        given = (0, 0, 0) if self.place is None else self.place
        place = None
        if chip is _DEFAULT_CHIP:  # the place may be meant for a GPU's default chip
            with contextlib.suppress(OptionError):
                place = checked_place(Chip.h100(), given)
        object.__setattr__(self, "place", place or checked_place(chip, given))
        object.__setattr__(self, "chip", chip)

    def _best_profile(self) -> str:
        """Storage and the baselines have no chains, so "chain" leaves them as they are."""
        if self.profile in ("mask", "flip") or not isinstance(self.fault, Signature):
            return "flip" if self.profile == "flip" else "mask"
        if (record := record_of(self.fault)).info["family"] in STORAGE_FAMILIES:
            return "mask"
        if (reason := why_not_exact(record)) and self.profile == "chain":
            raise OptionError(f"{self.fault} has no chains, since {reason}; use profile='mask'")
        if not record.has_netlist:  # its source would have given other results
            warnings.warn(
                f"{self.fault} replays its bit masks, since {reason}; pass profile='mask'",
                stacklevel=4,
            )
        return "mask" if reason else "chain"

    def _check_replay(self) -> None:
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
            others = {self.density, self.spread, self.target}
            if self.phase not in (None, (GRAD_WEIGHTS,)) or others != {None}:
                raise OptionError(
                    f"a gradient bias acts on whole gradients in {GRAD_WEIGHTS!r}; "
                    "leave out phase, density, spread and target"
                )
            object.__setattr__(self, "phase", (GRAD_WEIGHTS,))
        elif isinstance(fault, Signature) and fault["result_format"] not in FORMATS:
            own = fault["result_format"]
            fix = f"its result is {own}" if own else "extract it with a --format for its result"
            raise OptionError(f"{fault} has no floating-point result to meet a tensor with; {fix}")
        elif isinstance(fault, Signature) and fault["wrong"] == 0:
            raise OptionError(
                f"{fault} is {fault['outcome']}, and never changed a result, so there is nothing "
                "to replay; `Database.sample` draws faults that do, and mode='exact' takes any"
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the site as JSON. A signature is named by its ID and its stimulus's digest."""
        fields = {name: getattr(self, name) for name in OPTIONS}
        fields["chip"] = self.chip and dataclasses.asdict(self.chip)
        if self.chip is _DEFAULT_CHIP:
            fields["chip"] = _DEFAULT_CHIP_NAME
        fields["standard_layers_only"] = self.standard_layers_only
        stored = {"kind": KIND, "version": VERSION, "fault": _describe(self.fault), **fields}
        with new_file(Path(path)) as draft:
            draft.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str], db: Database | None = None) -> Self:
        """Read a saved site. Its signature is looked up in `db`, then in the bundled database."""
        stored = _read(Path(path))
        try:
            for key in stored:
                if key not in ("kind", "version", "fault", "standard_layers_only", *OPTIONS):
                    raise unknown_name("key", key, OPTIONS)
            fault = _restore(stored.get("fault"), db or Database([]))
            options = {name: stored[name] for name in OPTIONS if name in stored}
            # A key that is left out has the meaning that it had in the first release.
            options["mode"] = options.get("mode") or "replay"
            options["chip"] = _restore_chip(stored.get("chip"), options["mode"])
            standard = stored.get("standard_layers_only", True) is not False
            return cls(fault, standard_layers_only=standard, **options)
        except StuckatError as error:
            raise type(error)(f"{path}: {error}") from None


OPTIONS = [field.name for field in dataclasses.fields(FaultSite) if field.kw_only and field.compare]


def _describe(fault: FaultModel) -> dict[str, Any]:
    if isinstance(fault, BitFlip):
        return {"bit_flip": fault.bits}
    if isinstance(fault, GradientBias):
        return {"gradient_bias": fault.size}
    if isinstance(fault, GateFault):
        return {"id": fault.id}
    record = record_of(fault)
    digest = record.info["stimulus_digest"]
    return {"signature": fault.id, "stimulus_digest": digest, "replay_only": not record.has_netlist}


def _restore(stored: object, db: Database) -> FaultModel:
    match stored:
        case {"bit_flip": bits}:
            return BitFlip(bits)
        case {"gradient_bias": size}:
            return GradientBias(size)
        case {"id": identifier}:
            return look_up(identifier, db, "exact")
        case {"signature": identifier, **origin}:
            signature = db.signature(identifier)
            found = _describe(signature)
            if differing := [key for key, value in origin.items() if found.get(str(key)) != value]:
                raise OptionError(
                    f"{identifier} has another {differing[0]} in this database, so it would not "
                    "replay exactly; pass the db that the site was saved from"
                )
            return signature
    raise OptionError(
        'its "fault" must hold a "signature", an "id", a "bit_flip" or a "gradient_bias"'
    )


def _restore_chip(stored: object, mode: object) -> Chip | None:
    if stored == _DEFAULT_CHIP_NAME:
        return _DEFAULT_CHIP
    match stored:
        case None:
            return None if mode == "replay" else Chip()
        case {"cores": cores, "rows": rows, "cols": cols, **others} if not others:
            return Chip(cores, rows, cols)
    raise OptionError('its "chip" must hold just "cores", "rows" and "cols", or be "default"')


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise OptionError(f"{path} is too large for a fault site: the limit is 1 MiB")
        stored = json.loads(read_text(path, OptionError))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except OptionError:
        raise
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("kind") != KIND:
        raise OptionError(f"{path} is not a fault site; FaultSite.save writes one")
    if type(version := stored.get("version")) is not int or version < 1:
        raise OptionError(f'{path}: its "version" must be a number, such as {VERSION}')
    if version > VERSION:
        raise OptionError(
            f"{path} has fault site format {version}, and this release reads up to {VERSION}; "
            "upgrade stuckat"
        )
    return stored
