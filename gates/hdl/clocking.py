"""Finding a design's one clock and its resets, and refusing any other clocking."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from stuckat.core.errors import NetlistError, OptionError
from stuckat.gates.hdl.circuit import Circuit, Word
from stuckat.gates.hdl.flatten import Load
from stuckat.gates.hdl.lowering import Clocking, Lowered
from stuckat.gates.ordering import walk_back

_RESET_NAME = re.compile(
    r"(?:(?:i|in|io|sys|core|hw|por|sync|async|[sm]_axis?)_)?(?P<before>n_?)?[ahps]?(?:rst|reset)"
    r"(?P<after>_?[nbl])?(?:_?(?:i|in))?",
    re.I,
)
_RESET_WORD = re.compile(r"(?:^|_)n?[ahps]?(?:rst|reset)[nbl]?(?:_|$)", re.I)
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
    lowered: Lowered, loads: Sequence[Load], order: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Yield each asynchronous set or reset as (node, active level)."""
    c, live = lowered.circuit, set(order)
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


class _Forcing:
    """What one input decides by itself, whatever the other inputs and the state are."""

    def __init__(self, c: Circuit, order: Sequence[int]) -> None:
        self._circuit = c
        self._readers: dict[int, list[int]] = {}
        for node in order:
            for pin in c.pins[node] if c.kinds[node] != "dff" else ():
                self._readers.setdefault(pin, []).append(node)
        ties = {n: int(c.kinds[n] == "one") for n in order if c.kinds[n] in ("zero", "one")}
        self._always: dict[int, int] = {}
        self._always = self.by(ties)

    def by(self, given: Mapping[int, int]) -> dict[int, int]:
        """Give the nodes that only `given` makes constant, with their values."""
        known, waiting = dict(given), list(given)
        for node in waiting:
            for reader in self._readers.get(node, ()):
                if reader in known or reader in self._always:
                    continue
                kind = self._circuit.kinds[reader]
                values = [known.get(p, self._always.get(p)) for p in self._circuit.pins[reader]]
                deciding = {"and": 0, "nand": 0, "or": 1, "nor": 1}.get(kind)
                if deciding is not None and deciding in values:
                    value = deciding
                elif None in values:
                    continue
                else:
                    value = values.count(1) % 2 if deciding is None else 1 - deciding
                known[reader] = value ^ (kind in ("not", "nand", "nor", "xnor"))
                waiting.append(reader)
        return known


class Controls:
    """What a design's one-bit input ports do to its flip-flops."""

    def __init__(
        self,
        lowered: Lowered,
        order: Sequence[int],
        loads: Sequence[Load],
        ports: Mapping[str, int],
    ) -> None:
        c = self._circuit = lowered.circuit
        flip_flops = [node for node in order if c.kinds[node] == "dff"]
        self._registers = {node for node in flip_flops if node not in lowered.memory_bits}
        self._stored = [c.pins[node][0] for node in flip_flops]
        self.asynchronous: dict[str, int] = {}  # the active level of those that load at once
        self._forced: dict[str, list[int]] = {}  # how many flip-flops each level decides
        self._clearing: list[tuple[str, int]] = []  # the levels that decide every register
        if not flip_flops:
            return
        active = set(_live_loads(lowered, loads, order))
        forcing, live = _Forcing(c, order), set(order)
        readers = Counter(self._stored)
        needed = {c.pins[node][0] for node in self._registers}
        for name, port in ports.items():
            if port not in live:
                continue
            forced = [forcing.by({port: level}) for level in (0, 1)]
            loading = [not active.isdisjoint(known.items()) for known in forced]
            if loading[0] != loading[1]:
                self.asynchronous[name] = int(loading[1])
            self._forced[name] = [sum(readers[node] for node in known) for known in forced]
            self._clearing += [(name, at) for at in (0, 1) if needed <= forced[at].keys()]

    def _level(self, name: str) -> tuple[int, str]:
        low, high = self._forced.get(name, (0, 0))
        if name in self.asynchronous:
            return self.asynchronous[name], "asynchronous"
        if low != high:
            return int(high > low), "synchronous"
        if usual := _RESET_NAME.fullmatch(name):
            return int(not (usual["before"] or usual["after"])), "by its name"
        raise OptionError(
            f"neither the logic nor the name shows the active level of the reset {name!r}; "
            f"write {name}=0 or {name}=1"
        )

    def resets(self, named: Mapping[str, int | None] | None) -> list[tuple[str, int, str]]:
        """Give (port, active level, how that was inferred) for the named resets, or for all."""
        if named is None:
            usual = [name for name in self._forced if _RESET_NAME.fullmatch(name)]
            # A name such as `wb_rst_i` counts only where the logic agrees, and there is no other.
            likely = [n for n, (a, b) in self._forced.items() if a != b and _RESET_WORD.search(n)]
            named = dict.fromkeys([*self.asynchronous, *usual] or likely)
            # Where no register reads another, such a port is more likely a mask on the data.
            if not named and len(self._clearing) == 1 and len(self._registers) > 1:
                is_machine = _leaves(self._circuit, self._stored) & self._registers
                return [(*self._clearing[0], "it sets every register")] if is_machine else []
        return [
            (name, *self._level(name)) if level is None else (name, level, "")
            for name, level in named.items()
        ]
