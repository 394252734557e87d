"""Record what a release promises to keep: its public names, its options and its bundled fault IDs.

The promises are lines in two files in tests/released/, and `test_promises.py` checks them:

- `surface.txt` has a line for each public name, argument, command and option.
- Each line of `ids.txt` has a netlist's name, a digest, and up to 1,000 fault IDs. Each ID is
  written without its prefix, which is the netlist's name. The digest changes if one of those IDs
  comes to mean another fault.

Run `python tools/promises.py` after you add something public. It appends the new lines, and never
removes one.
"""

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
from stuckat.signatures_db.database import all_records
from stuckat.signatures_db.storage.record import UnitRecord

RELEASED = Path(__file__).resolve().parent.parent / "tests" / "released"
_IDS_PER_LINE = 1000
# Only stuckat creates objects of these classes, so their constructors are not public.
_INTERNAL_CONSTRUCTORS = ("Alarm", "Database", "Injection", "Monitor", "Signature", "TrainingRun")
# The manual does not describe the members whose names begin like this.
_INTERNAL_PREFIXES = ("_", "on_", "draws", "for_device", "warm_up")


def _argument_lines(name: str, function: Callable[..., object]) -> Iterator[str]:
    """Yield lines that give each argument's position and name, and say whether it is optional."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception class has no signature.
        return
    arguments = [parameter for parameter in parameters if parameter.name != "self"]
    for position, argument in enumerate(arguments):
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            yield f"{name}({argument.name}) in place {position}"
        yield f"{name}({argument.name})"
        if argument.default is not argument.empty:
            yield f"{name}({argument.name}) is optional"


def _module_lines(module: ModuleType) -> Iterator[str]:
    """Yield the lines for the names in a module's `__all__`, with their members and arguments."""
    for exported in module.__all__:
        name, value = f"{module.__name__}.{exported}", getattr(module, exported)
        yield name
        if isinstance(value, ModuleType):
            yield from _module_lines(value)
            continue
        if exported not in _INTERNAL_CONSTRUCTORS:
            yield from _argument_lines(name, value)
        # Members that a class inherits from another library are not ours to promise.
        bases = [
            base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("stuckat")
        ]
        for member in dict.fromkeys(member for base in bases for member in vars(base)):
            if not member.startswith(_INTERNAL_PREFIXES):
                yield f"{name}.{member}"
                if callable(method := getattr(value, member)):
                    yield from _argument_lines(f"{name}.{member}", method)


def _command_lines(name: str, command: click.Command) -> Iterator[str]:
    """Yield the lines for a command, its options, and its subcommands that are not hidden."""
    yield name
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:
            yield from _command_lines(f"{name} {subcommand_name}", subcommand)


def surface() -> list[str]:
    """Describe today's Python API and command line, in the form of `surface.txt`."""
    return [*_module_lines(stuckat), *_command_lines("stuckat", main)]


def faults_digest(record: UnitRecord, faults: Sequence[str]) -> str:
    """Hash a netlist's gates and ports, together with the places of some faults in it.

    Args:
        record: The database's record that holds the netlist.
        faults: The faults' IDs without the netlist's name, such as "n1246.sa1".
    """
    netlist = record.netlist
    ports = [
        [(port.name, port.nets) for port in side] for side in (netlist.inputs, netlist.outputs)
    ]
    sites = [fault_of(f"{record.name}.{fault}")[:3] for fault in faults]
    return digest(json.dumps([netlist.kinds, netlist.fanin, ports, sites]))[:16]


def _new_id_lines(old_lines: Sequence[str]) -> Iterator[str]:
    """Yield lines of `ids.txt` for the bundled signatures that `old_lines` does not list."""
    known = {
        f"{name}.{fault}" for name, _, *faults in map(str.split, old_lines) for fault in faults
    }
    for record in all_records(stuckat.open_db()):
        new_faults = [
            identifier.removeprefix(f"{record.name}.")
            for identifier in record.signatures["id"].to_pylist()
            if identifier not in known
        ]
        for start in range(0, len(new_faults), _IDS_PER_LINE):
            faults = new_faults[start : start + _IDS_PER_LINE]
            yield " ".join([record.name, faults_digest(record, faults), *faults])


def promised(file: str) -> list[str]:
    """Read the lines of `file`, which is "surface.txt" or "ids.txt"."""
    return (RELEASED / file).read_text(encoding="utf-8").splitlines()


def unpromised() -> dict[str, list[str]]:
    """Return, for each of the two files, the lines that hold today but are not yet in it."""
    known = set(promised("surface.txt"))
    return {
        "surface.txt": [line for line in surface() if line not in known],
        "ids.txt": list(_new_id_lines(promised("ids.txt"))),
    }


if __name__ == "__main__":
    for file, lines in unpromised().items():
        with (RELEASED / file).open("a", encoding="utf-8") as out:
            out.writelines(f"{line}\n" for line in lines)
        print(f"added {len(lines):,} lines to {RELEASED / file}")
