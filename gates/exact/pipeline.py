"""Checking that a user's unit is a multiply-add, and with a clock, a plain pipeline of one.

Ports with the right names and formats prove neither, and exact mode relies on both.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import FORMATS
from stuckat.core.seeds import uniform
from stuckat.gates.netlist.constants import Forcing
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.netlist.ordering import LoopError, walk_back
from stuckat.gates.simulate.bits import Bits, from_words, to_words
from stuckat.gates.simulate.fast import FastEngine

_LEAST_SHARE_RIGHT = 0.75
_PROBES = 256

Latencies = dict[int, tuple[int, int]]  # for a net, the fewest and the most flip-flops on a path


def latencies(netlist: Netlist) -> Latencies | None:
    """Give the latencies to the result from each net that it depends on while no reset acts.

    Give None if the result depends on a feedback loop.
    """
    forcing = Forcing.of(netlist)
    fixed = forcing.held(netlist.idle_resets).keys() | forcing.constants.keys()

    def reads(net: int) -> list[int]:
        return [pin for pin in netlist.fanin[net] if pin not in fixed]

    results = [net for net in netlist.result_nets if net not in fixed]
    try:
        order = walk_back(results, reads, lambda _: False)
    except LoopError:
        return None
    found = dict.fromkeys(results, (0, 0))
    for net in reversed(order):
        least, most = (cycles + (netlist.kinds[net] == "dff") for cycles in found[net])
        for pin in reads(net):
            known = found.get(pin, (least, most))
            found[pin] = min(known[0], least), max(known[1], most)
    return found


def _settled_outputs(netlist: Netlist, bits: Bits) -> Bits:
    """Hold each vector, with the resets idle, until a unit without feedback has settled."""
    engine = FastEngine(netlist)
    if not netlist.flip_flops:
        return next(engine.simulate([bits]))
    cycles = 1 + max((most for _, most in (latencies(netlist) or {}).values()), default=0)
    # First the constants settle, such as those in a reset's synchroniser.
    start = min(len(netlist.flip_flops), _PROBES)
    held = np.repeat(bits, [start + cycles, *[cycles] * (len(bits) - 1)], axis=0)
    held[:, list(netlist.idle_resets)] = list(netlist.idle_resets.values())
    return next(engine.simulate([held]))[start + cycles - 1 :: cycles]


def _values(netlist: Netlist, role: str, bits: Bits) -> NDArray[np.float64]:
    """Decode the operands with one role: (operands, vectors)."""
    ports = netlist.ports_with(role)
    values = [FORMATS[str(port.format)].decode(to_words(bits[:, port.nets])) for port in ports]
    return np.reshape(values, (len(ports), len(bits)))


def why_not_multiply_add(netlist: Netlist, bits: Bits) -> str | None:
    """Say how a unit without feedback is far from `a * b + addend` on some input vectors."""
    a, b, c = (_values(netlist, role, bits) for role in ("a", "b", "addend"))
    fmt, outputs = netlist.result_format, _settled_outputs(netlist, bits)
    got = fmt.decode(to_words(outputs[:, netlist.output_bits("result")]))
    with np.errstate(invalid="ignore"):
        terms = np.vstack([a * b, c])
        exact, size = terms.sum(axis=0), np.abs(terms).sum(axis=0)
        # A large addend would hide what becomes of the products.
        telling = np.abs(c).sum(axis=0) < 0.75 * size
        usable = telling & (size > fmt.smallest_normal) & (size < fmt.largest)
        wrong = usable & ~(np.abs(got - exact) <= size * max(2.0**-fmt.man_bits, 0.02))
    if wrong.sum() <= (1 - _LEAST_SHARE_RIGHT) * usable.sum():
        return None
    first, idle = int(wrong.argmax()), netlist.idle_resets if netlist.flip_flops else {}
    held = [
        f"{port.name} at {idle[port.nets[0]]}" for port in netlist.inputs if port.nets[0] in idle
    ]
    condition = f" with the reset {' and '.join(held)}" if held else ""
    return (
        f"does not compute a * b{' + addend' * len(c)}{condition}: {wrong.sum():,} of "
        f"{usable.sum():,} results are far off, and on vector {first} it gives {got[first]:.4g} "
        f"for {exact[first]:.4g}"
    )


def _probes(netlist: Netlist) -> Bits:
    """Give vectors with one product and an addend of like size, so that neither hides the other."""
    bits = np.zeros((_PROBES, netlist.input_bits), np.uint8)
    for role in ("a", "b", "addend"):
        ports = netlist.ports_with(role)
        size, sign = uniform(0, f"multiply-add {role}", 2 * _PROBES).reshape(2, -1)
        values = np.copysign(1 + size, sign - 0.5) * (1.5 if role == "addend" else 1)
        for at, port in enumerate(ports):
            own = np.where(np.arange(_PROBES) % len(ports) == at, values, 0.0)
            bits[:, port.nets] = from_words(FORMATS[str(port.format)].encode(own), port.width)
    return bits


def _why_not_aligned(netlist: Netlist, found: Latencies) -> str | None:
    """An addend may enter after the factors, and one product after another, as in a real FMA."""

    def cycles(*ports: Port) -> set[int]:
        return {count for port in ports for net in port.nets for count in found.get(net, ())}

    pairs = list(zip(netlist.ports_with("a"), netlist.ports_with("b"), strict=True))
    addends = netlist.ports_with("addend")
    for ports in (*pairs, addends):
        if len(counts := cycles(*ports)) > 1:
            names = " and ".join(port.name for port in ports)
            return f"it takes {names} from both {min(counts)} and {max(counts)} cycles before"
    longest = max(cycles(*(port for pair in pairs for port in pair)), default=0)
    if max(cycles(*addends), default=0) > longest:
        return f"it takes {addends[0].name} from an earlier cycle than the factors"
    return None


@functools.lru_cache(maxsize=32)
def why_not_pipeline(netlist: Netlist) -> str | None:
    """Say why a unit with a multiply-add's ports cannot sum a matmul's products step by step.

    It uses operands of its own, since those that the unit was extracted with may show little.
    """
    if netlist.flip_flops:
        if (found := latencies(netlist)) is None:
            return "it is more than a pipeline: its result depends on state that feeds back"
        if reason := _why_not_aligned(netlist, found):
            return f"its result depends on earlier operands: {reason}"
    reason = why_not_multiply_add(netlist, _probes(netlist))
    return reason and f"it {reason}"
