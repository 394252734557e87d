"""Constant propagation: which nets are forced to a value while some inputs are held.

A net is *forced* if it has one value whatever the other inputs and the initial state are. This
analysis is used to find a design's resets, to choose the length of a reset pulse, and to check
that a unit is a plain pipeline.

The method is simulation with the values 0, 1 and unknown. Values are kept in a mapping by net, and
an unknown net has no entry. Every constant that is found is right, but one that depends on
reconverging paths, such as `a & ~a`, can be missed.

A latch, or a flip-flop behind a clock gate, is taken for a plain flip-flop. So it counts as forced
once its data is, although it gets that value only when its clock next runs.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from stuckat.gates.netlist.graph import STATE_KINDS, Netlist

NetValues = Mapping[int, int]  # the value, 0 or 1, of each net that is known

# A single pin at its gate's controlling value decides the gate's output.
_CONTROLLING = {"and": 0, "nand": 0, "or": 1, "nor": 1}
_INVERTING = ("not", "nand", "nor", "xnor")


class ConstantPropagator:
    """Propagates known values through a circuit's gates and flip-flops.

    When a method returns forced nets, it leaves out those that are already in `constants`.

    Args:
        kinds: For each gate, its kind, as in `Netlist.kinds`.
        pins: For each gate, the nets that it reads, as in `Netlist.fanin`.
        nets: The gates to look at. They must include every net that one of them reads.

    Attributes:
        readers: For each of `nets`, the gates that read it.
        flip_flops: Those of `nets` that are flip-flops.
        constants: The nets that settle to a constant even with no input held.
    """

    def __init__(
        self, kinds: Sequence[str], pins: Sequence[Sequence[int]], nets: Iterable[int]
    ) -> None:
        self.kinds, self.pins = kinds, pins
        self.readers: dict[int, list[int]] = {net: [] for net in nets}
        for net in self.readers:
            for pin in pins[net]:
                self.readers[pin].append(net)
        self.flip_flops = {net for net in self.readers if kinds[net] in STATE_KINDS}
        ties = {
            net: int(kinds[net] == "one") for net in self.readers if kinds[net] in ("zero", "one")
        }
        self.constants: NetValues = {}  # The call below reads this, so it must exist already.
        self.constants = self.forced_nets(ties)

    @classmethod
    def of(cls, netlist: Netlist) -> "ConstantPropagator":
        """Prepare to propagate values through all the gates of a netlist."""
        return cls(netlist.kinds, netlist.fanin, range(len(netlist)))

    def _value(self, gate: int, known: NetValues) -> int | None:
        """Return a gate's value or a flip-flop's next value, or None if it is unknown."""
        kind = self.kinds[gate]
        values = [known.get(pin, self.constants.get(pin)) for pin in self.pins[gate]]
        if kind in STATE_KINDS:
            return values[0]
        controlling = _CONTROLLING.get(kind)
        if controlling is not None and controlling in values:
            value = controlling
        elif None in values:
            return None
        else:
            value = values.count(1) % 2 if controlling is None else 1 - controlling
        return value ^ (kind in _INVERTING)

    def _propagate(self, known: dict[int, int], changed: Iterable[int]) -> dict[int, int]:
        """Add to `known` the gates that the `changed` nets force within one cycle.

        Returns:
            The flip-flops that become known at the next clock edge, with their values.
        """
        worklist, stored = list(changed), {}
        for net in worklist:
            for reader in self.readers.get(net, ()):
                if reader in known or reader in self.constants:
                    continue
                if (value := self._value(reader, known)) is None:
                    continue
                if reader in self.flip_flops:
                    stored[reader] = value
                else:
                    known[reader] = value
                    worklist.append(reader)
        return stored

    def forced_at_once(self, fixed: NetValues) -> dict[int, int]:
        """Return the `fixed` nets, and all nets that they force before any clock edge."""
        known = dict(fixed)
        self._propagate(known, fixed)
        return known

    def forced_nets(self, fixed: NetValues, edges: int | None = None) -> dict[int, int]:
        """Return the nets that are forced while some nets are held, including the held ones.

        Args:
            fixed: The nets that are held, with their values.
            edges: For how many clock edges they are held. None holds them until nothing changes.
        """
        known = dict(fixed)
        stored, edges_passed = self._propagate(known, fixed), 0
        while stored and edges_passed != edges:
            known |= stored
            stored, edges_passed = self._propagate(known, stored), edges_passed + 1
        return known

    def step(self, state: NetValues, inputs: NetValues) -> dict[int, int]:
        """Return the flip-flops that are known after one clock edge, even the constant ones.

        Args:
            state: The flip-flops that are known before the edge.
            inputs: The inputs that are known before the edge.
        """
        known = self.forced_at_once({**state, **inputs})
        stored = {net: self._value(net, known) for net in self.flip_flops}
        return {net: value for net, value in stored.items() if value is not None}

    def stuck_in_state(self, state: NetValues, fixed: NetValues) -> set[int]:
        """Return the flip-flops that never leave their value in `state` while `fixed` is held."""
        known = self.forced_at_once({**state, **fixed})
        # Assume that every flip-flop keeps its value. Then drop each value that does not follow
        # from the remaining values, until no more can be dropped.
        worklist = list(state)
        for net in worklist:
            if net in known and self._value(net, known) != known[net]:
                del known[net]
                worklist += self.readers[net]
        return state.keys() & known.keys()

    def feedback_flip_flops(self, known: Collection[int]) -> set[int]:
        """Return the flip-flops that are on a feedback loop, or on a path between two loops.

        Args:
            known: Nets that are forced. A loop through one of them, or through a constant, is cut.
        """
        remaining = {net for net in self.readers if net not in known and net not in self.constants}
        reads, read_by = self.pins.__getitem__, self.readers.__getitem__
        # Peel off the nets that read no remaining net, and then those that no remaining net
        # reads. A net on a loop is never peeled off.
        for before, after in ((reads, read_by), (read_by, reads)):
            counts = {net: sum(other in remaining for other in before(net)) for net in remaining}
            ends = [net for net, count in counts.items() if not count]
            for end in ends:
                for net in after(end):
                    if net in counts:
                        counts[net] -= 1
                        if not counts[net]:
                            ends.append(net)
            remaining.difference_update(ends)
        return remaining & self.flip_flops
