"""`UnitRecord`, which holds all that a database knows about one revision of one unit.

A unit is a hardware design, and a revision is one netlist of it. A sample of its faults is
simulated on a set of input vectors, the stimulus. Each fault that some vector exposes gets a
signature, which says what it did. The other sampled faults are *masked*.

The extractor makes records, `folder.py` stores them and reads them back, and a `Database` is a set
of them. Code that works on one unit at a time takes a record.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, FaultList, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage.schema import MASKS

STORAGE_FAMILIES = ("cache", "regfile")  # The units that hold data rather than compute.
USER_FAMILY = "user"  # The family of every design that is not built in.


def fault_labels(
    netlist: Netlist, fault_list: FaultList, numbers: NDArray[np.int64]
) -> dict[str, pa.Array]:
    """Build the columns `id`, `stage`, `instance`, `source` and `site` for some fault numbers.

    A fault's number is twice the index of its site (a net or a pin), plus its stuck value. The IDs
    are those that `fault_id` gives, built a column at a time for speed.
    """
    gates, pins = fault_list.gates[numbers // 2], fault_list.pins[numbers // 2]
    branch = pc.binary_join_element_wise("p", pa.array(pins).cast(pa.string()), "")
    sites = pc.binary_join_element_wise(
        pc.if_else(pins == OUTPUT_PORT, "o", "n"),
        pa.array(gates).cast(pa.string()),
        pc.if_else(pins > GATE_OUTPUT, branch, ""),
        "",
    )
    stuck = pc.if_else(numbers % 2 == 1, "sa1", "sa0")
    stages, stage_of = netlist.stages, fault_list.stages(numbers)
    return {
        "id": pc.binary_join_element_wise(netlist.name, sites, stuck, "."),
        "stage": pa.array([stage.kind for stage in stages]).take(stage_of),
        "instance": pa.array([stage.name for stage in stages]).take(stage_of),
        "source": pa.array([stage.source for stage in stages]).take(stage_of),
        "site": sites,
    }


@dataclass(frozen=True, kw_only=True, eq=False)
class UnitRecord:
    """One revision of one unit, with its signatures and the means to simulate it again.

    Attributes:
        info: Its row of the units table.
        signatures: Its rows of the signatures table.
        masked: The ID, RTL stage and weight of each masked fault. A fault's weight is the size of
            its class of equivalent faults.
        load_netlist: Reads the netlist. The `netlist` property caches the result.
        load_stimulus: Reads the input vectors on which the signatures were measured.
        load_masks: Reads a sample of each fault's bit flips, as XOR masks. Only a database that was
            exported for sharing has these.
        has_netlist: False in an export for sharing. Once such an export is stored, its
            `load_netlist` and `load_stimulus` raise `DatabaseError`.
    """

    info: Mapping[str, Any]
    signatures: pa.Table
    masked: pa.Table
    load_netlist: Callable[[], Netlist]
    load_stimulus: Callable[[], Stimulus]
    load_masks: Callable[[], pa.Table] = MASKS.empty_table
    has_netlist: bool = True

    @property
    def name(self) -> str:
        """The record's `unit.revision`, with which the IDs of its faults begin."""
        return f"{self.info['unit']}.{self.info['revision']}"

    @property
    def probability(self) -> float:
        """The chance that any one collapsed fault (a class of equivalent faults) was sampled."""
        return float(self.info["sampled"] / self.info["collapsed"])

    @property
    def corrupting(self) -> NDArray[np.bool_]:
        """For each row of `signatures`, whether the fault changes a result with no alarm."""
        silent = pc.equal(self.signatures["outcome"], "silent").to_numpy()
        marks: NDArray[np.bool_] = silent & (self.signatures["wrong"].to_numpy() > 0)
        return marks

    @functools.cached_property
    def sampled(self) -> pa.Table:
        """A table of each sampled fault's ID, stage, weight and status. It needs no netlist."""
        exposed = self.signatures.select([*self.masked.column_names, "outcome"])
        masked = self.masked.append_column("status", pa.repeat("masked", len(self.masked)))
        return pa.concat_tables([exposed.rename_columns(masked.column_names), masked])

    @functools.cached_property
    def netlist(self) -> Netlist:
        """The unit's gates, which are read on first use."""
        return self.load_netlist()

    @functools.cached_property
    def fault_list(self) -> FaultList:
        """Every stuck-at fault of the netlist, grouped into equivalence classes."""
        return FaultList(self.netlist)

    def class_id(self, fault: Fault) -> str:
        """Return the ID under which the tables list a fault's equivalence class."""
        return fault_id(self.name, self.fault_list.representative(fault) or fault)

    @functools.cached_property
    def faults(self) -> pa.Table:
        """This record's rows of `Database.faults`: every collapsed fault, with its status."""
        fault_list, numbers = self.fault_list, self.fault_list.collapsed
        labels = fault_labels(self.netlist, fault_list, numbers)
        ids = labels["id"]
        status = self.sampled["status"].take(pc.index_in(ids, self.sampled["id"]))
        names = pa.array(
            [name or None for name in self.netlist.names or [""] * len(self.netlist)], pa.string()
        )
        return pa.table(
            {
                "id": ids,
                "unit": pa.repeat(self.info["unit"], len(ids)),
                "revision": pa.repeat(self.info["revision"], len(ids)),
                **{name: labels[name] for name in ("stage", "instance", "source", "site")},
                "net": names.take(fault_list.nets(numbers)),
                "stuck_at": (numbers % 2).astype(np.int8),
                "weight": fault_list.weights.astype(np.int32),
                "probability": np.full(len(ids), self.probability),
                "status": status.fill_null("unsampled"),
            }
        )
