"""Extract one unit: from its netlist and a stimulus to its record in a signature database.

This is the core of `stuckat extract`. It samples the unit's faults, and simulates them on the
*stimulus*, a sequence of input vectors. That gives a *signature* for each fault that changes an
output: a record of what the fault did. It then confirms the signatures in Verilator, and notes how
they were made. The caller writes the record to disk.
"""

import contextlib
import importlib.metadata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError
from stuckat.core.seeds import choose
from stuckat.extractor.campaign import run_campaign, run_on_cluster
from stuckat.extractor.observation import check_alarm_window, race_notes, valid_notes
from stuckat.extractor.revisions import Revision
from stuckat.gates.netlist.depth import critical_depth
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import Fault, FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.engine import Engine
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strike_plan import has_timed_strikes, plan_strikes
from stuckat.signatures_db.storage.encoding import describe_netlist
from stuckat.signatures_db.storage.record import UnitRecord

if TYPE_CHECKING:  # What only Verilator or a cluster needs is slow to import, and is put off.
    from stuckat.core.workers.cluster import Workers

EngineName = Literal["fast", "verilator"]
MAX_RESPONSE_BITS = 500_000_000  # faults x output bits, which sets the signatures' size in memory


def open_engine(
    name: EngineName, netlist: Netlist, faults: Sequence[Fault]
) -> contextlib.AbstractContextManager[Engine]:
    """Return a context manager for the named engine, able to simulate `faults` in `netlist`."""
    if name == "verilator":
        from stuckat.cocotb_tb.reference import verilator_engine

        return verilator_engine(netlist, faults)
    return contextlib.nullcontext(FastEngine(netlist))


def sample_faults(
    netlist: Netlist, fault_list: FaultList, count: int | None, seed: int
) -> NDArray[np.int64]:
    """Choose `count` of a netlist's collapsed faults at random, or all of them if it is None.

    The collapsed faults are one from each class of equivalent faults, and each is equally likely.
    With the same seed, a larger sample includes a smaller one.

    Returns:
        Sorted indices into `fault_list.collapsed`.
    """
    population = len(fault_list.collapsed)
    return choose(seed, f"faults of {netlist.name}", population, count or population)


def extract(
    revision: Revision,
    stimulus: Stimulus,
    *,
    sample: int | None,
    seed: int = 0,
    jobs: int = 1,
    engine: EngineName = "fast",
    confirmed: bool = True,
    cluster: "Workers | None" = None,
    alarm_window: int = 0,
    model: FaultModel = STUCK_AT,
    strikes: int | None = None,
    horizon: int | None = None,
) -> UnitRecord:
    """Simulate a sample of a unit's faults, and return the unit's record for a database.

    Args:
        revision: The unit's netlist, and where it came from.
        stimulus: The input vectors.
        sample: How many collapsed faults to simulate, or None for all of them.
        seed: Chooses the faults, and which of their wrong results are examined in detail.
        jobs: How many cores to use.
        engine: The simulator to use on this machine: "fast" is our own, and "verilator" is the slow
            reference.
        confirmed: Whether to confirm the signatures in Verilator.
        cluster: Workers to simulate the faults on instead. They always use the fast engine.
        alarm_window: How many cycles after an error an alarm still counts as its detection.
        model: The fault model.
        strikes: For transient faults in a clocked unit, how often each site is struck.
        horizon: For how many cycles each of those strikes is followed. `plan_strikes` has the
            defaults of both.

    Raises:
        OptionError: The signatures of so many faults would not fit in memory, or `alarm_window` or
            `horizon` does not suit the unit or the stimulus.
        CheckFailedError: Verilator does not confirm a signature.
    """
    netlist = revision.netlist
    check_alarm_window(netlist, stimulus, alarm_window)
    plan = None
    if has_timed_strikes(netlist, model):
        plan = plan_strikes(
            netlist, stimulus, seed, strikes=strikes, horizon=horizon, alarm_window=alarm_window
        )
    confirmed_by = None
    if confirmed:
        from stuckat.cocotb_tb.verilator.toolchain import find_verilator
        from stuckat.extractor.confirm import compiled_meanwhile, confirm

        confirmed_by = f"Verilator {find_verilator().version}"
    fault_list = FaultList(netlist, model)
    chosen = sample_faults(netlist, fault_list, sample, seed)
    most = MAX_RESPONSE_BITS // len(netlist.output_nets)
    if len(chosen) > most:
        raise OptionError(
            f"{netlist.unit} has {len(netlist.output_nets):,} output bits, so at most {most:,} "
            "faults fit in memory; use --sample, or give some outputs the role ignore"
        )
    faults = fault_list.faults(fault_list.collapsed[chosen])
    if cluster:
        signatures, masked = run_on_cluster(
            cluster,
            netlist,
            chosen,
            stimulus,
            seed=seed,
            model=model,
            alarm_window=alarm_window,
            plan=plan,
        )
    else:
        with (
            compiled_meanwhile(netlist, faults, jobs) if confirmed else contextlib.nullcontext(),
            open_engine(engine, netlist, faults) as simulator,
        ):
            signatures, masked = run_campaign(
                simulator,
                fault_list,
                chosen,
                stimulus,
                seed=seed,
                jobs=jobs,
                alarm_window=alarm_window,
                plan=plan,
            )
    if confirmed:
        signatures = confirm(netlist, stimulus, signatures, faults, jobs=jobs)
    notes = valid_notes(netlist, stimulus) + race_notes(netlist, faults, stimulus, plan)
    strikes = plan.strikes if plan else None if model.is_permanent else stimulus.vectors
    info = {
        **describe_netlist(netlist),
        "fault_model": model.name,
        "depth": critical_depth(netlist) if model.has_memory else None,
        "current": True,
        "family": revision.family,
        "parameters": [
            {"name": key, "value": str(value)} for key, value in revision.parameters.items()
        ],
        "faults": len(fault_list),
        "collapsed": len(fault_list.collapsed),
        "sampled": len(chosen),
        "vectors": stimulus.vectors,
        "seed": seed,
        "alarm_window": alarm_window or None,
        "strikes": strikes,
        "horizon": plan.horizon if plan else None,
        "stimulus": stimulus.origin,
        "stimulus_digest": stimulus.digest,
        "source_digest": revision.source_digest,
        "mapped_by": revision.mapped_by,
        "extracted_by": f"stuckat {importlib.metadata.version('stuckat')}",
        "confirmed_by": confirmed_by,
        "rtl_check": revision.rtl_check,
        "notes": [*revision.notes, *notes] or None,
    }
    return UnitRecord(
        info=info,
        signatures=signatures,
        masked=masked,
        load_netlist=lambda: netlist,
        load_stimulus=lambda: stimulus,
    )
