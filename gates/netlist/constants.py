"""What holding some inputs decides by itself, whatever the other inputs and the state are.

This is simulation with three values, in which a net that is missing from a mapping is unknown. What
it finds is always true, but it can miss a constant that only reconverging paths make.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from stuckat.gates.netlist.graph import Netlist

Known = Mapping[int, int]  # nets, with their values

_DECIDING = {"and": 0, "nand": 0, "or": 1, "nor": 1}  # one pin at this value decides the gate
_INVERTING = ("not", "nand", "nor", "xnor")


class Forcing:
    """The gates `nets` of a circuit, with the kinds and pins that a `Netlist` has.

    `constants` holds the nets that settle to a constant with no input held.
    """

    def __init__(
        self, kinds: Sequence[str], pins: Sequence[Sequence[int]], nets: Iterable[int]
    ) -> None:
        self.kinds, self.pins = kinds, pins
        self.readers: dict[int, list[int]] = {net: [] for net in nets}
        for net in self.readers:
            for pin in pins[net]:
                self.readers[pin].append(net)
        self.flip_flops = {net for net in self.readers if kinds[net] == "dff"}
        ties = {n: int(kinds[n] == "one") for n in self.readers if kinds[n] in ("zero", "one")}
        self.constants: Known = {}
        self.constants = self.held(ties)

    @classmethod
    def of(cls, netlist: Netlist) -> "Forcing":
        return cls(netlist.kinds, netlist.fanin, range(len(netlist)))

    def _value(self, gate: int, known: Known) -> int | None:
        """Give a gate's value, or a flip-flop's next one."""
        kind = self.kinds[gate]
        values = [known.get(pin, self.constants.get(pin)) for pin in self.pins[gate]]
        deciding = _DECIDING.get(kind)
        if deciding is not None and deciding in values:
            value = deciding
        elif None in values:
            return None
        else:
            value = values.count(1) % 2 if deciding is None else 1 - deciding
        return value ^ (kind in _INVERTING)

    def _spread(self, known: dict[int, int], changed: Iterable[int]) -> dict[int, int]:
        """Add to `known` what follows within a cycle, and give what further flip-flops store."""
        waiting, stored = list(changed), {}
        for net in waiting:
            for reader in self.readers.get(net, ()):
                if reader in known or reader in self.constants:
                    continue
                if (value := self._value(reader, known)) is None:
                    continue
                if reader in self.flip_flops:
                    stored[reader] = value
                else:
                    known[reader] = value
                    waiting.append(reader)
        return stored

    def at_once(self, given: Known) -> dict[int, int]:
        """Give the nets that `given` decides before any clock edge, but for the constants."""
        known = dict(given)
        self._spread(known, given)
        return known

    def held(self, given: Known, edges: int | None = None) -> dict[int, int]:
        """Give the nets that holding `given` decides in the end, or within so many clock edges."""
        known = dict(given)
        stored, passed = self._spread(known, given), 0
        while stored and passed != edges:
            known |= stored
            stored, passed = self._spread(known, stored), passed + 1
        return known

    def step(self, state: Known, inputs: Known) -> dict[int, int]:
        """Give what is known of the flip-flops after one clock edge."""
        known = self.at_once({**state, **inputs})
        stored = {net: self._value(net, known) for net in self.flip_flops}
        return {net: value for net, value in stored.items() if value is not None}

    def staying(self, state: Known, given: Known) -> set[int]:
        """Give the flip-flops that can never leave `state` while `given` is held."""
        known = self.at_once({**state, **given})
        waiting = list(state)
        for net in waiting:
            if net in known and self._value(net, known) != known[net]:
                del known[net]
                waiting += self.readers[net]
        return state.keys() & known.keys()

    def looping(self, known: Collection[int]) -> set[int]:
        """Give the flip-flops on a feedback loop, or between two, that no known net cuts."""
        left = {net for net in self.readers if net not in known and net not in self.constants}
        reads, read_by = self.pins.__getitem__, self.readers.__getitem__
        for before, after in ((reads, read_by), (read_by, reads)):
            counts = {net: sum(other in left for other in before(net)) for net in left}
            ends = [net for net, count in counts.items() if not count]
            for end in ends:
                for net in after(end):
                    if net in counts:
                        counts[net] -= 1
                        if not counts[net]:
                            ends.append(net)
            left.difference_update(ends)
        return left & self.flip_flops
