"""Ordering gates so that few values are live at once. Stores bound the speed of straight code."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist.graph import Netlist


def depth_first(netlist: Netlist, outputs: Sequence[int], known: Sequence[int]) -> list[int]:
    """Order the gates between some nets. A flip-flop is taken for a wire, so a loop is refused."""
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


def by_stage(netlist: Netlist, outputs: Sequence[int], known: Sequence[int]) -> list[int]:
    """Finish one stage before the next, which spares a quarter of a tensor core's instructions."""
    order, stage_of = depth_first(netlist, outputs, known), netlist.stage_of
    ends = {stage_of[net]: at for at, net in enumerate(order)}
    leaving = {pin for net in order for pin in netlist.fanin[net] if stage_of[pin] != stage_of[net]}
    targets = sorted((net for net in order if net in leaving), key=lambda net: ends[stage_of[net]])
    return depth_first(netlist, [*targets, *outputs], known)


def eagerly(reads: Mapping[int, Sequence[int]]) -> list[int]:
    """Keep the order of some nodes, but take early any that is the last to read a value."""
    readers = defaultdict(list)
    for node, sources in reads.items():
        for source in set(sources):
            readers[source].append(node)
    unread = {source: len(nodes) for source, nodes in readers.items()}
    done: dict[int, None] = {}

    def frees(node: int) -> bool:
        computed = [source for source in reads[node] if source in reads]
        return all(each in done for each in computed) and any(
            unread[each] == 1 for each in computed
        )

    waiting = list(reversed(list(reads)))
    while waiting:
        if (node := waiting.pop()) not in done:
            done[node], others = None, list(readers[node])
            for source in dict.fromkeys(reads[node]):
                unread[source] -= 1
                others += readers[source] if unread[source] == 1 else ()
            waiting += (other for other in others if other not in done and frees(other))
    return list(done)
