"""Run a fault campaign: simulate a set of faults on a stimulus, and distil a signature for each.

A *stimulus* is a sequence of input vectors, and a *signature* is the measured record of what one
fault did on them. A fault that never changes an output is *masked*, and gets no signature.

`run_campaign` splits the faults into batches for this machine's cores, and hands each batch to
`measurement.py`. `run_on_cluster` splits the faults into parts for a cluster's workers, each of
which calls `run_campaign`. The signatures then go to `confirm.py`.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.workers.parallel import map_processes, map_threads
from stuckat.core.workers.progress import progress
from stuckat.extractor.measurement import Rounds, SinglePass
from stuckat.gates.netlist.depth import site_depths
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import Fault, FaultList, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.engine import Engine
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strike_plan import StrikePlan, has_timed_strikes
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.record import fault_labels

if TYPE_CHECKING:
    from stuckat.core.workers.cluster import Workers

MAX_STIMULUS_BYTES = 1 << 30  # on a cluster, where every worker is sent the whole stimulus
_FAULTS_PER_PART = 2048  # as many as fit in the fast engine's widest batch for a clocked design


def _batches(engine: Engine, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
    """Split faults into an engine's batches. A site stays in its batch for all of its strikes."""
    if not faults or not has_timed_strikes(engine.netlist, faults[0].model):
        return engine.batches(faults, jobs)
    site_of = {site._replace(cycle=0): site for site in faults}
    return [[site_of[strike] for strike in batch] for batch in engine.batches(list(site_of), jobs)]


def run_campaign(
    engine: Engine,
    fault_list: FaultList,
    chosen: NDArray[np.int64],
    stimulus: Stimulus,
    *,
    seed: int,
    jobs: int,
    sampled: int | None = None,
    alarm_window: int = 0,
    plan: StrikePlan | None = None,
) -> tuple[pa.Table, pa.Table]:
    """Simulate the chosen faults on every vector, and distil their signatures.

    What is measured for a fault does not depend on the engine, on `jobs`, or on which other faults
    are chosen.

    Args:
        engine: A simulator of the netlist.
        fault_list: The netlist's faults.
        chosen: The faults to simulate, as indices into `fault_list.collapsed`. The rows of both
            returned tables are in this order.
        stimulus: The input vectors.
        seed: Chooses which of a fault's wrong results are examined in detail, and the dot products
            in which the size of its errors (its severity) is measured.
        jobs: How many cores to use.
        sampled: How many faults the whole campaign has, if `chosen` is only a part of them.
        alarm_window: How many cycles after an error an alarm still counts as its detection.
        plan: When the faults strike, if they are transient and the netlist has a clock.

    Returns:
        The table of signatures, not yet confirmed, and the table of masked faults.
    """
    netlist, model, numbers = engine.netlist, fault_list.model, fault_list.collapsed[chosen]
    faults = fault_list.faults(numbers)
    assert (plan is not None) == has_timed_strikes(netlist, model)
    title = f"{netlist.unit}: simulating {len(faults):,} faults"
    measurement: SinglePass | Rounds
    if plan is None:
        measurement = SinglePass(engine, model, stimulus, seed, alarm_window)
        title += f" on {stimulus.vectors:,} vectors"
    else:
        measurement = Rounds(engine, model, stimulus, plan, alarm_window)
        title += f", with {plan.strikes:,} strikes each"

    same_for_all = {
        "unit": netlist.unit,
        "revision": netlist.revision,
        "format": netlist.operand_format,
        "result_format": netlist.result_numbers and netlist.result_numbers.name,
        "probability": (sampled or len(faults)) / len(fault_list.collapsed),
        "confirmed": False,
    }
    identity = {
        **fault_labels(netlist, fault_list, numbers),
        "weight": pa.array(fault_list.weights[chosen]),
        **{name: pa.repeat(value, len(faults)) for name, value in same_for_all.items()},
    }
    if model.has_memory:
        identity["depth"] = pa.array(site_depths(netlist, fault_list)[fault_list.sites(numbers)])

    with progress(title, len(faults) * measurement.trials) as advance:
        if isinstance(engine, FastEngine):
            engine.prepare(stimulus, model)
        map_batches = map_processes if engine.forkable else map_threads
        batches = _batches(engine, faults, jobs)
        measured = map_batches(measurement.measure, batches, advance, jobs)

    row_of = {fault: row for row, fault in enumerate(faults)}
    rows = [np.array([row_of[fault] for fault in batch]) for batch in batches]
    if measured and not model.is_permanent:
        fates = pa.concat_tables(pa.table(part.fates) for part in measured)
        fates = fates.take(np.argsort(np.concatenate(rows)))
        identity |= dict(zip(fates.column_names, fates.columns, strict=True))
    tables, exposed_rows = [schema.SIGNATURES.empty_table()], []
    for batch_rows, part in zip(rows, measured, strict=True):
        if part.columns:
            indices = pa.array(batch_rows[part.exposed])
            labels = {name: values.take(indices) for name, values in identity.items()}
            tables.append(schema.conform(pa.table({**labels, **part.columns}), schema.SIGNATURES))
            exposed_rows += batch_rows[part.exposed].tolist()
    unexposed = np.setdiff1d(np.arange(len(faults)), np.array(exposed_rows, np.int64))
    names = [name for name in schema.MASKED.names if name in identity]
    masked = pa.table({name: identity[name].take(unexposed) for name in names})
    signatures = pa.concat_tables(tables).take(np.argsort(exposed_rows))
    return signatures, schema.conform(masked, schema.MASKED)


def _run_part(
    netlist: Netlist,
    model: FaultModel,
    stimulus: Stimulus,
    chosen: NDArray[np.int64],
    **options: Any,
) -> tuple[pa.Table, pa.Table]:
    """Run one part of a campaign, on a cluster's worker, with `run_campaign`'s `options`."""
    engine, fault_list = FastEngine(netlist), FaultList(netlist, model)
    return run_campaign(engine, fault_list, chosen, stimulus, jobs=1, **options)


def _parts(
    netlist: Netlist, faults: Sequence[Fault], chosen: NDArray[np.int64]
) -> list[NDArray[np.int64]]:
    """Split `chosen`, the indices of `faults`, into the parts that a cluster's workers take."""
    if not netlist.flip_flops:
        return np.array_split(chosen, -(-len(chosen) // _FAULTS_PER_PART))
    # With a clock, a part is cheap only if its faults disturb the same logic, as a batch's do.
    index_of = dict(zip(faults, chosen.tolist(), strict=True))
    parts: list[list[int]] = []
    for batch in _batches(FastEngine(netlist), faults, 1):
        if not parts or len(parts[-1]) + len(batch) > _FAULTS_PER_PART:
            parts.append([])
        parts[-1] += [index_of[fault] for fault in batch]
    return [np.array(part) for part in parts]


def _in_order(tables: Sequence[pa.Table], ids: Sequence[str]) -> pa.Table:
    """Join tables, and sort their rows by where each one's ID stands in `ids`."""
    joined, place = pa.concat_tables(tables), {name: index for index, name in enumerate(ids)}
    return joined.take(np.argsort([place[name] for name in joined["id"].to_pylist()]))


def run_on_cluster(
    workers: "Workers",
    netlist: Netlist,
    chosen: NDArray[np.int64],
    stimulus: Stimulus,
    *,
    seed: int,
    model: FaultModel = STUCK_AT,
    alarm_window: int = 0,
    plan: StrikePlan | None = None,
) -> tuple[pa.Table, pa.Table]:
    """Run a campaign of `model`'s faults on a cluster's `workers`, with the fast engine.

    The other arguments and the result are as in `run_campaign`.

    Raises:
        OptionError: The stimulus is too large to send.
        ToolError: The cluster lost a part of the campaign.
    """
    from stuckat.core.workers.cluster import LostTask  # It is slow to import.

    if stimulus.vectors * stimulus.width > 8 * MAX_STIMULUS_BYTES:
        raise OptionError("a cluster takes a stimulus of up to 1 GiB; use fewer --vectors")
    fault_list = FaultList(netlist, model)
    faults = fault_list.faults(fault_list.collapsed[chosen])
    parts = _parts(netlist, faults, chosen)
    done = {}
    title = f"{netlist.unit}: simulating {len(chosen):,} faults on the cluster"
    with progress(title, len(chosen)) as advance:
        work = functools.partial(
            _run_part,
            netlist,
            model,
            stimulus,
            seed=seed,
            sampled=len(chosen),
            alarm_window=alarm_window,
            plan=plan,
        )
        for index, tables in workers.run(work, parts):
            if isinstance(tables, LostTask):
                raise ToolError(f"a part of {netlist.unit} was not simulated: {tables.reason}")
            done[index] = tables
            advance(len(parts[index]))
    signatures, masked = zip(*(done[index] for index in range(len(parts))), strict=True)
    ids = [fault_id(netlist.name, fault) for fault in faults]
    return _in_order(signatures, ids), _in_order(masked, ids)
