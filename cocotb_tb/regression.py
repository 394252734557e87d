"""Checking a unit's RTL, and its netlist, against the unit's independent model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stuckat.cocotb_tb.build import build_rtl
from stuckat.cocotb_tb.runner import Bench
from stuckat.core.errors import require_extra
from stuckat.core.formats import FORMATS, Format
from stuckat.core.progress import progress
from stuckat.gates.bits import Words, from_words, to_words
from stuckat.gates.fast import FastEngine
from stuckat.gates.netlist import Netlist
from stuckat.gates.units import Design

RTL_VECTORS = 20_000
NETLIST_VECTORS = 1_000_000
_CHUNK = 1 << 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Check:
    unit: str
    check: str
    vectors: int
    failure: str | None


def check_rtl(design: Design, *, seed: int, vectors: int = RTL_VECTORS) -> list[Check]:
    """Run the cocotb regression: every corner case, and `vectors` random ones."""
    require_extra("rtl", "gmpy2")
    from stuckat.cocotb_tb.fma_cases import corner_cases

    simulator = build_rtl(design)
    settings = {"format": design.format, "seed": seed, "vectors": vectors}
    with progress(f"{design.name}: running the cocotb regression"):
        verdicts = Bench(simulator, f"stuckat.cocotb_tb.bench_{design.family}", settings).finish()
    sizes = {"corner_cases": corner_cases(FORMATS[design.format]).shape[1]}
    return [
        Check(
            unit=design.name,
            check=f"RTL, {verdict.test.replace('_', ' ')}",
            vectors=sizes.get(verdict.test, vectors),
            failure=verdict.failure,
        )
        for verdict in verdicts
    ]


def _every_input(fmt: Format) -> Iterator[tuple[Words, Words]]:
    from stuckat.cocotb_tb.fma_model import fma_table

    for a, expected in enumerate(fma_table(fmt)):
        b, c = np.indices(expected.shape, dtype=np.uint64).reshape(2, -1)
        yield np.stack([np.full_like(b, a), b, c]), expected.ravel()


def _sampled_inputs(fmt: Format, cases: Words) -> Iterator[tuple[Words, Words]]:
    from stuckat.cocotb_tb.fma_model import fma

    for start in range(0, cases.shape[1], _CHUNK):
        chunk = cases[:, start : start + _CHUNK]
        yield chunk, fma(fmt, *chunk)


def check_netlist(design: Design, netlist: Netlist, *, seed: int) -> Check:
    """Check the gates on every input of an 8-bit format, or on corners and a million more."""
    require_extra("rtl", "gmpy2")
    from stuckat.cocotb_tb import fma_cases

    fmt = FORMATS[design.format]
    if fmt.width == 8:
        name, total, chunks = "every input", 1 << 3 * fmt.width, _every_input(fmt)
    else:
        random = fma_cases.random_cases(fmt, NETLIST_VECTORS, seed)
        sample = np.hstack([fma_cases.corner_cases(fmt), random])
        name, total, chunks = "corners and random", sample.shape[1], _sampled_inputs(fmt, sample)
    engine = FastEngine(netlist)
    checked, failure = 0, None
    with progress(f"{design.name}: checking the netlist", total) as advance:
        for cases, expected in chunks:
            vectors = np.hstack([from_words(operand, fmt.width) for operand in cases])
            got = to_words(engine.evaluate(vectors))
            checked += len(got)
            advance(len(got))
            if failure := fma_cases.describe_mismatch(fmt, cases, got, expected):
                break
    return Check(unit=design.name, check=f"netlist, {name}", vectors=checked, failure=failure)
