"""Which netlist stands for a design: its frozen revision, or a fresh mapping of changed RTL."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stuckat.gates.hdl.built_in_units import Design
from stuckat.gates.netlist.graph import Netlist
from stuckat.signatures_db.storage.record import UnitRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class Revision:
    """A netlist, and where it came from."""

    netlist: Netlist
    family: str
    parameters: Mapping[str, int | str]
    clock: str | None
    source_digest: str
    mapped_by: str
    rtl_check: str | None = None  # how a user's netlist compared with their RTL
    notes: Sequence[str] = ()  # what was assumed about a user's design, in words


def _frozen_or_mapped(design: Design, frozen: Iterable[UnitRecord]) -> tuple[Netlist, str]:
    wanted = (design.name, design.source_digest())
    for record in frozen:
        if (record.info["unit"], record.info["source_digest"]) == wanted:
            return record.netlist, record.info["mapped_by"]
    from stuckat.gates.hdl.built_in_synthesis import synthesise, yosys_version

    return synthesise(design), f"Yosys {yosys_version()}"


def revision_of(design: Design, frozen: Iterable[UnitRecord]) -> Revision:
    """Give the frozen netlist of exactly this RTL if there is one, and else run Yosys.

    A frozen netlist wins so that IDs outlive Yosys upgrades.
    """
    netlist, mapped_by = _frozen_or_mapped(design, frozen)
    return Revision(
        netlist=netlist,
        family=design.family,
        parameters=design.parameters,
        clock=design.clock,
        source_digest=design.source_digest(),
        mapped_by=mapped_by,
    )
