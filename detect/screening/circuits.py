"""A unit's dot products under thousands of faults, on the bit-parallel machine.

Exact mode compiles code for each fault, which is too slow for a search. Here the same gates are cut
out as a circuit without a clock, whose inputs are | a | b | valid | first | the sum | and whose
outputs are the next sum. A fault means what it does in `gates/exact/` within one tile that starts
from zero; what it carries from one tile to the next is left out.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import NetlistError, OptionError
from stuckat.core.formats import FORMATS
from stuckat.detect.screening.vectors import ROTA, Arithmetic, Patterns, Vectors
from stuckat.gates.exact.multiplier import check_shape
from stuckat.gates.exact.pipeline import why_not_pipeline
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.exact.systolic import ArrayParts, Position, parts_of
from stuckat.gates.netlist.faults import OUTPUT, STEM, Fault
from stuckat.gates.netlist.graph import Netlist, Port, Stage
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words
from stuckat.gates.simulate.lanes import LaneSimulator
from stuckat.gates.simulate.machine import new_rows, reuse_rows
from stuckat.gates.simulate.transpose import packed_of, planes_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, USER_FAMILY, UnitRecord

Faults = Sequence[Fault | None]


class _Cut:
    """The logic from some nets, or None for an unused input, to others; a flip-flop is a wire."""

    def __init__(
        self,
        netlist: Netlist,
        inputs: Sequence[int | None],
        outputs: Sequence[int],
        tied: Mapping[int, int],
    ) -> None:
        self._number = {net: at for at, net in enumerate(inputs) if net is not None}
        gates = [*tied, *depth_first(netlist, outputs, [*self._number, *tied])]
        self._number |= {net: at for at, net in enumerate(gates, len(inputs))}
        kinds = ["input"] * len(inputs) + [("zero", "one")[value] for value in tied.values()]
        kinds += [netlist.kinds[net].replace("dff", "buf") for net in gates[len(tied) :]]
        pins = [tuple(self._number[pin] for pin in netlist.fanin[net]) for net in gates]
        cut = Netlist(
            unit=netlist.unit,
            kinds=tuple(kinds),
            fanin=((),) * len(inputs) + tuple(pins),
            stage_of=(0,) * len(kinds),
            stages=(Stage(name="cut"),),
            inputs=(Port(name="x", nets=tuple(range(len(inputs)))),),
            outputs=(
                Port(name="y", nets=tuple(map(self._number.__getitem__, outputs)), role="result"),
            ),
        )
        self._inputs, self._outputs = len(inputs), len(outputs)
        self._lanes = LaneSimulator(cut, reuse_rows(cut))

    def own(self, fault: Fault) -> Fault | None:
        """Renumber a fault on a gate. One that lies elsewhere does nothing."""
        gate = self._number.get(fault.gate)
        return None if gate is None else fault._replace(gate=gate)

    def run(self, faults: Faults, planes: Words, lanes: int) -> Patterns:
        """Give the last outputs, (faults, lanes, 32-bit words), of (steps, inputs, WORDS) planes.

        The inputs after those take the previous step's outputs. Few lanes are repeated, so that
        one pass serves several faults.
        """
        words = 1 << ((lanes - 1) // 64).bit_length()
        together = WORDS // words
        inputs = new_rows(*planes.shape[:2])
        inputs[:] = np.tile(planes[..., :words], together)
        masks = np.eye(together, dtype=np.uint64).repeat(words, axis=1) * ALL_LANES
        feedback, size = range(planes.shape[1], self._inputs), -(-self._outputs // 32)
        outputs, last = new_rows(len(planes), self._outputs), []
        for start in range(0, len(faults), together):
            group = faults[start : start + together]
            self._lanes.machine(group, masks[: len(group)], feedback).run(inputs, outputs)
            last.append(outputs[-1].copy())
        packed = packed_of(np.hstack(last), 4 * size).view(np.uint32)
        return packed.reshape(-1, 64 * words, size)[: len(faults), :lanes]


def _planes(patterns: Patterns, width: int) -> Words:
    """Turn (lanes, steps, numbers) into (steps, numbers * width, WORDS)."""
    packed = np.ascontiguousarray(patterns, f"<u{width // 8}").reshape(len(patterns), -1)
    planes = planes_of(packed.view(np.uint8), packed.shape[1] * width)
    return planes.reshape(patterns.shape[1], -1, WORDS)


class Circuit:
    """An FMA or a dot-product unit."""

    _idle = 0  # steps before and after, with zeros as operands and without valid

    def __init__(self, netlist: Netlist, products: int) -> None:
        self._netlist = netlist
        self.arithmetic = Arithmetic(
            FORMATS[str(netlist.operand_format)], netlist.result_format, products
        )

    @functools.cached_property
    def _healthy(self) -> _Cut:
        netlist = self._netlist
        a, b, addend = (
            [net for port in netlist.ports_with(role) for net in port.nets]
            for role in ("a", "b", "addend")
        )
        return _Cut(
            netlist, [*a, *b, None, None, *addend], netlist.result_nets, netlist.idle_resets
        )

    def _site(self, fault: Fault) -> tuple[_Cut | None, Fault | None]:
        """Give the logic that a fault lies in, or None for a readout, and its number there."""
        if fault.pin != OUTPUT:
            return self._healthy, self._healthy.own(fault)
        bits = self._netlist.output_bits("result")
        inside = fault.gate in bits
        return self._healthy, fault._replace(gate=bits.index(fault.gate)) if inside else None

    def _read_out(self, faults: Sequence[Fault], vectors: Vectors) -> Patterns:
        raise NotImplementedError

    def spreads(self, fault: Fault) -> bool:
        """Tell whether a fault is on a wire that serves several units."""
        return False

    def _operands(self, a: Patterns, b: Patterns) -> Words:
        """Take (lanes, steps * products) patterns, and give each step's planes."""
        shape, width = (len(a), -1, self.arithmetic.products), self.arithmetic.operand.width
        sides = [_planes(each.reshape(shape), width) for each in (a, b)]
        controls = np.zeros((len(sides[0]), 2, WORDS), np.uint64)
        controls[:, 0] = controls[0, 1] = ALL_LANES
        return np.concatenate([*sides, controls], axis=1)

    def step(self, a: Patterns, b: Patterns, sums: Patterns) -> Patterns:
        """Add (lanes, products) products to each of at most BLOCK sums, without a fault."""
        operands = self._operands(a, b)
        operands[:, -1] = 0
        addend = _planes(sums.reshape(-1, 1, 1), self.arithmetic.accumulator.width)
        return self._healthy.run([None], np.hstack([operands, addend]), len(a))[0, :, 0]

    def sums(self, faults: Faults, vectors: Vectors) -> Patterns:
        """Give (faults, vectors) results, in the accumulator's format. None is no fault."""
        groups: dict[_Cut | None, dict[int, Fault | None]] = defaultdict(dict)
        for at, fault in enumerate(faults):
            cut, own = (self._healthy, None) if fault is None else self._site(fault)
            groups[cut][at] = own
        sums = np.empty((len(faults), len(vectors)), np.uint32)
        if in_readout := groups.pop(None, None):
            sums[list(in_readout)] = self._read_out([f for f in in_readout.values() if f], vectors)
        for start in range(0, len(vectors), BLOCK):
            lanes = slice(start, start + BLOCK)
            a, b = vectors.a[lanes], vectors.b[lanes]
            planes = np.pad(self._operands(a, b), [(self._idle, self._idle), (0, 0), (0, 0)])
            for cut, group in groups.items():
                assert cut is not None
                sums[list(group), lanes] = cut.run(list(group.values()), planes, len(a))[..., 0]
        return sums


class _Array(Circuit):
    """A systolic array, of which only the faulty element is run."""

    _idle = 1

    def __init__(self, netlist: Netlist) -> None:
        super().__init__(netlist, products=1)
        self._parts: ArrayParts = parts_of(netlist)
        self._state = functools.cache(self._parts.state)
        self._element = functools.cache(self._cut_element)
        self._readout_cases = functools.cache(self._cases)

    def _cut_element(self, position: Position) -> _Cut:
        registers, total = self._state(position)
        inputs = [net for (name, _), net in sorted(registers.items()) if name in ("a", "b")]
        inputs += [registers["valid", 0], registers["first", 0], *total]
        return _Cut(self._netlist, inputs, [self._netlist.fanin[net][0] for net in total], {})

    @functools.cached_property
    def _healthy(self) -> _Cut:
        return self._element((0, 0))

    def spreads(self, fault: Fault) -> bool:
        return fault.pin != OUTPUT and fault.gate in self._parts.signals

    def _site(self, fault: Fault) -> tuple[_Cut | None, Fault | None]:
        parts = self._parts
        if self.spreads(fault) and (signal := parts.signals[fault.gate])[0] != "row":
            register = self._state((0, 0))[0][signal]
            return self._healthy, self._healthy.own(Fault(register, STEM, fault.stuck_at))
        if fault.pin == OUTPUT or (position := parts.position(fault.gate)) is None:
            return None, fault
        element = self._element(position)
        if fault.gate in parts.totals:
            return element, Fault(parts.totals[fault.gate][1], OUTPUT, fault.stuck_at)
        return element, element.own(fault)

    @functools.cached_property
    def _readout(self) -> tuple[_Cut, Words]:
        """Give the readout, and as planes the cases that `ArrayParts.readout` describes."""
        rows, totals = self._netlist.grid[0], self._parts.totals
        (select,) = self._netlist.ports_with("row")
        bits = [
            [case >> at & 1 for at, _ in totals.values()]
            + [row >> bit & 1 for bit in range(select.width)]
            for row, case in np.ndindex(rows, 1 << rows)
        ]
        packed = np.packbits(np.array(bits, np.uint8), axis=1, bitorder="little")
        cut = _Cut(self._netlist, [*totals, *select.nets], self._netlist.output_nets, {})
        return cut, planes_of(packed, len(bits[0]))[np.newaxis]

    def _cases(self, fault: Fault) -> Patterns:
        (cut, planes), rows = self._readout, self._netlist.grid[0]
        own = fault if fault.pin == OUTPUT else cut.own(fault)
        return cut.run([own], planes, rows << rows).reshape(rows, 1 << rows, -1)

    def _read_out(self, faults: Sequence[Fault], vectors: Vectors) -> Patterns:
        """Give what is read at the place where each fault spoils the most results."""
        right, rows = self.sums([None], vectors)[0], self._netlist.grid[0]
        below = (np.arange(rows) - np.arange(rows)[:, np.newaxis]) % ROTA  # (row read, other row)
        totals = right[vectors.below[:, below]].T[:, :, np.newaxis]  # (other, read, 1, vectors)
        sums = []
        for fault in faults:
            cases = list(self._readout_cases(fault).swapaxes(0, 1)[..., np.newaxis])
            for total in totals:  # it chooses, bit by bit, between two halves of the cases
                pairs = zip(cases[::2], cases[1::2], strict=True)
                cases = [low & ~total | high & total for low, high in pairs]
            read: NDArray[np.uint32] = np.concatenate(list(cases[0]))
            sums.append(read[(read != right).sum(axis=1).argmax()])
        return np.array(sums)


def obstacle(record: UnitRecord) -> str | None:
    """Say why a unit cannot be screened."""
    if record.info["family"] in STORAGE_FAMILIES:
        return "it stores values, and screening is for units that compute"
    if not record.has_netlist:
        return "its database is for replay only, and has no netlist"
    if record.info["family"] == "systolic":
        return None
    netlist = record.netlist
    formats = {port.format for role in "ab" for port in netlist.ports_with(role)}
    if len(formats) != 1 or not {*formats, record.info["result_format"]} <= set(FORMATS):
        return "a and b must share a floating-point format, and the result must have one"
    try:
        check_shape(netlist)
        depth_first(netlist, netlist.result_nets, range(netlist.input_bits))
    except NetlistError as error:
        return str(error)
    return why_not_pipeline(netlist) if record.info["family"] == USER_FAMILY else None


def circuit_of(record: UnitRecord) -> Circuit:
    if reason := obstacle(record):
        raise OptionError(f"{record.info['unit']} cannot be screened: {reason}")
    if record.info["family"] == "systolic":
        return _Array(record.netlist)
    return Circuit(record.netlist, len(record.netlist.ports_with("a")))
