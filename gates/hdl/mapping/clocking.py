"""Finding a design's clock and its asynchronous resets, and refusing any other clocking.

A netlist's flip-flops all share one implicit clock. So every flip-flop of the RTL must be clocked
by the same edge of the same input port, through nothing but buffers and inverters. `flow.py` runs
these checks once `lowering.py` has built the gates, and hands the asynchronous ports on to
`resets/detection.py`.

A *node* is the number of a gate or an input bit in the `Circuit`, and nodes 0 and 1 are the
constants. A *load* is an asynchronous set or reset.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.elements import AsyncLoad
from stuckat.gates.hdl.mapping.lowering import Clocking, LoweredDesign
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.ordering import topological_order

_ONE_CLOCK = "only one edge of one clock can be simulated"


def _trace_to_port(circuit: Circuit, flip_flop: int, clocking: Clocking) -> Clocking:
    """Follow a flip-flop's clock back through buffers and inverters to an input port."""
    node, rising, seen = clocking.clock, clocking.rising, set()
    while circuit.kinds[node] in ("wire", "buf", "not") and node not in seen:
        seen.add(node)
        if circuit.kinds[node] == "not":
            rising = not rising
        node = circuit.pins[node][0]
    if circuit.kinds[node] == "input":
        return Clocking(node, rising, clocking.location)
    subject = f"{clocking.location}: the clock of {circuit.names[flip_flop].lstrip('~')!r}"
    if circuit.kinds[node] in ("zero", "one", "x"):
        raise NetlistError(f"{subject} is a constant; connect it to the clock port")
    name = circuit.names.get(clocking.clock) or circuit.names.get(node)
    if name:
        subject += f", {name!r},"
    raise NetlistError(
        f"{subject} is gated or derived (at {circuit.location(node)}), not a port; clock every "
        "register from one port, and use enables"
    )


def find_clock(lowered: LoweredDesign, order: Sequence[int]) -> Clocking | None:
    """Find the one input and edge that clock the design's flip-flops.

    Args:
        lowered: The design.
        order: The nodes that its outputs depend on. Other flip-flops do not count.

    Returns:
        The clock's input node and edge, or None if there are no flip-flops.

    Raises:
        NetlistError: A clock is gated or constant, or there are several clocks or edges.
    """
    circuit = lowered.circuit
    checked: set[Clocking] = set()
    first: Clocking | None = None
    first_text = ""
    for node in order:
        for clocking in lowered.clocks.get(node, ()):
            if clocking in checked:
                continue
            checked.add(clocking)
            if circuit.kinds[circuit.skip_wires(clocking.clock)] == "refused":
                why = lowered.refusals[circuit.skip_wires(clocking.clock)]
                raise NetlistError(f"{why} (it clocks {circuit.names[node]!r})")
            at_port = _trace_to_port(circuit, node, clocking)
            text = (
                f"{at_port.location}: {circuit.names[node].lstrip('~')!r} is clocked on the "
                f"{at_port.edge} edge of {circuit.names[at_port.clock]!r}"
            )
            if first is None:
                first, first_text = at_port, text
            elif (at_port.clock, at_port.rising) != (first.clock, first.rising):
                raise NetlistError(f"{text}, but {first_text}; {_ONE_CLOCK}")
    return first


def check_not_data(circuit: Circuit, clock: int, order: Sequence[int], outputs: Word) -> None:
    """Refuse a design in which the node `clock` is among the `outputs`, or is read as data.

    Only the readers in `order` count, which lists the nodes that the outputs depend on.
    """
    readers = [node for node in order if clock in circuit.pins[node]]
    if readers:
        location, misuse = circuit.location(readers[0]), "read as data"
        if readers[0] in circuit.names:
            misuse += f" by {circuit.names[readers[0]]!r}"
    elif clock in outputs:
        location, misuse = circuit.location(clock), "an output"
    else:
        return
    raise NetlistError(
        f"{location}: the clock {circuit.names[clock]!r} is {misuse}; it has no value within a "
        "cycle, so it may only clock flip-flops"
    )


def _cone_inputs(circuit: Circuit, nodes: Word) -> set[int]:
    """Return the inputs and flip-flops that some nodes depend on within one cycle."""

    def reads(node: int) -> Sequence[int]:
        return () if circuit.kinds[node] == "dff" else circuit.pins[node]

    cone = topological_order(nodes, reads, lambda _: False)
    return {node for node in cone if circuit.kinds[node] in ("input", "dff")}


def _load_triggers(
    lowered: LoweredDesign, loads: Sequence[AsyncLoad], live: Collection[int]
) -> Iterator[tuple[int, int]]:
    """Yield (node, active level) for the signal that triggers each asynchronous load.

    Only the loads of the `live` flip-flops count, and a load with a constant trigger is skipped. A
    load whose value is data, and not a constant, is refused.
    """
    circuit = lowered.circuit
    for load in loads:
        pairs = zip(load.state, load.values, strict=True)
        used = [(state, value) for state, value in pairs if lowered.nodes.get(state) in live]
        if not used:
            continue
        signal = circuit.skip_wires(lowered.word([load.signal])[0])
        if signal < 2:
            continue
        # With both a set and a reset, the loaded value depends on which is active. So the value
        # may depend on whatever the trigger depends on, but on nothing else.
        values = [node for node in lowered.word([value for _, value in used]) if node > 1]
        if values and (data := _cone_inputs(circuit, values) - _cone_inputs(circuit, [signal])):
            first_state, _ = used[0]
            name = circuit.names[lowered.nodes[first_state]]
            raise NetlistError(
                f"{load.location}: {name!r} is loaded asynchronously from "
                f"{circuit.names[min(data)]!r}, which makes it a latch; reset it to a constant"
            )
        yield signal, load.level


def asynchronous_ports(
    lowered: LoweredDesign,
    loads: Sequence[AsyncLoad],
    propagator: ConstantPropagator,
    inputs: Mapping[str, Word],
) -> dict[str, int]:
    """Find the one-bit inputs that set or reset a flip-flop asynchronously.

    Args:
        lowered: The design.
        loads: Its asynchronous sets and resets.
        propagator: Propagates constants through the logic that reaches an output.
        inputs: The nodes of each input port, except the clock.

    Returns:
        The active level of each input that triggers a load at one level but not at the other.

    Raises:
        NetlistError: A flip-flop is loaded asynchronously with data, which makes it a latch.
    """
    triggers = set(_load_triggers(lowered, loads, propagator.flip_flops))
    levels = {}
    for name, nodes in inputs.items():
        if triggers and len(nodes) == 1:
            acts_while_low, acts_while_high = (
                not triggers.isdisjoint(propagator.forced_at_once({nodes[0]: level}).items())
                for level in (0, 1)
            )
            if acts_while_low != acts_while_high:
                levels[name] = int(acts_while_high)
    return levels
