"""Edits to a user's RTL at the places where Verilator would not simulate it as the hardware acts.

stuckat checks the netlist that it made from the RTL against Verilator's simulation of that RTL.
Without these edits, a correct netlist would fail the check. `preparation.py` applies them only to
Verilator's copy of the text. They remove assertions, ignore writes that are out of range, stop
flip-flops from racing, and make an asynchronous reset act for as long as it is active.

The edits are found in the design as slang, a SystemVerilog compiler, has parsed it. To *spell*
something is to return its Verilog text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from pyslang import SourceRange, ast
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import (
    SELECTS,
    SKIP,
    Edit,
    Node,
    ParsedDesign,
    edge_events,
    events_of,
)

# Verilator refuses much of the language of assertions, even when it is told to ignore them.
_INSTEAD_OF_ASSERTIONS = {
    SyntaxKind.ConcurrentAssertionMember: "initial begin end",
    SyntaxKind.AssertPropertyStatement: "begin end",
    SyntaxKind.AssumePropertyStatement: "begin end",
    SyntaxKind.CoverPropertyStatement: "begin end",
    SyntaxKind.CoverSequenceStatement: "begin end",
    SyntaxKind.RestrictPropertyStatement: "begin end",
    SyntaxKind.PropertyDeclaration: "",
    SyntaxKind.SequenceDeclaration: "",
}


def _wide_index(parsed: ParsedDesign, index: Node) -> str:
    """Spell an index as a wide number, without widening the arithmetic within it."""
    cast = "$signed" if index.type.isSigned else "$unsigned"
    return f"longint'({cast}({parsed.text(index.sourceRange)}))"


def _in_range(array: str, index: str) -> str:
    """Spell the condition that `array` has an element at `index`."""
    return f"{index} >= $low({array}) && {index} <= $high({array})"


def _variable_slice(parsed: ParsedDesign, target: Node) -> tuple[str, str] | None:
    """Spell the lowest index and the length of a slice such as `[i +: 8]`, unless `i` is fixed."""
    if target.kind != ast.ExpressionKind.RangeSelect or parsed.constant(target.left) is not None:
        return None
    start, length = _wide_index(parsed, target.left), _wide_index(parsed, target.right)
    is_down = target.selectionKind == ast.RangeSelectionKind.IndexedDown
    return f"({start} - {length} + 1)" if is_down else start, length


def _element_checks(parsed: ParsedDesign, target: Node) -> Iterator[str]:
    """Yield the conditions that the variable indices in an assignment's target are in range."""
    while target.kind in SELECTS:
        whole = target.value
        is_element = target.kind == ast.ExpressionKind.ElementSelect and whole.type.hasFixedRange
        if is_element and parsed.constant(target.selector) is None:
            yield _in_range(parsed.text(whole.sourceRange), _wide_index(parsed, target.selector))
        target = whole


def _write_by_element(parsed: ParsedDesign, assignment: Node, low: str, length: str) -> str:
    """Spell an assignment to a slice as a loop that skips the elements that are out of range."""
    array = parsed.text(assignment.left.value.sourceRange)
    value = parsed.text(assignment.syntax.right.sourceRange)
    operator = "<=" if assignment.isNonBlocking else "="
    size = f"($bits({array}) / $size({array}))"
    index = f"({low} + ($increment({array}) > 0 ? stuckat_at : {length} - 1 - stuckat_at))"
    return (
        f"begin logic [{length} * {size} - 1:0] stuckat_value; stuckat_value = {value}; "
        f"for (int stuckat_at = 0; stuckat_at < {length}; stuckat_at++) "
        f"if ({_in_range(array, index)}) {array}[{index}] {operator} "
        f"stuckat_value[stuckat_at * {size} +: {size}]; end"
    )


def _guard_write_range(parsed: ParsedDesign, statement: Node) -> list[Edit]:
    """Make a write past the end of an array do nothing. Verilator would wrap its index around."""
    assignment = statement.expr
    if assignment.kind != ast.ExpressionKind.Assignment:
        return []
    target, guarded = assignment.left, parsed.text(statement.sourceRange)
    checks, variable_slice = list(_element_checks(parsed, target)), _variable_slice(parsed, target)
    if not (checks or variable_slice):
        return []
    target_text = parsed.text(target.sourceRange)
    if "++" in target_text or "--" in target_text:  # A guard would step an index like `i++` twice.
        return []
    if variable_slice and target.value.type.isIntegral and not assignment.isCompound:
        (low, length), array = variable_slice, parsed.text(target.value.sourceRange)
        fits = f"{_in_range(array, low)} && {_in_range(array, f'{low} + {length} - 1')}"
        guarded = f"if ({fits}) {guarded} else {_write_by_element(parsed, assignment, low, length)}"
    condition = " && ".join(checks) or "1"
    return parsed.replacement(statement.sourceRange, f"begin if ({condition}) {guarded} end")


def _final_delayed_writes(statement: Node, *, is_delayed: bool = False) -> Iterator[Node]:
    """Yield the assignments that come after a delay and are the last thing that a block does."""
    inner: list[Node] = []
    match statement.kind if statement else None:
        case ast.StatementKind.Timed:
            inner, is_delayed = [statement.stmt], True
        case ast.StatementKind.Block:
            inner = [statement.body]
        case ast.StatementKind.List:
            inner = list(statement.list)[-1:]
        case ast.StatementKind.Conditional:
            inner = [statement.ifTrue, statement.ifFalse]
        case ast.StatementKind.Case:
            inner = [*(item.stmt for item in statement.items), statement.defaultCase]
        case ast.StatementKind.ExpressionStatement:
            write = statement.expr
            if write.kind == ast.ExpressionKind.Assignment and (is_delayed or write.timingControl):
                yield write
    for child in inner:
        yield from _final_delayed_writes(child, is_delayed=is_delayed)


def _make_non_blocking(parsed: ParsedDesign, procedure: Node) -> Iterator[Edit]:
    """Turn `q = #1 d` at a clock edge into `q <= d`, which describes the same flip-flop.

    Verilator ignores the delay, and the blocking assignment would then race with other blocks.
    """
    body = procedure.body
    if body.kind != ast.StatementKind.Timed:
        return
    if any(event.edge for event in events_of(body.timing.syntax)):
        for write in _final_delayed_writes(body.stmt):
            if not write.isCompound:
                yield from parsed.replacement(write.syntax.operatorToken.range, "<=")


def _delay_primitive_output(parsed: ParsedDesign, primitive: Node, reading: str) -> list[Edit]:
    """Pass a sequential primitive's output through a non-blocking assignment.

    Verilator updates that output as a blocking assignment would, so a flip-flop could see its
    neighbour's new value.
    """
    if not primitive.primitiveType.isSequential:
        return []
    instance, statement = primitive.syntax, primitive.syntax.parent.sourceRange
    output = instance.connections[0].sourceRange
    now, late = (f"stuckat_{name}{output.start.offset}" for name in ("now", "late"))
    is_array = instance.decl is not None and len(instance.decl.dimensions) > 0
    bits = f"[$bits({parsed.text(output)}) - 1:0]" if is_array else ""
    relay = (
        f"wire {bits} {now}; reg {bits} {late}; assign {parsed.text(output)} = {late}; "
        f"always @({now} or posedge {reading}) {late} <= {now}; "
    )
    before = SourceRange(statement.start, statement.start)
    return [*parsed.replacement(before, relay), *parsed.replacement(output, now)]


def _spaced_words(text: str) -> str:
    """Respell Verilog without its parentheses, and with one space around each word and symbol."""
    return " ".join(["", *re.findall(r"\w+|[^\s()]", text), ""])


def _trigger_on_levels(parsed: ParsedDesign, procedure: Node, reading: str) -> list[Edit]:
    """Also run an `always` block when the outputs are read, if an asynchronous signal is active.

    In hardware, an asynchronous reset acts for as long as it is active. An `always` block wakes
    only at the reset's edge, so it misses a reset that is active from power-up, and a set that
    outlasts a reset.
    """
    events = edge_events(procedure)
    if len(events) < 2 or any(event.iffClause for event in events):
        return []
    # The clock may be at either level, so it is left out. It is the signal that the block does not
    # read or, if a `$display` reads it, the one that it reads last.
    body = _spaced_words(parsed.text(procedure.statement.statement.sourceRange))
    signals = [parsed.text(event.expr.sourceRange) for event in events]
    first_reads = [len(body.partition(_spaced_words(signal))[0]) for signal in signals]
    levels = [
        f"{'!' if event.edge.rawText == 'negedge' else ''}({signal})"
        for event, signal, first_read in zip(events, signals, first_reads, strict=True)
        if first_read < max(first_reads)
    ]
    if not levels:
        return []
    closing_parenthesis = procedure.statement.timingControl.getLastToken()
    extra_event = f"posedge ({reading} && ({' || '.join(levels)}))"
    return parsed.replacement(closing_parenthesis.range, f" or {extra_event})")


def corrections(parsed: ParsedDesign, cell_files: Collection[str], reading: str) -> list[Edit]:
    """Return all the edits that a design needs for Verilator.

    Args:
        parsed: The design.
        cell_files: The names of our copies of the files that hold library cells.
        reading: The path of a signal that is high while the outputs are read.
    """
    edits: list[Edit] = []

    def remove_assertion(assertion: Node) -> object:
        instead = _INSTEAD_OF_ASSERTIONS[assertion.kind]
        edits.extend(parsed.replacement(assertion.sourceRange, instead))
        return SKIP  # A module's assertion holds an assert statement, which is removed with it.

    def add_level_trigger(procedure: Node) -> None:
        edits.extend(_trigger_on_levels(parsed, procedure, reading))

    always_blocks = (SyntaxKind.AlwaysBlock, SyntaxKind.AlwaysFFBlock)
    parsed.visit_syntax(
        dict.fromkeys(_INSTEAD_OF_ASSERTIONS, remove_assertion)
        | dict.fromkeys(always_blocks, add_level_trigger)
    )
    correctors: dict[object, Callable[[Node], Iterable[Edit]]] = {
        ast.StatementKind.ExpressionStatement: lambda node: _guard_write_range(parsed, node),
        ast.SymbolKind.ProceduralBlock: lambda node: _make_non_blocking(parsed, node),
        ast.SymbolKind.PrimitiveInstance: lambda node: _delay_primitive_output(
            parsed, node, reading
        ),
    }

    def correct(node: Node) -> None:
        edits.extend(correctors[node.kind](node))

    parsed.visit_design(dict.fromkeys(correctors, correct), once_in=cell_files)
    return edits
