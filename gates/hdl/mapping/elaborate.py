"""Elaborating staged sources into word-level cells, with the slang front end of Yosys."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import NetlistError, OptionError
from stuckat.gates.hdl.built_in_synthesis import run_yosys
from stuckat.gates.hdl.mapping.cells import LibraryCell
from stuckat.gates.hdl.source.declarations import Declarations, read_declarations
from stuckat.gates.hdl.source.diagnostics import design_error
from stuckat.gates.hdl.source.files import unescaped
from stuckat.gates.hdl.source.memory_files import memory_file_edits
from stuckat.gates.hdl.source.slang import Parsed, write_command_file
from stuckat.gates.hdl.source.staging import Staged
from stuckat.gates.hdl.source.text import (
    decode_names,
    encode_names,
    replace_code,
    with_counted_loops,
    with_priority_cases,
    with_single_loads,
    without_attributes,
    without_reports,
    without_simulator_calls,
    without_supplies,
    without_timing_checks,
)

RTLIL = "design.il"
FLAT_RTLIL = "flat.il"  # only for the initial values in interfaces, which a hierarchy loses
LOAD_WIRE = "stuckat_load_"
_STUBS = "cells.sv"
_OLD_KEYWORDS = '`begin_keywords "1364-2005"'
_PROBE = "stuckat_probe"
_POWER = r"(?i:V(?:DD|SS|CC|PWR|GND|[PN][BW])\w*|GND)"
_POWER_PINS = rf"{_POWER}(?:\s*,\s*{_POWER})*\s*(?:[;)]|,\s*(?:input|output|inout)\b)"
_YOSYS_OPTIONS = (
    *("--ignore-timing", "--ignore-assertions", "--udp-handling=blackboxes"),
    *("--unroll-limit=200000", "--no-proc"),
)


class Elaborated(NamedTuple):
    staged: Staged  # the sources as they were understood
    top: str
    declarations: Declarations


def escaped(name: str) -> str:
    return f"\\{name} "


def _for_synthesis(staged: Staged, name: str, text: str) -> str:
    if name in staged.cell_files:  # slang would dissolve a cell that has an inout pin
        text = replace_code(rf"\binout(?=\s+(?:wire\s+)?{_POWER_PINS})", "input", text)
    if not text.startswith(_OLD_KEYWORDS):  # `priority` is then a name
        text = with_priority_cases(text)
    text = with_counted_loops(without_timing_checks(without_attributes(encode_names(text))))
    text = without_supplies(without_simulator_calls(text))
    text = replace_code(r"`(?:end)?celldefine\b", "", text)  # slang would make black boxes
    return with_single_loads(text, f"{LOAD_WIRE}{name.partition('.')[0]}")


def _stubs(library: Mapping[str, LibraryCell]) -> str:
    lines = []
    for name, cell in library.items():
        ports = ", ".join(f"{direction} {escaped(pin)}" for pin, direction in cell.pins.items())
        lines.append(f"(* blackbox *) module {escaped(name)}({ports}); endmodule\n")
    return encode_names("".join(lines))


def _slang(folder: Path, arguments: Sequence[str], *after: str) -> tuple[bool, str]:
    write_command_file(folder / "slang.f", [*_YOSYS_OPTIONS, *arguments])
    run = run_yosys(["read_slang -f slang.f", *after], folder)
    return run.returncode == 0, decode_names(run.stdout)


def _errors(log: str) -> list[str]:
    found = re.findall(r"^(\S+?:\d+(?::\d+)?: |<.*?>\S* )?(?:ERROR|error): (.*)", log, re.M)
    causes = [place + text for place, text in found if "see full log" not in text]
    return list(dict.fromkeys(causes)) or log.splitlines()[-3:]


def _report(staged: Staged, log: str) -> NetlistError:
    causes = _errors(log)
    for name in staged.files if "Assert `" in log else ():
        # slang's front end crashes on these, and says nothing about where.
        if net := re.search(
            r"\b(?:tri[01]|trireg|supply[01])\b[^;\n]*", without_supplies(staged.texts[name])
        ):
            line = net.string.count("\n", 0, net.start()) + 1
            causes = [f"{name}:{line}: `{net[0].strip()}` has no gates; use a wire with one driver"]
    return design_error(staged, causes)


def _tops(log: str) -> list[str]:
    listed = re.search(r"^Top level design units:\n((?: +\S+\n)*)", log, re.M)
    return listed[1].split() if listed else []


def _with_2005_keywords(staged: Staged) -> Staged:
    """Let `.v` files use words such as `logic` and `priority` as names."""
    old = (*staged.files[1:], *staged.cell_models)
    changed = {
        name: f"{_OLD_KEYWORDS} {staged.texts[name]}\n`end_keywords"
        for name in old
        if staged.origins[name].suffix.lower() != ".sv"
    }
    return dataclasses.replace(staged, texts={**staged.texts, **changed}) if changed else staged


def _check_parameters(staged: Staged, top: str, files: Sequence[str], folder: Path) -> None:
    """slang ignores a -G that names nothing, but not an instance that does."""
    settings = ", ".join(f".{name}({value})" for name, value in staged.parameters.items())
    probe = f"module {_PROBE}; {escaped(top)} #({settings}) probe(); endmodule\n"
    (folder / f"{_PROBE}.sv").write_bytes(encode_names(probe).encode())
    _, log = _slang(folder, [*files, f"{_PROBE}.sv", "--top", _PROBE, "--ast-compilation-only"])
    for cause in _errors(log):
        if cause.startswith(_PROBE) and re.search("does not exist|local", cause):
            raise OptionError(f"-G: {cause.partition(' ')[2]}")


def file_arguments(staged: Staged) -> list[str]:
    """Name the files, as both slang and Verilator take them."""
    return [*staged.files, *(word for name in staged.cell_models for word in ("-v", name))]


def top_arguments(staged: Staged, top: str | None) -> list[str]:
    """Give slang the top module and its parameters."""
    settings = [word for item in staged.parameters.items() for word in ("-G", "=".join(item))]
    return [*settings, f"--top={unescaped(encode_names(escaped(top)))}"] if top else settings


def elaborate(
    staged: Staged, top: str | None, library: Mapping[str, LibraryCell], folder: Path
) -> Elaborated:
    """Write RTLIL in `folder`, from sources whose macros are expanded."""
    (folder / _STUBS).write_text(_stubs(library))
    files, settings = ["-v", _STUBS, *file_arguments(staged)], top_arguments(staged, top)

    def prepare(reading: Staged, change: Callable[[str, str], str]) -> None:
        reading.write(folder, change)
        if reading.loads_memories:
            parsed = Parsed(folder, [*files, *settings])
            parsed.apply(memory_file_edits(parsed, reading))

    def attempt(reading: Staged, *, flat: bool = False) -> tuple[bool, str]:
        arguments = [*files, *settings, *([] if flat else ["--best-effort-hierarchy"])]
        write = f"write_rtlil {FLAT_RTLIL if flat else RTLIL}"
        change = functools.partial(_for_synthesis, reading)
        prepare(reading, change)
        passed, log = _slang(folder, arguments, write)
        if re.search(r"unsupported system task '\$(?:fatal|error|warning|info)'", log):
            # The checks of parameters have passed by now, so these are checks of signals.
            prepare(reading, lambda name, text: without_reports(change(name, text)))
            return _slang(folder, arguments, write)
        return passed, log

    passed, log = attempt(staged)
    if not passed and "expected" in log and (older := _with_2005_keywords(staged)) is not staged:
        passed, other = attempt(older)
        if passed or ("expected" not in other and len(_errors(other)) < len(_errors(log))):
            staged, log = older, other
    tops = _tops(log)
    if len(tops) > 1:
        raise OptionError(f"several modules could be the top: {', '.join(tops)}; choose with --top")
    if top and "is not a valid top-level module" in log:
        others = ", ".join(_tops(_slang(folder, [*files, "--ast-compilation-only"])[1]))
        raise OptionError(
            f"{top!r} is not a module of these files, or one of its parameters needs -G"
            + (f"; the top could be {others}" if others else "")
        )
    if not tops and (passed or "no top-level" in log):
        raise NetlistError(
            "these files have no module that could be the top; if a parameter of it has no "
            "default, give it with -G"
        )
    if passed and any("endinterface" in text for text in staged.texts.values()):
        passed, log = attempt(staged, flat=True)
    if not passed:
        raise _report(staged, log)
    if staged.parameters:
        _check_parameters(staged, tops[0], files, folder)
    parsed = Parsed(folder, [*files, *settings])
    declarations = read_declarations(parsed, tops[0], staged.cell_files | {_STUBS})
    return Elaborated(staged, tops[0], declarations)
