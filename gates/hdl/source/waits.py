"""Finding the variables that depend on a wait within a procedural block.

Yosys is told to ignore delays, and then drops every other timing control too. That is right for
`q <= #1 d`. It is wrong for a block that waits for a second clock edge, and for an `initial` block
that writes long after time 0. Such a variable is refused, if an output depends on it.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyslang import ast

from stuckat.gates.hdl.source.slang import SELECTS, SKIP, Node, Parsed

_LOOPS = (
    ast.StatementKind.ForLoop,
    ast.StatementKind.RepeatLoop,
    ast.StatementKind.ForeachLoop,
    ast.StatementKind.WhileLoop,
    ast.StatementKind.DoWhileLoop,
    ast.StatementKind.ForeverLoop,
)
_STEPS = (
    ast.UnaryOperator.Preincrement,
    ast.UnaryOperator.Predecrement,
    ast.UnaryOperator.Postincrement,
    ast.UnaryOperator.Postdecrement,
)


class Refusal(NamedTuple):
    position: str  # of the wait
    why: str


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


class _Block:
    """Follows a block's statements in order, into the tasks that it calls."""

    def __init__(self, parsed: Parsed, *, is_initial: bool) -> None:
        self.wait: Node | None = None  # the first that matters
        self.before: list[Node] = []  # the variables that are written before it
        self.after: list[Node] = []
        self._parsed, self._is_initial = parsed, is_initial
        self._calls: list[str] = []

    def follow(self, statement: Node) -> None:
        visitors: dict[object, Callable[[Node], object]] = {
            ast.StatementKind.Timed: lambda timed: self._waits(timed.timing),
            ast.StatementKind.Wait: self._waits,
            ast.ExpressionKind.Assignment: self._assigns,
            ast.ExpressionKind.UnaryOp: self._steps,
            ast.ExpressionKind.Call: self._calls_task,
        }
        self._parsed.visit(statement, visitors | dict.fromkeys(_LOOPS, self._loops))

    def _matters(self, timing: Node) -> bool:
        if timing.kind != ast.TimingControlKind.Delay:
            return True
        delay = self._parsed.constant(timing.expr)
        return self._is_initial and (delay is None or delay.isTrue())

    def _waits(self, timing: Node) -> None:
        if self.wait is None and self._matters(timing):
            self.wait = timing

    def _writes(self, left: Node) -> None:
        (self.before if self.wait is None else self.after).extend(_targets(left))

    def _assigns(self, assignment: Node) -> None:
        if assignment.timingControl is not None:
            self._waits(assignment.timingControl)
        self._writes(assignment.left)

    def _steps(self, operation: Node) -> None:
        if operation.op in _STEPS:
            self._writes(operation.operand)

    def _calls_task(self, call: Node) -> None:
        if not call.isSystemCall and (path := call.subroutine.hierarchicalPath) not in self._calls:
            self._calls.append(path)
            self.follow(call.subroutine.body)
            self._calls.pop()

    def _loops(self, loop: Node) -> object:
        written = len(self.before)
        self.follow(loop.body)
        if self.wait is not None:  # The second pass comes after the first one's wait.
            self.after += self.before[written:]
        return SKIP


def _after_event_list(body: Node) -> list[Node]:
    """Give the statements of an `always` block, without the event control at its top."""
    if body.kind == ast.StatementKind.Timed:
        return [body.stmt]
    inner = body.body if body.kind == ast.StatementKind.Block else body
    first, *rest = (inner.list if inner.kind == ast.StatementKind.List else None) or [inner]
    if first.kind == ast.StatementKind.Timed:
        # Yosys takes `always begin @(...) ... end` for combinational, which is right without edges.
        events = str(first.timing.syntax)
        if not re.search(r"\b(?:pos|neg)?edge\b", events):
            return [first.stmt, *rest]
    return [body]


def variables_that_wait(parsed: Parsed, procedure: Node) -> dict[str, Refusal]:
    """Give the variables of an `initial` or `always` block that gates cannot stand for.

    The keys are the positions of their declarations.
    """
    is_initial = procedure.procedureKind == ast.ProceduralBlockKind.Initial
    block = _Block(parsed, is_initial=is_initial)
    for statement in [procedure.body] if is_initial else _after_event_list(procedure.body):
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
