"""What a release promises, as lines in tests/released/. Adds the new lines, and removes none."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import click

import stuckat
from stuckat.cli.main import main
from stuckat.core.files.atomic import digest
from stuckat.gates.netlist.faults import fault_of
from stuckat.signatures_db.database import bundled_records
from stuckat.signatures_db.storage.record import UnitRecord

RELEASED = Path(__file__).resolve().parent.parent / "tests" / "released"
_IDS_A_LINE = 1000
# Users are handed these, and never build one.
_HANDED_OUT = ("Alarm", "Database", "Injection", "Monitor", "Signature", "TrainingRun")
_INTERNAL = (
    "_",
    "on_",
    "draws",
    "for_device",
    "warm_up",
)  # how members begin that no page describes


def _arguments(name: str, function: Callable[..., object]) -> Iterator[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception takes any
        return
    for at, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name}({each.name}) in place {at}"
        yield f"{name}({each.name})"
        if each.default is not each.empty:
            yield f"{name}({each.name}) is optional"


def _names(module: ModuleType) -> Iterator[str]:
    for own in module.__all__:
        yield (name := f"{module.__name__}.{own}")
        if isinstance(value := getattr(module, own), ModuleType):
            yield from _names(value)
            continue
        if own not in _HANDED_OUT:
            yield from _arguments(name, value)
        bases = [
            base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("stuckat")
        ]
        for member in dict.fromkeys(member for base in bases for member in vars(base)):
            if not member.startswith(_INTERNAL):
                yield f"{name}.{member}"
                if callable(method := getattr(value, member)):
                    yield from _arguments(f"{name}.{member}", method)


def _commands(name: str, command: click.Command) -> Iterator[str]:
    yield name
    for each in command.params:
        if isinstance(each, click.Option):
            yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts))
    for own, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _commands(f"{name} {own}", inner)


def surface() -> list[str]:
    return [*_names(stuckat), *_commands("stuckat", main)]


def meaning(record: UnitRecord, faults: Sequence[str]) -> str:
    """Give a digest of a netlist's gates and ports, and of where in it these faults are."""
    netlist = record.netlist
    ports = [
        [(port.name, port.nets) for port in side] for side in (netlist.inputs, netlist.outputs)
    ]
    sites = [fault_of(f"{record.name}.{each}") for each in faults]
    return digest(json.dumps([netlist.kinds, netlist.fanin, ports, sites]))[:16]


def _new_ids(kept: Sequence[str]) -> Iterator[str]:
    """A line is a netlist's name, a digest, and the rest of each of some IDs."""
    known = {f"{name}.{each}" for name, _, *faults in map(str.split, kept) for each in faults}
    for record in bundled_records():
        ids = [each for each in record.signatures["id"].to_pylist() if each not in known]
        for at in range(0, len(ids), _IDS_A_LINE):
            faults = [each.removeprefix(f"{record.name}.") for each in ids[at : at + _IDS_A_LINE]]
            yield " ".join([record.name, meaning(record, faults), *faults])


def promised(file: str) -> list[str]:
    return (RELEASED / file).read_text(encoding="utf-8").splitlines()


def unpromised() -> dict[str, list[str]]:
    kept = set(promised("surface.txt"))
    return {
        "surface.txt": [line for line in surface() if line not in kept],
        "ids.txt": list(_new_ids(promised("ids.txt"))),
    }


if __name__ == "__main__":
    for file, lines in unpromised().items():
        with (RELEASED / file).open("a", encoding="utf-8") as out:
            out.writelines(f"{line}\n" for line in lines)
        print(f"added {len(lines):,} lines to {RELEASED / file}")
