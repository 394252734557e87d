"""The cocotb bench that compares any unit's RTL with its model, on one suite of inputs."""

import json
from pathlib import Path
from typing import Any

import cocotb
from cocotb.triggers import Timer

from stuckat.cocotb_tb.verilator.rtl_ports import Columns, describe_mismatch
from stuckat.cocotb_tb.verilator.runner import bench_settings


@cocotb.test()
async def matches_the_model(dut: Any) -> None:
    settings = bench_settings()
    inputs, expected = json.loads(Path(settings["suite"]).read_bytes())
    clock = dut[settings["clock"]] if settings["clock"] else None
    driven = [dut[port] for port in inputs]
    got: Columns = {port: [] for port in expected}
    settle = Timer(1, "step")
    for row in zip(*inputs.values(), strict=True):
        for port, value in zip(driven, row, strict=True):
            port.value = value
        await settle
        for name, values in got.items():
            values.append(int(dut[name].value))
        if clock is not None:
            clock.value = 1
            await settle
            clock.value = 0
    if mismatch := describe_mismatch(inputs, got, expected):
        raise AssertionError(mismatch)
