"""Cover a logic graph with few three-input functions, each of which is one AVX-512 instruction.

`vpternlog` computes any function of three inputs from an 8-bit truth table. So this is the problem
of mapping logic to an FPGA's 3-input lookup tables, and it is solved in the usual way. A *cut* of a
node is a set of nodes from which it can be computed. We list each node's cuts of up to three nodes,
and rank them by an estimate of the instructions that they need (their *area flow*). We then improve
the choice by counting those instructions exactly. `straight_line.py` turns the result into code.

As in `logic.py`, a *literal* is `2 * node`, plus 1 if the node's value is inverted.
"""

from collections import Counter
from collections.abc import Sequence

from stuckat.gates.exact.logic import Logic

Cut = frozenset[int]

_INPUT_TRUTHS = (0xF0, 0xCC, 0xAA)  # the truth tables of the first, second and third input
_CUTS_PER_NODE = 8


def _cuts(logic: Logic, nodes: Sequence[int], outputs: Sequence[int]) -> dict[int, list[Cut]]:
    """List each node's best cuts, with the lowest area flow first.

    A node's area flow estimates the instructions that it needs, shared among its readers.
    """
    readers = Counter(literal >> 1 for node in nodes for literal in logic.nodes[node][1:])
    readers.update(outputs)
    cuts: dict[int, list[Cut]] = {}
    area_flow = [0.0] * len(logic.nodes)
    for node in nodes:
        left, right = (
            [*cuts.get(literal >> 1, ()), frozenset([literal >> 1])]
            for literal in logic.nodes[node][1:]
        )
        small = {cut for one in left for other in right if len(cut := one | other) <= 3}
        ranked = sorted((sum(area_flow[leaf] for leaf in cut), sorted(cut), cut) for cut in small)
        cuts[node] = [cut for *_, cut in ranked[:_CUTS_PER_NODE]]
        area_flow[node] = (1 + ranked[0][0]) / readers[node]
    return cuts


def _choose_cuts(cuts: dict[int, list[Cut]], outputs: Sequence[int]) -> dict[int, Cut]:
    """Choose a cut for each node that must be computed.

    Each node starts with its first cut, and then takes another if that needs fewer nodes in all.
    """
    chosen = {node: options[0] for node, options in cuts.items()}
    uses: Counter[int] = Counter()

    def change_uses(cut: Cut, change: int) -> int:
        """Add 1 or -1 to the uses of a cut's nodes, and count those that become used or unused.

        When a node becomes used or unused, the uses of the nodes in its own cut change likewise.
        """
        count, waiting = 0, list(cut)
        while waiting:
            node = waiting.pop()
            if node in chosen:
                uses[node] += change
                if uses[node] == (1 if change > 0 else 0):
                    count += 1
                    waiting += chosen[node]
        return count

    def cost(cut: Cut) -> int:
        """Count the nodes that using this cut would add, by using it and then undoing that."""
        added = change_uses(cut, 1)
        removed = change_uses(cut, -1)
        return max(added, removed)

    change_uses(frozenset(outputs), 1)
    for node, options in cuts.items():
        if uses[node] and len(options) > 1:
            change_uses(chosen[node], -1)
            chosen[node] = min(options, key=cost)
            change_uses(chosen[node], 1)
    return {node: cut for node, cut in chosen.items() if uses[node]}


def _signed(truth: int, literal: int) -> int:
    """Invert a truth table if the literal is inverted."""
    return truth ^ 0xFF if literal & 1 else truth


def _truth_table(logic: Logic, node: int, known: dict[int, int]) -> int:
    """Compute a node's truth table from those in `known`, which starts with a cut's nodes."""
    if node not in known:
        is_xor, *literals = logic.nodes[node]
        left, right = (
            _signed(_truth_table(logic, literal >> 1, known), literal) for literal in literals
        )
        known[node] = left ^ right if is_xor else left & right
    return known[node]


def cover(logic: Logic, literals: Sequence[int]) -> dict[int, tuple[list[int], int]]:
    """Choose the three-input functions that compute `literals` in `logic`.

    Returns:
        For each literal that must be computed, in order: its input literals and its truth table.
        A node that `literals` needs inverted is computed inverted, so that inversion costs nothing.
    """
    nodes = [node for node in logic.needed(literals) if node >= logic.first]
    outputs = [literal >> 1 for literal in literals]
    wanted = {literal >> 1: literal for literal in literals if literal >> 1 >= logic.first}
    functions = {}
    for node, cut in _choose_cuts(_cuts(logic, nodes, outputs), outputs).items():
        # The instruction overwrites its first input. Put the newest value there, since it is the
        # least likely to be needed again.
        leaves = sorted(cut, reverse=True)
        inputs = [wanted.get(leaf, 2 * leaf) for leaf in leaves]
        known = {
            leaf >> 1: _signed(truth, leaf)
            for leaf, truth in zip(inputs, _INPUT_TRUTHS, strict=False)
        }
        literal = wanted.get(node, 2 * node)
        functions[literal] = inputs, _signed(_truth_table(logic, node, known), literal)
    return functions
