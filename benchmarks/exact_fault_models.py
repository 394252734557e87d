"""Measure what transition faults, transient faults and marginal defects cost in exact mode.

Each figure is a time with such faults, divided by the time with stuck-at faults at the same sites.
The first table times whole runs of a short language model. The second times only the faulty unit's
sums, which is where the fault models differ, and so is the stricter test. Times are CPU seconds on
one core. The exit code is 1 if a figure is above the target.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from exact_gates import LAYERS, calls_for

import stuckat
from language_model import WORKLOADS, Workload, build_model
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from stuckat.gates.exact.acting import Acting, Duty, Once
from stuckat.gates.exact.storage import Storage
from stuckat.gates.netlist.fault_models import STUCK_AT, TRANSIENT, TRANSITION, FaultModel
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, fault_id, fault_of
from stuckat.injector.hardware import unit_of
from stuckat.signatures_db.signature import record_of

MAX_RATIO = 1.2
UNITS = ("tensor_h100_bf16", "systolic_bf16", "fma_bf16")
CHIPS = {"small": stuckat.Chip(), "H100": stuckat.Chip.h100()}
ROUNDS = 3
TOKENS, HEADS, CONTEXT, FEATURES = 256, 9, 128, 64
# The (batch, m, n, k) of one block's matmuls. Training has each layer's two gradients too.
MATMULS = {
    "training": [
        *((1, TOKENS, n, k) for k, n in LAYERS),
        *((1, TOKENS, k, n) for k, n in LAYERS),
        *((1, n, k, TOKENS) for k, n in LAYERS),
        *[(HEADS * TOKENS // CONTEXT, CONTEXT, CONTEXT, FEATURES)] * 2,
        *[(HEADS * TOKENS // CONTEXT, CONTEXT, FEATURES, CONTEXT)] * 4,
    ],
    "decoding": [
        *((1, 1, n, k) for k, n in LAYERS),
        (HEADS, 1, CONTEXT, FEATURES),
        (HEADS, 1, FEATURES, CONTEXT),
    ],
}


class Variant(NamedTuple):
    """A fault model, and the share of the operations in which its fault acts."""

    model: FaultModel
    duty: float = 1.0


BASELINE = "stuck-at"
VARIANTS = {
    BASELINE: Variant(STUCK_AT),
    "transition": Variant(TRANSITION),
    "transient": Variant(TRANSIENT),
    **{f"duty {duty:g}": Variant(STUCK_AT, duty) for duty in (0.5, 0.1, 1e-2, 1e-3, 1e-6)},
    "transition, 0.5": Variant(TRANSITION, 0.5),
    "transition, 0.01": Variant(TRANSITION, 0.01),
}
# Whole runs take longer, so they are timed with fewer units and variants.
RUN_UNITS, RUN_VARIANTS = UNITS[:2], (BASELINE, "transition", "transient", "duty 0.1", "duty 1e-06")
Timer = Callable[[], float]  # does some work once, and returns its CPU seconds

compiled = functools.cache(unit_of)


def id_in(model: FaultModel, stuck: stuckat.Signature) -> str:
    """Name the fault of a model that is most like a stuck-at fault, at its site or on its net."""
    fault, netlist = fault_of(stuck.id), record_of(stuck).netlist
    if model is TRANSIENT:
        net = fault.gate
        if fault.pin != GATE_OUTPUT:
            net = (
                netlist.output_nets[net]
                if fault.pin == OUTPUT_PORT
                else netlist.fanin[net][fault.pin]
            )
        fault = Fault(net, GATE_OUTPUT, 0)
    return fault_id(netlist.name, fault._replace(type=model.types[fault.type]))


def cpu_seconds(work: Callable[[], object]) -> float:
    """Call a function, and return the CPU time that it took."""
    start = time.process_time()
    work()
    return time.process_time() - start


def whole_run(
    workload: Workload, chip: stuckat.Chip, site: stuckat.Signature, variant: Variant
) -> Timer:
    """Prepare to time a workload with a fault."""
    (model, optimizer, work), identifier = workload, id_in(variant.model, site)
    run = stuckat.inject(
        model, identifier, optimizer=optimizer, chip=chip, mode="exact", duty=variant.duty
    )

    def timer() -> float:
        with run:
            return cpu_seconds(work)

    return timer


def sums_alone(kind: str, chip: stuckat.Chip, site: stuckat.Signature, variant: Variant) -> Timer:
    """Prepare to time a faulty unit's sums. A transient fault acts once in every matmul."""
    unit = compiled(record_of(site), id_in(variant.model, site))
    assert not isinstance(unit, Storage)
    calls = calls_for(unit, chip, MATMULS[kind])
    actings: list[Acting] = [None] * len(calls)
    if variant.model is TRANSIENT:
        actings = [Once(unit.operations(tiling, k) // 2) for tiling, _, k in calls]
    elif variant.duty < 1:
        actings = [Duty(variant.duty, key) for key in range(len(calls))]

    def work() -> None:
        for (tiling, operands, k), acting in zip(calls, actings, strict=True):
            unit.sums(tiling, operands, k, 1, None, acting)

    return functools.partial(cpu_seconds, work)


def ratios(
    faults: Sequence[stuckat.Signature],
    prepare: Callable[[stuckat.Signature, Variant], Timer],
    names: Sequence[str] = tuple(VARIANTS),
) -> dict[str, float]:
    """Time each variant at each site, and divide its total by that of the stuck-at faults.

    The variants take turns. Each counts with its best round, so that compiling is left out.
    """
    totals = dict.fromkeys(names, 0.0)
    for fault in faults:
        timers = [prepare(fault, VARIANTS[name]) for name in names]
        rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        for name, best in zip(names, np.min(rounds, axis=0), strict=True):
            totals[name] += best
    return {name: total / totals[BASELINE] for name, total in totals.items() if name != BASELINE}


def whole_runs(units: Sequence[str], sites: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each workload, chip and unit, on one block with a small vocabulary."""
    model, db = build_model(num_hidden_layers=1, vocab_size=256), stuckat.open_db()
    for kind, sizes in (("training", {"batch": (1, CONTEXT)}), ("decoding", {})):
        workload = functools.partial(WORKLOADS[kind], **sizes)(model)
        for name, chip in CHIPS.items():
            for unit in units:
                faults = [db.sample(unit, seed=seed) for seed in range(sites)]
                prepare = functools.partial(whole_run, workload, chip)
                row = ratios(faults, prepare, RUN_VARIANTS)
                yield {"work": kind, "chip": name, "unit": unit, **row}


def only_sums(units: Sequence[str], sites: int) -> Iterator[dict[str, Any]]:
    """Yield the same rows for the unit's sums alone."""
    db = stuckat.open_db()
    for kind in MATMULS:
        for name, chip in CHIPS.items():
            for unit in units:
                faults = [db.sample(unit, seed=seed) for seed in range(sites)]
                prepare = functools.partial(sums_alone, kind, chip)
                yield {"work": kind, "chip": name, "unit": unit, **ratios(faults, prepare)}


def main() -> None:
    """Print both tables, and exit with an error if a figure misses the target."""
    tables = {
        "runs": ("Whole runs", whole_runs, RUN_UNITS, 2),
        "sums": ("The sums alone", only_sums, UNITS, 6),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(tables), help="make only this table")
    parser.add_argument("--unit", choices=UNITS, help="time only this unit")
    parser.add_argument("--sites", type=int, help="sites of each unit (default: 2 and 6)")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the fault .* changed nothing")
    torch.set_num_threads(1)
    missed: list[str] = []
    for key, (title, measure, all_units, sites) in tables.items():
        if options.only not in (None, key):
            continue
        units, rows = [options.unit] if options.unit else all_units, []
        with progress(
            f"timing: {title.lower()}", len(MATMULS) * len(CHIPS) * len(units)
        ) as advance:
            for row in measure(units, options.sites or sites):
                rows.append(row)
                advance(1)
        print(f"\n{title}, relative to stuck-at faults at {options.sites or sites} sites.")
        columns = list(rows[0])
        print_table(rows, columns, **dict.fromkeys(columns[3:], "{:.2f}".format))
        missed += [
            f"{title.lower()}, {row['work']}, {row['chip']} chip, {row['unit']}, {name}"
            for row in rows
            for name in columns[3:]
            if row[name] > MAX_RATIO
        ]
    if missed:
        raise SystemExit(f"above the target of {MAX_RATIO}:\n" + "\n".join(missed))


if __name__ == "__main__":
    main()
