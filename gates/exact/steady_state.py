"""What remains of a clocked unit once its tied handshake has settled.

A valid/ready pipeline is full of loops, because each register keeps its value unless it is enabled.
With the handshake tied, every enable becomes a constant a few cycles after the reset, and no loop
carries a value any more. `steady_nets` finds those constants, and `without_steady_gates` cuts the
loops with them. `pipeline.py` checks what is left, and `multiplier.py` compiles it.

A fault can change the constants, as one does that freezes a register. So each fault is analysed by
itself. It can also bring a loop to life, so that a bit stays set once it has been set. In a unit
that has been at work, such a bit is a constant too, so the analysis starts after a warm-up.
"""

import dataclasses
import functools

import numpy as np

from stuckat.core.formats import FORMATS
from stuckat.core.seeds import normal, uniform
from stuckat.gates.netlist.constant_propagation import ConstantPropagator, NetValues
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits, from_words
from stuckat.gates.simulate.fast import FastEngine

_CONSTANT_KINDS = ("zero", "one")
_RESET_CYCLES = 256  # and as many again after it, which is enough for a glitch filter or a pipeline
_WARM_UP_CYCLES = 1536
_WARM_UP_EXPONENTS = (-8, 2)  # the range of log2 of the operands' standard deviations


@functools.lru_cache(maxsize=32)
def start_up(netlist: Netlist) -> Bits:
    """Return the cycles that come before a model's first operands.

    They are a reset and a pause, in which all other inputs are 0, and then a warm-up on Gaussian
    operands of ordinary sizes.
    """
    bits = np.zeros((2 * _RESET_CYCLES + _WARM_UP_CYCLES, netlist.input_bits), np.uint8)
    for net, idle in netlist.idle_resets.items():
        bits[:_RESET_CYCLES, net], bits[_RESET_CYCLES:, net] = 1 - idle, idle
    low, high = _WARM_UP_EXPONENTS
    for port in netlist.operands:
        if fmt := FORMATS.get(str(port.format)):
            exponents = low + (high - low) * uniform(0, f"scale of {port.name}", _WARM_UP_CYCLES)
            values = normal(0, f"warm-up of {port.name}", _WARM_UP_CYCLES) * 2**exponents
            bits[-_WARM_UP_CYCLES:, port.nets] = from_words(fmt.encode(values), port.width)
    return bits


@functools.lru_cache(maxsize=32)
def _state_viewer(netlist: Netlist) -> FastEngine:
    """Return a simulator of the netlist whose outputs are its flip-flops."""
    state = Port(name="state", nets=netlist.flip_flops)
    return FastEngine(dataclasses.replace(netlist, outputs=(state,)))


def _propagator(netlist: Netlist, fault: Fault | None) -> ConstantPropagator:
    """Prepare to propagate constants through a netlist with a fault, which adds one last net."""
    if fault is None:
        return ConstantPropagator.of(netlist)
    stuck = len(netlist)
    kinds, pins = [*netlist.kinds, _CONSTANT_KINDS[fault.stuck_at]], [*netlist.fanin, ()]
    if fault.pin == GATE_OUTPUT:
        kinds[fault.gate], pins[fault.gate] = kinds[stuck], ()
    else:
        old = pins[fault.gate]
        pins[fault.gate] = (*old[: fault.pin], stuck, *old[fault.pin + 1 :])
    return ConstantPropagator(kinds, pins, range(len(kinds)))


@functools.lru_cache(maxsize=32)
def steady_nets(netlist: Netlist, fault: Fault | None = None) -> NetValues:
    """Find the nets that keep one value after `start_up`, whatever the inputs, while resets idle.

    Every net that is returned is truly constant, but some that are constant may be missed.
    """
    if fault and fault.pin == OUTPUT_PORT:
        return steady_nets(netlist)
    propagator = _propagator(netlist, fault)
    held = {
        net: idle for net, idle in netlist.idle_resets.items() if net not in propagator.constants
    }
    if netlist.flip_flops:
        last = next(_state_viewer(netlist).simulate([start_up(netlist)], fault))[-1]
        state = dict(zip(netlist.flip_flops, last.tolist(), strict=True))
        changing = {net: state[net] for net in state if net not in propagator.constants}
        held |= {net: state[net] for net in propagator.stuck_in_state(changing, held)}
    steady = {**propagator.constants, **propagator.forced_at_once(held)}
    return {net: value for net, value in steady.items() if net < len(netlist)}


def without_steady_gates(netlist: Netlist, steady: NetValues) -> Netlist:
    """Replace the gates that drive `steady` nets with constants. Every net keeps its number."""
    kinds, fanin = list(netlist.kinds), list(netlist.fanin)
    for net, value in steady.items():
        if net >= netlist.input_bits:
            kinds[net], fanin[net] = _CONSTANT_KINDS[value], ()
    return dataclasses.replace(netlist, kinds=tuple(kinds), fanin=tuple(fanin))
