"""Ordering a circuit by a walk back from its outputs, so that no tool's names matter."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class LoopError(Exception, Generic[Node]):
    """Each node of `path` is read by the next, and the last by the first."""

    def __init__(self, path: list[Node]) -> None:
        super().__init__(path)
        self.path = path


def walk_back(
    outputs: Iterable[Node],
    reads: Callable[[Node], Sequence[Node]],
    holds_state: Callable[[Node], bool],
    *,
    first: Iterable[Node] = (),
    allow_loops: bool = False,
) -> list[Node]:
    """List `first`, then all that the outputs depend on, each after what it reads.

    A node that holds state may come before what it reads. IDs depend on this order.
    """
    placed = dict.fromkeys(first)
    roots = list(outputs)
    for root in roots:  # state that is reached adds its inputs
        path: dict[Node, None] = {}
        waiting = [iter([root])]
        while waiting:
            for node in waiting[-1]:
                if node in placed or (allow_loops and node in path):
                    continue
                if node in path:
                    nodes = list(path)
                    raise LoopError(nodes[nodes.index(node) :][::-1])
                if holds_state(node):
                    placed[node] = None
                    roots += reads(node)
                    continue
                path[node] = None
                waiting.append(iter(reads(node)))
                break
            else:
                waiting.pop()
                if path:
                    placed[path.popitem()[0]] = None
    return list(placed)
