"""Rewriting the blocks with an asynchronous reset that Yosys refuses or misreads.

Yosys reads an asynchronous reset only in the form `if (reset) ... else ...`. Any other block that
wakes at a reset's edge gets that form by being written twice: once with the reset replaced by its
active level, and once with its idle level. So

    always @(posedge clk or posedge rst) q <= rst || clear ? 0 : d;

becomes the following, in which Yosys then folds the constants:

    always @(posedge clk or posedge rst)
      if (rst) q <= 1'b1 || clear ? 0 : d; else q <= 1'b0 || clear ? 0 : d;

This does not depend on how the block tests its reset, whether by `if`, `case` or `?:`.
"""

import re
from collections.abc import Mapping, Sequence

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.repairs.syntax import (
    ASSIGNMENTS,
    NAMES,
    edited_copy,
    encloses,
    find_all,
    is_member,
    uses_in,
)
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign, edge_events, spelling

_ZERO = re.compile(r"(?:\d*'[bdho]?)?[0_]+", re.IGNORECASE)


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
    parsed: ParsedDesign, statements: Sequence[Node], resets: Sequence[Node]
) -> None:
    """Refuse a register that is written only by statements in which no reset appears."""
    reset_names: set[str] = set()
    others = []
    for statement in statements:
        writes = [use for use in uses_in(statement) if use.assignment]
        if not any(encloses(statement, reset) for reset in resets):
            others += [use for use in writes if use.is_non_blocking]
        elif writes and all(use.is_non_blocking for use in writes):
            reset_names.update(use.name for use in writes)
        else:  # The reset may act through a task or a variable, which the mapping will follow.
            return
    for use in others:
        if use.name not in reset_names:
            line = parsed.position(use.node.sourceRange.start).rpartition(".")[0]
            raise NetlistError(
                f"{line}: {use.name!r} is not reset, yet is also written at each edge of "
                f"{spelling(resets[0])!r}, which no flip-flop does; reset it too, or move it to a "
                "block that has only the clock"
            )


def _new_labels(parsed: ParsedDesign, statements: Sequence[Node], prefix: str) -> list[Edit]:
    """Return the edits that rename the named blocks, for a copy of some statements."""
    return [
        edit
        for statement in statements
        for label in find_all(statement, [SyntaxKind.NamedBlockClause])
        for edit in parsed.replacement(label.name.range, f"{prefix}_{label.name.valueText}")
    ]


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

    branches = ""
    idle: dict[str, bool] = {}
    for signal, text in signals.items():
        edits = constants(idle | {signal: active_level[signal]})
        edits += _new_labels(parsed, statements, f"stuckat_reset{len(idle)}")
        test = text if active_level[signal] else f"!{text}"
        branches += f"if ({test}) begin {edited_copy(parsed, span, edits)} end else "
        idle[signal] = not active_level[signal]
    return [
        *parsed.replacement(SourceRange(span.start, span.start), f" {branches} begin "),
        *constants(idle),
        *parsed.replacement(SourceRange(span.end, span.end), " end "),
    ]


def hold_reset_values(
    parsed: ParsedDesign, procedure: Node, is_zero: Mapping[str, bool]
) -> list[Edit]:
    """Return the edits that make flip-flops of the bits that a block writes only while it is reset.

    Yosys overlooks such bits, and gives them their initial value for ever. So the clocked branch
    gets a copy of the reset branch at its start, in which each `q <= value` has become `q <= q`.

    Args:
        parsed: The design.
        procedure: An `always` block that Yosys has accepted.
        is_zero: For each variable of which Yosys has made some bits constant, whether they are all
            0. That is right for bits that are also reset to 0, so those are left alone.
    """
    if len(edge_events(procedure)) < 2:
        return []
    test = procedure.statement.statement
    while test.kind == SyntaxKind.SequentialBlockStatement and len(test.items):
        test = test.items[len(test.items) - 1]
    if test.kind != SyntaxKind.ConditionalStatement or test.elseClause is None:
        return []
    # Holding a variable would undo what the block has written to it before the `if`.
    earlier = {
        use.name for use in uses_in(procedure) if not encloses(test, use.node) and use.assignment
    }
    edits, is_needed = _new_labels(parsed, [test.statement], "stuckat_hold"), False
    for statement in find_all(test.statement, [SyntaxKind.ExpressionStatement]):
        written, text = {use.name for use in uses_in(statement) if use.assignment}, ";"
        constant = [is_zero[name] for name in written if name in is_zero]
        is_overlooked = (
            constant and written.isdisjoint(earlier) and statement.expr.kind in ASSIGNMENTS
        )
        if is_overlooked and not (
            all(constant) and _ZERO.fullmatch(spelling(statement.expr.right))
        ):
            target = parsed.text(statement.expr.left.sourceRange)
            text, is_needed = f"{target}{statement.expr.operatorToken.rawText} {target};", True
        edits += parsed.replacement(statement.sourceRange, text)
    if not is_needed or "`include" in parsed.text(procedure.sourceRange):
        return []
    hold, end = edited_copy(parsed, test.statement.sourceRange, edits), test.sourceRange.end
    return [
        *parsed.replacement(test.elseClause.elseKeyword.range, f"else begin {hold}"),
        *parsed.replacement(SourceRange(end, end), " end "),
    ]
