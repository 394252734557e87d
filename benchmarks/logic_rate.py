"""Measure one core's peak rate of evaluating two-input gates, and our simulator's rate.

`fault_simulation.py` reports the second figure as a share of the first.
"""

import time
from typing import Any
from unittest import mock

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.faults import FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.machine import Machine, new_rows
from stuckat.gates.simulate.stimulus import Stimulus

# Six SIMD vectors of eight 64-bit words fill twelve of AVX2's sixteen registers.
_VECTORS, _WORDS = 6, 8
_TURNS = 10**7


@Kernel
def _logic_in_registers(flow: Flow, memory: Array, turns: Value) -> None:
    """In each turn, apply an XOR and an OR to every SIMD vector, without touching memory."""
    rows = memory.vectors(_WORDS)
    held = [flow.variable(rows[index], _WORDS) for index in range(_VECTORS)]
    with flow.each(turns):
        for index, vector in enumerate(held):
            vector[0] ^= held[index - 3][0]
        for index, vector in enumerate(held):
            vector[0] |= held[index - 4][0]
    for index, vector in enumerate(held):
        rows[index] = vector[0]


def peak_rate() -> float:
    """Time a loop of logic instructions that touches no memory, and return its gates a second."""
    memory = new_rows(_VECTORS)
    _logic_in_registers(memory, 1)  # compiles the kernel
    start = time.perf_counter()
    _logic_in_registers(memory, _TURNS)
    return 2 * _VECTORS * _WORDS * 64 * _TURNS / (time.perf_counter() - start)


def simulation_rate(netlist: Netlist, stimulus: Stimulus) -> tuple[float, float]:
    """Simulate all of a netlist's collapsed faults, and time only the evaluation of the gates.

    Returns:
        The number of gates that are evaluated for each input vector, over all faults, and the
        number that are evaluated in a second.
    """
    engine, listed = FastEngine(netlist), FaultList(netlist)
    run, steps, seconds = Machine.run, 0, 0.0

    def timed(machine: Machine, *arguments: Any) -> Any:
        nonlocal steps, seconds
        start = time.perf_counter()
        outputs = run(machine, *arguments)
        steps, seconds = steps + len(machine.program), seconds + time.perf_counter() - start
        return outputs

    with mock.patch.object(Machine, "run", timed):
        for batch in engine.batches(listed.faults(listed.collapsed), 1):
            for _ in engine.responses(batch, stimulus):
                pass
    return steps * BLOCK / stimulus.vectors, steps * BLOCK / seconds
