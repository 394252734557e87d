"""Edits that keep a latch from racing with a flip-flop in Verilator.

When one clock edge both opens a latch and clocks a flip-flop that reads it, the flip-flop stores
the latch's old value, as it would another flip-flop's. Verilator treats a latch as logic, even
with a non-blocking assignment, and lets the new value through first. So `preparation.py` has such a
latch wait until the clock has changed.
"""

from collections.abc import Collection

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign, edge_events, events_of

_BLOCKS = (SyntaxKind.AlwaysBlock, SyntaxKind.AlwaysLatchBlock)


def waiting_latch_edits(parsed: ParsedDesign, blocks: Collection[str], steady: str) -> list[Edit]:
    """Return the edits that let some `always` blocks act only while the clock is steady.

    Args:
        parsed: The design.
        blocks: Where the blocks start, as file:line in our copies of the files.
        steady: The path of a signal that is low while the clock changes, and high after that.
    """
    edits: list[Edit] = []

    def make_wait(procedure: Node) -> None:
        line = parsed.position(procedure.keyword.location).rpartition(".")[0]
        if line not in blocks or edge_events(procedure):
            return
        body = procedure.statement
        if body.kind == SyntaxKind.TimingControlStatement:
            if events_of(body.timingControl):
                closing_parenthesis = body.timingControl.getLastToken()
                edits.extend(parsed.replacement(closing_parenthesis.range, f" or {steady})"))
            body = body.statement
        start = body.sourceRange.start
        edits.extend(parsed.replacement(SourceRange(start, start), f" if ({steady}) "))

    if blocks:
        parsed.visit_syntax(dict.fromkeys(_BLOCKS, make_wait))
    return edits
