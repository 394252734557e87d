"""Measure the memory of fused attention in exact mode, against that of torch's kernel alone.

Each case runs a causal forward and backward pass in a new process, and reports how far that raised
the process's peak memory. This needs Linux. The exit code is 1 if a target is missed.
"""

import contextlib
import functools
import multiprocessing
import os
import re
from pathlib import Path

import torch

import stuckat
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress

HEADS, FEATURES = 12, 64
LENGTHS = (1024, 2048, 4096, 8192)
CHIPS = {"clean": None, "H100": stuckat.Chip.h100(), "default chip": stuckat.Chip()}
TARGET_LENGTH, MAX_MEGABYTES = 2048, 200
MAX_GROWTH = 2.0  # from one length to the next, which is twice as long


class Attention(torch.nn.Module):
    """Causal attention, without weights."""

    forward = staticmethod(
        functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    )


def peak_megabytes() -> float:
    """Return the most memory that this process has had."""
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def added_megabytes(length: int, chip: stuckat.Chip | None) -> float:
    """Return how much memory attention takes, with its inputs, on a faulty chip or a clean one."""
    model, fault = Attention(), stuckat.open_db().sample("tensor_h100_bf16", stage="multiply")

    def both_passes(tokens: int) -> None:
        inputs = [torch.randn(1, HEADS, tokens, FEATURES, requires_grad=True) for _ in range(3)]
        output = model(*inputs)
        output.backward(output.detach())

    with stuckat.inject(model, fault, chip=chip) if chip else contextlib.nullcontext():
        both_passes(64)  # loads the kernels
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
        before = peak_megabytes()
        both_passes(length)
        return peak_megabytes() - before


def main() -> None:
    """Print the memory for each length and chip, and exit with an error if it misses a target."""
    # `make bench` tells glibc never to return memory, to steady the timings. A user's process has
    # the default settings, so the processes that are measured here get those.
    for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"):
        os.environ.pop(name, None)
    rows = []
    with (
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        progress("measuring attention", len(LENGTHS)) as advance,
    ):
        for length in LENGTHS:
            sizes = {
                name: pool.apply(added_megabytes, (length, chip)) for name, chip in CHIPS.items()
            }
            rows.append({"tokens": length} | sizes)
            advance(1)
    print(
        f"\nMemory for both passes of attention with {HEADS} heads of {FEATURES} features, in FP32."
    )
    print_table(rows, list(rows[0]), **dict.fromkeys(CHIPS, "{:.0f} MB".format))
    for name in list(CHIPS)[1:]:
        megabytes = dict(zip(LENGTHS, (row[name] for row in rows), strict=True))
        if megabytes[TARGET_LENGTH] > MAX_MEGABYTES:
            raise SystemExit(f"on the {name}, attention takes more than {MAX_MEGABYTES} MB")
        if megabytes[LENGTHS[-1]] > MAX_GROWTH * megabytes[LENGTHS[-2]]:
            raise SystemExit(f"on the {name}, attention's memory grows faster than its length")


if __name__ == "__main__":
    main()
