"""Finding the variables whose values depend on a wait inside a procedural block.

A *wait* is a delay (`#5`), an event control (`@(posedge clk)`) or a `wait` statement.

We tell Yosys to ignore delays, and it then drops every other timing control too. That is right for
`q <= #1 d`. It is wrong for a block that waits for a second clock edge, and for an `initial` block
that writes long after time 0. `declarations.py` collects the variables that such blocks write, and
a design is refused if an output depends on one.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyslang import ast
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import SELECTS, SKIP, Node, ParsedDesign

_LOOPS = (
    ast.StatementKind.ForLoop,
    ast.StatementKind.RepeatLoop,
    ast.StatementKind.ForeachLoop,
    ast.StatementKind.WhileLoop,
    ast.StatementKind.DoWhileLoop,
    ast.StatementKind.ForeverLoop,
)
_INCREMENTS = (
    ast.UnaryOperator.Preincrement,
    ast.UnaryOperator.Predecrement,
    ast.UnaryOperator.Postincrement,
    ast.UnaryOperator.Postdecrement,
)


class Refusal(NamedTuple):
    """Why a variable cannot be mapped to gates."""

    position: str  # of the wait, as file:line.column
    why: str  # the rest of a sentence that starts with the variable's name


def _targets(left: Node) -> Iterator[Node]:
    """Yield the variables that the left side of an assignment writes."""
    if left.kind == ast.ExpressionKind.Concatenation:
        for operand in left.operands:
            yield from _targets(operand)
    elif left.kind == ast.ExpressionKind.Streaming:
        for stream in left.streams:
            yield from _targets(stream.operand)
    elif left.kind in SELECTS:
        yield from _targets(left.value)
    elif (variable := left.getSymbolReference()) is not None:
        yield variable


class _BlockWalker:
    """Follows a block's statements in order, and into the tasks that it calls.

    Attributes:
        wait: The first wait that Yosys would be wrong to drop, if there is one.
        before: The variables that are written before that wait.
        after: The variables that are written after it.
    """

    def __init__(self, parsed: ParsedDesign, *, is_initial: bool) -> None:
        self.wait: Node | None = None
        self.before: list[Node] = []
        self.after: list[Node] = []
        self._parsed, self._is_initial = parsed, is_initial
        self._call_stack: list[str] = []

    def follow(self, statement: Node) -> None:
        """Record the waits and writes in a statement."""
        visitors: dict[object, Callable[[Node], object]] = {
            ast.StatementKind.Timed: lambda timed: self._on_wait(timed.timing),
            ast.StatementKind.Wait: self._on_wait,
            ast.ExpressionKind.Assignment: self._on_assignment,
            ast.ExpressionKind.UnaryOp: self._on_unary_operator,
            ast.ExpressionKind.Call: self._on_call,
        }
        self._parsed.visit(statement, visitors | dict.fromkeys(_LOOPS, self._on_loop))

    def _is_significant(self, timing: Node) -> bool:
        """Tell whether dropping a wait changes the result. A delay does so only in `initial`."""
        if timing.kind != ast.TimingControlKind.Delay:
            return True
        delay = self._parsed.constant(timing.expr)
        return self._is_initial and (delay is None or delay.isTrue())

    def _on_wait(self, timing: Node) -> None:
        if self.wait is None and self._is_significant(timing):
            self.wait = timing

    def _record_write(self, left: Node) -> None:
        variables = self.before if self.wait is None else self.after
        variables.extend(_targets(left))

    def _on_assignment(self, assignment: Node) -> None:
        if assignment.timingControl is not None:
            self._on_wait(assignment.timingControl)
        self._record_write(assignment.left)

    def _on_unary_operator(self, operation: Node) -> None:
        if operation.op in _INCREMENTS:
            self._record_write(operation.operand)

    def _on_call(self, call: Node) -> None:
        if call.isSystemCall:
            return
        path = call.subroutine.hierarchicalPath
        if path not in self._call_stack:  # A recursive task is followed only once.
            self._call_stack.append(path)
            self.follow(call.subroutine.body)
            self._call_stack.pop()

    def _on_loop(self, loop: Node) -> object:
        written = len(self.before)
        self.follow(loop.body)
        if self.wait is not None:  # The second iteration writes after the first one has waited.
            self.after += self.before[written:]
        return SKIP


def _after_event_list(body: Node) -> list[Node]:
    """Return the statements of an `always` block, without the event control at its top."""
    if body.kind == ast.StatementKind.Timed:
        return [body.stmt]
    inner = body.body if body.kind == ast.StatementKind.Block else body
    statements = inner.list if inner.kind == ast.StatementKind.List else []
    first, *rest = statements or [inner]
    if first.kind == ast.StatementKind.Timed:
        # Yosys reads `always begin @(...) ... end` as combinational logic, which is right as long
        # as no event is an edge.
        edges: list[Node] = []
        first.timing.syntax.visit(
            lookup_table={SyntaxKind.SignalEventExpression: lambda event: edges.append(event.edge)}
        )
        if not any(edges):
            return [first.stmt, *rest]
    return [body]


def variables_that_wait(parsed: ParsedDesign, procedure: Node) -> dict[str, Refusal]:
    """Find the variables of a procedural block that a wait keeps from being mapped to gates.

    Args:
        parsed: The design.
        procedure: An elaborated `initial` or `always` block.

    Returns:
        The reason for each variable, by the position of its declaration.
    """
    is_initial = procedure.procedureKind == ast.ProceduralBlockKind.Initial
    block = _BlockWalker(parsed, is_initial=is_initial)
    statements = [procedure.body] if is_initial else _after_event_list(procedure.body)
    for statement in statements:
        block.follow(statement)
    if block.wait is None:
        return {}
    wait = parsed.text(block.wait.sourceRange).strip()
    if block.wait.kind in (ast.TimingControlKind.SignalEvent, ast.TimingControlKind.EventList):
        wait = wait if wait.startswith("@") else f"@({wait})"
    elif block.wait.kind == ast.StatementKind.Wait:
        wait = f"wait ({parsed.text(block.wait.cond.sourceRange).strip()})"
    if is_initial:
        variables = block.after
        why = (
            f"is written after `{wait}` in an initial block, so that is no initial value; "
            "write it at time 0, or from a reset"
        )
    else:
        variables = block.before + block.after
        why = (
            f"is written by a block that waits at `{wait}`; gates need a block whose only event "
            "control is at its top, so write it as a state machine or a shift register"
        )
    refusal = Refusal(parsed.position(block.wait.sourceRange.start), why)
    return {parsed.position(variable.location): refusal for variable in variables}
