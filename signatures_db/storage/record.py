"""All that a database holds about one revision of one unit."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import OUTPUT, STEM, Fault, FaultList, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage.schema import MASKS

STORAGE_FAMILIES = ("cache", "regfile")
USER_FAMILY = "user"  # of every design that is not built in


@dataclass(frozen=True, kw_only=True, eq=False)
class UnitRecord:
    info: Mapping[str, Any]  # its row of the units table
    signatures: pa.Table
    masked: pa.Table  # the sampled faults that no vector exposed
    load_netlist: Callable[[], Netlist]
    load_stimulus: Callable[[], Stimulus]
    # A database for replay only has these in place of the two above, which then raise.
    load_masks: Callable[[], pa.Table] = MASKS.empty_table
    has_netlist: bool = True

    @property
    def name(self) -> str:
        return f"{self.info['unit']}.{self.info['revision']}"

    @property
    def probability(self) -> float:
        """The chance that a collapsed fault was sampled."""
        return float(self.info["sampled"] / self.info["collapsed"])

    @property
    def corrupting(self) -> NDArray[np.bool_]:
        """Mark the signatures that silently change a result."""
        silent = pc.equal(self.signatures["outcome"], "silent").to_numpy()
        marks: NDArray[np.bool_] = silent & (self.signatures["wrong"].to_numpy() > 0)
        return marks

    @functools.cached_property
    def sampled(self) -> pa.Table:
        """The ID, stage, weight and status of each sampled fault. It needs no netlist."""
        exposed = self.signatures.select([*self.masked.column_names, "outcome"])
        masked = self.masked.append_column("status", pa.repeat("masked", len(self.masked)))
        return pa.concat_tables([exposed.rename_columns(masked.column_names), masked])

    @functools.cached_property
    def netlist(self) -> Netlist:
        return self.load_netlist()

    @functools.cached_property
    def fault_list(self) -> FaultList:
        return FaultList(self.netlist)

    def class_id(self, fault: Fault) -> str:
        """Give the ID under which the tables list a fault's equivalence class."""
        return fault_id(self.name, self.fault_list.representative(fault) or fault)

    @functools.cached_property
    def faults(self) -> pa.Table:
        """Every collapsed fault, derived from the netlist, with what became of it."""
        listed, stages = self.fault_list, self.netlist.stages
        numbers = listed.collapsed
        gates, pins = listed.gates[numbers // 2], listed.pins[numbers // 2]
        branch = pc.binary_join_element_wise("p", pa.array(pins).cast(pa.string()), "")
        sites = pc.binary_join_element_wise(
            pc.if_else(pins == OUTPUT, "o", "n"),
            pa.array(gates).cast(pa.string()),
            pc.if_else(pins > STEM, branch, ""),
            "",
        )
        stuck = pc.if_else(numbers % 2 == 1, "sa1", "sa0")
        ids = pc.binary_join_element_wise(self.name, sites, stuck, ".")
        status = self.sampled["status"].take(pc.index_in(ids, self.sampled["id"]))
        stage_of = listed.stages(numbers)
        names = pa.array(
            [name or None for name in self.netlist.names or [""] * len(self.netlist)], pa.string()
        )
        return pa.table(
            {
                "id": ids,
                "unit": pa.repeat(self.info["unit"], len(ids)),
                "revision": pa.repeat(self.info["revision"], len(ids)),
                "stage": pa.array([stage.kind for stage in stages]).take(stage_of),
                "instance": pa.array([stage.name for stage in stages]).take(stage_of),
                "source": pa.array([stage.source for stage in stages]).take(stage_of),
                "site": sites,
                "net": names.take(listed.nets(numbers)),
                "stuck_at": (numbers % 2).astype(np.int8),
                "weight": listed.weights.astype(np.int32),
                "probability": np.full(len(ids), self.probability),
                "status": status.fill_null("unsampled"),
            }
        )
