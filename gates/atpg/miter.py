"""Asking the SAT solver whether any vector detects a fault.

A *miter* is a formula with the fault-free circuit and a second copy of the nodes after one stem, in
which that stem is inverted. It also demands an unbroken path of changed nodes from the stem to an
output, which lets the solver see early that an effect is blocked. All faults that lead to the stem
share the miter, and each one's conditions (see `circuit.py`) are given as assumptions.

A miter may cover only a *window* of the circuit, and leaving nodes out can only add solutions:

- The copy may end before the outputs. A change that leaves the window then counts as detected.
- The fault-free part may end before the inputs. The nodes at its edge are then free.

So if a window has no solution, the fault is untestable. A solution proves nothing by itself, and is
only a vector to simulate.
"""

import heapq
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self

from stuckat.core.extras import require_extra
from stuckat.gates.atpg.circuit import TRUE, Circuit, Indices, Nodes, Sites


class Encoder:
    """A circuit and its faults as Python lists, from which miters are quick to write."""

    def __init__(self, circuit: Circuit, sites: Sites[Indices]) -> None:
        require_extra("rtl", "pysat")
        self.inputs = circuit.inputs
        self.nodes: Nodes[list[int]] = Nodes(*(array.tolist() for array in circuit.nodes))
        self._sites = sites

    def readers(self, node: int) -> list[int]:
        """List the nodes that read this one and have a path to an output."""
        nodes = self.nodes
        return nodes.readers[nodes.first_reader[node] : nodes.first_reader[node + 1]]

    def conditions(self, fault: int) -> list[int]:
        """List the literals that are all true exactly when this fault inverts its stem."""
        node, *literals = (int(field[fault]) for field in self._sites)
        while node != self.nodes.stem[node]:
            literals.append(self.nodes.side[node])
            node = self.readers(node)[0]
        return [literal for literal in literals if literal != TRUE]


class Miter:
    """The miter of one stem, with its solver. It starts empty, and its window can only grow.

    Args:
        encoder: The circuit.
        stem: The node that is inverted.
    """

    def __init__(self, encoder: Encoder, stem: int) -> None:
        from pysat.solvers import Cadical195

        self._encoder, self._stem = encoder, stem
        self._solver = Cadical195()
        # On the main thread, PySAT answers Ctrl-C by jumping out of the solver, which leaves it and
        # the signal's handler broken. On another, Python raises KeyboardInterrupt after the call.
        self._thread = ThreadPoolExecutor(1)
        self._add = self._solver.add_clause
        self._variables = 0
        self._good: dict[int, int] = {}  # the variable of each node's fault-free value
        self._free: list[int] = []  # the nodes that have such a variable, and no clauses yet
        self._add([-self._literal(0)])
        self._faulty = {stem: -self._literal(2 * stem)}
        # The variable that puts a node on the path of changes. A node that has one but is not in
        # `_faulty` lies just past the window, and waits in the heap `_waiting`.
        self._on_path = {stem: self._new_variable()}
        self._waiting: list[int] = []
        self._add([self._on_path[stem]])
        self._continue_path(stem)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._thread.shutdown()
        self._solver.delete()

    def _new_variable(self) -> int:
        self._variables += 1
        return self._variables

    def _literal(self, literal: int) -> int:
        """Return the solver's literal for a fault-free literal of the circuit."""
        node = literal >> 1
        variable = self._good.get(node)
        if variable is None:
            variable = self._good[node] = self._new_variable()
            if node > self._encoder.inputs:
                self._free.append(node)
        return -variable if literal & 1 else variable

    def _define(self, node: int, result: int, left: int, right: int) -> None:
        add = self._add
        if self._encoder.nodes.is_xor[node]:
            add([-result, left, right])
            add([-result, -left, -right])
            add([result, -left, right])
            add([result, left, -right])
        else:
            add([-result, left])
            add([-result, right])
            add([result, -left, -right])

    def _continue_path(self, node: int) -> None:
        """Demand that a path through this node goes on through one of its readers."""
        if self._encoder.nodes.observed[node]:
            return
        readers = self._encoder.readers(node)
        for reader in readers:
            if reader not in self._on_path:
                self._on_path[reader] = self._new_variable()
                heapq.heappush(self._waiting, reader)
        self._add([-self._on_path[node], *(self._on_path[reader] for reader in readers)])

    def extend_forward(self, last_node: int, count: int) -> None:
        """Copy the nodes after the stem up to `last_node`, and then `count` more.

        Nodes are copied in rising order, so no copied node reads a changed one that is left out.
        """
        nodes, waiting = self._encoder.nodes, self._waiting
        while waiting and (waiting[0] <= last_node or count > 0):
            node = heapq.heappop(waiting)
            count -= node > last_node
            operands = []
            for literal in (nodes.left[node], nodes.right[node]):
                copy = self._faulty.get(literal >> 1)
                operands.append(
                    self._literal(literal) if copy is None else -copy if literal & 1 else copy
                )
            good, on_path = self._literal(2 * node), self._on_path[node]
            faulty = self._faulty[node] = self._new_variable()
            self._define(node, faulty, *operands)
            self._add([-on_path, good, faulty])
            self._add([-on_path, -good, -faulty])
            self._continue_path(node)

    def require(self, literals: Iterable[int]) -> list[int]:
        """Put fault-free literals into the window, and return them as the solver's assumptions."""
        return [self._literal(literal) for literal in literals]

    def extend_backward(self, count: int) -> None:
        """Give up to `count` more fault-free nodes their clauses, the nearest ones first."""
        nodes, free, done = self._encoder.nodes, self._free, 0
        while done < min(count, len(free)):
            node = free[done]
            left, right = self._literal(nodes.left[node]), self._literal(nodes.right[node])
            self._define(node, self._good[node], left, right)
            done += 1
        del free[:done]

    def solve(self, assumptions: list[int], conflicts: int) -> bool | None:
        """Tell whether the window has a solution, or return None after so many conflicts."""
        self._solver.conf_budget(conflicts)
        answer: bool | None = self._thread.submit(self._solver.solve_limited, assumptions).result()
        return answer

    @property
    def is_whole(self) -> bool:
        """Whether the window leaves nothing out, so that a solution is a test."""
        return not self._waiting and not self._free

    def input_variables(self) -> dict[int, int]:
        """Return the solver's variable for each input bit in the window."""
        inputs = range(self._encoder.inputs)
        return {bit: self._good[1 + bit] for bit in inputs if 1 + bit in self._good}

    def model(self) -> set[int]:
        """Return the solver's literals that are true in the solution that it has just found."""
        return set(self._solver.get_model())

    def core(self) -> set[int]:
        """Return assumptions that were enough to rule out a solution in the last call."""
        return set(self._solver.get_core() or ())
