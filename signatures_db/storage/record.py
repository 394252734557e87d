"""`UnitRecord`, which holds one fault model's faults in one revision of one unit.

A unit is a hardware design, and a revision is one netlist of it. A sample of its faults is
simulated on a set of input vectors, the stimulus. Each fault that some vector exposes gets a
signature, which says what it did. The other sampled faults are *masked*.

The extractor makes records, `folder.py` stores them and reads them back, and a `Database` is a set
of them. Code that works on one unit at a time takes a record.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import CheckFailedError, DatabaseError
from stuckat.gates.netlist.depth import site_depths
from stuckat.gates.netlist.fault_models import FAULT_MODELS, FAULT_TYPES, STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, FaultList, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage.layout import key_of
from stuckat.signatures_db.storage.schema import MASKED, MASKS, PROOFS

STORAGE_FAMILIES = ("cache", "regfile")  # The units that hold data rather than compute.
USER_FAMILY = "user"  # The family of every design that is not built in.
SCAN_VIEW = "scan view"  # The parameter that marks a unit which was cut at its flip-flops.


def fault_labels(
    netlist: Netlist, fault_list: FaultList, numbers: NDArray[np.int64]
) -> dict[str, pa.Array]:
    """Build the columns that say which fault each of some numbers in `fault_list` stands for.

    They are `id`, `stage`, `instance`, `source`, `site`, `fault_model` and `stuck_at`. The IDs are
    those that `fault_id` gives, built a column at a time for speed.
    """
    indices, types = fault_list.sites(numbers), fault_list.types(numbers)
    gates, pins = fault_list.gates[indices], fault_list.pins[indices]
    branch = pc.binary_join_element_wise("p", pa.array(pins).cast(pa.string()), "")
    sites = pc.binary_join_element_wise(
        pc.if_else(pins == OUTPUT_PORT, "o", "n"),
        pa.array(gates).cast(pa.string()),
        pc.if_else(pins > GATE_OUTPUT, branch, ""),
        "",
    )
    suffixes = pa.array([fault_type.suffix for fault_type in FAULT_TYPES]).take(types)
    stages, stage_of = netlist.stages, fault_list.stages(numbers)
    return {
        "id": pc.binary_join_element_wise(netlist.name, sites, suffixes, "."),
        "stage": pa.array([stage.kind for stage in stages]).take(stage_of),
        "instance": pa.array([stage.name for stage in stages]).take(stage_of),
        "source": pa.array([stage.source for stage in stages]).take(stage_of),
        "site": sites,
        "fault_model": pa.repeat(fault_list.model.name, len(numbers)),
        "stuck_at": pa.array(types, pa.int8(), mask=~np.isin(types, STUCK_AT.types)),
    }


@dataclass(frozen=True, kw_only=True, eq=False)
class UnitRecord:
    """One fault model's signatures in one revision of a unit, and the means to simulate it again.

    Attributes:
        info: Its row of the units table.
        signatures: Its rows of the signatures table.
        masked: The ID, RTL stage, weight and proof of each masked fault. A fault's weight is the
            size of its class of equivalent faults, and its proof is as in `proofs`.
        load_netlist: Reads the netlist. The `netlist` property caches the result.
        load_stimulus: Reads the input vectors on which the signatures were measured.
        load_masks: Reads a sample of each fault's bit flips, as XOR masks. Only a database that was
            exported for sharing has these.
        load_proofs: Reads `proofs`. It is None if the record has none, as an export never has.
        has_netlist: False in an export for sharing. Once such an export is stored, its
            `load_netlist` and `load_stimulus` raise `DatabaseError`.
    """

    info: Mapping[str, Any]
    signatures: pa.Table
    masked: pa.Table
    load_netlist: Callable[[], Netlist]
    load_stimulus: Callable[[], Stimulus]
    load_masks: Callable[[], pa.Table] = MASKS.empty_table
    load_proofs: Callable[[], pa.Array] | None = None
    has_netlist: bool = True

    @property
    def name(self) -> str:
        """The record's `unit.revision`, with which the IDs of its faults begin."""
        return f"{self.info['unit']}.{self.info['revision']}"

    @property
    def model(self) -> FaultModel:
        """The fault model of the record's faults."""
        return FAULT_MODELS[self.info["fault_model"]]

    @property
    def key(self) -> str:
        """The record's name, followed by its model unless that is stuck-at. It is unique."""
        return key_of(self.info)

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
        """Each sampled fault's ID, stage, weight, proof and status. It needs no netlist."""
        exposed = self.signatures.select(["id", "stage", "weight"])
        exposed = exposed.append_column("proof", pa.repeat("testable", len(exposed)))
        exposed = exposed.append_column("status", self.signatures["outcome"])
        masked = self.masked.select(["id", "stage", "weight", "proof"])
        masked = masked.append_column("status", pa.repeat("masked", len(masked)))
        return pa.concat_tables([exposed, masked])

    @property
    def is_scan_view(self) -> bool:
        """Whether the unit is a clocked design with its flip-flops as inputs and outputs."""
        return any(parameter["name"] == SCAN_VIEW for parameter in self.info["parameters"])

    @property
    def is_proved(self) -> bool:
        """Whether tests were sought for the unit's faults, as `stuckat extract --prove` does."""
        return self.info.get("untestable") is not None

    @functools.cached_property
    def proofs(self) -> pa.Array:
        """For each collapsed fault, one of `schema.PROOFS`, or null if no test was sought."""
        count = self.info["collapsed"]
        proofs = self.load_proofs() if self.load_proofs else pa.nulls(count, pa.string())
        if len(proofs) != count or not set(proofs.unique().to_pylist()) <= {*PROOFS, None}:
            raise DatabaseError(f"the proofs that are stored for {self.name} are not of its faults")
        return proofs

    def with_proofs(self, proofs: pa.Array) -> "UnitRecord":
        """Return this record with more verdicts, given as in `proofs`.

        A verdict that the record has already is replaced only if it is "aborted". A fault that has
        a signature is testable, whatever the search found.

        Raises:
            CheckFailedError: A fault is said to be untestable, but is known to have a test.
        """
        ids = self.faults["id"]
        exposed = pc.is_in(ids, self.signatures["id"].combine_chunks()).to_numpy()
        old, new = (side.to_numpy(zero_copy_only=False) for side in (self.proofs, proofs))
        testable = exposed | (old == "testable") | (new == "testable")
        untestable = (old == "untestable") | (new == "untestable")
        if (both := np.flatnonzero(testable & untestable)).size:
            raise CheckFailedError(f"{ids[both[0]]} was proved untestable, but it has a test")
        aborted = ~testable & ~untestable & ((old == "aborted") | (new == "aborted"))
        marks = (testable, untestable, aborted)
        merged = pa.array([*PROOFS, None]).take(np.select(marks, range(3), 3))
        of_masked = merged.take(pc.index_in(self.masked["id"], ids.combine_chunks()))
        return dataclasses.replace(
            self,
            info={**self.info, **{p: int(m.sum()) for p, m in zip(PROOFS, marks, strict=True)}},
            masked=self.masked.set_column(MASKED.get_field_index("proof"), "proof", of_masked),
            load_netlist=lambda: self.netlist,
            load_proofs=lambda: merged,
        )

    @functools.cached_property
    def netlist(self) -> Netlist:
        """The unit's gates, which are read on first use."""
        return self.load_netlist()

    @functools.cached_property
    def fault_list(self) -> FaultList:
        """Every fault of the record's model in the netlist, grouped into equivalence classes."""
        return FaultList(self.netlist, self.model)

    def class_id(self, fault: Fault) -> str | None:
        """Return the ID of a fault's equivalence class, or None if the netlist has no such fault.

        The fault may be of any model.
        """
        is_listed = fault.model == self.model
        fault_list = self.fault_list if is_listed else FaultList(self.netlist, fault.model)
        representative = fault_list.representative(fault)
        return representative and fault_id(self.name, representative)

    @functools.cached_property
    def faults(self) -> pa.Table:
        """This record's rows of `Database.faults`: every collapsed fault, with its status."""
        fault_list, numbers = self.fault_list, self.fault_list.collapsed
        labels = fault_labels(self.netlist, fault_list, numbers)
        ids = labels["id"]
        depths = site_depths(self.netlist, fault_list)[fault_list.sites(numbers)]
        sampled = self.sampled.take(pc.index_in(ids, self.sampled["id"]))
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
                **{name: labels[name] for name in ("fault_model", "stuck_at")},
                "depth": depths.astype(np.int32),
                "weight": fault_list.weights.astype(np.int32),
                "probability": np.full(len(ids), self.probability),
                "status": sampled["status"].fill_null("unsampled"),
                "proof": pc.coalesce(sampled["proof"], self.proofs),
            }
        )
