"""The cocotb bench that drives whatever rows of inputs another process sends it.

It runs inside the simulator, and `remote.py` is the other end of its two pipes. Each request is a
line of JSON that lists rows, and a row holds one value for each input port. The reply lists the
values of the output ports after each row.
"""

import json
import os
import shutil
from typing import Any

import cocotb
from cocotb.triggers import Timer

from stuckat.cocotb_tb.verilator.settings import bench_settings


@cocotb.test()
async def serve(dut: Any) -> None:
    """Answer requests until the pipe is closed."""
    settings = bench_settings()
    # The design's `initial` blocks have not run yet, and will look for memory files in this folder.
    for path in settings["data"]:
        shutil.copy(path, ".")
    inputs = [dut[name] for name in settings["inputs"]]
    outputs = [dut[name] for name in settings["outputs"]]
    strobe, level = dut[settings["strobe"]] if settings["strobe"] else None, 0
    previous_row = [None] * len(inputs)
    settle = Timer(1, "step")
    with (
        os.fdopen(settings["requests"]) as requests,
        os.fdopen(settings["replies"], "w") as replies,
    ):
        for request in requests:
            results = []
            for row in json.loads(request):
                for port, value, previous in zip(inputs, row, previous_row, strict=True):
                    if value != previous:
                        port.value = value
                previous_row = row
                if strobe is not None:
                    level ^= 1
                    strobe.value = level
                await settle
                results.append([int(port.value) for port in outputs])
            print(json.dumps(results), file=replies, flush=True)
