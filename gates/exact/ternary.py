"""Covering logic with few functions of three inputs, each of which is one AVX-512 instruction."""

from collections import Counter
from collections.abc import Sequence

from stuckat.gates.exact.logic import Logic

Cut = frozenset[int]  # nodes from which another can be computed

_COLUMNS = (0xF0, 0xCC, 0xAA)  # of a truth table, for the first, second and third input
_KEPT_CUTS = 8


def _cuts(logic: Logic, nodes: Sequence[int], outputs: Sequence[int]) -> dict[int, list[Cut]]:
    """Give each node's cuts, first those whose share of the logic before them is least."""
    readers = Counter(literal >> 1 for node in nodes for literal in logic.nodes[node][1:])
    readers.update(outputs)
    cuts: dict[int, list[Cut]] = {}
    share = [0.0] * len(logic.nodes)
    for node in nodes:
        left, right = (
            [*cuts.get(literal >> 1, ()), frozenset([literal >> 1])]
            for literal in logic.nodes[node][1:]
        )
        small = {cut for one in left for other in right if len(cut := one | other) <= 3}
        ranked = sorted((sum(share[leaf] for leaf in cut), sorted(cut), cut) for cut in small)
        cuts[node] = [cut for *_, cut in ranked[:_KEPT_CUTS]]
        share[node] = (1 + ranked[0][0]) / readers[node]
    return cuts


def _choose(cuts: dict[int, list[Cut]], outputs: Sequence[int]) -> dict[int, Cut]:
    """Start from each node's first cut, then take any other that needs fewer nodes in all."""
    chosen = {node: options[0] for node, options in cuts.items()}
    uses: Counter[int] = Counter()

    def use(cut: Cut, change: int) -> int:
        """Add or remove a use of each node, and count those that come or go with it."""
        count, waiting = 0, list(cut)
        while waiting:
            if (node := waiting.pop()) in chosen:
                uses[node] += change
                if uses[node] == (change > 0):
                    count += 1
                    waiting += chosen[node]
        return count

    def cost(cut: Cut) -> int:
        return max(use(cut, 1), use(cut, -1))

    use(frozenset(outputs), 1)
    for node, options in cuts.items():
        if uses[node] and len(options) > 1:
            use(chosen[node], -1)
            chosen[node] = min(options, key=cost)
            use(chosen[node], 1)
    return {node: cut for node, cut in chosen.items() if uses[node]}


def _truth(logic: Logic, node: int, known: dict[int, int]) -> int:
    if node not in known:
        is_xor, *literals = logic.nodes[node]
        left, right = (_truth(logic, each >> 1, known) ^ 0xFF * (each & 1) for each in literals)
        known[node] = left ^ right if is_xor else left & right
    return known[node]


def cover(logic: Logic, literals: Sequence[int]) -> dict[int, tuple[list[int], int]]:
    """Give, in order, the literals that must be computed: each one's inputs, and its truth table.

    A node is computed as `literals` has it, so that inverting it costs nothing.
    """
    nodes = [node for node in logic.needed(literals) if node >= logic.first]
    outputs = [literal >> 1 for literal in literals]
    functions, wanted = {}, {each >> 1: each for each in literals if each >> 1 >= logic.first}
    for node, cut in _choose(_cuts(logic, nodes, outputs), outputs).items():
        leaves = sorted(cut, reverse=True)  # the instruction overwrites its first: the newest
        inputs = [wanted.get(leaf, 2 * leaf) for leaf in leaves]
        columns = zip(inputs, _COLUMNS, strict=False)
        truth = _truth(logic, node, {each >> 1: bits ^ 0xFF * (each & 1) for each, bits in columns})
        literal = wanted.get(node, 2 * node)
        functions[literal] = inputs, truth ^ 0xFF * (literal & 1)
    return functions
