"""Loading a user's own design as a netlist, and checking it against the options that they gave.

The command line calls `load_design`, makes a *stimulus* (a sequence of input vectors) for the
result, and then calls `check_design`. That returns a `Revision`: the netlist whose faults will be
simulated, with a record of where it came from.

A user's *settings* give a port a number format, a role (such as "reset"), or a tie to a constant.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stuckat.core.errors import OptionError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest
from stuckat.core.workers.progress import print_status
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimulus.selection import is_generated
from stuckat.extractor.user_design.assumptions import false_alarms, unreset_state
from stuckat.extractor.user_design.multiply_add import check_arithmetic
from stuckat.gates.hdl.resets.detection import ResetFinding, with_bench_resets
from stuckat.gates.hdl.resets.doubts import confirm_resets
from stuckat.gates.hdl.source.supplies import supply_level
from stuckat.gates.netlist.aiger import read_aiger
from stuckat.gates.netlist.bench import read_bench
from stuckat.gates.netlist.blif import read_blif
from stuckat.gates.netlist.graph import CLOCK_NAMES, Netlist
from stuckat.gates.netlist.named_gates import GateCircuit
from stuckat.gates.netlist.port_settings import PortSetting
from stuckat.gates.netlist.wiring import apply_port_settings
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage.record import USER_FAMILY

if TYPE_CHECKING:
    from stuckat.gates.hdl.mapping.flow import MappedDesign
    from stuckat.gates.hdl.source.files import Sources


@dataclass(frozen=True, slots=True, kw_only=True)
class UserDesign:
    """A user's design, loaded but not yet checked.

    Attributes:
        revision: The netlist with the port settings applied, and where it came from.
        settings: The format, role or tie of each port that has one, by the port's name.
        mapped: The result of mapping the RTL, before the port settings. It is None for a file of
            gates, such as a `.bench` circuit, which has no RTL.
        reset_findings: The ports that were inferred to be resets, or that look like resets. Ports
            for which the user gave a setting are left out.
        initialised: The names of the flip-flops that have an initial value.
    """

    revision: Revision
    settings: Mapping[str, PortSetting]
    mapped: "MappedDesign | None"
    reset_findings: Sequence[ResetFinding]
    initialised: frozenset[str]


def _ties_for_unused_clocks(netlist: Netlist) -> dict[str, PortSetting]:
    """Tie to 0 each input that is named like a clock and drives nothing, so it gets no stimulus."""
    return {
        port.name: PortSetting(tie=0)
        for port in netlist.inputs
        if port.name.lower() in CLOCK_NAMES and not any(netlist.fanout[net] for net in port.nets)
    }


def _ties_for_supplies(netlist: Netlist, settings: Collection[str]) -> dict[str, PortSetting]:
    """Tie each input that is named like a power supply or a ground, unless it has a setting."""
    levels = {
        port.name: level
        for port in netlist.inputs
        if port.width == 1
        and port.name not in settings
        and (level := supply_level(port.name)) is not None
    }
    for name, level in levels.items():
        print_status(f"{netlist.unit}: {name} is a power pin, and is tied to {level}")
    return {name: PortSetting(tie=level) for name, level in levels.items()}


def _read_gates(path: Path) -> GateCircuit:
    """Read a file of gates, in the format that its suffix names."""
    suffix = path.suffix.lower()
    if suffix == ".bench":
        return GateCircuit(read_bench(path))
    return read_aiger(path) if suffix in (".aig", ".aag") else read_blif(path)


def load_design(source: "Path | Sources", settings: Mapping[str, PortSetting]) -> UserDesign:
    """Read a design, and apply the port settings to its netlist.

    Args:
        source: The path of a `.bench`, BLIF or AIGER file, or the Verilog to map to gates.
        settings: The format, role or tie of each port that has one, by the port's name.

    Raises:
        NetlistError: The design cannot be read or simulated.
        OptionError: An option or a setting does not fit the design.
    """
    mapped, parameters = None, {}
    if isinstance(source, Path):
        netlist, clock, initialised = _read_gates(source)
        mapped_by, clocks = "as written", [clock] if clock else []
        source_digest = digest(source.read_bytes().replace(b"\r\n", b"\n"))
        netlist, findings = with_bench_resets(netlist, settings)
        if source.suffix.lower() != ".bench":  # Published fault counts include every input's.
            settings = _ties_for_unused_clocks(netlist) | dict(settings)
    else:
        require_extra("rtl", "pyosys", "pyslang")
        from stuckat.gates.hdl.mapping.flow import map_design

        mapped = map_design(source)
        netlist, mapped_by, clock = mapped.netlist, mapped.mapped_by, mapped.clock
        clocks, initialised = list(mapped.clocks), mapped.initialised
        source_digest = mapped.source_digest
        findings = [finding for finding in mapped.reset_findings if finding.port not in settings]
        parameters = dict(parameter.split("=", 1) for parameter in source.parameters)
        settings = _ties_for_unused_clocks(netlist) | dict(settings)
        if source.liberty or source.cell_models:
            settings |= _ties_for_supplies(netlist, settings)
    for name in clocks:
        if name in settings:
            raise OptionError(f"port {name} is the clock, so it can have no format, role or tie")
    ties = {name: setting.tie for name, setting in settings.items() if setting.tie is not None}
    revision = Revision(
        netlist=apply_port_settings(netlist, settings),
        family=USER_FAMILY,
        parameters=parameters | {f"tie {name}": f"{value:#x}" for name, value in ties.items()},
        clock=clock,
        source_digest=source_digest,
        mapped_by=mapped_by,
    )
    if revision.netlist.clock is not None:
        from stuckat.gates.hdl.mapping.hazards import check_clock_hazards

        check_clock_hazards(revision.netlist)
    return UserDesign(
        revision=revision,
        settings=settings,
        mapped=mapped,
        reset_findings=findings,
        initialised=initialised,
    )


def check_resets(design: UserDesign, stimulus: Stimulus) -> None:
    """Raise an error if a reset of `design` is in doubt, unless `stimulus` is a user's file."""
    if is_generated(stimulus):  # A CSV or a waveform gives each reset's value in every cycle.
        is_bench = design.mapped is None
        confirm_resets(design.revision.netlist, design.reset_findings, is_bench=is_bench)


def check_design(
    design: UserDesign, stimulus: Stimulus, *, against_rtl: bool, scan: bool = False
) -> Revision:
    """Run every check of a user's design, and return its revision with the checks' findings.

    Args:
        design: The design.
        stimulus: The vectors from which its signatures will be extracted.
        against_rtl: Also compare the netlist with the RTL in Verilator, if there is RTL.
        scan: Whether its scan view will be extracted. That has no resets, operands, alarms or
            starting state, so the checks of those are left out.

    Raises:
        OptionError: A reset is in doubt, or a port's role does not fit what the design does.
        CheckFailedError: The netlist differs from the RTL.
    """
    netlist, mapped = design.revision.netlist, design.mapped
    notes = []
    if not scan:
        check_resets(design, stimulus)
        check_arithmetic(netlist, stimulus)
        notes = false_alarms(netlist, stimulus) + unreset_state(netlist, design.initialised)
    if mapped is None:
        return dataclasses.replace(design.revision, notes=notes)
    from stuckat.extractor.user_design.rtl_check import compare_with_rtl

    verdict = compare_with_rtl(design, stimulus) if against_rtl else None
    return dataclasses.replace(design.revision, rtl_check=verdict, notes=[*mapped.notes, *notes])
