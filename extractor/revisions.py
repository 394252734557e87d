"""Find the netlist of a built-in unit, which is the first step of an extraction.

A *revision* is one frozen netlist of a unit, and its hash is part of every fault's ID. While a
unit's RTL is unchanged, the revision in the bundled database is used, so that IDs outlive upgrades
of Yosys. Only changed RTL is synthesised again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.gates.netlist.graph import Netlist
from stuckat.signatures_db.storage.folder import BUNDLED, StoredNetlist, read_netlists
from stuckat.signatures_db.storage.record import UnitRecord

Frozen = Iterable[UnitRecord | StoredNetlist]  # the revisions that a database holds


@dataclass(frozen=True, slots=True, kw_only=True)
class Revision:
    """A unit's netlist, and where it came from.

    Attributes:
        netlist: The gates.
        family: The kind of unit, such as "fma" or "systolic", which decides its input vectors.
        parameters: The values of the RTL's parameters.
        clock: The name of the clock port, or None if there is no clock.
        source_digest: A hash of the RTL that the netlist was made from.
        mapped_by: The tool that made the netlist, with its version.
        rtl_check: For a user's design, the verdict of comparing the netlist with the RTL.
        notes: For a user's design, what was assumed about it, in words.
    """

    netlist: Netlist
    family: str
    parameters: Mapping[str, int | str]
    clock: str | None
    source_digest: str
    mapped_by: str
    rtl_check: str | None = None
    notes: Sequence[str] = ()


def bundled_netlists() -> Frozen:
    """Return the revisions in the bundled database. This is far quicker than `bundled_records`."""
    return read_netlists(BUNDLED) if BUNDLED.exists() else []


def _frozen_or_mapped(design: BuiltInDesign, frozen: Frozen) -> tuple[Netlist, str]:
    """Return the design's netlist, and the name of the tool that made it."""
    wanted = (design.name, design.source_digest())
    for record in frozen:
        if (record.info["unit"], record.info["source_digest"]) == wanted:
            return record.netlist, record.info["mapped_by"]
    from stuckat.gates.hdl.built_in_synthesis import synthesise, yosys_version

    return synthesise(design), f"Yosys {yosys_version()}"


def revision_of(design: BuiltInDesign, frozen: Frozen) -> Revision:
    """Return the revision in `frozen` that was made from exactly this RTL, or else run Yosys."""
    netlist, mapped_by = _frozen_or_mapped(design, frozen)
    return Revision(
        netlist=netlist,
        family=design.family,
        parameters=design.parameters,
        clock=design.clock,
        source_digest=design.source_digest(),
        mapped_by=mapped_by,
    )
