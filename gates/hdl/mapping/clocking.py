"""Finding a design's clock and its asynchronous resets, and connecting the flip-flops to it.

If the same edge of the clock reaches every flip-flop through nothing but buffers and inverters, and
nothing else reads the clock, the flip-flops are plain ones and the clock is not a net. In any other
design it is, and so are the gates that it passes. Only the flip-flops that are wired straight to
its active edge, with no reset that may change within a cycle, then stay plain. The others get a
clock pin. `flow.py` calls this module once `lowering.py` has built the gates, and hands the
asynchronous ports on to `resets/detection.py`.

A *node* is the number of a gate or an input bit in the `Circuit`, and nodes 0 and 1 are the
constants. A *load* is an asynchronous set or reset.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stuckat.core.errors import NetlistError, OptionError, join_names
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.elements import AsyncLoad, Location
from stuckat.gates.hdl.mapping.lowering import LATCH_ADVICE, Clocking, LoweredDesign
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.graph import CLOCK_KINDS, EDGE_KINDS, STATE_KINDS
from stuckat.gates.netlist.ordering import topological_order

_KIND_OF_EDGE = {levels: kind for kind, levels in EDGE_KINDS.items()}
# Matches names such as `clk`, `aclk`, `core_clock_i` and `CK`, but not `clk_en` or `clock_sel`.
_CLOCK_NAME = re.compile(r"(.*(clk|clock)|(.*_)?(ck|cp))\d*(_?(i|in|n|ni))?", re.IGNORECASE)


class Clock(NamedTuple):
    """A design's clock.

    Attributes:
        ports: The inputs that carry it. There is none if the design has no clock.
        falling_edge: Whether a cycle ends at its falling edge.
        outputs: The indices of the output bits that it reaches through logic alone.
    """

    ports: tuple[str, ...] = ()
    falling_edge: bool = False
    outputs: Sequence[int] = ()


class _Clocked(NamedTuple):
    """A flip-flop or a latch, with the input bits that its clock pin or its enable depends on."""

    node: int
    location: Location
    inputs: frozenset[int]


def _trace_to_port(circuit: Circuit, clocking: Clocking) -> Clocking | None:
    """Follow a clock back through buffers and inverters. Return None unless that ends at a port."""
    node, rising, seen = clocking.clock, clocking.rising, set()
    while circuit.kinds[node] in ("wire", "buf", "not") and node not in seen:
        seen.add(node)
        if circuit.kinds[node] == "not":
            rising = not rising
        node = circuit.pins[node][0]
    return clocking._replace(clock=node, rising=rising) if circuit.kinds[node] == "input" else None


def _give_clock_pin(circuit: Circuit, flip_flop: int, clocking: Clocking) -> None:
    """Turn a plain flip-flop into one with a clock pin, and a pin for its load if it has one."""
    trigger, level = clocking.load or (0, 1)
    circuit.kinds[flip_flop] = _KIND_OF_EDGE[int(clocking.rising), level]
    load = () if trigger == 1 - level else (trigger,)
    circuit.pins[flip_flop] = (circuit.pins[flip_flop][0], clocking.clock, *load)


def _name(circuit: Circuit, node: int) -> str:
    return repr(circuit.names[node].lstrip("~"))


def _two_clocks_error(circuit: Circuit, flip_flop: int, location: Location) -> str:
    return (
        f"{location}: {_name(circuit, flip_flop)} is written on several clocks or edges; give each "
        "word of a memory one clock"
    )


def connect_gated_clocks(lowered: LoweredDesign) -> None:
    """Give a clock pin to each flip-flop whose clock comes through logic, and not from a port."""
    circuit = lowered.circuit
    trace = functools.cache(functools.partial(_trace_to_port, circuit))
    for node, clockings in lowered.clocks.items():
        if not all(map(trace, clockings)):
            first = clockings[0]
            if any(other[:2] != first[:2] for other in clockings):
                first = first._replace(clock=circuit.add("refused"))
                lowered.refusals[first.clock] = _two_clocks_error(circuit, node, first.location)
            _give_clock_pin(circuit, node, first)


def _clocked_state(lowered: LoweredDesign, order: Sequence[int]) -> list[_Clocked]:
    """List the flip-flops and latches in `order`, and refuse one that no input can clock."""
    circuit, state = lowered.circuit, list[_Clocked]()

    @functools.cache
    def inputs_before(node: int) -> frozenset[int]:
        leaves = _cone_inputs(circuit, [node])
        return frozenset(leaf for leaf in leaves if circuit.kinds[leaf] == "input")

    for node in order:
        if circuit.kinds[node] == "dff":
            clockings = lowered.clocks[node]
            state += [_Clocked(node, own.location, inputs_before(own.clock)) for own in clockings]
        elif circuit.kinds[node] in STATE_KINDS:
            location = lowered.clocks[node][0].location if node in lowered.clocks else None
            inputs = inputs_before(circuit.pins[node][1])
            state.append(_Clocked(node, location or circuit.location(node), inputs))
            if not inputs:
                raise _unclocked_error(circuit, state[-1])
    return state


def _unclocked_error(circuit: Circuit, clocked: _Clocked) -> NetlistError:
    """Describe a flip-flop or a latch that the clock does not reach."""
    name, pin = _name(circuit, clocked.node), circuit.pins[clocked.node][1]
    if circuit.kinds[clocked.node] == "latch":
        return NetlistError(
            f"{clocked.location}: {name} is a latch that no clock opens; {LATCH_ADVICE}. If an "
            "input that opens it is the clock, name that with --clock"
        )
    subject = f"{clocked.location}: the clock of {name}"
    if pin < 2 or circuit.kinds[pin] in ("zero", "one"):
        return NetlistError(f"{subject} is a constant; connect it to the clock port")
    if pin in circuit.names:
        subject += f", {_name(circuit, pin)},"
    return NetlistError(
        f"{subject} is divided or derived (at {circuit.location(pin)}), and does not follow the "
        "clock port; use a clock gate or an enable instead"
    )


def _clocked_by(circuit: Circuit, clocked: _Clocked) -> str:
    ports = join_names([repr(circuit.names[node]) for node in sorted(clocked.inputs)], 4)
    return f"{clocked.location}: {_name(circuit, clocked.node)} is clocked by {ports}"


def _infer_clock(circuit: Circuit, state: Sequence[_Clocked]) -> int:
    """Return the input that every flip-flop's clock depends on. Its name settles a doubt."""
    flip_flops = [clocked for clocked in state if circuit.kinds[clocked.node] != "latch"]
    first = (flip_flops or state)[0]
    common = first.inputs
    for clocked in flip_flops:
        if common.isdisjoint(clocked.inputs):
            raise NetlistError(
                f"{_clocked_by(circuit, clocked)}, but {_clocked_by(circuit, first)}. If those are "
                "one clock, name each port with --clock; unrelated clocks cannot be simulated"
            )
        common &= clocked.inputs
    for clocked in state:
        common = common & clocked.inputs or common
    if len(common) > 1 or not flip_flops:
        common = frozenset(node for node in common if _CLOCK_NAME.fullmatch(circuit.names[node]))
    if not common and not flip_flops:
        raise _unclocked_error(circuit, first)
    if len(common) != 1:
        raise OptionError(f"{_clocked_by(circuit, first)}; say which is the clock with --clock")
    return min(common)


def _polarities(circuit: Circuit, clock: int, order: Sequence[int]) -> dict[int, set[bool]]:
    """For each node that the clock reaches through logic, say whether it may rise as that does.

    The set holds True if it may rise, and False if it may fall.
    """
    reached = {clock: {True}}
    for node in order:
        kind, pins = circuit.kinds[node], circuit.pins[node]
        if kind not in STATE_KINDS and not reached.keys().isdisjoint(pins):
            inverts = kind in ("not", "nand", "nor")
            own = {rises != inverts for pin in pins for rises in reached.get(pin, ())}
            reached[node] = {False, True} if kind in ("xor", "xnor") else own
    return reached


def _check_not_data(
    circuit: Circuit, clock: int, reached: Collection[int], state: Sequence[_Clocked], outputs: Word
) -> None:
    """Refuse a clock that a flip-flop stores, or that is mere data in a design without state."""
    subject = f"the clock {circuit.names[clock]!r} is read as data"
    for node, location, _ in state:
        if circuit.kinds[node] != "latch" and circuit.pins[node][0] in reached:
            raise NetlistError(
                f"{location}: {subject} by {_name(circuit, node)}, which would store it just as it "
                "changes; it may only clock flip-flops, open latches and drive outputs"
            )
    if not state and (shown := [node for node in outputs if node in reached]):
        raise NetlistError(
            f"{circuit.location(shown[0])}: {subject}, and clocks nothing; leave out --clock"
        )


def _is_hidden_while_low(circuit: Circuit, clock: int, order: Sequence[int], nodes: Word) -> bool:
    """Whether some nodes are constant while the clock is low, as the output of an AND gate is."""
    pins = [
        () if kind in STATE_KINDS else own
        for kind, own in zip(circuit.kinds, circuit.pins, strict=True)
    ]
    known = ConstantPropagator(circuit.kinds, pins, order).forced_at_once({clock: 0})
    return bool(nodes) and all(node in known for node in nodes)


def _expose_mid_cycle_loads(lowered: LoweredDesign, flip_flops: Iterable[int]) -> None:
    """Give pins to each plain flip-flop whose load may change within a cycle.

    `reset_pulses.py` can then find the load in the netlist.
    """
    circuit = lowered.circuit
    plain = {node: lowered.clocks[node][0] for node in flip_flops if circuit.kinds[node] == "dff"}
    changing = {
        load
        for load in {own.load for own in plain.values()}
        if load
        and any(circuit.kinds[n] not in ("input", "dff") for n in _cone_inputs(circuit, [load[0]]))
    }
    for node, own in plain.items():
        if own.load in changing:
            _give_clock_pin(circuit, node, own)


def connect_clock(
    lowered: LoweredDesign, order: Sequence[int], inputs: Mapping[str, Word], named: Sequence[str]
) -> Clock:
    """Find the clock, and connect all that it clocks. This changes the circuit and its order.

    Args:
        lowered: The design, already simplified.
        order: The nodes that its outputs depend on. Other flip-flops do not count.
        inputs: The nodes of each input port.
        named: The one-bit ports that the user named as the clock.

    Raises:
        NetlistError: There are several clocks, or one that is derived, constant or used as data.
        OptionError: The clock is not the one that was named, or must be named.
    """
    circuit, state = lowered.circuit, _clocked_state(lowered, order)
    if not state and not named:
        return Clock()
    nodes = [inputs[name][0] for name in named] or [_infer_clock(circuit, state)]
    clock = nodes[0]
    ports = tuple(named or [name for name, bits in inputs.items() if clock in bits])
    if len(inputs[ports[0]]) > 1:
        raise NetlistError(
            f"{state[0].location}: the clock {circuit.names[clock]!r} is part of a wider port; "
            "give it a port of its own"
        )
    for clocked in sorted(state, key=lambda clocked: circuit.kinds[clocked.node] == "latch"):
        if clocked.inputs.isdisjoint(nodes):
            if circuit.kinds[clocked.node] == "latch":
                raise _unclocked_error(circuit, clocked)
            raise OptionError(
                f"{_clocked_by(circuit, clocked)}, not by {' or '.join(map(repr, ports))}; name "
                "every port of the clock with --clock"
            )
    for node in nodes[1:]:
        circuit.kinds[node], circuit.pins[node] = "wire", (clock,)
    if len(nodes) > 1:
        circuit.simplify(order)
        lowered.outputs = [circuit.skip_wires(node) for node in lowered.outputs]
        order = circuit.in_order(lowered.outputs)

    trace = functools.cache(functools.partial(_trace_to_port, circuit))
    direct: dict[int, Clocking] = {}
    for node in (node for node in order if circuit.kinds[node] == "dff"):
        first, *others = filter(None, map(trace, lowered.clocks[node]))
        if any(other.rising != first.rising for other in others):
            raise NetlistError(_two_clocks_error(circuit, node, first.location))
        direct[node] = first
    reached = _polarities(circuit, clock, order)
    _check_not_data(circuit, clock, reached, state, lowered.outputs)
    bits = [bit for bit, node in enumerate(lowered.outputs) if node in reached]
    # A cycle ends at the rising edge, unless every flip-flop takes the falling one. Without any
    # flip-flop, the falling edge is chosen if only that lets the outputs show a gated clock.
    edges = {own.rising for own in direct.values()}
    for node in (node for node in order if circuit.kinds[node] in EDGE_KINDS):
        level, _ = EDGE_KINDS[circuit.kinds[node]]
        edges |= {rises == level for rises in reached[circuit.pins[node][1]]}
    shown = [lowered.outputs[bit] for bit in bits]
    falling = edges == {False} if edges else _is_hidden_while_low(circuit, clock, order, shown)
    is_a_net = clock in order or any(own.rising == falling for own in direct.values())
    for node, at_port in direct.items() if is_a_net else ():
        # The clock's buffers and inverters are now gates, and a fault in one must reach all that
        # it clocks.
        own = lowered.clocks[node][0]
        if at_port.rising == falling or circuit.skip_wires(own.clock) != clock:
            _give_clock_pin(circuit, node, own)
    if is_a_net:
        _expose_mid_cycle_loads(lowered, direct)
        circuit.simplify(circuit.in_order(lowered.outputs))
    circuit.kinds[clock] = CLOCK_KINDS[not falling]
    return Clock(ports, falling, bits)


def _cone_inputs(circuit: Circuit, nodes: Word) -> set[int]:
    """Return the inputs, flip-flops and latches that some nodes depend on through logic alone."""

    def reads(node: int) -> Sequence[int]:
        return () if circuit.kinds[node] in STATE_KINDS else circuit.pins[node]

    cone = topological_order(nodes, reads, lambda _: False)
    return {node for node in cone if circuit.kinds[node] in {"input", *STATE_KINDS}}


def sampled_latch_blocks(lowered: LoweredDesign, order: Sequence[int]) -> frozenset[str]:
    """Return the `always` blocks of the latches that a flip-flop in `order` reads as data."""
    if not lowered.latch_blocks:
        return frozenset()
    circuit = lowered.circuit
    data = [circuit.pins[node][0] for node in order if node in lowered.clocks]
    latches = _cone_inputs(circuit, data) & lowered.latch_blocks.keys()
    return frozenset(lowered.latch_blocks[latch] for latch in latches)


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
