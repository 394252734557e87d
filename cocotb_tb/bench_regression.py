"""The cocotb bench that compares a built-in unit's RTL with the unit's Python model.

The bench runs inside the simulator. `regression.py` starts it once for each suite (a named list of
test inputs), and passes it a JSON file. The file holds the inputs, and the outputs that the model
expects. Both map each port's name to its values, one for each row (a vector or a clock cycle).
"""

import json
from pathlib import Path
from typing import Any

import cocotb
from cocotb.triggers import Timer

from stuckat.cocotb_tb.verilator.rtl_ports import Columns, describe_mismatch
from stuckat.cocotb_tb.verilator.settings import bench_settings


@cocotb.test()
async def matches_the_model(dut: Any) -> None:
    """Drive each row of inputs, read the outputs before the clock's edge, and compare them all."""
    settings = bench_settings()
    inputs, expected = json.loads(Path(settings["suite"]).read_bytes())
    clock = dut[settings["clock"]] if settings["clock"] else None
    input_ports = [dut[port] for port in inputs]
    actual: Columns = {port: [] for port in expected}
    settle = Timer(1, "step")
    for row in zip(*inputs.values(), strict=True):
        for port, value in zip(input_ports, row, strict=True):
            port.value = value
        await settle
        for name, values in actual.items():
            values.append(int(dut[name].value))
        if clock is not None:
            clock.value = 1
            await settle
            clock.value = 0
    if mismatch := describe_mismatch(inputs, actual, expected):
        raise AssertionError(mismatch)
