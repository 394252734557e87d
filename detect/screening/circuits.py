"""Simulate a unit's dot products under thousands of faults, on the bit-parallel gate simulator.

A unit is a hardware design, such as `fma_bf16`, and a vector is the pair of operands of one dot
product. `selection.py` and `dictionary.py` need every fault's result on every vector. The
injector's gate-level code (`gates/exact/`) is compiled for each fault, which is too slow for that.
So this module cuts the same gates out of the netlist, as a circuit without a clock.

The circuit's inputs are, in order: `a`, `b`, `valid` (the operands are to be used), `first` (a new
sum begins) and the old sum. Its output is the new sum, which is fed back after each step.

`subcircuit.py` runs such a circuit, and defines lanes and planes.

A fault has the same effect as in `gates/exact/` on a dot product that starts from zero. Any error
that a stuck-at fault would carry over from one tile of a matmul to the next is left out.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stuckat.core.errors import NetlistError, OptionError
from stuckat.core.formats import FORMATS
from stuckat.detect.screening.subcircuit import Faults, Subcircuit
from stuckat.detect.screening.vectors import ROTATION_ROWS, Arithmetic, Indices, Patterns, Vectors
from stuckat.gates.exact.multiplier import check_multiply_add_ports
from stuckat.gates.exact.pipeline import why_not_pipeline
from stuckat.gates.exact.schedule import has_feedback
from stuckat.gates.exact.systolic import ArrayParts, Position, array_parts
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words
from stuckat.gates.simulate.transpose import packed_to_planes
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, USER_FAMILY, UnitRecord


def _planes(patterns: Patterns, width: int) -> Words:
    """Turn patterns of shape (lanes, steps, numbers) into bit planes.

    Each number has `width` bits, and the planes have the shape (steps, numbers * width, WORDS).
    """
    packed = np.ascontiguousarray(patterns, f"<u{width // 8}").reshape(len(patterns), -1)
    planes = packed_to_planes(packed.view(np.uint8), packed.shape[1] * width)
    return planes.reshape(patterns.shape[1], -1, WORDS)


class Circuit:
    """Simulates dot products on an FMA or a dot-product unit. Get one from `circuit_of`.

    Args:
        netlist: The unit's gates.
        products: How many products it adds in one step.

    Attributes:
        arithmetic: The unit's number formats.
        keeps_sum: Whether the unit still holds one tile's sum when it begins the next.
    """

    keeps_sum = False

    def __init__(self, netlist: Netlist, products: int) -> None:
        self._netlist = netlist
        self.arithmetic = Arithmetic(
            FORMATS[str(netlist.operand_format)], netlist.result_format, products
        )

    @functools.cached_property
    def _healthy(self) -> Subcircuit:
        """The logic of one step, from the operands and the old sum to the new sum."""
        netlist = self._netlist
        a, b, addend = (
            [net for port in netlist.ports_with(role) for net in port.nets]
            for role in ("a", "b", "addend")
        )
        return Subcircuit(
            netlist, [*a, *b, None, None, *addend], netlist.result_nets, netlist.idle_resets
        )

    def _locate(self, fault: Fault) -> tuple[Subcircuit | None, Fault | None]:
        """Return the subcircuit that holds a fault, and the fault in that subcircuit's numbering.

        The subcircuit is None for a fault in a systolic array's readout, the logic that selects one
        row of sums for the outputs. `_read_out` handles such faults.
        """
        if fault.pin != OUTPUT_PORT:
            return self._healthy, self._healthy.renumbered(fault)
        bits = self._netlist.output_bits("result")
        inside = fault.gate in bits
        return self._healthy, fault._replace(gate=bits.index(fault.gate)) if inside else None

    def _read_out(self, faults: Sequence[Fault], vectors: Vectors) -> Patterns:
        """Return the results under faults in the readout, which only a systolic array has."""
        raise NotImplementedError

    def spreads(self, fault: Fault) -> bool:
        """Tell whether a fault is on a wire that serves several units, and so corrupts them all."""
        return False

    def may_spread(self, fault: Fault) -> bool:
        """Tell whether a fault can corrupt neighbouring outputs of a matmul."""
        return self.spreads(fault) or self.in_readout(fault)

    def in_readout(self, fault: Fault) -> bool:
        """Tell whether a fault is in the logic that selects a row of a systolic array's sums."""
        return False

    def unlike_faults(self, fault_list: FaultList) -> tuple[Indices, Indices]:
        """List one of each set of the unit's faults that give the same sums.

        Returns:
            Their numbers in `fault_list`, and how many of all the faults each stands for.
        """
        return fault_list.collapsed, fault_list.weights

    def cost(self, length: int) -> int:
        """Count the gates that one pass evaluates, for vectors of this length."""
        return self._healthy.gates * -(-length // self.arithmetic.products)

    def _input_planes(self, a: Patterns, b: Patterns) -> Words:
        """Turn operands of shape (lanes, steps * products) into each step's input planes."""
        shape, width = (len(a), -1, self.arithmetic.products), self.arithmetic.operand.width
        sides = [_planes(side.reshape(shape), width) for side in (a, b)]
        controls = np.zeros((len(sides[0]), 2, WORDS), np.uint64)
        controls[:, 0] = ALL_LANES  # `valid` is high in every step,
        controls[0, 1] = ALL_LANES  # and `first` only in the first.
        return np.concatenate([*sides, controls], axis=1)

    def _cycles(self, steps: Words, *, has_memory: bool) -> Words:
        """Add to the input planes of a vector's steps those of the cycles around them."""
        return steps

    def step(self, a: Patterns, b: Patterns, sums: Patterns) -> Patterns:
        """Run one fault-free step, and return the new sums.

        Args:
            a: The step's left operands, of shape (lanes, products), for at most BLOCK lanes.
            b: Its right operands, of the same shape.
            sums: The running sums, of shape (lanes,).
        """
        operands = self._input_planes(a, b)
        operands[:, -1] = 0  # Hold `first` low, so that the products are added to `sums`.
        addend = _planes(sums.reshape(-1, 1, 1), self.arithmetic.accumulator.width)
        return self._healthy.run([None], np.hstack([operands, addend]), len(a))[0, :, 0]

    def _by_subcircuit(self, faults: Faults) -> dict[Subcircuit | None, dict[int, Fault | None]]:
        """Group what `_locate` returns for each fault, under the fault's index."""
        groups: dict[Subcircuit | None, dict[int, Fault | None]] = defaultdict(dict)
        for index, fault in enumerate(faults):
            cut, local_fault = (self._healthy, None) if fault is None else self._locate(fault)
            groups[cut][index] = local_fault
        return groups

    def steps(self, faults: Sequence[Fault]) -> list[tuple[Netlist, dict[int, Fault | None]]]:
        """Return each copy of a step's logic that some of `faults` belong to, with those faults.

        A fault is listed under its index, in the logic's numbering, or as None if it is outside the
        logic. Faults in a systolic array's readout belong to no step, and are left out.
        """
        return [(cut.netlist, local) for cut, local in self._by_subcircuit(faults).items() if cut]

    def sums(self, faults: Faults, vectors: Vectors, *, first_tile: bool = False) -> Patterns:
        """Return the sum of each of `vectors` under each of `faults`, of shape (faults, vectors).

        The sums are bit patterns in the accumulator's format. A fault of None gives healthy sums.
        The other faults must be of one model.

        If the unit `keeps_sum`, a fault with memory may depend on the tile before. That tile is
        taken to have computed the same vector, as in screening, unless this is the `first_tile`.
        """
        models = {fault.model for fault in faults if fault}
        assert len(models) <= 1, models
        has_memory = any(model.has_memory for model in models)
        groups = self._by_subcircuit(faults)
        sums = np.empty((len(faults), len(vectors)), np.uint32)
        if in_readout := groups.pop(None, None):
            sums[list(in_readout)] = self._read_out(
                [fault for fault in in_readout.values() if fault], vectors
            )
        for start in range(0, len(vectors), BLOCK):
            lanes = slice(start, start + BLOCK)
            a, b = vectors.a[lanes], vectors.b[lanes]
            planes = self._cycles(self._input_planes(a, b), has_memory=has_memory)
            if has_memory and self.keeps_sum and not first_tile:
                planes = np.concatenate([planes, planes])
            for cut, group in groups.items():
                assert cut is not None
                sums[list(group), lanes] = cut.run(list(group.values()), planes, len(a))[..., 0]
        return sums


class _SystolicCircuit(Circuit):
    """Simulates dot products on a systolic array, by running only the element that is faulty."""

    keeps_sum = True

    def __init__(self, netlist: Netlist) -> None:
        super().__init__(netlist, products=1)
        self._parts: ArrayParts = array_parts(netlist)
        self._state = functools.cache(self._parts.state)
        self._element = functools.cache(self._element_subcircuit)

    def _element_subcircuit(self, position: Position) -> Subcircuit:
        """Cut out one element's logic, from its registers to the next value of its sum."""
        registers, total = self._state(position)
        inputs = [net for (name, _), net in sorted(registers.items()) if name in ("a", "b")]
        inputs += [registers["valid", 0], registers["first", 0], *total]
        return Subcircuit(self._netlist, inputs, [self._netlist.fanin[net][0] for net in total], {})

    @functools.cached_property
    def _healthy(self) -> Subcircuit:
        return self._element((0, 0))

    def _cycles(self, steps: Words, *, has_memory: bool) -> Words:
        idle, held = np.zeros_like(steps[:1]), steps[-1:].copy()
        if not has_memory:
            return np.concatenate([idle, steps, idle])
        held[:, -2:] = 0  # The last operands stay for a cycle, with the controls low.
        return np.concatenate([idle, steps, held, idle])

    def spreads(self, fault: Fault) -> bool:
        return fault.pin != OUTPUT_PORT and fault.gate in self._parts.signals

    def in_readout(self, fault: Fault) -> bool:
        return self._locate(fault)[0] is None

    def unlike_faults(self, fault_list: FaultList) -> tuple[Indices, Indices]:
        # All elements have the same gates, so the first stands for the others.
        numbers, weights = super().unlike_faults(fault_list)
        gate_of_stage = dict(zip(self._netlist.stage_of, range(len(self._netlist)), strict=True))
        copies = np.zeros(len(self._netlist.stages), np.int64)
        for stage, gate in gate_of_stage.items():
            position = self._parts.position(gate)
            copies[stage] = math.prod(self._netlist.grid) * (position == (0, 0)) if position else 1
        weights = weights * copies[fault_list.stages(numbers)]
        return numbers[weights > 0], weights[weights > 0]

    def _locate(self, fault: Fault) -> tuple[Subcircuit | None, Fault | None]:
        parts = self._parts
        # A faulty wire that feeds several elements acts like a faulty register in each of them.
        if self.spreads(fault) and (signal := parts.signals[fault.gate])[0] != "row":
            register = self._state((0, 0))[0][signal]
            return self._healthy, self._healthy.renumbered(Fault(register, GATE_OUTPUT, fault.type))
        if fault.pin == OUTPUT_PORT or (position := parts.position(fault.gate)) is None:
            return None, fault
        element = self._element(position)
        if fault.gate in parts.totals:
            return element, Fault(parts.totals[fault.gate][1], OUTPUT_PORT, fault.type)
        return element, element.renumbered(fault)

    @functools.cached_property
    def _readout(self) -> tuple[Subcircuit, Words]:
        """The logic that reads a row of sums out, and input planes for every case of it.

        In a case, each row's sums are either all ones or all zeros. The planes hold every such
        case, for every row that can be read. That is enough, since each bit of a result depends
        only on the same bit of the sums in its column. A first step reads the row before, as the
        array does, which matters to a transition fault.
        """
        rows, totals = self._netlist.grid[0], self._parts.totals
        (select,) = self._netlist.ports_with("row")
        bits = [
            [case >> total_row & 1 for total_row, _ in totals.values()]
            + [(row + step - 1) % rows >> bit & 1 for bit in range(select.width)]
            for step, row, case in np.ndindex(2, rows, 1 << rows)
        ]
        packed = np.packbits(np.array(bits, np.uint8), axis=1, bitorder="little")
        cut = Subcircuit(self._netlist, [*totals, *select.nets], self._netlist.output_nets, {})
        return cut, np.stack([packed_to_planes(step, len(bits[0])) for step in np.split(packed, 2)])

    def _readout_outputs(self, faults: Sequence[Fault]) -> Patterns:
        """Return the readout's outputs, of shape (case, faults, row read, column)."""
        (cut, planes), rows = self._readout, self._netlist.grid[0]
        local = [fault if fault.pin == OUTPUT_PORT else cut.renumbered(fault) for fault in faults]
        outputs = cut.run(local, planes, rows << rows).reshape(len(faults), rows, 1 << rows, -1)
        return np.moveaxis(outputs, 2, 0)

    def _read_out(self, faults: Sequence[Fault], vectors: Vectors) -> Patterns:
        """Return the results at the position where each readout fault corrupts the most vectors."""
        healthy, rows = self.sums([None], vectors)[0], self._netlist.grid[0]
        # Find the sum that each row holds while another is read. `below` has the shape (row read,
        # other row), and `totals` has the shape (other row, row read, 1, vectors).
        below = (np.arange(rows) - np.arange(rows)[:, np.newaxis]) % ROTATION_ROWS
        totals = healthy[vectors.below[:, below]].T[:, :, np.newaxis]
        outputs, sums = self._readout_outputs(faults), []
        at_once = max(1, BLOCK // len(vectors))  # More faults would leave the CPU's cache.
        for start in range(0, len(faults), at_once):
            cases = outputs[:, start : start + at_once, ..., np.newaxis]
            # Each row's real sum picks, bit by bit, between the cases in which that row is 0 and 1.
            for total in totals:
                cases = cases[::2] & ~total | cases[1::2] & total
            read = cases[0].reshape(cases.shape[1], -1, len(vectors))  # (faults, position, vectors)
            sums.append(read[np.arange(len(read)), (read != healthy).sum(axis=2).argmax(axis=1)])
        return np.concatenate(sums)


def why_not_screenable(record: UnitRecord) -> str | None:
    """Return the reason why the unit in `record` cannot be screened, or None if it can."""
    if record.info["family"] in STORAGE_FAMILIES:
        return "it stores values, and screening is for units that compute"
    if not record.has_netlist:
        return "its database is for replay only, and has no netlist"
    if record.info["family"] == "systolic":
        return None
    netlist = record.netlist
    if netlist.clock is not None:
        return "it has clock gates or latches, or uses both edges of its clock"
    formats = {port.format for role in "ab" for port in netlist.ports_with(role)}
    if len(formats) != 1 or not {*formats, record.info["result_format"]} <= set(FORMATS):
        return "a and b must share a floating-point format, and the result must have one"
    try:
        check_multiply_add_ports(netlist)
    except NetlistError as error:
        return str(error)
    if has_feedback(netlist, netlist.result_nets):
        return "its registers feed back, as those with an enable or a handshake do"
    return why_not_pipeline(netlist) if record.info["family"] == USER_FAMILY else None


def check_screenable(record: UnitRecord) -> None:
    """Raise `OptionError` if the unit in `record` cannot be screened."""
    if reason := why_not_screenable(record):
        raise OptionError(f"{record.info['unit']} cannot be screened: {reason}")


def circuit_of(record: UnitRecord) -> Circuit:
    """Return a simulator for the unit in `record`. Raise `OptionError` if it cannot be screened."""
    check_screenable(record)
    if record.info["family"] == "systolic":
        return _SystolicCircuit(record.netlist)
    return Circuit(record.netlist, len(record.netlist.ports_with("a")))
