"""Make a stimulus from a waveform, with notes on what was found in it.

`stuckat extract` and `stuckat simulate` call `read_recording`, and then `checked_notes`. The notes
count the inputs that were X or Z, and say how far the recorded outputs were checked.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stuckat.core.errors import OptionError, join_names
from stuckat.core.workers.progress import print_status
from stuckat.extractor.stimulus.selection import WAVEFORM_ORIGIN
from stuckat.extractor.stimulus.waveform.check import TIME_BITS, Recording, check_outputs
from stuckat.extractor.stimulus.waveform.interface import BitNames, Interface, interface_of
from stuckat.extractor.stimulus.waveform.reader import Header, read_waveform
from stuckat.extractor.stimulus.waveform.sampling import UNKNOWN, Samples
from stuckat.extractor.user_design.loading import UserDesign
from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import Bits, from_ints, from_words
from stuckat.gates.simulate.stimulus import Stimulus

_LISTED = 8  # the most ports that a note names


class _Counts:
    """Counts the marked bits of some ports, and the vectors that have any."""

    def __init__(self, ports: BitNames) -> None:
        self._ports = ports
        self.width = sum(map(len, ports.values()))
        self.bits = self.vectors = 0
        self._vectors_by_port = np.zeros(len(ports), np.int64)

    def add(self, marked: Bits) -> None:
        """Count a (vectors, width) array, which has a 1 for each marked bit."""
        if marked.any():
            starts = np.cumsum([0, *map(len, self._ports.values())])[:-1]
            self.bits += int(marked.sum())
            self.vectors += int(marked.any(axis=1).sum())
            self._vectors_by_port += np.logical_or.reduceat(marked, starts, axis=1).sum(axis=0)

    def by_port(self) -> str:
        """List the ports that have marked bits, each with its number of vectors, largest first."""
        counts = sorted(zip(self._ports, self._vectors_by_port, strict=True), key=lambda p: -p[1])
        return join_names([f"{port} on {count:,}" for port, count in counts if count], _LISTED)


class _Findings:
    """Counts what the notes report, while the samples pass through `rows`.

    Args:
        interface: The design's ports.
        ties: The constant of each port in `interface.tied`.
    """

    def __init__(self, interface: Interface, ties: dict[str, int]) -> None:
        self.unknown_inputs = _Counts(interface.inputs)
        self.unknown_outputs = _Counts(interface.outputs)
        self.broken_ties = _Counts(interface.tied)
        self.compared_bits = self.added = 0
        tie_bits = [from_ints([ties[port]], len(bits))[0] for port, bits in interface.tied.items()]
        self._tie_bits = np.concatenate([np.zeros(0, np.uint8), *tie_bits])

    def rows(self, chunks: Iterable[Header | Samples]) -> Iterator[Bits]:
        """Yield rows that hold an input vector, and then a row of `Recording.responses`."""
        ends = np.cumsum([self.unknown_inputs.width, self.unknown_outputs.width])
        for samples in chunks:
            assert isinstance(samples, Samples)
            inputs, outputs, tied = np.split(samples.levels, ends, axis=1)
            self.unknown_inputs.add(inputs == UNKNOWN)
            self.unknown_outputs.add(outputs == UNKNOWN)
            self.broken_ties.add(tied == 1 - self._tie_bits)
            self.compared_bits += int((outputs < UNKNOWN).sum())
            self.added += samples.added
            times = from_words(samples.times, TIME_BITS)
            yield np.hstack([inputs == 1, outputs == 1, outputs < UNKNOWN, times])

    def about_inputs(self, vectors: int) -> list[str]:
        """Write a sentence for each way in which the stimulus departs from the waveform."""
        sentences = []
        if (unknown := self.unknown_inputs).bits:
            sentences.append(
                f"{unknown.bits:,} of the waveform's input bits were X or Z and became 0, on "
                f"{unknown.vectors:,} of {vectors:,} vectors: {unknown.by_port()}"
            )
        if self.broken_ties.vectors:
            sentences.append(
                f"--tie overrides what the waveform records on {self.broken_ties.vectors:,} of "
                f"{vectors:,} vectors: {self.broken_ties.by_port()}"
            )
        if self.added:
            sentences.append(
                "a cycle was added for each pulse of an asynchronous reset that no clock edge in "
                f"the waveform sees, {self.added:,} in all"
            )
        return sentences

    def about_outputs(self, vectors: int, missing: list[str]) -> list[str]:
        """Write a sentence for each reason why recorded outputs cannot be compared."""
        sentences = []
        if missing:
            sentences.append(
                f"outputs that the waveform lacks were not checked: {join_names(missing, _LISTED)}"
            )
        if (unknown := self.unknown_outputs).bits:
            sentences.append(
                f"{unknown.bits:,} of the waveform's output bits were X or Z and were not checked, "
                f"on {unknown.vectors:,} of {vectors:,} vectors: {unknown.by_port()}"
            )
        return sentences


def read_recording(
    design: UserDesign | BuiltInDesign,
    netlist: Netlist,
    path: Path,
    *,
    scope: str | None = None,
    vectors: int | None = None,
) -> Recording:
    """Read a design's inputs and outputs from a waveform.

    Args:
        design: The design.
        netlist: Its netlist.
        path: A VCD or FST file.
        scope: The path of the design's instance in the waveform, or None to infer it.
        vectors: How many vectors to take from the start, or None for all.

    Raises:
        WaveformError: The file cannot be read, or is not a recording of the design.
        OptionError: It has too few vectors.
    """
    interface = interface_of(design, netlist)
    settings = design.settings if isinstance(design, UserDesign) else {}
    findings = _Findings(interface, {port: settings[port].tie or 0 for port in interface.tied})
    inputs, responses = netlist.input_bits, 2 * len(netlist.output_nets) + TIME_BITS
    with contextlib.closing(read_waveform(path, interface, scope=scope, most=vectors)) as chunks:
        header = next(chunks)
        assert isinstance(header, Header)
        origin = f"{WAVEFORM_ORIGIN}{path.name}"
        origin += f", scope {header.scope}" if header.scope else ""
        rows = Stimulus(findings.rows(chunks), width=inputs + responses, origin=origin)
    if vectors is not None and rows.vectors < vectors:
        raise OptionError(
            f"{path} gives {netlist.unit} only {rows.vectors:,} vectors, not {vectors:,}; "
            "ask for fewer, or record more"
        )
    print_status(f"{netlist.unit}: took {rows.vectors:,} vectors from the {origin}")
    departures = findings.about_inputs(rows.vectors)
    missing = [port for port in interface.outputs if port not in header.recorded]
    return Recording(
        path=path,
        stimulus=Stimulus((row[:, :inputs] for row in rows.chunks()), width=inputs, origin=origin),
        responses=Stimulus(
            (row[:, inputs:] for row in rows.chunks()), width=responses, origin=origin
        ),
        compared_bits=findings.compared_bits,
        spell_time=header.spell_time,
        notes=departures + findings.about_outputs(rows.vectors, missing),
        suspects=[f"Note that {sentence}" for sentence in departures],
    )


def checked_notes(
    design: UserDesign | BuiltInDesign, netlist: Netlist, recording: Recording
) -> list[str]:
    """Check the recorded outputs against the netlist's, and return all the notes on the waveform.

    Raises:
        CheckFailedError: The outputs differ.
    """
    excuse = check_outputs(design if isinstance(design, UserDesign) else None, netlist, recording)
    verdict = f"the waveform's outputs agree with the netlist's on {recording.stimulus.vectors:,}"
    if not recording.compared_bits:
        verdict = "the waveform has no output that could be checked"
    else:
        verdict += f" vectors, apart from {excuse}" if excuse else " vectors"
    return [verdict, *recording.notes]
