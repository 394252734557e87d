"""How many two-input gates one core can evaluate in a second, and how many our programs do."""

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

_VECTORS, _WORDS, _TURNS = 6, 8, 10**7  # six vectors fill twelve of AVX2's sixteen registers


@Kernel
def _logic_in_registers(flow: Flow, memory: Array, turns: Value) -> None:
    rows = memory.vectors(_WORDS)
    held = [flow.variable(rows[at], _WORDS) for at in range(_VECTORS)]
    with flow.each(turns):
        for at, vector in enumerate(held):
            vector[0] ^= held[at - 3][0]
        for at, vector in enumerate(held):
            vector[0] |= held[at - 4][0]
    for at, vector in enumerate(held):
        rows[at] = vector[0]


def peak_rate() -> float:
    """Give the rate of a loop of logic instructions that touches no memory."""
    memory = new_rows(_VECTORS)
    _logic_in_registers(memory, 1)
    start = time.perf_counter()
    _logic_in_registers(memory, _TURNS)
    return 2 * _VECTORS * _WORDS * 64 * _TURNS / (time.perf_counter() - start)


def simulation_rate(netlist: Netlist, stimulus: Stimulus) -> tuple[float, float]:
    """Give the gates that all faults cost for each vector, and their rate with no distilling."""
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
