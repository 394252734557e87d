"""How time passes in a netlist whose clock is a net, and which of its gates make its clocks.

Such a netlist has clock gates, latches or both clock edges (`graph.py` lists the kinds of gate). A
vector is still one cycle. The cycle has two *phases*, one for each level of the clock, and a phase
is a row of short *steps*. Gates take no time, and a flip-flop or a latch takes one step, as if it
were written with a non-blocking assignment:

- In step 0 of a phase, the clock takes its new level.
- In every step, the gates settle. Each open latch then stores its data, and so does each flip-flop
  whose clock pin has had its edge since the step before. The next step sees what they stored.
- The inputs change in step 1 after the active edge, as if flip-flops drove them. The outputs are
  read in the last step before the next active edge.

The first cycle begins in step 1, with all state at 0 and with no edge on any clock pin.

A fault that acts in only some cycles is switched in step 1 too, and that is also when a strike
inverts what a flip-flop or a latch has stored. For a transition fault, the value before is the one
that drove its site in the same step of the cycle before.

In a healthy design, `hdl/mapping/hazards.py` has proved that flip-flops get edges only in step 0,
and that latches neither open nor close after step 1. The proof covers the gates of the *clock
network*, whatever data reaches them. So only a fault within that network, a *clock fault*, can move
an edge to another step. Where a reset cuts a loop of open latches, the faults that could undo the
cut count as clock faults too.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from stuckat.gates.netlist.constant_propagation import ConstantPropagator, NetValues
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import CLOCK_KINDS, EDGE_KINDS, STATE_KINDS, Netlist
from stuckat.gates.netlist.ordering import LoopError, topological_order

# The steps of a phase, beyond one for each latch in a row: the clock's edge, an edge that a fault
# makes late, what follows from that, and a last step in which nothing should change any more.
_SPARE_STEPS = 4


def active_level(netlist: Netlist) -> int:
    """Return the level that the clock takes at the end of a cycle."""
    assert netlist.clock is not None
    return CLOCK_KINDS.index(netlist.kinds[netlist.clock])


def clocked_gates(netlist: Netlist) -> list[int]:
    """List the latches, and the flip-flops that have a clock pin. Pin 1 clocks each of them."""
    return [gate for gate in netlist.flip_flops if netlist.kinds[gate] != "dff"]


def logic_before(netlist: Netlist, nets: Iterable[int]) -> list[int]:
    """List some nets and, in order, all that they depend on without passing through state."""

    def reads(net: int) -> Sequence[int]:
        return () if netlist.kinds[net] in STATE_KINDS else netlist.fanin[net]

    return topological_order(nets, reads, lambda _: False)


def _may_have_reset(netlist: Netlist, gate: int) -> bool:
    kind = netlist.kinds[gate]
    return kind == "latch" or (kind in EDGE_KINDS and len(netlist.fanin[gate]) == 3)


@functools.lru_cache(maxsize=4)
def clock_network(netlist: Netlist) -> frozenset[int]:
    """Return the nets that clock pins and latch enables depend on within one step.

    If the latch or flip-flop of a clock gate has a reset, the gates between that reset and its data
    count too. They are what keeps the clock off when the reset ends.
    """
    fanin, gates = netlist.fanin, clocked_gates(netlist)
    network = set(logic_before(netlist, (fanin[gate][1] for gate in gates)))
    # A reset reaches a latch through its enable, and a flip-flop through pin 2.
    gating = [gate for gate in network if _may_have_reset(netlist, gate)]
    controls = set(logic_before(netlist, (fanin[gate][-1] for gate in gating)))
    for net in logic_before(netlist, (fanin[gate][0] for gate in gating)):
        if netlist.kinds[net] not in STATE_KINDS and not controls.isdisjoint(fanin[net]):
            controls.add(net)
    return frozenset(network | controls)


def clock_faults(netlist: Netlist, faults: Sequence[Fault]) -> list[bool]:
    """Say for each fault whether it can move a clock edge, or close a loop of open latches."""
    if netlist.clock is None:
        return [False] * len(faults)
    network = clock_network(netlist)
    cutting = {net for level in (0, 1) for nets in _cuts(netlist, level).values() for net in nets}

    def is_inside(gate: int, pin: int) -> bool:
        if pin == OUTPUT_PORT:
            return False
        if pin == GATE_OUTPUT or netlist.kinds[gate] not in STATE_KINDS:
            return gate in network or gate in cutting
        is_gating = gate in network and _may_have_reset(netlist, gate)
        return pin == 1 or (is_gating and netlist.fanin[gate][pin] in network)

    return [is_inside(fault.gate, fault.pin) for fault in faults]


@functools.lru_cache(maxsize=8)
def fixed_levels(netlist: Netlist, level: int) -> dict[int, int]:
    """Return the nets of the clock network that have one value while the clock is at `level`."""
    network = clock_network(netlist)
    # State and the logic outside the network may have any value, as inputs do.
    nets = network.union(*(netlist.fanin[net] for net in network))
    is_free = [net not in network or kind in STATE_KINDS for net, kind in enumerate(netlist.kinds)]
    kinds = ["input" if free else kind for free, kind in zip(is_free, netlist.kinds, strict=True)]
    pins = [() if free else pins for free, pins in zip(is_free, netlist.fanin, strict=True)]
    propagator = ConstantPropagator(kinds, pins, nets)
    assert netlist.clock is not None
    return {**propagator.constants, **propagator.forced_at_once({netlist.clock: level})}


def _literal(netlist: Netlist, net: int) -> tuple[int, bool]:
    """Follow a net back through buffers and inverters, and say whether they invert it."""
    inverted = False
    while netlist.kinds[net] in ("buf", "not"):
        net, inverted = netlist.fanin[net][0], inverted ^ (netlist.kinds[net] == "not")
    return net, inverted


def _open_latches(netlist: Netlist, level: int) -> list[int]:
    """List the latches that may be open while the clock is at `level`."""
    fixed, latches = fixed_levels(netlist, level), clocked_gates(netlist)
    return [
        n for n in latches if netlist.kinds[n] == "latch" and fixed.get(netlist.fanin[n][1]) != 0
    ]


@functools.lru_cache(maxsize=8)
def _latches_behind_open_ones(netlist: Netlist, level: int) -> frozenset[int]:
    """Return the latches whose data may come through another open latch, at a level of the clock.

    Two latches with opposite enables are never open together, even behind a clock gate.
    """
    enables = {n: _literal(netlist, netlist.fanin[n][1]) for n in _open_latches(netlist, level)}
    # For each net, the enables of the latches that it reads. Two are as good as any larger number.
    behind = [{enables[net]} if net in enables else set() for net in range(len(netlist))]
    fixed = fixed_levels(netlist, level)
    for net, (kind, pins) in enumerate(zip(netlist.kinds, netlist.fanin, strict=True)):
        if kind not in STATE_KINDS and net not in fixed:
            for pin in pins:
                if len(behind[net]) < 2:
                    behind[net] |= behind[pin]
    return frozenset(
        latch
        for latch, (net, inverted) in enables.items()
        if behind[netlist.fanin[latch][0]] - {(net, not inverted)}
    )


def _reads_in_phase(netlist: Netlist, level: int, following: Iterable[int]) -> list[Sequence[int]]:
    """For each gate, list the nets that must settle before it, while the clock is at `level`."""
    reads = list[Sequence[int]](netlist.fanin)
    for net in (*fixed_levels(netlist, level), *netlist.flip_flops):
        reads[net] = ()
    for latch in following:
        reads[latch] = netlist.fanin[latch][:1]
    return reads


@functools.lru_cache(maxsize=8)
def _cuts(netlist: Netlist, level: int) -> dict[int, list[int]]:
    """If the latches that may be open at `level` form a loop, find those that cut it.

    Such a latch is opened at that level only by a set or a reset, which also fixes its data.

    Returns:
        For each such latch, the gates through which the set or reset fixes its data.
    """
    latches, fanin = _latches_behind_open_ones(netlist, level), netlist.fanin
    try:
        topological_order(
            latches, _reads_in_phase(netlist, level, latches).__getitem__, lambda _: False
        )
    except LoopError:
        pass
    else:
        return {}
    pins = [
        () if kind in STATE_KINDS else own for kind, own in zip(netlist.kinds, fanin, strict=True)
    ]
    propagator = ConstantPropagator(netlist.kinds, pins, range(len(netlist)))
    propagator.constants = fixed = {**propagator.constants, **fixed_levels(netlist, level)}

    @functools.cache
    def forced_by(net: int, value: int) -> NetValues:
        return propagator.forced_at_once({net: value})

    def forcing_gates(data: int, reset: int, known: NetValues) -> list[int]:
        def reads(net: int) -> list[int]:
            return [] if net == reset else [n for n in pins[net] if n in known or n in fixed]

        return topological_order([data], reads, lambda _: False)

    cuts = {}
    for latch in latches:
        data, enable = fanin[latch]
        for reset, value in itertools.product(logic_before(netlist, [enable]), (0, 1)):
            is_needed = reset not in fixed and forced_by(reset, 1 - value).get(enable) == 0
            if is_needed and data in forced_by(reset, value):
                cuts[latch] = forcing_gates(data, reset, forced_by(reset, value))
                break
    return cuts


def following_latches(netlist: Netlist, level: int) -> frozenset[int]:
    """Return the latches that must wait for another open latch, at a level of the clock."""
    return _latches_behind_open_ones(netlist, level).difference(_cuts(netlist, level))


@functools.lru_cache(maxsize=4)
def _between_opposite_latches(netlist: Netlist) -> frozenset[int]:
    """Return the nets between two latches that may be open at one level, but not in one cycle.

    Such a net may change in any step of a phase, but never while the second latch is open.
    """
    between: set[int] = set()
    for level in (0, 1):
        moving = set(_open_latches(netlist, level))
        data = (netlist.fanin[latch][0] for latch in moving - following_latches(netlist, level))
        for net in logic_before(netlist, list(data)):
            is_logic = netlist.kinds[net] not in STATE_KINDS
            if net in moving or (is_logic and not moving.isdisjoint(netlist.fanin[net])):
                moving.add(net)
                between.add(net)
    return frozenset(between)


def needs_every_step(netlist: Netlist, faults: Sequence[Fault]) -> list[bool]:
    """Say for each fault whether it can change what is stored in a step in which nothing should.

    The clock faults can. So can a transition fault between latches with opposite enables, because
    it repeats the last cycle's changes while the second latch is open.
    """
    needed = clock_faults(netlist, faults)
    if netlist.clock is None:
        return needed
    for index, (gate, pin, fault_type, _) in enumerate(faults):
        if FAULT_TYPES[fault_type].has_memory and pin != OUTPUT_PORT:
            net = gate if pin == GATE_OUTPUT else netlist.fanin[gate][pin]
            needed[index] |= net in _between_opposite_latches(netlist)
    return needed


def settling_order(netlist: Netlist, level: int) -> list[int]:
    """List all nets so that each follows those that pass into it while the clock is at `level`.

    Raises:
        LoopError: Latches that may be open together at that level form a loop.
    """
    reads = _reads_in_phase(netlist, level, following_latches(netlist, level))
    return topological_order(range(len(netlist)), reads.__getitem__, lambda _: False)


@functools.lru_cache(maxsize=4)
def steps_per_phase(netlist: Netlist) -> int:
    """Return how many steps each phase has.

    A fault can hold a latch open in the wrong phase. So there is time for data to pass through the
    longest row of open latches of both phases, one after the other.
    """
    steps = _SPARE_STEPS
    for level in (0, 1):
        reads = _reads_in_phase(netlist, level, following_latches(netlist, level))
        latches, depths = set(_open_latches(netlist, level)), [0] * len(netlist)
        for net in settling_order(netlist, level):
            depths[net] = max((depths[pin] for pin in reads[net]), default=0) + (net in latches)
        steps += max(depths)
    return steps


def unset_state(netlist: Netlist, forced: NetValues) -> list[int]:
    """List the flip-flops and latches whose first values outlast a reset.

    Args:
        netlist: The circuit.
        forced: The nets that `ConstantPropagator` finds forced during the reset. It takes every
            clock to be running, which a clock gate may prevent.
    """
    if netlist.clock is None:
        return [net for net in netlist.flip_flops if net not in forced]
    propagator, active = ConstantPropagator.of(netlist), active_level(netlist)
    before, after = (
        propagator.forced_at_once({**forced, netlist.clock: level})
        for level in (1 - active, active)
    )

    def is_set(net: int) -> bool:
        kind, (_, *controls) = netlist.kinds[net], netlist.fanin[net]
        if kind == "dff":
            return net in forced
        levels = {before.get(controls[0]), after.get(controls[0])}
        if kind == "latch":  # That of a clock gate is open before the first active edge.
            return before.get(controls[0]) == 1 or (net in forced and 1 in levels)
        is_reset = len(controls) > 1 and forced.get(controls[1]) == EDGE_KINDS[kind][1]
        return net in forced and (is_reset or levels == {0, 1})

    return [net for net in netlist.flip_flops if not is_set(net)]
