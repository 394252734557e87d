"""Sorting a circuit's nodes so that each comes after the nodes that it reads.

The order comes from a depth-first walk back from the outputs. It therefore depends only on the
circuit's structure, and not on the names that a tool gave to the nodes. The mappers in `gates/hdl/`
number gates in this order, and a fault's ID holds its gate's number. So any change to the order
changes every fault ID.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class LoopError(Exception, Generic[Node]):
    """The circuit has a combinational loop.

    Attributes:
        path: The nodes of the loop. Each is read by the next, and the last by the first.
    """

    def __init__(self, path: list[Node]) -> None:
        super().__init__(path)
        self.path = path


def topological_order(
    outputs: Iterable[Node],
    reads: Callable[[Node], Sequence[Node]],
    holds_state: Callable[[Node], bool],
    *,
    first: Iterable[Node] = (),
    allow_loops: bool = False,
) -> list[Node]:
    """List the nodes that the outputs depend on, each after the nodes that it reads.

    Args:
        outputs: The nodes from which the walk starts. They are listed too.
        reads: Gives the nodes that a node reads.
        holds_state: Says whether a node is a flip-flop or the like. Such a node may be listed
            before the nodes that it reads, so a loop through it is legal.
        first: Nodes to put at the start of the list, whether or not an output depends on them.
        allow_loops: Ignore the edge that closes a combinational loop, instead of raising.

    Raises:
        LoopError: There is a combinational loop, and `allow_loops` is false.
    """
    ordered = dict.fromkeys(first)
    roots = list(outputs)
    for root in roots:  # The list grows: each state node that is reached appends what it reads.
        path: dict[Node, None] = {}
        stack = [iter([root])]
        while stack:
            for node in stack[-1]:
                if node in ordered or (allow_loops and node in path):
                    continue
                if node in path:
                    nodes = list(path)
                    raise LoopError(nodes[nodes.index(node) :][::-1])
                if holds_state(node):
                    ordered[node] = None
                    roots += reads(node)
                    continue
                path[node] = None
                stack.append(iter(reads(node)))
                break
            else:
                stack.pop()
                if path:
                    ordered[path.popitem()[0]] = None
    return list(ordered)
