"""Rewriting a register that has several asynchronous sets and resets, so that Yosys can read it.

Yosys reads a design through the SystemVerilog compiler slang. That front end accepts only one
asynchronous signal in a block, and calls the signal a load. So `rewrites.py` has this module turn

    always @(posedge clk or posedge r or negedge s)
      if (r) q <= 0; else if (!s) q <= 1; else q <= d;

into

    wire load = (r) || (!s); always @(posedge clk or posedge load)
      if (load) begin if (r) q <= 0; else q <= 1; end else q <= d;
"""

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import (
    Edit,
    Node,
    ParsedDesign,
    edge_events,
    is_generate_branch,
    spelling,
)

_INVERSIONS = (SyntaxKind.UnaryLogicalNotExpression, SyntaxKind.UnaryBitwiseNotExpression)
_ZEROS = ("0", "1'b0", "1'd0", "1'h0")
_ONES = ("1", "1'b1", "1'd1", "1'h1")


def _if_chain(body: Node, length: int) -> list[Node]:
    """Return the first `length` `if`s of the `if ... else if ...` chain at the start of `body`.

    The result is empty if the chain is shorter, or if the last of those `if`s has no `else`.
    """
    statement = body
    if body.kind == SyntaxKind.SequentialBlockStatement and len(body.items) > 0:
        statement = body.items[0]
    chain = []
    for _ in range(length):
        is_plain_if = (
            statement.kind == SyntaxKind.ConditionalStatement and not statement.uniqueOrPriority
        )
        if not is_plain_if or statement.elseClause is None:
            return []
        chain.append(statement)
        statement = statement.elseClause.clause
    return chain


def _event_tested_by(if_statement: Node) -> str | None:
    """Return the event that makes a condition true: `negedge s` for `!s` or for `s == 0`."""
    if len(if_statement.predicate.conditions) != 1:
        return None
    signal, is_active_low = if_statement.predicate.conditions[0].expr, False
    if signal.kind == SyntaxKind.EqualityExpression and spelling(signal.right) in _ZEROS + _ONES:
        signal, is_active_low = signal.left, spelling(signal.right) in _ZEROS
    if signal.kind in _INVERSIONS:
        signal, is_active_low = signal.operand, not is_active_low
    return ("negedge" if is_active_low else "posedge") + spelling(signal)


def single_load_edits(parsed: ParsedDesign, procedure: Node, wire: str) -> list[Edit]:
    """Return the edits that merge a block's asynchronous signals into one.

    A block with fewer than two such signals needs no edits. A block in an unusual form gets none
    either, and Yosys then refuses it.

    Args:
        parsed: The design.
        procedure: The syntax of an `always` or `always_ff` block.
        wire: An unused name for the merged signal.
    """
    events = edge_events(procedure)
    if len(events) < 3:
        return []
    chain = _if_chain(procedure.statement.statement, len(events) - 1)
    # Each `if` of the chain must test a different event. The one event that is left over is the
    # clock.
    tested = {_event_tested_by(link) for link in chain}
    untested = [event for event in events if spelling(event) not in tested]
    if len(untested) != 1 or len(tested & set(map(spelling, events))) != len(chain):
        return []

    first, last = chain[0], chain[-1]
    clock = parsed.text(untested[0].sourceRange)
    any_active = " || ".join(f"({parsed.text(link.predicate.sourceRange)})" for link in chain)
    header = f"wire {wire} = {any_active}; {procedure.keyword.rawText} @({clock}or posedge {wire})"
    edits = []
    if is_generate_branch(procedure):  # The branch must now hold the wire too.
        header = f"begin {header}"
        final_token = procedure.getLastToken()
        edits += parsed.replacement(final_token.range, f"{parsed.text(final_token.range)}end ")
    header_end = procedure.statement.timingControl.sourceRange.end
    edits += parsed.replacement(SourceRange(procedure.keyword.location, header_end), header)
    edits += parsed.replacement(first.ifKeyword.range, f"if ({wire}) begin if")
    edits += parsed.replacement(
        SourceRange(last.ifKeyword.location, last.closeParen.range.end), " "
    )
    edits += parsed.replacement(last.elseClause.elseKeyword.range, " end else")
    return edits
