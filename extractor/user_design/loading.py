"""A user's own design, from its files to a netlist that is checked against what they said of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stuckat.core.errors import OptionError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimulus.selection import is_generated
from stuckat.extractor.user_design.assumptions import false_alarms, unreset_state
from stuckat.extractor.user_design.multiply_add import check_arithmetic
from stuckat.extractor.user_design.rtl_check import compare_with_rtl
from stuckat.gates.hdl.resets.detection import Finding, with_bench_resets
from stuckat.gates.hdl.resets.doubts import confirm_resets
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.bench import read_bench
from stuckat.gates.netlist.port_settings import PortSetting
from stuckat.gates.netlist.wiring import wire
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.vector_csv import CLOCK_NAMES
from stuckat.signatures_db.storage.record import USER_FAMILY

if TYPE_CHECKING:
    from stuckat.gates.hdl.mapping.flow import Mapped


@dataclass(frozen=True, slots=True, kw_only=True)
class UserDesign:
    revision: Revision
    settings: Mapping[str, PortSetting]
    mapped: "Mapped | None"  # a .bench circuit has no RTL
    reset_findings: Sequence[Finding]  # for the ports that have no setting


def load_design(source: Path | Sources, settings: Mapping[str, PortSetting]) -> UserDesign:
    """Read a `.bench` file, or map Verilog; then apply the port settings."""
    mapped, parameters = None, {}
    if isinstance(source, Path):
        netlist, mapped_by, clock = read_bench(source), "as written", None
        source_digest = digest(source.read_bytes().replace(b"\r\n", b"\n"))
        netlist, findings = with_bench_resets(netlist, settings)
    else:
        require_extra("rtl", "pyosys", "pyslang")
        from stuckat.gates.hdl.mapping.flow import map_design

        mapped = map_design(source)
        netlist, mapped_by, clock = mapped.netlist, mapped.mapped_by, mapped.clock
        source_digest = mapped.source_digest
        findings = [found for found in mapped.reset_findings if found.port not in settings]
        parameters = dict(each.partition("=")[::2] for each in source.parameters)
        if clock in settings:
            raise OptionError(f"port {clock} is the clock, so it can have no format, role or tie")
        idle = (port for port in netlist.inputs if not any(netlist.fanout[n] for n in port.nets))
        settings = {
            p.name: PortSetting(tie=0) for p in idle if p.name.lower() in CLOCK_NAMES
        } | dict(settings)
    ties = {name: each.tie for name, each in settings.items() if each.tie is not None}
    revision = Revision(
        netlist=wire(netlist, settings),
        family=USER_FAMILY,
        parameters=parameters | {f"tie {name}": f"{value:#x}" for name, value in ties.items()},
        clock=clock,
        source_digest=source_digest,
        mapped_by=mapped_by,
    )
    return UserDesign(revision=revision, settings=settings, mapped=mapped, reset_findings=findings)


def check_resets(design: UserDesign, stimulus: Stimulus) -> None:
    """Ask about a reset that is in doubt, if the answer would change the results."""
    if is_generated(stimulus):  # a CSV drives the resets itself
        is_bench = design.mapped is None
        confirm_resets(design.revision.netlist, design.reset_findings, is_bench=is_bench)


def check_design(design: UserDesign, stimulus: Stimulus, *, against_rtl: bool) -> Revision:
    """Run every check of a user's design, and give its revision with what they found."""
    check_resets(design, stimulus)
    check_arithmetic(design.revision.netlist, stimulus)
    netlist, mapped = design.revision.netlist, design.mapped
    notes = false_alarms(netlist, stimulus)
    notes += unreset_state(netlist, mapped.initialised if mapped else ())
    if mapped is None:
        return dataclasses.replace(design.revision, notes=notes)
    verdict = compare_with_rtl(design, stimulus) if against_rtl else None
    return dataclasses.replace(design.revision, rtl_check=verdict, notes=[*mapped.notes, *notes])
