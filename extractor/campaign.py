"""Simulating a set of faults under a stimulus, and distilling a signature for each.

One unit's campaign, cut into parts for the workers of a cluster.
"""

import functools

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.workers.cluster import Lost, Workers
from stuckat.core.workers.parallel import Advance, map_processes, map_threads
from stuckat.core.workers.progress import progress
from stuckat.extractor.distil.columns import as_float32, distil
from stuckat.extractor.distil.severity import severity_for
from stuckat.extractor.distil.tally import Tally
from stuckat.gates.netlist.faults import Fault, FaultList, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.engine import Engine
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage import schema


def run_campaign(
    engine: Engine,
    fault_list: FaultList,
    chosen: NDArray[np.int64],
    stimulus: Stimulus,
    *,
    seed: int,
    jobs: int,
    sampled: int | None = None,
) -> tuple[pa.Table, pa.Table]:
    """Give the signatures, still unconfirmed, and the masked faults.

    `chosen` indexes `fault_list.collapsed`, and the rows keep its order. They do not depend on the
    engine, on `jobs`, or on which other faults are chosen. If these are a part of a sample, give
    its size as `sampled`.
    """
    netlist, numbers = engine.netlist, fault_list.collapsed[chosen]
    faults = fault_list.faults(numbers)
    place_of = {fault: place for place, fault in enumerate(faults)}
    severity = severity_for(engine, stimulus, seed)
    title = f"{netlist.unit}: simulating {len(faults):,} faults on {stimulus.vectors:,} vectors"

    def measure(batch: list[Fault], advance: Advance) -> tuple[list[int], dict[str, object]]:
        tally = Tally(netlist, len(batch), seed)
        worst = np.full(len(batch), np.nan)
        for responses in engine.responses(batch, stimulus):
            tally.add(responses)
            worst = np.fmax(worst, severity.errors_in(responses))
            advance(len(batch) * responses.block.vectors)
        exposed = np.flatnonzero(tally.outcomes.any(axis=1))
        if len(exposed) == 0:
            return [], {}
        shown = [batch[index] for index in exposed]
        worst = np.fmax(worst[exposed], severity.errors_of(shown))
        columns = {**distil(netlist, tally, exposed, shown), "severity": as_float32(worst)}
        return [place_of[fault] for fault in shown], columns

    stages = [netlist.stages[stage] for stage in fault_list.stages(numbers)]
    same_for_all = {
        "unit": netlist.unit,
        "revision": netlist.revision,
        "format": netlist.operand_format,
        "result_format": netlist.result_numbers and netlist.result_numbers.name,
        "probability": (sampled or len(faults)) / len(fault_list.collapsed),
        "confirmed": False,
    }
    identity = {
        "id": pa.array([fault_id(netlist.name, fault) for fault in faults]),
        "stage": pa.array([stage.kind for stage in stages]),
        "instance": pa.array([stage.name for stage in stages]),
        "source": pa.array([stage.source for stage in stages]),
        "site": pa.array([fault.site for fault in faults]),
        "stuck_at": pa.array(numbers % 2),
        "weight": pa.array(fault_list.weights[chosen]),
        **{name: pa.repeat(value, len(faults)) for name, value in same_for_all.items()},
    }

    with progress(title, len(faults) * stimulus.vectors) as advance:
        spread = map_processes if engine.forkable else map_threads
        measured = spread(measure, engine.batches(faults, jobs), advance, jobs)

    tables = [schema.SIGNATURES.empty_table()]
    for places, columns in measured:
        if places:
            named = {name: values.take(places) for name, values in identity.items()}
            tables.append(schema.conform(pa.table({**named, **columns}), schema.SIGNATURES))
    exposed_places = np.array([place for places, _ in measured for place in places], np.int64)
    unexposed = np.setdiff1d(np.arange(len(faults)), exposed_places)
    masked = [identity[name].take(unexposed) for name in schema.MASKED.names]
    signatures = pa.concat_tables(tables).take(np.argsort(exposed_places))
    return signatures, pa.table(masked, schema.MASKED.names).cast(schema.MASKED)


MAX_STIMULUS_BYTES = 1 << 30  # every worker is sent all of it
_FAULTS_A_PART = 2047  # a full batch of a clocked design


def _part(
    netlist: Netlist, stimulus: Stimulus, seed: int, sampled: int, chosen: NDArray[np.int64]
) -> tuple[pa.Table, pa.Table]:
    engine, fault_list = FastEngine(netlist), FaultList(netlist)
    return run_campaign(engine, fault_list, chosen, stimulus, seed=seed, jobs=1, sampled=sampled)


def run_on_cluster(
    workers: Workers, netlist: Netlist, chosen: NDArray[np.int64], stimulus: Stimulus, *, seed: int
) -> tuple[pa.Table, pa.Table]:
    """Give what `run_campaign` does."""
    if stimulus.vectors * stimulus.width > 8 * MAX_STIMULUS_BYTES:
        raise OptionError("a cluster takes a stimulus of up to 1 GiB; use fewer --vectors")
    parts = np.array_split(chosen, -(-len(chosen) // _FAULTS_A_PART))
    done = {}
    title = f"{netlist.unit}: simulating {len(chosen):,} faults on the cluster"
    with progress(title, len(chosen)) as advance:
        work = functools.partial(_part, netlist, stimulus, seed, len(chosen))
        for index, tables in workers.run(work, parts):
            if isinstance(tables, Lost):
                raise ToolError(f"a part of {netlist.unit} was not simulated: {tables.reason}")
            done[index] = tables
            advance(len(parts[index]))
    signatures, masked = zip(*(done[index] for index in range(len(parts))), strict=True)
    return pa.concat_tables(signatures).combine_chunks(), pa.concat_tables(masked).combine_chunks()
