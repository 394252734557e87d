"""Rewriting a block whose asynchronous reset is not its first `if`.

Yosys reads an asynchronous reset only in the form `if (reset) ... else ...`. Any other block that
wakes at a reset's edge gets that form by being written twice: once with the reset replaced by its
active level, and once with its idle level. So

    always @(posedge clk or posedge rst) q <= rst || clear ? 0 : d;

becomes the following, in which Yosys then folds the constants:

    always @(posedge clk or posedge rst)
      if (rst) q <= 1'b1 || clear ? 0 : d; else q <= 1'b0 || clear ? 0 : d;

This does not depend on how the block tests its reset, whether by `if`, `case` or `?:`.
"""

from collections.abc import Mapping, Sequence

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.repairs.syntax import (
    NAMES,
    edited_copy,
    encloses,
    find_all,
    is_member,
    uses_in,
)
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign, edge_events, spelling


def _statements_of(procedure: Node) -> list[Node]:
    """Return the statements of an `always` block, without its declarations."""
    body = procedure.statement.statement
    if body.kind != SyntaxKind.SequentialBlockStatement:
        return [body]
    return [item for item in body.items if not item.kind.name.endswith("Declaration")]


def _may_hold_state(declaration: Node) -> bool:
    """Tell whether a variable in a block may be a register, which a copy would split in two."""
    is_automatic = any(word.rawText == "automatic" for word in declaration.modifiers)
    return not is_automatic and spelling(declaration.type) not in ("int", "integer")


def _check_all_are_reset(
    parsed: ParsedDesign, statements: Sequence[Node], resets: list[Node]
) -> None:
    """Refuse a register that is written only by statements in which no reset appears."""
    reset_names: set[str] = set()
    others = []
    for statement in statements:
        writes = [use for use in uses_in(statement) if use.assignment]
        if any(encloses(statement, reset) for reset in resets):
            reset_names.update(use.name for use in writes)
        else:
            others += writes
    has_reset_in_variable = any(
        use.name in reset_names
        for statement in statements
        for use in uses_in(statement)
        if use.assignment and not use.is_non_blocking
    )
    for use in others:
        if use.is_non_blocking and use.name not in reset_names and not has_reset_in_variable:
            line = parsed.position(use.node.sourceRange.start).rpartition(".")[0]
            raise NetlistError(
                f"{line}: {use.name!r} is not reset, yet is also written at each edge of "
                f"{spelling(resets[0])!r}, which no flip-flop does; reset it too, or move it to a "
                "block that has only the clock"
            )


def reset_first(parsed: ParsedDesign, procedure: Node) -> list[Edit]:
    """Return the edits that make an `always` block test its asynchronous signals first.

    The block's clock is the one event whose signal it does not read. Without such an event, there
    are no edits.

    Raises:
        NetlistError: The block also writes a register that it does not reset.
    """
    events, statements = edge_events(procedure), _statements_of(procedure)
    active_level = {spelling(event.expr): event.edge.rawText == "posedge" for event in events}
    readers = [
        name
        for statement in statements
        for name in find_all(statement, (*NAMES, SyntaxKind.ScopedName))
        if spelling(name) in active_level and not is_member(name)
    ]
    signals = {spelling(name): parsed.text(name.sourceRange) for name in readers}
    if not signals or len(signals) != len(events) - 1:
        return []
    span = SourceRange(statements[0].sourceRange.start, statements[-1].sourceRange.end)
    inner = [node for each in statements for node in find_all(each, [SyntaxKind.DataDeclaration])]
    if "`include" in parsed.text(procedure.sourceRange) or any(map(_may_hold_state, inner)):
        return []
    _check_all_are_reset(parsed, statements, readers)

    def constants(levels: Mapping[str, bool]) -> list[Edit]:
        return [
            edit
            for name in readers
            if spelling(name) in levels
            for edit in parsed.replacement(name.sourceRange, f" 1'b{levels[spelling(name)]:d} ")
        ]

    # A copy of a named block needs a name of its own.
    labels = [node for each in statements for node in find_all(each, [SyntaxKind.NamedBlockClause])]
    branches = ""
    idle: dict[str, bool] = {}
    for signal, text in signals.items():
        edits = constants(idle | {signal: active_level[signal]})
        for label in labels:
            name = f"stuckat_{len(idle)}_{label.name.valueText}"
            edits += parsed.replacement(label.name.range, name)
        test = text if active_level[signal] else f"!{text}"
        branches += f"if ({test}) begin {edited_copy(parsed, span, edits)} end else "
        idle[signal] = not active_level[signal]
    return [
        *parsed.replacement(SourceRange(span.start, span.start), f" {branches} begin "),
        *constants(idle),
        *parsed.replacement(SourceRange(span.end, span.end), " end "),
    ]
