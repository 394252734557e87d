"""The interface of a faulty multiply-add unit in exact mode, and its simplest implementation.

In exact mode, a model's own operands go through the faulty gates. A core of the simulated chip is a
grid of *cells*, each of which computes some outputs of a matmul (see `tiling.py`). The injector
asks a unit which cells its fault can affect, and then for those cells' dot products with the fault
and without.

`FeedbackUnit` implements this for FMAs, tensor cores and users' units, whose result is fed back
from outside as the next addend. `systolic/` implements it for systolic arrays.
"""

import functools
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, Place
from stuckat.core.errors import NetlistError, join_names
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.exact.acting import Acting, Duty
from stuckat.gates.exact.arithmetic import Arithmetic, Fused
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.dot_products import FaultyGates, Sums
from stuckat.gates.exact.pipeline import mixes_operations
from stuckat.gates.exact.schedule import has_feedback
from stuckat.gates.exact.steady_state import steady_despite, steady_nets, without_steady_gates
from stuckat.gates.exact.step import Layout, step_code
from stuckat.gates.exact.straight_line import Program, StraightCode
from stuckat.gates.exact.tensor_core import TensorCore
from stuckat.gates.exact.tiling import Cells, Tiling
from stuckat.gates.netlist.constant_propagation import NetValues
from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist

_TENSOR_CORES = {
    "tensor_h100_fp16": TensorCore(FORMATS["fp16"], 16, 25, 23, -133),
    "tensor_h100_bf16": TensorCore(FORMATS["bf16"], 16, 25, 23, -133),
    "tensor_h100_e4m3": TensorCore(FORMATS["e4m3"], 32, 13, 13, -133),
    "tensor_h100_e5m2": TensorCore(FORMATS["e5m2"], 32, 13, 13, -133),
    "tensor_a100_fp16": TensorCore(FORMATS["fp16"], 8, 24, 23, -132),
    "tensor_a100_bf16": TensorCore(FORMATS["bf16"], 8, 24, 23, -132),
}
# The tests show that these netlists give the bits of their `Arithmetic`. Any other netlist, even
# another revision of the same unit, gets its fault-free sums from its own gates.
EXACT_NETLISTS = frozenset(
    {
        "fma_fp32.5a0344",
        "tensor_h100_fp16.015ced",
        "tensor_h100_bf16.6a0328",
        "tensor_h100_e4m3.2bdd25",
        "tensor_h100_e5m2.758266",
    }
)


@dataclass(slots=True)
class Carry:
    """What a faulty core keeps from one run of a matmul's tiles to the next.

    A matmul can be computed in several calls of `MultiplyAddUnit.sums`, each on the core's next run
    of whole tiles. If they share one new `Carry`, they give the bits of a single call. A run whose
    cells all lie beyond the matrix's edges has no outputs, but must not be skipped, because it can
    change what the cells keep.

    Attributes:
        totals: The (rows, columns) bit patterns that the last tile left in the cells. It is None
            before the first tile, and stays None if the fault keeps nothing between tiles.
        dot_products: How many dot products have been numbered, so that a `Duty` with one key can go
            on drawing where it left off.
    """

    totals: NDArray[np.uint32] | None = None
    dot_products: int = 0


class MultiplyAddUnit(Protocol):
    """A unit with one fault, which computes dot products.

    Attributes:
        formats: The formats of A and of B. Both operands' patterns are passed in the integer type
            of the wider format.
        result: The format of the sums.
        products: How many products the unit adds to a sum at once.
    """

    formats: tuple[Format, Format]
    result: Format
    products: int

    def __hash__(self) -> int:
        """Let a unit be part of a cache's key."""

    def cells(self, chip: Chip, place: Place) -> Cells:
        """Return the cells of the faulty core whose results may change, for a fault at `place`."""

    def operations(self, tiling: Tiling, length: int) -> int:
        """Count the operations of a tiling in which the fault can act, for `length` products."""

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
        acting: Acting = None,
    ) -> Sums:
        """Compute a tiling's outputs, with the fault and without.

        An output in which the fault never acts may be left out, and then both its sums are 0.

        Args:
            tiling: The outputs of the cells that the fault may change.
            operands: The bit patterns of A's and B's rows, as `FaultyGates.sums` takes them.
            length: The number of products in a dot product.
            threads: The most threads to use.
            carry: What the matmul's earlier tiles left, which this call updates. Without it, the
                tiling's first tile is the matmul's first.
            acting: The operations in which the fault acts. A `Once` counts those of this call.
        """


def check_multiply_add_ports(netlist: Netlist) -> None:
    """Check that a netlist has the ports of `a * b + addend`, and no other inputs but resets.

    Raises:
        NetlistError: It does not. The message gives the reason, as the end of a sentence that the
            caller begins.
    """
    roles = {role: netlist.ports_with(role) for role in ("a", "b", "addend", "reset", "reset_n")}
    driven = {net for ports in roles.values() for port in ports for net in port.nets}
    undriven = [port.name for port in netlist.inputs if not driven.issuperset(port.nets)]
    if not (roles["a"] and roles["addend"]):
        missing = join_names([role for role in ("a", "b", "addend") if not roles[role]])
        raise NetlistError(
            f"that needs a floating-point a * b + addend, and no port has the role {missing}; "
            "replay it instead, or if it has such operands, extract it again with --role"
        )
    if roles["addend"][0].format != netlist.result_format.name:
        raise NetlistError("its result cannot be its next addend, since their formats differ")
    if any(len({port.format for port in roles[role]}) > 1 for role in "ab"):
        raise NetlistError("its operands with one role have several formats")
    if undriven:
        raise NetlistError(
            f"a matmul has no values for {join_names(undriven, 5)}; fix them with --tie"
        )


def _operand_formats(netlist: Netlist) -> tuple[Format, Format]:
    a, b = (FORMATS[str(netlist.ports_with(role)[0].format)] for role in "ab")
    return a, b


def arithmetic_of(netlist: Netlist) -> Arithmetic:
    """Choose the arithmetic that is most likely to give a multiply-add unit's fault-free bits."""
    fused = Fused(_operand_formats(netlist), netlist.result_format, len(netlist.ports_with("a")))
    core = _TENSOR_CORES.get(netlist.unit)
    # A user's design may have the name of a tensor core, and other ports.
    return (
        core if core and fused == Fused((core.fmt, core.fmt), core.result, core.products) else fused
    )


@functools.lru_cache(maxsize=32)
def _has_loops(netlist: Netlist) -> bool:
    return bool(netlist.flip_flops) and has_feedback(netlist, netlist.result_nets)


def _cut_nets(netlist: Netlist) -> NetValues:
    """Return the constant nets that cut a unit's loops, such as those of a tied handshake."""
    return steady_nets(netlist) if _has_loops(netlist) else {}


def _steady_with(netlist: Netlist, fault: Fault, *, is_marginal: bool) -> NetValues:
    """Return the nets of a clocked unit that are constant in spite of a fault."""
    if is_marginal or not fault.model.is_permanent:
        return steady_despite(netlist, fault)
    return steady_nets(netlist, fault)


def why_fault_cannot_run(netlist: Netlist, fault: Fault, *, is_marginal: bool) -> str | None:
    """Say why a fault keeps a pipeline from computing each operation by itself, or return None.

    Args:
        netlist: A unit that is a plain pipeline while it is healthy.
        fault: One of its faults.
        is_marginal: Whether the fault acts in only some operations.
    """
    # A fault that is the same in every cycle treats all the operations in the pipeline alike.
    is_constant = fault.model.is_permanent and not (is_marginal or fault.model.has_memory)
    if not netlist.flip_flops or (is_constant and not _has_loops(netlist)):
        return None
    steady = _steady_with(netlist, fault, is_marginal=is_marginal)
    if steady == steady_nets(netlist):
        return None
    if has_feedback(without_steady_gates(netlist, steady), netlist.result_nets):
        return (
            "this fault makes a register keep earlier values, so that a result depends on the "
            "operands before it"
        )
    if not is_constant and mixes_operations(netlist, steady, fault.gate):
        return (
            "this fault is in a reset or a control signal, where one wrong cycle affects several "
            "of the operations in the pipeline"
        )
    return None


def _step_code(netlist: Netlist, cut_nets: NetValues) -> StraightCode:
    ports = netlist.ports_with("a") + netlist.ports_with("b")
    bits = max(port.width for port in ports)
    operands: list[int | None] = []
    for port in ports:
        operands += port.nets
        operands += [None] * (bits - port.width)  # pad a narrower operand to the common width
    total, outputs = netlist.ports_with("addend")[0].nets, netlist.result_nets
    cut = without_steady_gates(netlist, cut_nets) if cut_nets else netlist
    try:
        return step_code(cut, operands, total, outputs)
    except NetlistError as error:
        raise NetlistError(f"it is more than a pipeline: {error}") from None


@functools.lru_cache(maxsize=32)
def feedback_chains(netlist: Netlist) -> StraightCode:
    """Prepare a netlist's gates to sum dot products, with its result as its next addend.

    Raises:
        NetlistError: The netlist lacks a multiply-add's ports, or its state feeds back.
    """
    check_multiply_add_ports(netlist)
    return _step_code(netlist, _cut_nets(netlist))


def _faulty_program(netlist: Netlist, fault: Fault, *, is_marginal: bool) -> Program:
    """Compile a multiply-add unit with a fault, for which `why_fault_cannot_run` gives None."""
    code, cut_nets = feedback_chains(netlist), _cut_nets(netlist)
    if fault.pin == OUTPUT_PORT:  # For a fault on an output, `gate` is the output bit's number.
        bits = netlist.output_bits("result")
        if fault.gate not in bits:
            return code.fault_free
        return code.with_faulty_output(bits.index(fault.gate), fault.type)
    faulty_nets = _steady_with(netlist, fault, is_marginal=is_marginal) if cut_nets else {}
    # Most faults leave the constants as they were, and can share the fault-free machine code.
    if not cut_nets.items() <= faulty_nets.items():
        code, cut_nets = _step_code(netlist, faulty_nets), faulty_nets
    is_replaced = fault.gate in cut_nets and fault.gate >= netlist.input_bits
    return code.fault_free if is_replaced else code.with_fault(fault)


class FeedbackUnit:
    """An FMA or a dot-product unit with one fault, whose result is its next addend.

    A pipelined unit is given each step's operands until it settles, because the next step must wait
    for the sum in any case. Its flip-flops can therefore be treated as wires, and a tied
    handshake as constants. For a transition fault, the cycle before is the step before, as it is
    in a pipeline that takes an operation in every cycle.
    """

    def __init__(self, netlist: Netlist, fault: Fault) -> None:
        self._netlist, self._fault, self._code = netlist, fault, feedback_chains(netlist)
        arithmetic = arithmetic_of(netlist)
        self.formats, self.result = _operand_formats(netlist), netlist.result_format
        self.products = arithmetic.products
        number_bits, is_exact = max(f.width for f in self.formats), netlist.name in EXACT_NETLISTS
        self._layout = Layout(arithmetic, is_exact, self._code.words, number_bits, idle=0)

    def _compiled(self, *, is_marginal: bool) -> FaultyGates:
        faulty = _faulty_program(self._netlist, self._fault, is_marginal=is_marginal)
        return FaultyGates(self._code, faulty, self._layout)

    @functools.cached_property
    def _gates(self) -> FaultyGates:
        return self._compiled(is_marginal=False)

    @functools.cached_property
    def _marginal_gates(self) -> FaultyGates:
        """The gates for a `Duty`. They differ only where a fault changes how loops are cut."""
        return self._compiled(is_marginal=True) if _has_loops(self._netlist) else self._gates

    def operations(self, tiling: Tiling, length: int) -> int:
        return len(tiling.output_lanes) * -(-length // self.products)

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        return Cells((row,), (column,))

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
        acting: Acting = None,
    ) -> Sums:
        if not isinstance(acting, Duty) or acting.chance == 1:
            return self._gates.sums(tiling, operands, length, threads, acting)
        numbers = None
        if carry:
            numbers = np.arange(carry.dot_products, carry.dot_products + len(tiling.output_lanes))
            carry.dot_products += len(numbers)
        return self._marginal_gates.sums(tiling, operands, length, threads, acting, numbers)
