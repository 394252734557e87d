"""One unit, from its netlist and a stimulus to its part of a database."""

import contextlib
import importlib.metadata
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.cocotb_tb.verilator.toolchain import find_verilator
from stuckat.core.errors import OptionError
from stuckat.core.seeds import choose
from stuckat.core.workers.cluster import Workers
from stuckat.extractor.campaign import run_campaign, run_on_cluster
from stuckat.extractor.confirm import confirm
from stuckat.extractor.revisions import Revision
from stuckat.gates.netlist.faults import Fault, FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.engine import Engine
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage.encoding import describe_netlist
from stuckat.signatures_db.storage.record import UnitRecord

EngineName = Literal["fast", "verilator"]
MAX_RESPONSE_BITS = 500_000_000  # faults x output bits, which sizes the signatures


def open_engine(
    name: EngineName, netlist: Netlist, faults: Sequence[Fault]
) -> contextlib.AbstractContextManager[Engine]:
    if name == "verilator":
        return verilator_engine(netlist, faults)
    return contextlib.nullcontext(FastEngine(netlist))


def sample_faults(
    netlist: Netlist, fault_list: FaultList, count: int | None, seed: int
) -> NDArray[np.int64]:
    """Index `count` collapsed faults, or all. Each is equally likely; more keeps the same ones."""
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
    cluster: Workers | None = None,
) -> UnitRecord:
    """Simulate `sample` faults, or all of them, and confirm their signatures unless told not to."""
    netlist = revision.netlist
    confirmed_by = f"Verilator {find_verilator().version}" if confirmed else None
    fault_list = FaultList(netlist)
    chosen = sample_faults(netlist, fault_list, sample, seed)
    if len(chosen) > (most := MAX_RESPONSE_BITS // len(netlist.output_nets)):
        raise OptionError(
            f"{netlist.unit} has {len(netlist.output_nets):,} output bits, so at most {most:,} "
            "faults fit in memory; use --sample, or give some outputs the role ignore"
        )
    if cluster:
        signatures, masked = run_on_cluster(cluster, netlist, chosen, stimulus, seed=seed)
    else:
        faults = fault_list.faults(fault_list.collapsed[chosen])
        with open_engine(engine, netlist, faults) as simulator:
            signatures, masked = run_campaign(
                simulator, fault_list, chosen, stimulus, seed=seed, jobs=jobs
            )
    if confirmed:
        signatures = confirm(netlist, stimulus, signatures, jobs=jobs)
    info = {
        **describe_netlist(netlist),
        "current": True,
        "family": revision.family,
        "parameters": [
            {"name": key, "value": str(each)} for key, each in revision.parameters.items()
        ],
        "faults": len(fault_list),
        "collapsed": len(fault_list.collapsed),
        "sampled": len(chosen),
        "vectors": stimulus.vectors,
        "seed": seed,
        "stimulus": stimulus.origin,
        "stimulus_digest": stimulus.digest,
        "source_digest": revision.source_digest,
        "mapped_by": revision.mapped_by,
        "extracted_by": f"stuckat {importlib.metadata.version('stuckat')}",
        "confirmed_by": confirmed_by,
        "rtl_check": revision.rtl_check,
        "notes": list(revision.notes) or None,
    }
    return UnitRecord(
        info=info,
        signatures=signatures,
        masked=masked,
        load_netlist=lambda: netlist,
        load_stimulus=lambda: stimulus,
    )
