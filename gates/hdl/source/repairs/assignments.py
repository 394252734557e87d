"""Rewriting a clocked block that writes one variable with both `=` and `<=`.

Yosys refuses that, but RTL often has it, as in a memory that a loop clears with `=`. We turn the
`=` into `<=`, where that cannot change what the block does.
"""

from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.repairs.syntax import Use, ancestors, encloses, uses_in
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign, spelling

_LOOPS = (
    SyntaxKind.ForLoopStatement,
    SyntaxKind.ForeachLoopStatement,
    SyntaxKind.LoopStatement,
    SyntaxKind.DoWhileStatement,
)


def _are_different_elements(first: Node, second: Node) -> bool:
    """Tell whether two names are selected by plain numbers that differ, as `m[0]` and `m[1]`."""
    indices = [spelling(name).partition("[")[2].partition("]")[0] for name in (first, second)]
    return all(map(str.isdigit, indices)) and int(indices[0]) != int(indices[1])


def _may_follow(earlier: Use, later: Use) -> bool:
    """Tell whether one run of a block may reach `later` after `earlier`, for the same bits."""
    if _are_different_elements(earlier.node, later.node):
        return False
    shared = [node for node in ancestors(earlier.node) if encloses(node, later.node)]
    if any(node.kind in _LOOPS for node in shared):
        return True
    fork = shared[0]
    if fork.kind == SyntaxKind.ConditionalStatement:
        return encloses(fork.predicate, earlier.node)
    if fork.kind == SyntaxKind.CaseStatement:
        return encloses(fork.expr, earlier.node)
    if earlier.assignment and encloses(earlier.assignment, later.node):
        return False
    return bool(earlier.node.sourceRange.start.offset < later.node.sourceRange.start.offset)


def all_non_blocking(parsed: ParsedDesign, procedure: Node) -> list[Edit]:
    """Return the edits that use only `<=` for each variable that a block writes both ways.

    There are none if the block may read a value that it wrote with `=`, or may use `=` after `<=`.
    """
    uses = uses_in(procedure)
    mixed = {use.name for use in uses if use.is_non_blocking}
    edits = []
    for write in uses:
        if write.assignment is None or write.is_non_blocking or write.name not in mixed:
            continue
        for other in (use for use in uses if use.name == write.name):
            if other.is_non_blocking and _may_follow(other, write):
                return []
            if other.assignment is None and _may_follow(write, other):
                return []
        is_plain = write.assignment.kind == SyntaxKind.AssignmentExpression
        if not is_plain or write.assignment.left.kind == SyntaxKind.ConcatenationExpression:
            return []
        edits += parsed.replacement(write.assignment.operatorToken.range, "<=")
    return edits
