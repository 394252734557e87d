"""Elaborating a user's RTL into word-level cells, such as adders and registers.

Yosys does this through slang, a SystemVerilog compiler. It reads the *staged* sources, which are
the copies that `source/staging.py` has made.

`flow.py` calls `elaborate` once the macros are expanded. That function rewrites what Yosys cannot
read, runs Yosys, and leaves the design in a file of RTLIL (Yosys's text format) for `rtlil.py` to
read. If Yosys fails, its log is turned into an error that names the user's own files.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import NetlistError, OptionError
from stuckat.gates.hdl.built_in_synthesis import run_yosys
from stuckat.gates.hdl.mapping.cells import LibraryCell
from stuckat.gates.hdl.source.declarations import Declarations, read_declarations
from stuckat.gates.hdl.source.diagnostics import design_error
from stuckat.gates.hdl.source.files import unescaped
from stuckat.gates.hdl.source.memory_files import memory_file_edits
from stuckat.gates.hdl.source.netlist_forms import in_plain_form
from stuckat.gates.hdl.source.repairs.selection import overlooked_register_edits, repair_edits
from stuckat.gates.hdl.source.rewrites import VERILOG_2005_KEYWORDS, synthesis_edits
from stuckat.gates.hdl.source.slang import ParsedDesign, tokenise, write_command_file
from stuckat.gates.hdl.source.staging import Staged
from stuckat.gates.hdl.source.text import decode_names, encode_names, replace_words

RTLIL = "design.il"
# A flattened copy of the design. It is needed only for the initial values in interfaces, which
# slang loses when it keeps the hierarchy.
FLAT_RTLIL = "flat.il"
LOAD_WIRE = "stuckat_load_"  # starts the name of a wire that merges a register's sets and resets
_STUBS = "cells.sv"  # declares each Liberty cell as a black box
_PROBE = "stuckat_probe"
_MAX_REPAIR_ROUNDS = 20  # Yosys stops at some errors, so one repair can uncover the next.
_NETS_WITHOUT_GATES = ("tri0", "tri1", "trireg", "supply0", "supply1")
_YOSYS_OPTIONS = (
    "--ignore-timing",
    "--ignore-assertions",
    "--udp-handling=blackboxes",
    "--unroll-limit=200000",
    "--no-proc",
)


class Elaborated(NamedTuple):
    """What is known about a design once Yosys has read it, besides the RTLIL.

    Attributes:
        staged: The sources, marked as Verilog-2005 where they had to be read that way.
        top: The name of the top module.
        declarations: The facts about variables and nets that the RTLIL leaves out.
    """

    staged: Staged
    top: str
    declarations: Declarations


def escaped(name: str) -> str:
    """Spell any name as a Verilog escaped identifier."""
    return f"\\{name} "


def file_arguments(staged: Staged) -> list[str]:
    """Return the arguments that name the staged files, for either slang or Verilator."""
    arguments = list(staged.files)
    for name in staged.cell_models:
        arguments += ["-v", name]
    return arguments


def top_arguments(staged: Staged, top: str | None) -> list[str]:
    """Return slang's arguments for the parameters in `staged`, and for `top` if it is given."""
    arguments = []
    for name, value in staged.parameters.items():
        arguments += ["-G", f"{name}={value}"]
    if top:
        arguments.append(f"--top={unescaped(encode_names(escaped(top)))}")
    return arguments


def _stubs(library: Mapping[str, LibraryCell]) -> str:
    """Declare each Liberty cell as an empty module, so that the design can instantiate it."""
    lines = []
    for name, cell in library.items():
        ports = ", ".join(f"{direction} {escaped(pin)}" for pin, direction in cell.pins.items())
        lines.append(f"(* blackbox *) module {escaped(name)}({ports}); endmodule\n")
    return encode_names("".join(lines))


def _write_rewritten(staged: Staged, arguments: Sequence[str], folder: Path) -> bool:
    """Write the sources with the changes that Yosys needs, and tell whether they then parse."""
    # slang would make a black box of each module that is under `celldefine.
    directives = ("`celldefine", "`endcelldefine")
    staged.write(folder, lambda text: replace_words(encode_names(text), directives, ""))
    parsed = ParsedDesign(folder, arguments)
    parsed.apply(synthesis_edits(parsed, LOAD_WIRE))
    # An error may lie in code that has just been removed, such as a vendor's `specify` block.
    return not (parsed.has_syntax_errors() and ParsedDesign(folder, arguments).has_syntax_errors())


def _with_2005_keywords(staged: Staged) -> Staged | None:
    """Mark the files that are not `.sv` as Verilog-2005, or return None if there are none.

    A marked file may use SystemVerilog's keywords, such as `logic`, as names.
    """
    user_files = (*staged.files[1:], *staged.cell_models)  # The first file holds the -D macros.
    marked = {
        name: f"{VERILOG_2005_KEYWORDS} {staged.texts[name]}\n`end_keywords"
        for name in user_files
        if staged.origins[name].suffix.lower() != ".sv"
    }
    return dataclasses.replace(staged, texts={**staged.texts, **marked}) if marked else None


def _write_for_yosys(staged: Staged, arguments: Sequence[str], folder: Path) -> Staged:
    """Write the files that Yosys will read, and return the sources in the language that was chosen.

    That is SystemVerilog, unless the `.v` files parse only with Verilog-2005's keywords.
    """
    if not _write_rewritten(staged, arguments, folder) and (older := _with_2005_keywords(staged)):
        if _write_rewritten(older, arguments, folder):
            staged = older
        else:  # Neither language fits, so Yosys will report the errors in SystemVerilog.
            _write_rewritten(staged, arguments, folder)
    if staged.loads_memories:
        parsed = ParsedDesign(folder, arguments)
        parsed.apply(memory_file_edits(parsed, staged))
    return staged


def _read_slang(folder: Path, arguments: Sequence[str], *then: str) -> tuple[bool, str]:
    """Run Yosys's `read_slang`, and the commands in `then`. Return (succeeded, log)."""
    write_command_file(folder / "slang.f", [*_YOSYS_OPTIONS, *arguments])
    run = run_yosys(["read_slang -f slang.f", *then], folder)
    return run.returncode == 0, decode_names(run.stdout)


def _errors_in(log: str) -> list[str]:
    """Return the distinct errors in Yosys's log, or its last lines if it names none."""
    # When slang gives up on an expression, it prints the position some lines before the error.
    log = re.sub(
        r"^Source line (\S+?:\d+):.*\n(?:<suppressed .*\n)?ERROR: Feature unimplemented.*",
        r"\1: ERROR: an expression here cannot be mapped to gates",
        log,
        flags=re.M,
    )
    errors = re.findall(r"^(\S+?:\d+(?::\d+)?: |<.*?>\S* )?(?:ERROR|error): (.*)", log, re.M)
    causes = [position + text for position, text in errors if "see full log" not in text]
    return list(dict.fromkeys(causes)) or log.splitlines()[-3:]


def _tops_in(log: str) -> list[str]:
    """Return the top modules that Yosys's log lists."""
    listing = re.search(r"^Top level design units:\n((?: +\S+\n)*)", log, re.M)
    return listing[1].split() if listing else []


def _net_without_gates(staged: Staged, folder: Path) -> str | None:
    """Find a net such as a `tri1`, on which Yosys crashes without naming it. Return a message."""
    for name in reversed(staged.files):
        text = (folder / name).read_text(encoding="ascii")
        for token in tokenise(text):
            if token.text in _NETS_WITHOUT_GATES:
                line = text.count("\n", 0, token.offset) + 1
                declaration = text[token.offset :].partition("\n")[0].partition(";")[0].strip()
                return (
                    f"{name}:{line}: `{decode_names(declaration)}` has no gates; "
                    "use a wire with one driver"
                )
    return None


def _failure(staged: Staged, log: str, folder: Path) -> NetlistError:
    """Return the error to raise for a failed run of Yosys."""
    has_crashed = "Assert `" in log
    if has_crashed and (cause := _net_without_gates(staged, folder)):
        return design_error(staged, [cause])
    return design_error(staged, _errors_in(log))


def _read_with_repairs(staged: Staged, arguments: Sequence[str], folder: Path) -> tuple[bool, str]:
    """Have Yosys write `RTLIL`, and repair the blocks that it refuses. Return (succeeded, log)."""

    def read() -> tuple[bool, str]:
        return _read_slang(folder, [*arguments, "--best-effort-hierarchy"], f"write_rtlil {RTLIL}")

    passed, log = read()
    for _ in range(_MAX_REPAIR_ROUNDS):
        if passed:
            break
        parsed = ParsedDesign(folder, arguments)
        try:
            edits = repair_edits(parsed, staged, _errors_in(log), LOAD_WIRE)
        except NetlistError as error:
            raise NetlistError(staged.in_users_terms(decode_names(str(error)))) from None
        if not edits:
            break
        parsed.apply(edits)
        passed, new_log = read()
        # An error in our own code would mean nothing to the user, who gets the earlier one.
        causes = [] if passed else _errors_in(new_log)
        if causes == _errors_in(log) or any("stuckat_" in cause for cause in causes):
            break
        log = new_log
    if passed:
        parsed = ParsedDesign(folder, arguments)
        rtlil = (folder / RTLIL).read_text(encoding="utf-8", errors="replace")
        if edits := overlooked_register_edits(parsed, rtlil):
            parsed.apply(edits)
            passed, log = read()
    return passed, log


def _check_parameters(staged: Staged, top: str, files: Sequence[str], folder: Path) -> None:
    """Refuse a -G option that names a `localparam`, or a parameter that the top does not have.

    slang ignores such an option, but it does report an instance that sets such a parameter. So we
    compile a small module, the probe, that instantiates the top with those parameters.
    """
    settings = ", ".join(f".{name}({value})" for name, value in staged.parameters.items())
    probe = f"module {_PROBE}; {escaped(top)} #({settings}) probe(); endmodule\n"
    (folder / f"{_PROBE}.sv").write_bytes(encode_names(probe).encode())
    arguments = [*files, f"{_PROBE}.sv", "--top", _PROBE, "--ast-compilation-only"]
    _, log = _read_slang(folder, arguments)
    for cause in _errors_in(log):
        if cause.startswith(_PROBE) and ("does not exist" in cause or "local" in cause):
            raise OptionError(f"-G: {cause.partition(' ')[2]}")


def elaborate(
    staged: Staged, top: str | None, library: Mapping[str, LibraryCell], folder: Path
) -> Elaborated:
    """Have Yosys elaborate a design, and write it to the file `RTLIL` in `folder`.

    A design with interfaces is also written to `FLAT_RTLIL`.

    Args:
        staged: The sources, with their macros expanded.
        top: The top module, or None to take the only module that nothing instantiates.
        library: The Liberty cells that the design mentions, by name.
        folder: A scratch folder.

    Raises:
        NetlistError: The design has an error, or a construct that Yosys cannot read.
        OptionError: The top is ambiguous or unknown, or a -G option names no parameter of it.
    """
    pins = {name: cell.pins for name, cell in library.items()}
    staged = in_plain_form(staged, file_arguments(staged), pins, folder / "forms")
    (folder / _STUBS).write_text(_stubs(library))
    files = ["-v", _STUBS, *file_arguments(staged)]
    arguments = [*files, *top_arguments(staged, top)]
    staged = _write_for_yosys(staged, arguments, folder)
    passed, log = _read_with_repairs(staged, arguments, folder)
    tops = _tops_in(log)
    if len(tops) > 1:
        raise OptionError(f"several modules could be the top: {', '.join(tops)}; choose with --top")
    if top and "is not a valid top-level module" in log:
        _, log_without_top = _read_slang(folder, [*files, "--ast-compilation-only"])
        message = f"{top!r} is not a module of these files, or one of its parameters needs -G"
        if candidates := _tops_in(log_without_top):
            message += f"; the top could be {', '.join(candidates)}"
        raise OptionError(message)
    if not tops and (passed or "no top-level" in log):
        raise NetlistError(
            "these files have no module that could be the top; if a parameter of it has no "
            "default, give it with -G"
        )
    if passed and any("endinterface" in text for text in staged.texts.values()):
        passed, log = _read_slang(folder, arguments, f"write_rtlil {FLAT_RTLIL}")
    if not passed:
        raise _failure(staged, log, folder)
    if staged.parameters:
        _check_parameters(staged, tops[0], files, folder)
    parsed = ParsedDesign(folder, arguments)
    declarations = read_declarations(parsed, tops[0], staged.cell_files | {_STUBS})
    return Elaborated(staged, tops[0], declarations)
