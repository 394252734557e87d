"""Order gates so that few values are live at once.

A value is *live* from when it is computed until it is last read. `straight_line.py` turns gates
into instructions in the order that is chosen here. A live value that does not fit in the CPU's
registers must be stored in memory, and those stores limit the code's speed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist.graph import Netlist


def depth_first(netlist: Netlist, outputs: Sequence[int], known: Sequence[int]) -> list[int]:
    """List the gates that `outputs` depend on, each after the gates that it reads.

    Args:
        netlist: The circuit. Its flip-flops are treated as wires.
        outputs: The nets to compute.
        known: Nets whose values are given. The search stops at them, and does not list them.

    Raises:
        NetlistError: The gates form a loop through a flip-flop.
    """
    order, done, opened = [], set(known), set()
    waiting = list(reversed(outputs))
    while waiting:
        net = waiting[-1]
        pins = [pin for pin in netlist.fanin[net] if pin not in done]
        if net not in done and pins and net in opened:
            name = netlist.names[net] if netlist.names and netlist.names[net] else f"n{net}"
            raise NetlistError(f"{name} depends on its own earlier value")
        if net not in done and pins:
            opened.add(net)
            waiting += reversed(pins)
            continue
        if waiting.pop() not in done:
            done.add(net)
            order.append(net)
    return order


def has_feedback(netlist: Netlist, outputs: Sequence[int]) -> bool:
    """Tell whether any of `outputs` depends on a loop through a flip-flop."""
    try:
        depth_first(netlist, outputs, ())
    except NetlistError:
        return True
    return False


def by_stage(netlist: Netlist, outputs: Sequence[int], known: Sequence[int]) -> list[int]:
    """List the same gates as `depth_first`, but finish one RTL stage before starting the next.

    This saves a fifth of a tensor core's loads and stores. Starting from the highest output bit
    saves a tenth of a fused multiply-add's.
    """
    outputs = outputs[::-1]
    order, stage_of = depth_first(netlist, outputs, known), netlist.stage_of
    stage_end = {stage_of[net]: index for index, net in enumerate(order)}
    stage_outputs = {
        pin for net in order for pin in netlist.fanin[net] if stage_of[pin] != stage_of[net]
    }
    targets = sorted(
        (net for net in order if net in stage_outputs), key=lambda net: stage_end[stage_of[net]]
    )
    return depth_first(netlist, [*targets, *outputs], known)


def free_values_early(reads: Mapping[int, Sequence[int]]) -> list[int]:
    """Reorder nodes so that the last reader of a value runs as soon as its inputs are ready.

    That frees the value's register sooner. Other nodes keep their order.

    Args:
        reads: The values that each node reads, with the nodes in an order in which they can run.
    """
    readers = defaultdict(list)
    for node, sources in reads.items():
        for source in set(sources):
            readers[source].append(node)
    readers_left = {source: len(nodes) for source, nodes in readers.items()}
    done: dict[int, None] = {}  # an ordered set

    def is_ready_and_frees_a_value(node: int) -> bool:
        computed = [source for source in reads[node] if source in reads]
        is_ready = all(source in done for source in computed)
        return is_ready and any(readers_left[source] == 1 for source in computed)

    waiting = list(reversed(list(reads)))
    while waiting:
        node = waiting.pop()
        if node in done:
            continue
        done[node] = None
        candidates = list(readers[node])
        for source in dict.fromkeys(reads[node]):
            readers_left[source] -= 1
            if readers_left[source] == 1:
                candidates += readers[source]
        waiting += (
            other for other in candidates if other not in done and is_ready_and_frees_a_value(other)
        )
    return list(done)
