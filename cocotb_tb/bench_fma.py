"""The cocotb regression of the fused multiply-add's RTL, against MPFR."""

from typing import Any

import cocotb
import numpy as np
from cocotb.triggers import Timer

from stuckat.cocotb_tb import fma_cases, fma_model
from stuckat.cocotb_tb.runner import bench_settings
from stuckat.core.formats import FORMATS
from stuckat.gates.bits import Words

SETTINGS = bench_settings()
FORMAT = FORMATS[SETTINGS["format"]]


async def check(dut: Any, cases: Words) -> None:
    results = []
    settle = Timer(1, "step")
    for a, b, c in cases.T.tolist():
        dut.a_i.value, dut.b_i.value, dut.c_i.value = a, b, c
        await settle
        results.append(int(dut.y_o.value))
    got = np.array(results, dtype=np.uint64)
    if mismatch := fma_cases.describe_mismatch(FORMAT, cases, got, fma_model.fma(FORMAT, *cases)):
        raise AssertionError(mismatch)


@cocotb.test()
async def corner_cases(dut: Any) -> None:
    await check(dut, fma_cases.corner_cases(FORMAT))


@cocotb.test()
async def random_operands(dut: Any) -> None:
    await check(dut, fma_cases.random_cases(FORMAT, SETTINGS["vectors"], SETTINGS["seed"]))
