"""What remains of a clocked unit once its tied handshake has settled.

A valid/ready pipeline is full of loops, because each register keeps its value unless it is enabled.
With the handshake tied, every enable becomes a constant a few cycles after the reset, and no loop
carries a value any more. `steady_nets` finds those constants, and `without_steady_gates` cuts the
loops with them. `pipeline.py` checks what is left, and `multiplier.py` compiles it.

A fault can change the constants, as one does that freezes a register. So each fault is analysed by
itself. It can also bring a loop to life, so that a bit stays set once it has been set. In a unit
that has been at work, such a bit is a constant too, so the analysis starts after a warm-up.

A transition fault can change how the unit starts, but not a net that has become constant. An
*intermittent* fault, which is a transient one or a marginal defect, acts only once the healthy unit
has started. Its site may then take either value, so whatever follows from it is no longer constant.
"""

import dataclasses
import functools

import numpy as np

from stuckat.core.formats import FORMATS
from stuckat.core.seeds import normal, uniform
from stuckat.gates.netlist.constant_propagation import ConstantPropagator, NetValues
from stuckat.gates.netlist.fault_models import FAULT_TYPES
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


def _propagator(netlist: Netlist, fault: Fault, kind: str) -> ConstantPropagator:
    """Prepare to propagate constants with a source of some kind at a fault's site.

    That adds one last net.
    """
    kinds, pins = [*netlist.kinds, kind], [*netlist.fanin, ()]
    if fault.pin == GATE_OUTPUT:
        kinds[fault.gate], pins[fault.gate] = kind, ()
    else:
        old = pins[fault.gate]
        pins[fault.gate] = (*old[: fault.pin], len(netlist), *old[fault.pin + 1 :])
    return ConstantPropagator(kinds, pins, range(len(kinds)))


def _lasting_nets(netlist: Netlist, propagator: ConstantPropagator, known: NetValues) -> NetValues:
    """Find the nets that stay constant, given the present values of some resets and flip-flops."""
    unsettled = {net: value for net, value in known.items() if net not in propagator.constants}
    held = {net: value for net, value in unsettled.items() if net in netlist.idle_resets}
    state = {net: value for net, value in unsettled.items() if net in propagator.flip_flops}
    held |= {net: state[net] for net in propagator.stuck_in_state(state, held)}
    steady = {**propagator.constants, **propagator.forced_at_once(held)}
    return {net: value for net, value in steady.items() if net < len(netlist)}


@functools.lru_cache(maxsize=32)
def steady_nets(netlist: Netlist, fault: Fault | None = None) -> NetValues:
    """Find the nets that keep one value after `start_up`, whatever the inputs, while resets idle.

    Every net that is returned is truly constant, but some that are constant may be missed. The
    fault, if there is one, acts in every cycle.
    """
    if fault and fault.pin == OUTPUT_PORT:
        return steady_nets(netlist)
    has_memory, known = fault and FAULT_TYPES[fault.type].has_memory, dict(netlist.idle_resets)
    if fault is None or has_memory:
        propagator = ConstantPropagator.of(netlist)
    else:
        propagator = _propagator(netlist, fault, _CONSTANT_KINDS[fault.stuck_at])
    if netlist.flip_flops:
        states = next(_state_viewer(netlist).simulate([start_up(netlist)], fault))[-2:].tolist()
        # A late net shows its driver's value only from the second cycle in which it has that value.
        for net, before, now in zip(netlist.flip_flops, *states, strict=True):
            if before == now or not has_memory:
                known[net] = now
    return _lasting_nets(netlist, propagator, known)


@functools.lru_cache(maxsize=32)
def steady_despite(netlist: Netlist, fault: Fault) -> NetValues:
    """Find those of the healthy unit's `steady_nets` that an intermittent fault cannot change."""
    healthy = steady_nets(netlist)
    if fault.pin == OUTPUT_PORT:
        return healthy
    is_stem = fault.pin == GATE_OUTPUT
    value = healthy.get(fault.gate if is_stem else netlist.fanin[fault.gate][fault.pin])
    if value is None or FAULT_TYPES[fault.type].shows[value][value] == value:
        return healthy
    known = {net: value for net, value in healthy.items() if not (is_stem and net == fault.gate)}
    return _lasting_nets(netlist, _propagator(netlist, fault, "input"), known)


def without_steady_gates(netlist: Netlist, steady: NetValues) -> Netlist:
    """Replace the gates that drive `steady` nets with constants. Every net keeps its number."""
    kinds, fanin = list(netlist.kinds), list(netlist.fanin)
    for net, value in steady.items():
        if net >= netlist.input_bits:
            kinds[net], fanin[net] = _CONSTANT_KINDS[value], ()
    return dataclasses.replace(netlist, kinds=tuple(kinds), fanin=tuple(fanin))
