"""A fault site: a fault, with where and when it acts. It is checked on creation, and saved."""

import dataclasses
import json
import numbers
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

from stuckat.core.errors import OptionError, StuckatError, unknown_name
from stuckat.core.files import new_file
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import check_seed
from stuckat.core.tables import text_lines
from stuckat.core.trace import PHASES
from stuckat.injector.baselines import BitFlip, GradientBias
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.signature import Signature, record_of

FORWARD, GRAD_INPUTS, GRAD_WEIGHTS = PHASES
KIND, VERSION = "fault site", 1
_MAX_FILE_BYTES = 1 << 20

FaultModel = Signature | BitFlip | GradientBias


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
    for each in names:
        if not isinstance(each, str):
            raise OptionError(f"{name} takes names, not {type(each).__name__}")
    return names


def _phases(name: str, value: object) -> tuple[str, ...]:
    for phase in (names := _names(name, value)):
        if phase not in PHASES:
            raise unknown_name("phase", phase, PHASES)
    return tuple(phase for phase in PHASES if phase in names)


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
    """A signature or a baseline, with the options of `inject` that say where and when it acts."""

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
    mode: str = "replay"

    def __post_init__(self) -> None:
        check_seed(self.seed)
        object.__setattr__(self, "seed", int(self.seed))
        for name, check in (_REQUIRED | _OPTIONAL).items():
            if name in _REQUIRED or getattr(self, name) is not None:
                object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.stop is not None and self.stop <= self.start:
            raise OptionError(f"stop ({self.stop}) must come after start ({self.start})")
        if self.mode != "replay":
            raise OptionError(f"mode {self.mode!r} is not available; use 'replay'")
        if self.profile not in (None, "mask"):
            raise OptionError(f"profile {self.profile!r} is not available; use 'mask'")
        object.__setattr__(self, "profile", "mask")  # so that a saved site keeps it
        self._check_fault()

    def _check_fault(self) -> None:
        fault = self.fault
        if not isinstance(fault, FaultModel):
            hint = "; look an ID up with open_db().signature(ID)" * isinstance(fault, str)
            raise OptionError(
                "a fault is a Signature, a BitFlip or a GradientBias, "
                f"not {type(fault).__name__}{hint}"
            )
        if isinstance(fault, GradientBias):
            if self.phase not in (None, (GRAD_WEIGHTS,)) or {self.density, self.spread} != {None}:
                raise OptionError(
                    f"a gradient bias acts on whole gradients in {GRAD_WEIGHTS!r}; "
                    "leave out phase, density and spread"
                )
            object.__setattr__(self, "phase", (GRAD_WEIGHTS,))
        elif isinstance(fault, Signature) and fault["result_format"] not in FORMATS:
            raise OptionError(
                f"{fault} has no floating-point result, so it cannot meet a tensor; "
                "extract its design again, with a --format for its result"
            )
        elif isinstance(fault, Signature) and fault["wrong"] == 0:
            raise OptionError(
                f"{fault} is {fault['outcome']}, and never changed a result, so there is nothing "
                "to replay; `Database.sample` draws faults that do"
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the site as JSON. A signature is named by its ID and its stimulus's digest."""
        fields = {name: getattr(self, name) for name in OPTIONS}
        stored = {"kind": KIND, "version": VERSION, "fault": _describe(self.fault), **fields}
        with new_file(Path(path)) as draft:
            draft.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str], db: Database | None = None) -> Self:
        """Read a saved site. Its signature is looked up in `db`, then in the bundled database."""
        stored = _read(Path(path))
        try:
            for key in stored:
                if key not in ("kind", "version", "fault", *OPTIONS):
                    raise unknown_name("key", key, OPTIONS)
            fault = _restore(stored.get("fault"), db or Database([]))
            return cls(fault, **{name: stored[name] for name in OPTIONS if name in stored})
        except StuckatError as error:
            raise type(error)(f"{path}: {error}") from None


OPTIONS = [field.name for field in dataclasses.fields(FaultSite) if field.kw_only]


def _describe(fault: FaultModel) -> dict[str, Any]:
    if isinstance(fault, BitFlip):
        return {"bit_flip": fault.bits}
    if isinstance(fault, GradientBias):
        return {"gradient_bias": fault.size}
    record = record_of(fault)
    digest = record.info["stimulus_digest"]
    return {"signature": fault.id, "stimulus_digest": digest, "replay_only": not record.has_netlist}


def _restore(stored: object, db: Database) -> FaultModel:
    match stored:
        case {"bit_flip": bits}:
            return BitFlip(bits)
        case {"gradient_bias": size}:
            return GradientBias(size)
        case {"signature": identifier, **origin}:
            signature = db.signature(identifier)
            found = _describe(signature)
            if differing := [key for key, value in origin.items() if found.get(str(key)) != value]:
                raise OptionError(
                    f"{identifier} has another {differing[0]} in this database, so it would not "
                    "replay exactly; pass the db that the site was saved from"
                )
            return signature
    raise OptionError('its "fault" must hold a "signature", a "bit_flip" or a "gradient_bias"')


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise OptionError(f"{path} is too large for a fault site: the limit is 1 MiB")
        stored = json.loads("".join(text_lines(path, OptionError)))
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
