"""Compare the outputs that a waveform records with those of the fault-free netlist.

The recorded inputs were the testbench's answers to the recorded outputs. If our outputs are not
those, the faults would be simulated in a run that never took place. So a difference fails the
check, unless one of these explains it:

- The RTL's value is X there, so that a simulator with only 0 and 1 picked a value of its own.
- The value depends on the state in which the recording began. We start from 0, but the recording
  may start from random values or in the middle of a run. This excuses only a few vectors, and only
  if the output later ceases to depend on that state.

The logic that finds such bits is that of `unknowns.py`, as in the check against the RTL.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stuckat.core.errors import CheckFailedError
from stuckat.extractor.user_design.loading import UserDesign
from stuckat.extractor.user_design.rtl_check import hex_values, with_ties, without_ignored
from stuckat.gates.hdl.mapping.unknowns import CircuitWithX
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK, Bits, to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus

# The starting state may excuse this share of the vectors. In a short recording it may excuse up to
# half of them, until this number is reached, so that a pipeline has time to fill.
_EXCUSED_SHARE, _EXCUSED_IF_SHORT = 0.1, 32
TIME_BITS = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Recording:
    """What a waveform holds for one design.

    Attributes:
        path: The waveform's file.
        stimulus: The input vectors.
        responses: For each vector, the recorded output bits, then a 1 for each of them that is to
            be compared, and then the `TIME_BITS` of the time at which the vector ended.
        compared_bits: How many output bits are to be compared, in all.
        spell_time: Gives such a time in words.
        notes: Sentences on how the waveform was read, for the user and the database.
        suspects: Sentences on what in this waveform could make the outputs differ.
    """

    path: Path
    stimulus: Stimulus
    responses: Stimulus
    compared_bits: int
    spell_time: Callable[[int], str]
    notes: list[str]
    suspects: list[str]


def _differences(netlist: Netlist, recording: Recording) -> Iterator[tuple[Bits, Bits]]:
    """Yield each block's outputs, and a 1 for each bit that has another value in the waveform."""
    width = len(netlist.output_nets)
    ours = FastEngine(netlist).simulate(recording.stimulus.chunks())
    for outputs, responses in zip(ours, recording.responses.chunks(), strict=True):
        yield outputs, (outputs ^ responses[:, :width]) & responses[:, width : 2 * width]


def _unknown_outputs(
    design: UserDesign | None, netlist: Netlist, stimulus: Stimulus, *, from_any_state: bool
) -> Iterator[Bits]:
    """Mark the output bits that are X, if all flip-flops start at X or if none does."""
    if design is None or design.mapped is None:
        circuit = CircuitWithX(
            kinds=netlist.kinds,
            pins=netlist.fanin,
            order=range(len(netlist)),
            outputs=list(netlist.output_nets),
            x_nodes_by_line={},
            unknown_at_start=(),
        )
        inputs = list(range(netlist.input_bits))
        logic = circuit.unknown_outputs(inputs, from_any_state=from_any_state)
        return FastEngine(logic).simulate(stimulus.chunks())
    circuit = dataclasses.replace(design.mapped.with_x, unknown_at_start=())
    logic = circuit.unknown_outputs(design.mapped.input_nodes, from_any_state=from_any_state)
    unknown = FastEngine(logic).simulate(with_ties(design, bits) for bits in stimulus.chunks())
    return (without_ignored(design, bits) for bits in unknown)


def _describe(netlist: Netlist, recording: Recording, vector: int, ours: Bits, wrong: Bits) -> str:
    """Say how the first output that has a bit in `wrong` differs, on the vector at this index."""
    responses = recording.responses.rows(np.array([vector]))
    width = len(netlist.output_nets)
    differing = (ours ^ responses[0, :width]) & responses[0, width : 2 * width]
    port = next(name for name, bits in hex_values(netlist.outputs, wrong).items() if bits != "0x0")
    time = recording.spell_time(int(to_words(responses[:, -TIME_BITS:])[0]))
    return (
        f"the outputs in {recording.path} are not those of {netlist.unit}. On vector {vector}, "
        f"which ends at {time}, {port} is {hex_values(netlist.outputs, ours ^ differing)[port]} in "
        f"the waveform and {hex_values(netlist.outputs, ours)[port]} in the netlist"
    )


def _unexplained_error(netlist: Netlist, recording: Recording, finding: str) -> CheckFailedError:
    advice = ["Check that the waveform comes from these sources, parameters and macros"]
    if netlist.flip_flops:
        advice.append(
            "stuckat applies each input from just after one active clock edge to the next, so the "
            "design must not take an input at the very time that it changes"
        )
    return CheckFailedError(". ".join([finding, *recording.suspects, *advice]))


def _starting_state_error(recording: Recording, finding: str) -> CheckFailedError:
    advice = (
        "That value depends on the state in which the recording began, and stuckat starts from "
        "the RTL's initial values, or else from 0. Record from the start of the simulation, begin "
        "with a reset that a clock edge sees, and do not start registers at random values"
    )
    return CheckFailedError(". ".join([finding, *recording.suspects, advice]))


def check_outputs(design: UserDesign | None, netlist: Netlist, recording: Recording) -> str | None:
    """Compare the recorded outputs with the netlist's.

    Args:
        design: The user's design that the netlist comes from, or None for a built-in unit.
        netlist: The netlist.
        recording: The waveform.

    Returns:
        None if they agree, or else words that count the vectors that differ, by their excuse.

    Raises:
        CheckFailedError: They differ, and nothing excuses that. The message shows where.
    """
    if not any(differing.any() for _, differing in _differences(netlist, recording)):
        return None
    stimulus = recording.stimulus
    blocks = zip(
        _differences(netlist, recording),
        _unknown_outputs(design, netlist, stimulus, from_any_state=False),
        _unknown_outputs(design, netlist, stimulus, from_any_state=True),
        strict=True,
    )
    allowed = max(stimulus.vectors * _EXCUSED_SHARE, min(stimulus.vectors / 2, _EXCUSED_IF_SHORT))
    by_x = by_state = 0
    first_by_state = ""
    # The output bits that the starting state has excused, and that have depended on it ever since.
    unsettled = np.zeros(len(netlist.output_nets), np.bool_)
    for index, ((ours, differing), is_x, is_unknown) in enumerate(blocks):

        def first(wrong: Bits, start: int = index * BLOCK, ours: Bits = ours) -> str:
            row = int(np.flatnonzero(wrong.any(axis=1))[0])
            return _describe(netlist, recording, start + row, ours[row], wrong[row])

        if (unexplained := differing & ~is_unknown & ~is_x).any():
            raise _unexplained_error(netlist, recording, first(unexplained))
        by_x += int((differing & is_x).any(axis=1).sum())
        from_state = differing & ~is_x
        by_state += int(from_state.any(axis=1).sum())
        if by_state and not first_by_state:
            first_by_state = first(from_state)
        if by_state > allowed:
            break
        rows = np.arange(1, len(ours) + 1)[:, np.newaxis]
        last_excused = (rows * from_state).max(axis=0)
        last_known = (rows * (is_unknown == 0)).max(axis=0)
        unsettled = np.where(last_excused | last_known, last_excused > last_known, unsettled)
    if by_state > allowed or unsettled.any():
        raise _starting_state_error(recording, first_by_state)
    reasons = {"the RTL's value is X": by_x, "they depend on the starting state": by_state}
    return " and ".join(f"{count:,} where {why}" for why, count in reasons.items() if count)
