"""Checking a user's netlist against their RTL, which Verilator runs on the same vectors.

The two may differ where the RTL's value is X, since each tool then chooses a value of its own. Any
other difference means that the signatures would describe another circuit, and fails the check.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from stuckat.core.errors import CheckFailedError, ToolError, listed
from stuckat.core.workers.progress import progress, say
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import (
    BLOCK,
    Bits,
    from_bytes,
    from_ints,
    split_ports,
    to_bytes,
    to_ints,
)
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus

if TYPE_CHECKING:
    from stuckat.extractor.user_design.loading import UserDesign

MOST_VECTORS = 32_768  # which is the whole of a default stimulus
_SHOWN_INPUTS = 12


def _with_ties(design: "UserDesign", bits: Bits) -> Bits:
    """Turn vectors of the wired netlist into the RTL's, which has the tied inputs too."""
    assert design.mapped is not None
    columns = {port.name: own for port, own in split_ports(design.revision.netlist.inputs, bits)}
    for port in design.mapped.netlist.inputs:
        if port.name not in columns:
            tie = from_ints([design.settings[port.name].tie or 0], port.width)
            columns[port.name] = np.repeat(tie, len(bits), axis=0)
    return np.hstack([columns[port.name] for port in design.mapped.netlist.inputs])


def _without_ignored(design: "UserDesign", bits: Bits) -> Bits:
    """Turn the RTL's outputs into the wired netlist's."""
    assert design.mapped is not None
    columns = {port.name: own for port, own in split_ports(design.mapped.netlist.outputs, bits)}
    return np.hstack([columns[port.name] for port in design.revision.netlist.outputs])


def run_rtl(design: "UserDesign", chunks: Iterable[Bits]) -> Iterator[Bits]:
    """Run the RTL in Verilator, with the wired netlist's inputs and outputs."""
    from stuckat.cocotb_tb.user_rtl.simulation import simulate_user_rtl

    assert design.mapped is not None
    for bits in simulate_user_rtl(design.mapped, (_with_ties(design, bits) for bits in chunks)):
        yield _without_ignored(design, bits)


def _checked_chunks(stimulus: Stimulus) -> Iterator[Bits]:
    return itertools.islice(stimulus.chunks(), MOST_VECTORS // BLOCK)


def _vectors_until_reset(netlist: Netlist, stimulus: Stimulus) -> int:
    """Count the vectors up to the end of the first pulse of the last reset to act."""
    levels = {
        port.nets[0]: port.role == "reset"
        for port in netlist.inputs
        if port.role in ("reset", "reset_n")
    }
    columns = np.vstack([bits[:, list(levels)] for bits in _checked_chunks(stimulus)])
    acting = (columns == list(levels.values())).T
    ends = [np.flatnonzero(own & ~np.append(own[1:], False)) for own in acting]
    return max((int(end[0]) + 1 for end in ends if len(end)), default=0)


def _unknown_outputs(design: "UserDesign", stimulus: Stimulus) -> Iterator[Bits]:
    """Mark the output bits that are X. Until the reset has acted, all state counts as unknown."""
    mapped = design.mapped
    assert mapped is not None

    def simulate(*, from_any_state: bool) -> Iterator[Bits]:
        netlist = mapped.with_x.unknown_outputs(mapped.input_nodes, from_any_state=from_any_state)
        vectors = (_with_ties(design, bits) for bits in _checked_chunks(stimulus))
        for unknown in FastEngine(netlist).simulate(vectors):
            yield _without_ignored(design, unknown)

    early = _vectors_until_reset(design.revision.netlist, stimulus)
    from_any_state = simulate(from_any_state=True)
    for unknown in simulate(from_any_state=False):
        if early > 0:
            unknown[:early] = next(from_any_state)[:early]
        early -= len(unknown)
        yield unknown


def _spelled(ports: Iterable[Port], row: Bits) -> dict[str, str]:
    return {
        port.name: f"{to_ints(own)[0]:#x}"
        for port, own in split_ports(list(ports), row[np.newaxis])
    }


def _failure(
    netlist: Netlist, number: int, vector: Bits, ours: Bits, theirs: Bits, wrong: Bits
) -> CheckFailedError:
    port = next(name for name, bits in _spelled(netlist.outputs, wrong).items() if bits != "0x0")
    inputs = [f"{name} = {value}" for name, value in _spelled(netlist.inputs, vector).items()]
    return CheckFailedError(
        f"the netlist of {netlist.unit} differs from its RTL, so nothing is written. On vector "
        f"{number} ({listed(inputs, _SHOWN_INPUTS)}), {port} is "
        f"{_spelled(netlist.outputs, ours)[port]} in the netlist and "
        f"{_spelled(netlist.outputs, theirs)[port]} in Verilator, and no X explains that. Look for "
        "RTL that simulates otherwise than it synthesises: an incomplete sensitivity list, "
        "blocking assignments that race between clocked blocks, or a glitch on an asynchronous "
        "reset. If the netlist is the one that you mean, --no-confirm extracts it unconfirmed"
    )


def compare_with_rtl(design: "UserDesign", stimulus: Stimulus) -> str:
    """Say how far the fault-free netlist was checked against the RTL, for the database.

    Raises `CheckFailedError`, with the first vector that differs, if they disagree.
    """
    assert design.mapped is not None
    if design.mapped.sources.liberty and not design.mapped.sources.cell_models:
        say("Verilator cannot run Liberty cells; add --cells MODELS to check the mapping")
        return "not compared: the cells have no Verilog models"
    netlist, count = design.revision.netlist, min(stimulus.vectors, MOST_VECTORS)
    engine, width = FastEngine(netlist), len(netlist.output_nets)
    try:
        with progress(f"{netlist.unit}: comparing the netlist with the RTL"):
            pairs = zip(
                engine.simulate(_checked_chunks(stimulus)),
                run_rtl(design, _checked_chunks(stimulus)),
                strict=True,
            )
            differences = [to_bytes(ours ^ theirs) for ours, theirs in pairs]
    except ToolError as error:
        say(f"warning: the netlist of {netlist.unit} is not checked against its RTL: {error}")
        return "not compared: Verilator could not run the RTL"
    verdict = f"agrees with the RTL on {count:,} vectors"
    if not (differing := sum(int(packed.any(axis=1).sum()) for packed in differences)):
        return verdict
    blocks = zip(
        _checked_chunks(stimulus),
        engine.simulate(_checked_chunks(stimulus)),
        (from_bytes(packed, width) for packed in differences),
        _unknown_outputs(design, stimulus),
        strict=True,
    )
    for block, (vectors, ours, different, unknown) in enumerate(blocks):
        wrong = different & ~unknown
        for row in np.flatnonzero(wrong.any(axis=1)).tolist():
            theirs = ours[row] ^ different[row]
            number = block * BLOCK + row
            raise _failure(netlist, number, vectors[row], ours[row], theirs, wrong[row])
    verdict += f", apart from outputs that are X or not yet reset in {differing:,} of them"
    say(f"{netlist.unit}: the netlist {verdict}")
    return verdict
