"""A user's own design, from its files to a netlist that is checked against what they said of it."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.files import digest
from stuckat.core.progress import progress, say
from stuckat.extractor.multiply_add import check_arithmetic
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimuli import is_generated
from stuckat.gates.bench import read_bench
from stuckat.gates.bits import Bits, from_ints, split_ports, to_ints
from stuckat.gates.fast import FastEngine
from stuckat.gates.hdl.resets import Finding, confirm_resets, with_bench_resets
from stuckat.gates.hdl.sources import Sources
from stuckat.gates.netlist import Netlist
from stuckat.gates.port_settings import PortSetting
from stuckat.gates.stimulus import Stimulus
from stuckat.gates.vector_csv import CLOCK_NAMES
from stuckat.gates.wiring import wire
from stuckat.signatures_db.record import USER_FAMILY

if TYPE_CHECKING:
    from stuckat.gates.hdl.mapping import Mapped

_MOST_FALSE_ALARMS = 0.01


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
        from stuckat.gates.hdl.mapping import map_design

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


def run_rtl(design: UserDesign, chunks: Iterable[Bits]) -> Iterator[Bits]:
    """Run the RTL as written in Verilator, with the wired netlist's inputs and outputs."""
    from stuckat.cocotb_tb.user_rtl import simulate_user_rtl

    assert design.mapped is not None
    plain, wired = design.mapped.netlist, design.revision.netlist

    def with_ties(bits: Bits) -> Bits:
        columns = {port.name: own for port, own in split_ports(wired.inputs, bits)}
        for port in plain.inputs:
            if port.name not in columns:
                tie = from_ints([design.settings[port.name].tie or 0], port.width)
                columns[port.name] = np.repeat(tie, len(bits), axis=0)
        return np.hstack([columns[port.name] for port in plain.inputs])

    for bits in simulate_user_rtl(design.mapped, map(with_ties, chunks)):
        columns = {port.name: own for port, own in split_ports(plain.outputs, bits)}
        yield np.hstack([columns[port.name] for port in wired.outputs])


def compare_with_rtl(design: UserDesign, stimulus: Stimulus) -> str | None:
    """Say whether the fault-free netlist and the RTL agree on the stimulus's first block.

    A difference only warns, since an X in the RTL allows one.
    """
    if design.mapped is None:
        return None
    if design.mapped.sources.liberty and not design.mapped.sources.cell_models:
        say("Verilator cannot run Liberty cells; add --cells MODELS to check the mapping")
        return "not compared: the cells have no Verilog models"
    netlist, first = design.revision.netlist, list(itertools.islice(stimulus.chunks(), 1))
    try:
        with progress(f"{netlist.unit}: comparing the netlist with the RTL"):
            (theirs,) = run_rtl(design, first)
    except ToolError as error:
        say(f"warning: the netlist of {netlist.unit} is not checked against its RTL: {error}")
        return "not compared: Verilator could not run the RTL"
    (ours,) = FastEngine(netlist).simulate(first)
    wrong = np.flatnonzero((ours != theirs).any(axis=1))
    if len(wrong) == 0:
        return f"agrees with the RTL on {len(ours):,} vectors"
    verdict = f"differs from the RTL on {len(wrong):,} of {len(ours):,} vectors"
    port, values = next(
        (port, to_ints(own))
        for port, own in split_ports(netlist.outputs, np.stack([ours[wrong[0]], theirs[wrong[0]]]))
        if (own[0] != own[1]).any()
    )
    say(
        f"warning: the netlist of {netlist.unit} {verdict}: on vector {wrong[0]}, {port.name} is "
        f"{values[0]:x}, and {values[1]:x} in Verilator. The signatures describe the netlist. "
        "Look for an X, an index out of range, an incomplete sensitivity list, or a glitch on an "
        "asynchronous reset"
    )
    return verdict


def check_alarms(netlist: Netlist, stimulus: Stimulus) -> None:
    """Warn if a healthy unit often raises its alarm: that passes for detecting a fault."""
    if not netlist.alarms:
        return
    (outputs,) = FastEngine(netlist).simulate([next(stimulus.chunks())])
    bits, quiet = np.transpose(netlist.alarms)
    if (share := (outputs[:, bits] != quiet).any(axis=1).mean()) > _MOST_FALSE_ALARMS:
        say(
            f"warning: without a fault, {netlist.unit} raises its alarm on {share:.0%} of the "
            "vectors, and every error in those counts as detected. If the alarm is active low, "
            "give it the role alarm_n; if the inputs must be valid, give a --stimulus"
        )


def check_design(design: UserDesign, stimulus: Stimulus, *, against_rtl: bool) -> Revision:
    """Run every check of a user's design, and give its revision with what they found."""
    # With a CSV a reset's role changes nothing, unless exact mode may later hold that port idle.
    if is_generated(stimulus) or design.revision.netlist.ports_with("addend"):
        is_bench = design.mapped is None
        confirm_resets(design.revision.netlist, design.reset_findings, is_bench=is_bench)
    check_arithmetic(design.revision.netlist, stimulus)
    check_alarms(design.revision.netlist, stimulus)
    verdict = compare_with_rtl(design, stimulus) if against_rtl else None
    return dataclasses.replace(design.revision, rtl_check=verdict)
