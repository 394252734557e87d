"""Check that a user's unit really is a multiply-add and, if it has a clock, a plain pipeline.

Exact mode, which sends a model's own operands through the unit's gates, relies on both facts. Ports
with the right names and formats prove neither. So the paths through the netlist are checked for
feedback and for equal delays, and the unit is simulated and compared with `a * b + addend`. The
injector runs these checks before it accepts a unit, and the extractor runs them to warn the user
early.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import NetlistError
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import uniform
from stuckat.gates.exact.steady_state import start_up, steady_nets
from stuckat.gates.exact.ungating import without_gating
from stuckat.gates.netlist.constant_propagation import NetValues
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.netlist.ordering import LoopError, topological_order
from stuckat.gates.simulate.bits import Bits, from_words, to_words
from stuckat.gates.simulate.fast import FastEngine

_LEAST_SHARE_RIGHT = 0.75  # a unit passes if this share of its results is close to the true value
_TEST_VECTORS = 256

# For each net, the fewest and the most flip-flops on a path from it to the result.
Latencies = dict[int, tuple[int, int]]


@functools.lru_cache(maxsize=32)
def with_one_clock(netlist: Netlist) -> Netlist:
    """Return a unit as plain flip-flops on one clock. Every net keeps its number.

    Raises:
        NetlistError: It has no such form. The message is the end of a sentence.
    """
    plain = without_gating(netlist)
    if plain is None:
        raise NetlistError(
            "it keeps data in latches, uses both edges of its clock, or has a clock gate that is "
            "not tied on"
        )
    return plain


def latencies(netlist: Netlist, fixed: NetValues | None = None) -> Latencies | None:
    """Find each net's latency to the result, if the result depends on it while resets are idle.

    Args:
        netlist: The unit.
        fixed: Its constant nets, if a fault makes them other than its `steady_nets`.

    Returns:
        The latencies, or None if the result depends on a feedback loop.
    """
    constants = steady_nets(netlist) if fixed is None else fixed

    def reads(net: int) -> list[int]:
        return [pin for pin in netlist.fanin[net] if pin not in constants]

    results = [net for net in netlist.result_nets if net not in constants]
    try:
        order = topological_order(results, reads, lambda _: False)
    except LoopError:
        return None
    latency_of = dict.fromkeys(results, (0, 0))
    for net in reversed(order):
        least, most = (cycles + (netlist.kinds[net] == "dff") for cycles in latency_of[net])
        for pin in reads(net):
            known = latency_of.get(pin, (least, most))
            latency_of[pin] = min(known[0], least), max(known[1], most)
    return latency_of


def _settled_outputs(netlist: Netlist, bits: Bits) -> Bits:
    """Return the outputs for each vector, once a unit without feedback has settled on it.

    A clocked unit is reset, and is then given each vector for its longest latency.
    """
    engine = FastEngine(netlist)
    if not netlist.flip_flops:
        return next(engine.simulate([bits]))
    cycles = 1 + max((most for _, most in (latencies(netlist) or {}).values()), default=0)
    before, repeated = start_up(netlist), np.repeat(bits, cycles, axis=0)
    repeated[:, list(netlist.idle_resets)] = list(netlist.idle_resets.values())
    return next(engine.simulate([np.vstack([before, repeated])]))[
        len(before) + cycles - 1 :: cycles
    ]


def _operand_values(netlist: Netlist, role: str, bits: Bits) -> NDArray[np.float64]:
    """Decode the input ports that have one role, giving (ports, vectors) values."""
    ports = netlist.ports_with(role)
    values = [FORMATS[str(port.format)].decode(to_words(bits[:, port.nets])) for port in ports]
    return np.reshape(values, (len(ports), len(bits)))


def why_not_multiply_add(netlist: Netlist, bits: Bits) -> str | None:
    """Compare a unit that has no feedback with `a * b + addend`, on the input vectors `bits`.

    Returns:
        None if it is close on most vectors. Otherwise a description of how it differs, worded to
        follow the unit's name: "does not compute ...".
    """
    a, b, c = (_operand_values(netlist, role, bits) for role in ("a", "b", "addend"))
    fmt, outputs = netlist.result_format, _settled_outputs(netlist, bits)
    actual = fmt.decode(to_words(outputs[:, netlist.output_bits("result")]))
    with np.errstate(invalid="ignore"):
        terms = np.vstack([a * b, c])
        exact, size = terms.sum(axis=0), np.abs(terms).sum(axis=0)
        # Leave out vectors whose addend is so large that it would hide wrong products.
        products_matter = np.abs(c).sum(axis=0) < 0.75 * size
        usable = products_matter & (size > fmt.smallest_normal) & (size < fmt.largest)
        wrong = usable & ~(np.abs(actual - exact) <= size * max(2.0**-fmt.man_bits, 0.02))
    if wrong.sum() <= (1 - _LEAST_SHARE_RIGHT) * usable.sum():
        return None
    first, idle = int(wrong.argmax()), netlist.idle_resets if netlist.flip_flops else {}
    resets = [
        f"{port.name} at {idle[port.nets[0]]}" for port in netlist.inputs if port.nets[0] in idle
    ]
    condition = f" with the reset {' and '.join(resets)}" if resets else ""
    formula = "a * b" + " + addend" * len(c)  # one term for each addend port, if there is any
    return (
        f"does not compute {formula}{condition}: {wrong.sum():,} of "
        f"{usable.sum():,} results are far off, and on vector {first} it gives {actual[first]:.4g} "
        f"for {exact[first]:.4g}"
    )


def _make_test_vectors(netlist: Netlist) -> Bits:
    """Make test vectors with exactly one non-zero product, and an addend of a similar size.

    Neither can then hide an error in the other.
    """
    bits = np.zeros((_TEST_VECTORS, netlist.input_bits), np.uint8)
    for role in ("a", "b", "addend"):
        ports = netlist.ports_with(role)
        size, sign = uniform(0, f"multiply-add {role}", 2 * _TEST_VECTORS).reshape(2, -1)
        values = np.copysign(1 + size, sign - 0.5) * (1.5 if role == "addend" else 1)
        for index, port in enumerate(ports):
            port_values = np.where(np.arange(_TEST_VECTORS) % len(ports) == index, values, 0.0)
            bits[:, port.nets] = from_words(
                FORMATS[str(port.format)].encode(port_values), port.width
            )
    return bits


def _why_not_aligned(netlist: Netlist, latency_of: Latencies) -> str | None:
    """Say how the result mixes operands from different cycles, or return None if it does not.

    As in a real FMA, the addend may enter later than the factors, and one product later than
    another.
    """

    def cycles(*ports: Port) -> set[int]:
        return {count for port in ports for net in port.nets for count in latency_of.get(net, ())}

    pairs = list(zip(netlist.ports_with("a"), netlist.ports_with("b"), strict=True))
    addends = netlist.ports_with("addend")
    for ports in (*pairs, addends):
        counts = cycles(*ports)
        if len(counts) > 1:
            names = " and ".join(port.name for port in ports)
            return f"it takes {names} from both {min(counts)} and {max(counts)} cycles before"
    longest = max(cycles(*(port for pair in pairs for port in pair)), default=0)
    if max(cycles(*addends), default=0) > longest:
        return f"it takes {addends[0].name} from an earlier cycle than the factors"
    return None


def mixes_operations(netlist: Netlist, fixed: NetValues, gate: int) -> bool:
    """Tell whether one cycle's error at a gate can reach several of the operations in a pipeline.

    That includes an error that gives one operation the operands of another. `fixed` holds the nets
    that are constant in spite of the error, and must cut every loop that the result depends on.
    """
    latency_of = latencies(netlist, fixed)
    assert latency_of is not None
    least, most = latency_of.get(gate, (0, 0))
    return least != most or _why_not_aligned(netlist, latency_of) is not None


@functools.lru_cache(maxsize=32)
def why_not_pipeline(netlist: Netlist) -> str | None:
    """Say why a unit with a multiply-add's ports cannot sum dot products, or return None if it can.

    The check makes its own vectors, because those that the user chose may not show wrong
    arithmetic.
    """
    if netlist.flip_flops:
        latency_of = latencies(netlist)
        if latency_of is None:
            return "it is more than a pipeline: its result depends on state that feeds back"
        if reason := _why_not_aligned(netlist, latency_of):
            return f"its result depends on earlier operands: {reason}"
    reason = why_not_multiply_add(netlist, _make_test_vectors(netlist))
    return f"it {reason}" if reason else None
