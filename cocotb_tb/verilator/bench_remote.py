"""A cocotb bench that drives whatever rows another process sends it. See `remote.py`."""

import json
import os
import shutil
from typing import Any

import cocotb
from cocotb.triggers import Timer

from stuckat.cocotb_tb.verilator.runner import bench_settings


@cocotb.test()
async def serve(dut: Any) -> None:
    settings = bench_settings()
    for path in settings["data"]:  # `initial` blocks look here, and have not run yet
        shutil.copy(path, ".")
    inputs = [dut[name] for name in settings["inputs"]]
    outputs = [dut[name] for name in settings["outputs"]]
    driven = [None] * len(inputs)
    settle = Timer(1, "step")
    with (
        os.fdopen(settings["requests"]) as requests,
        os.fdopen(settings["replies"], "w") as replies,
    ):
        for request in requests:
            results = []
            for row in json.loads(request):
                for port, value, before in zip(inputs, row, driven, strict=True):
                    if value != before:
                        port.value = value
                driven = row
                await settle
                results.append([int(port.value) for port in outputs])
            print(json.dumps(results), file=replies, flush=True)
