"""Edits to a user's RTL, where Verilator would not simulate it as the standard says.

Without them, a netlist that is right would fail its check against the RTL.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from pyslang import SourceRange, ast
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import SELECTS, Edit, Node, Parsed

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


def _index(parsed: Parsed, index: Node) -> str:
    """Spell an index as a wide number, without widening the arithmetic within it."""
    own_width = "$signed" if index.type.isSigned else "$unsigned"
    return f"longint'({own_width}({parsed.text(index.sourceRange)}))"


def _exists(array: str, index: str) -> str:
    return f"{index} >= $low({array}) && {index} <= $high({array})"


def _moving_slice(parsed: Parsed, target: Node) -> tuple[str, str] | None:
    """Give the lowest index and the length of a part such as `[i +: 8]`, if `i` can change."""
    if target.kind != ast.ExpressionKind.RangeSelect or parsed.constant(target.left) is not None:
        return None
    start, length = _index(parsed, target.left), _index(parsed, target.right)
    is_down = target.selectionKind == ast.RangeSelectionKind.IndexedDown
    return f"({start} - {length} + 1)" if is_down else start, length


def _element_checks(parsed: Parsed, target: Node) -> Iterator[str]:
    """Yield the conditions under which the elements that a left side selects exist."""
    while target.kind in SELECTS:
        whole = target.value
        is_element = target.kind == ast.ExpressionKind.ElementSelect and whole.type.hasFixedRange
        if is_element and parsed.constant(target.selector) is None:
            yield _exists(parsed.text(whole.sourceRange), _index(parsed, target.selector))
        target = whole


def _written_in_part(parsed: Parsed, assignment: Node, low: str, length: str) -> str:
    """Write a slice one element at a time, leaving out those that do not exist."""
    array = parsed.text(assignment.left.value.sourceRange)
    value = parsed.text(assignment.syntax.right.sourceRange)
    operator = "<=" if assignment.isNonBlocking else "="
    size = f"($bits({array}) / $size({array}))"
    index = f"({low} + ($increment({array}) > 0 ? stuckat_at : {length} - 1 - stuckat_at))"
    return (
        f"begin logic [{length} * {size} - 1:0] stuckat_value; stuckat_value = {value}; "
        f"for (int stuckat_at = 0; stuckat_at < {length}; stuckat_at++) "
        f"if ({_exists(array, index)}) {array}[{index}] {operator} "
        f"stuckat_value[stuckat_at * {size} +: {size}]; end"
    )


def _within_range(parsed: Parsed, statement: Node) -> list[Edit]:
    """A write past the end of an array does nothing, but Verilator wraps its index around."""
    assignment = statement.expr
    if assignment.kind != ast.ExpressionKind.Assignment:
        return []
    target, guarded = assignment.left, parsed.text(statement.sourceRange)
    checks, moving = list(_element_checks(parsed, target)), _moving_slice(parsed, target)
    # An index such as `i++` must not be stepped twice.
    if not (checks or moving) or re.search(r"\+\+|--", parsed.text(target.sourceRange)):
        return []
    if moving and target.value.type.isIntegral and not assignment.isCompound:
        (low, length), array = moving, parsed.text(target.value.sourceRange)
        fits = f"{_exists(array, low)} && {_exists(array, f'{low} + {length} - 1')}"
        guarded = f"if ({fits}) {guarded} else {_written_in_part(parsed, assignment, low, length)}"
    condition = " && ".join(checks) or "1"
    return parsed.replacement(statement.sourceRange, f"begin if ({condition}) {guarded} end")


def _last_delayed(statement: Node, *, is_delayed: bool = False) -> Iterator[Node]:
    """Yield the assignments that follow a delay, and after which a block has nothing more to do."""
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
        yield from _last_delayed(child, is_delayed=is_delayed)


def _without_racing(parsed: Parsed, procedure: Node) -> Iterator[Edit]:
    """`q = #1 d` at a clock edge acts as `q <= d`, but would race once its delay is ignored."""
    body = procedure.body
    if body.kind == ast.StatementKind.Timed and "edge" in str(body.timing.syntax):
        for write in _last_delayed(body.stmt):
            if not write.isCompound:
                yield from parsed.replacement(write.syntax.operatorToken.range, "<=")


def _delayed_output(parsed: Parsed, primitive: Node, reading: str) -> list[Edit]:
    """Pass a sequential primitive's output through a non-blocking assignment.

    Verilator writes it with a blocking one, so a flip-flop could see its neighbour's new value.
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


def corrections(parsed: Parsed, cell_files: Collection[str], reading: str) -> list[Edit]:
    """Give the edits for a whole design.

    Args:
        parsed: The design.
        cell_files: The files of library cells.
        reading: The path of a signal that is high while the outputs are read.
    """
    edits: list[Edit] = []

    def drop(assertion: Node) -> None:
        instead = _INSTEAD_OF_ASSERTIONS[assertion.kind]
        edits.extend(parsed.replacement(assertion.sourceRange, instead))

    for tree in parsed.trees:
        tree.root.visit(lookup_table=dict.fromkeys(_INSTEAD_OF_ASSERTIONS, drop))
    finders: dict[object, Callable[[Node], Iterable[Edit]]] = {
        ast.StatementKind.ExpressionStatement: lambda node: _within_range(parsed, node),
        ast.SymbolKind.ProceduralBlock: lambda node: _without_racing(parsed, node),
        ast.SymbolKind.PrimitiveInstance: lambda node: _delayed_output(parsed, node, reading),
    }

    def correct(node: Node) -> None:
        edits.extend(finders[node.kind](node))

    parsed.visit_design(dict.fromkeys(finders, correct), once_in=cell_files)
    return edits
