"""Choosing a repair for each of Yosys's errors, by the error's words and its line.

A block is rewritten only once Yosys has refused it. So we need not imitate Yosys's rules for what
it accepts, and a design that it does accept keeps its gates and its faults' IDs.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.memory_files import memory_file_edits
from stuckat.gates.hdl.source.repairs.assignments import all_non_blocking
from stuckat.gates.hdl.source.repairs.asynchronous import hold_reset_values, reset_first
from stuckat.gates.hdl.source.repairs.initial_values import (
    all_blocking,
    as_automatic,
    as_constant_functions,
    reals_as_parameters,
    without_unused_initialiser,
)
from stuckat.gates.hdl.source.set_reset import single_load_edits
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign
from stuckat.gates.hdl.source.staging import Staged

_ALWAYS = (SyntaxKind.AlwaysBlock, SyntaxKind.AlwaysFFBlock)
_INITIAL = (SyntaxKind.InitialBlock,)
_CAUSE = re.compile(r"(\S+?):(\d+)(?::\d+)?: (.*)")
# In RTLIL, Yosys's output, this is a constant and the wires that it drives.
_CONSTANT_DRIVER = re.compile(
    r"cell \$buf .*\n(?: +parameter .*\n)* +connect \\A (\d.*)\n +connect \\Y (.*)"
)


class _Repair(NamedTuple):
    """How to answer the errors whose words match `error`, in a piece of syntax of these `kinds`."""

    error: str
    kinds: tuple[SyntaxKind, ...]
    edits: Callable[[Node], list[Edit]]


def _repairs(parsed: ParsedDesign, staged: Staged, load_prefix: str) -> list[_Repair]:
    """List the repairs. Where several fit one block, the first that has edits is used."""

    def merge_loads(block: Node) -> list[Edit]:
        start = block.keyword.location
        wire = f"{load_prefix}{parsed.file(start).partition('.')[0]}at{start.offset}"
        return single_load_edits(parsed, block, wire)

    def evaluate(block: Node) -> list[Edit]:
        file, span = parsed.file(block.keyword.location), block.sourceRange
        loads = [
            edit
            for edit in memory_file_edits(parsed, staged, always=True)
            if edit.file == file and span.start.offset <= edit.start < span.end.offset
        ]
        return as_constant_functions(parsed, block, loads)

    return [
        _Repair(
            "if-else pattern|matched to any signal|polarity of condition",
            _ALWAYS,
            lambda block: reset_first(parsed, block),
        ),
        _Repair("multiple asynchronous", _ALWAYS, merge_loads),
        _Repair("supported after previous", _ALWAYS, lambda block: all_non_blocking(parsed, block)),
        _Repair(
            "non-blocking .* initialization", _INITIAL, lambda block: all_blocking(parsed, block)
        ),
        _Repair(
            "constant in design initialization|unsupported system task|an expression here",
            _INITIAL,
            evaluate,
        ),
        _Repair(
            "value of type '.*real",
            (SyntaxKind.DataDeclaration,),
            lambda declaration: reals_as_parameters(parsed, declaration),
        ),
        _Repair(
            "value of type '.*real",
            (SyntaxKind.FunctionDeclaration,),
            lambda function: as_automatic(parsed, function),
        ),
        _Repair(
            "reading net state",
            (SyntaxKind.DataDeclaration,),
            lambda declaration: without_unused_initialiser(parsed, declaration),
        ),
    ]


def repair_edits(
    parsed: ParsedDesign, staged: Staged, causes: Sequence[str], load_prefix: str
) -> list[Edit]:
    """Return the edits that answer some of Yosys's errors. If none can be answered, there are none.

    Args:
        parsed: The design, as Yosys has just read it.
        staged: Its sources, with the memory files.
        causes: The errors, each of which starts with its file and line.
        load_prefix: The prefix for the name of each wire that merges a register's sets and resets.

    Raises:
        NetlistError: A repair has found a more precise reason to refuse the design. The message
            has the staged names of the files.
    """
    errors = [match.groups() for cause in causes if (match := _CAUSE.match(cause))]
    repairs = [
        repair
        for repair in _repairs(parsed, staged, load_prefix)
        if any(re.search(repair.error, words) for _, _, words in errors)
    ]
    edits: list[Edit] = []

    def visit(node: Node) -> None:
        span = node.sourceRange
        first, last = (parsed.manager.getLineNumber(end) for end in (span.start, span.end))
        own_errors = "\n".join(
            words
            for file, line, words in errors
            if file == parsed.file(span.start) and first <= int(line) <= last
        )
        for repair in repairs:
            fits = node.kind in repair.kinds and re.search(repair.error, own_errors)
            if fits and (found := repair.edits(node)):
                edits.extend(found)
                break

    if repairs and not parsed.has_syntax_errors():
        parsed.visit_syntax({kind: visit for repair in repairs for kind in repair.kinds})
    return edits


def overlooked_register_edits(parsed: ParsedDesign, rtlil: str) -> list[Edit]:
    """Return the edits for the registers that Yosys took for constants, without any error.

    Args:
        parsed: The design, which Yosys has accepted.
        rtlil: What Yosys has made of it.
    """
    is_zero: dict[str, bool] = {}
    for constant, wires in _CONSTANT_DRIVER.findall(rtlil):
        for name in re.findall(r"[\\.]([A-Za-z_][\w$]*)(?!\S)", wires):
            is_zero[name] = is_zero.get(name, True) and not constant.rpartition("'")[2].strip("0")
    edits: list[Edit] = []

    def visit(block: Node) -> None:
        edits.extend(hold_reset_values(parsed, block, is_zero))

    if is_zero:
        parsed.visit_syntax(dict.fromkeys(_ALWAYS, visit))
    return edits
