"""Edits that make Verilator run a design with clock gates or latches as the hardware acts.

`preparation.py` applies them to Verilator's copy of the RTL. There are two:

- When one edge both opens a latch and clocks a flip-flop that reads it, the flip-flop stores the
  latch's old value, as it would another flip-flop's. Verilator treats a latch as logic, even with a
  non-blocking assignment, and lets the new value through first. So such a latch is made to wait.
- Verilator starts every net at 0, so a gated clock that starts high has an edge at time 0. The
  flip-flops are made to ignore it.
"""

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.mapping.flow import MappedDesign
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign, edge_events, events_of

STARTED = "started"  # a signal beside `reading`, which is high from the moment that that first is

_BLOCKS = (SyntaxKind.AlwaysBlock, SyntaxKind.AlwaysFFBlock, SyntaxKind.AlwaysLatchBlock)


def clock_edits(parsed: ParsedDesign, mapped: MappedDesign, reading: str) -> list[Edit]:
    """Return the edits for a design, which are none unless its clock is a net of its netlist.

    Args:
        parsed: Verilator's copy of the design.
        mapped: The design's gates.
        reading: The path of a signal that is low while the clock changes, and high after that.
    """
    edits: list[Edit] = []
    started = f"{reading.rpartition('.')[0]}.{STARTED}"

    def guard(procedure: Node) -> None:
        is_timed = procedure.statement.kind == SyntaxKind.TimingControlStatement
        header = procedure.statement.timingControl.getLastToken() if is_timed else procedure.keyword
        line = parsed.position(procedure.keyword.location).rpartition(".")[0]
        if edge_events(procedure):
            condition = started
        elif line in mapped.latch_blocks:
            condition = reading
            if is_timed and events_of(procedure.statement.timingControl):
                edits.extend(parsed.replacement(header.range, f" or {reading})"))
        else:
            return
        end = header.range.end
        edits.extend(parsed.replacement(SourceRange(end, end), f" if ({condition}) "))

    if mapped.netlist.clock is not None:
        parsed.visit_syntax(dict.fromkeys(_BLOCKS, guard))
    return edits
