"""Which netlist stands for a design: its frozen revision, or a fresh mapping of changed RTL."""

from collections.abc import Iterable
from dataclasses import dataclass

from stuckat.gates.netlist import Netlist
from stuckat.gates.synthesis import synthesise, yosys_version
from stuckat.gates.units import Design
from stuckat.signatures_db.record import UnitRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class Revision:
    design: Design
    netlist: Netlist
    mapped_by: str


def revision_of(design: Design, frozen: Iterable[UnitRecord]) -> Revision:
    """Give the frozen netlist of exactly this RTL if there is one, and else run Yosys.

    A frozen netlist wins so that IDs outlive Yosys upgrades.
    """
    wanted = (design.name, design.source_digest())
    for record in frozen:
        if (record.info["unit"], record.info["source_digest"]) == wanted:
            mapped_by = record.info["mapped_by"]
            return Revision(design=design, netlist=record.netlist, mapped_by=mapped_by)
    return Revision(design=design, netlist=synthesise(design), mapped_by=f"Yosys {yosys_version()}")
