"""Give a design its stimulus, and check the two together before any fault is simulated.

A *stimulus* is a sequence of input vectors. This module carries out `--stimulus`, `--scope`,
`--vectors` and `--scan` for `stuckat extract` and `stuckat simulate`. Making a stimulus is quick
and checking it may be slow, so a command with several designs makes all their stimuli first.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stuckat.core.errors import OptionError
from stuckat.core.trace import is_trace
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.extractor.stimulus.waveform.pieces import is_waveform
from stuckat.extractor.user_design.loading import UserDesign, check_design
from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.gates.simulate.stimulus import Stimulus

if TYPE_CHECKING:  # What only a waveform or a scan view needs is slow to import, and is put off.
    from stuckat.extractor.stimulus.waveform.check import Recording


@dataclass(frozen=True, slots=True, kw_only=True)
class StimulusOptions:
    """Where the input vectors come from. Options that contradict each other raise `OptionError`.

    Attributes:
        file: A waveform, a CSV file or a trace of operands, or None to generate the vectors.
        scope: The path of the design's instance in a waveform, or None to infer it.
        vectors: How many vectors to take or to generate, or None for the default.
        seed: Chooses every random value.
        scan: Whether the vectors also set the flip-flops, as a scan chain does.
    """

    file: Path | None = None
    scope: str | None = None
    vectors: int | None = None
    seed: int = 0
    scan: bool = False

    def __post_init__(self) -> None:
        if self.scope is not None and not self.waveform:
            raise OptionError("--scope names an instance in a waveform; give one with --stimulus")
        if self.scan and self.file and (self.waveform or is_trace(self.file)):
            raise OptionError(
                f"with --scan each vector sets the flip-flops, and {self.file} does not; give a "
                "CSV file, such as `stuckat atpg --scan` writes"
            )

    @property
    def waveform(self) -> Path | None:
        """The file, if it is a waveform."""
        return self.file if self.file and is_waveform(self.file) else None

    def simulated(self, revision: Revision) -> Revision:
        """Return what is simulated of a design: its scan view with `scan`, and otherwise itself."""
        if not self.scan:
            return revision
        from stuckat.extractor.proofs import scan_revision

        return scan_revision(revision)


@dataclass(frozen=True, slots=True, kw_only=True)
class DrivenDesign:
    """A design with its stimulus, neither of which is checked yet.

    Attributes:
        source: The design as the user named it.
        revision: The netlist that the stimulus is for, and where it came from.
        stimulus: The input vectors.
        options: The options by which they were made.
        recording: The waveform that they were taken from, if any.
    """

    source: UserDesign | BuiltInDesign
    revision: Revision
    stimulus: Stimulus
    options: StimulusOptions
    recording: "Recording | None" = None

    def check_recording(self) -> list[str]:
        """Check a waveform's outputs against the netlist's, and return the notes on the waveform.

        Raises:
            CheckFailedError: The outputs differ.
        """
        if self.recording is None:
            return []
        from stuckat.extractor.stimulus.waveform.recording import checked_notes

        return checked_notes(self.source, self.revision.netlist, self.recording)

    def checked(self, *, against_rtl: bool) -> Revision:
        """Run every check, and return the revision with the findings. See `check_design`."""
        notes, revision = self.check_recording(), self.revision
        if isinstance(self.source, UserDesign):
            stimulus, scan = self.stimulus, revision.netlist is not self.source.revision.netlist
            if scan:
                # The RTL has no scan chain, so it is checked on clocked inputs of its own.
                stimulus = make_stimulus(self.source.revision, seed=self.options.seed)
            checked = check_design(self.source, stimulus, against_rtl=against_rtl, scan=scan)
            revision = self.options.simulated(checked)
        return dataclasses.replace(revision, notes=[*revision.notes, *notes])


def drive(
    source: UserDesign | BuiltInDesign, revision: Revision, options: StimulusOptions
) -> DrivenDesign:
    """Make a design's stimulus.

    Args:
        source: The design as the user named it.
        revision: The netlist to drive, as `options.simulated` gives it.
        options: Where the vectors come from.

    Raises:
        StuckatError: The file cannot be read, or does not fit the design.
    """
    recording, vectors = None, options.vectors
    if waveform := options.waveform:
        from stuckat.extractor.stimulus.waveform.recording import read_recording

        recording = read_recording(
            source, revision.netlist, waveform, scope=options.scope, vectors=vectors
        )
        stimulus = recording.stimulus
    else:
        stimulus = make_stimulus(revision, file=options.file, vectors=vectors, seed=options.seed)
    return DrivenDesign(
        source=source, revision=revision, stimulus=stimulus, options=options, recording=recording
    )
