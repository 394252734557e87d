"""Finding a design's one clock and its asynchronous inputs, and refusing any other clocking."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.flatten import Load
from stuckat.gates.hdl.mapping.lowering import Clocking, Lowered
from stuckat.gates.netlist.constants import Forcing
from stuckat.gates.netlist.ordering import walk_back

_ONE_CLOCK = "only one edge of one clock can be simulated"


def _trace(c: Circuit, flip_flop: int, clocking: Clocking) -> Clocking:
    """Follow a clock back through buffers and inverters to its port."""
    node, rising, seen = clocking.clock, clocking.rising, set()
    while c.kinds[node] in ("wire", "buf", "not") and node not in seen:
        seen.add(node)
        node, rising = c.pins[node][0], rising != (c.kinds[node] == "not")
    if c.kinds[node] == "input":
        return Clocking(node, rising, clocking.place)
    start = f"{clocking.place}: the clock of {c.names[flip_flop].lstrip('~')!r}"
    if c.kinds[node] in ("zero", "one", "x"):
        raise NetlistError(f"{start} is a constant; connect it to the clock port")
    name = c.names.get(clocking.clock) or c.names.get(node)
    raise NetlistError(
        f"{start}{f', {name!r},' if name else ''} is gated or derived (at {c.place(node)}), not a "
        "port; clock every register from one port, and use enables"
    )


def find_clock(lowered: Lowered, order: Sequence[int]) -> Clocking | None:
    """Give the input and the edge that clock all flip-flops in `order`."""
    c = lowered.circuit
    traced: dict[Clocking, Clocking] = {}
    first: tuple[Clocking, str] | None = None
    for node in order:
        for clocking in lowered.clocks.get(node, ()):
            if clocking in traced:
                continue
            if c.kinds[c.behind_wires(clocking.clock)] == "refused":
                why = lowered.refusals[c.behind_wires(clocking.clock)]
                raise NetlistError(f"{why} (it clocks {c.names[node]!r})")
            found = traced[clocking] = _trace(c, node, clocking)
            edge = f"the {'rising' if found.rising else 'falling'} edge of {c.names[found.clock]!r}"
            text = f"{found.place}: {c.names[node].lstrip('~')!r} is clocked on {edge}"
            first = first or (found, text)
            if found[:2] != first[0][:2]:
                raise NetlistError(f"{text}, but {first[1]}; {_ONE_CLOCK}")
    return first[0] if first else None


def check_not_data(c: Circuit, clock: int, order: Sequence[int], outputs: Word) -> None:
    readers = [node for node in order if clock in c.pins[node]]
    if readers or clock in outputs:
        reader = f" by {c.names[readers[0]]!r}" if readers and readers[0] in c.names else ""
        raise NetlistError(
            f"{c.place(readers[0] if readers else clock)}: the clock {c.names[clock]!r} is "
            f"{'read as data' if readers else 'an output'}{reader}; it has no value within a "
            "cycle, so it may only clock flip-flops"
        )


def _leaves(c: Circuit, nodes: Word) -> set[int]:
    def reads(node: int) -> Sequence[int]:
        return () if c.kinds[node] == "dff" else c.pins[node]

    cone = walk_back(nodes, reads, lambda _: False)
    return {node for node in cone if c.kinds[node] in ("input", "dff")}


def _live_loads(
    lowered: Lowered, loads: Sequence[Load], live: Collection[int]
) -> Iterator[tuple[int, int]]:
    """Yield each asynchronous set or reset as (node, active level)."""
    c = lowered.circuit
    for load in loads:
        pairs = zip(load.state, load.values, strict=True)
        used = [(state, value) for state, value in pairs if lowered.nodes.get(state) in live]
        if not used:
            continue
        if (signal := c.behind_wires(lowered.word([load.signal])[0])) < 2:
            continue
        values = [node for node in lowered.word([value for _, value in used]) if node > 1]
        if values and (data := _leaves(c, values) - _leaves(c, [signal])):
            raise NetlistError(
                f"{load.place}: {c.names[lowered.nodes[used[0][0]]]!r} is loaded asynchronously "
                f"from {c.names[min(data)]!r}, which makes it a latch; reset it to a constant"
            )
        yield signal, load.level


def asynchronous_ports(
    lowered: Lowered, loads: Sequence[Load], forcing: Forcing, inputs: Mapping[str, Word]
) -> dict[str, int]:
    """Give the one-bit inputs that set or reset a flip-flop at once, with their active levels."""
    active, levels = set(_live_loads(lowered, loads, forcing.flip_flops)), {}
    for name, nodes in inputs.items():
        if active and len(nodes) == 1:
            low, high = (
                not active.isdisjoint(forcing.forced_at_once({nodes[0]: level}).items())
                for level in (0, 1)
            )
            if low != high:
                levels[name] = int(high)
    return levels
