"""An ordinary cocotb testbench for `mac_peripheral.sv`. It knows nothing of stuckat."""

import random
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge

OPERANDS, SUM = 0x4000, 0x4004
MASK = 2**24 - 1


async def access(dut: Any, address: int, data: int | None = None) -> None:
    """Write `data` to an address, or start a read if there is none."""
    dut.request_i.value = 1
    dut.write_i.value = data is not None
    dut.address_i.value = address
    dut.wdata_i.value = data or 0
    await RisingEdge(dut.clk_i)
    dut.request_i.value = 0


@cocotb.test()
async def dot_products(dut: Any) -> None:
    """Compute 50 dot products, each on top of a bias, and check their sums."""
    rng = random.Random(0)
    Clock(dut.clk_i, 10, "ns").start()
    dut.rst_ni.value = 0
    dut.request_i.value = 0
    await ClockCycles(dut.clk_i, 3)
    dut.rst_ni.value = 1

    for _ in range(50):
        expected = rng.getrandbits(24)
        await access(dut, SUM, expected)
        for _ in range(8):
            a, b = rng.randint(-128, 127), rng.randint(-128, 127)
            await access(dut, OPERANDS, (a & 0xFF) << 8 | b & 0xFF)
            expected += a * b
        await access(dut, SUM)
        await RisingEdge(dut.clk_i)
        assert dut.rdata_o.value == expected & MASK
