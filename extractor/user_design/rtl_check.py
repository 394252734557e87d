"""Checking a user's netlist against their RTL, which Verilator runs on the same vectors.

The two may differ where the RTL's value is X, since each tool then chooses a value of its own. Any
other difference means that faults would be simulated in the wrong circuit, so the check fails.
`loading.py` runs the check, and its verdict is stored in the database.

The netlist has fewer ports than the RTL if the user tied inputs to constants or ignored outputs.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from stuckat.core.errors import CheckFailedError, ToolError, join_names
from stuckat.core.workers.progress import print_status, progress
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

MOST_VECTORS = 32_768  # the most vectors that are compared; a default stimulus has no more
_SHOWN_INPUTS = 12


def with_ties(design: "UserDesign", bits: Bits) -> Bits:
    """Turn the netlist's input vectors into the RTL's, by adding the tied inputs."""
    assert design.mapped is not None
    columns = {
        port.name: port_bits
        for port, port_bits in split_ports(design.revision.netlist.inputs, bits)
    }
    for port in design.mapped.netlist.inputs:
        if port.name not in columns:
            tie = from_ints([design.settings[port.name].tie or 0], port.width)
            columns[port.name] = np.repeat(tie, len(bits), axis=0)
    return np.hstack([columns[port.name] for port in design.mapped.netlist.inputs])


def without_ignored(design: "UserDesign", bits: Bits) -> Bits:
    """Turn the RTL's outputs into the netlist's, by dropping the ignored outputs."""
    assert design.mapped is not None
    columns = {
        port.name: port_bits for port, port_bits in split_ports(design.mapped.netlist.outputs, bits)
    }
    return np.hstack([columns[port.name] for port in design.revision.netlist.outputs])


def run_rtl(design: "UserDesign", chunks: Iterable[Bits]) -> Iterator[Bits]:
    """Run the RTL of `design` in Verilator, and yield its outputs for each of `chunks`.

    Both inputs and outputs are rows of bits, laid out as those of the design's netlist.
    """
    from stuckat.cocotb_tb.user_rtl.simulation import simulate_user_rtl

    assert design.mapped is not None
    for bits in simulate_user_rtl(design.mapped, (with_ties(design, bits) for bits in chunks)):
        yield without_ignored(design, bits)


def _checked_chunks(stimulus: Stimulus) -> Iterator[Bits]:
    return itertools.islice(stimulus.chunks(), MOST_VECTORS // BLOCK)


def _vectors_until_reset(netlist: Netlist, stimulus: Stimulus) -> int:
    """Count the vectors until the first pulse has ended on every reset that is ever pulsed."""
    levels = {
        port.nets[0]: port.role == "reset"
        for port in netlist.inputs
        if port.role in ("reset", "reset_n")
    }
    columns = np.vstack([bits[:, list(levels)] for bits in _checked_chunks(stimulus)])
    acting = (columns == list(levels.values())).T
    pulse_ends = [
        np.flatnonzero(is_active & ~np.append(is_active[1:], False)) for is_active in acting
    ]
    return max((int(end[0]) + 1 for end in pulse_ends if len(end)), default=0)


def _unknown_outputs(design: "UserDesign", stimulus: Stimulus) -> Iterator[Bits]:
    """Mark the output bits that are X. Until the first reset pulses end, all state counts as X."""
    mapped = design.mapped
    assert mapped is not None

    def simulate(*, from_any_state: bool) -> Iterator[Bits]:
        netlist = mapped.with_x.unknown_outputs(mapped.input_nodes, from_any_state=from_any_state)
        vectors = (with_ties(design, bits) for bits in _checked_chunks(stimulus))
        for unknown in FastEngine(netlist).simulate(vectors):
            yield without_ignored(design, unknown)

    before_reset = _vectors_until_reset(design.revision.netlist, stimulus)
    from_any_state = simulate(from_any_state=True)
    for unknown in simulate(from_any_state=False):
        if before_reset > 0:
            unknown[:before_reset] = next(from_any_state)[:before_reset]
        before_reset -= len(unknown)
        yield unknown


def hex_values(ports: Iterable[Port], row: Bits) -> dict[str, str]:
    """Split one row of bits into its ports' values, in hex."""
    return {
        port.name: f"{to_ints(port_bits)[0]:#x}"
        for port, port_bits in split_ports(list(ports), row[np.newaxis])
    }


def _failure(
    netlist: Netlist, number: int, vector: Bits, from_netlist: Bits, from_rtl: Bits, wrong: Bits
) -> CheckFailedError:
    """Describe the vector at index `number`, on which the output bits in `wrong` differ."""
    port = next(name for name, bits in hex_values(netlist.outputs, wrong).items() if bits != "0x0")
    inputs = [f"{name} = {value}" for name, value in hex_values(netlist.inputs, vector).items()]
    return CheckFailedError(
        f"the netlist of {netlist.unit} differs from its RTL, so nothing is written. On vector "
        f"{number} ({join_names(inputs, _SHOWN_INPUTS)}), {port} is "
        f"{hex_values(netlist.outputs, from_netlist)[port]} in the netlist and "
        f"{hex_values(netlist.outputs, from_rtl)[port]} in Verilator, and no X explains that. "
        "Look for RTL that behaves differently in simulation and in synthesis: an incomplete "
        "sensitivity list, blocking assignments that race between clocked blocks, or a glitch on "
        "an asynchronous reset. "
        "If the netlist is the one that you mean, --no-confirm extracts it unconfirmed"
    )


def compare_with_rtl(design: "UserDesign", stimulus: Stimulus) -> str:
    """Compare the fault-free netlist with the RTL, and return a verdict in words for the database.

    If Verilator cannot run the RTL, the verdict says so, and a warning is printed.

    Args:
        design: A design that was mapped from RTL.
        stimulus: The input vectors, of which the first `MOST_VECTORS` are compared.

    Raises:
        CheckFailedError: They disagree. The message shows the first vector on which they do.
    """
    assert design.mapped is not None
    if design.mapped.sources.liberty and not design.mapped.sources.cell_models:
        print_status("Verilator cannot run Liberty cells; add --cells MODELS to check the mapping")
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
            differences = [to_bytes(from_netlist ^ from_rtl) for from_netlist, from_rtl in pairs]
    except ToolError as error:
        print_status(
            f"warning: the netlist of {netlist.unit} is not checked against its RTL: {error}"
        )
        return "not compared: Verilator could not run the RTL"
    verdict = f"agrees with the RTL on {count:,} vectors"
    differing = sum(int(packed.any(axis=1).sum()) for packed in differences)
    if not differing:
        return verdict
    # Some outputs differ, so simulate again to find out whether an X explains each difference.
    blocks = zip(
        _checked_chunks(stimulus),
        engine.simulate(_checked_chunks(stimulus)),
        (from_bytes(packed, width) for packed in differences),
        _unknown_outputs(design, stimulus),
        strict=True,
    )
    for block, (vectors, from_netlist, different, unknown) in enumerate(blocks):
        wrong = different & ~unknown
        if wrong.any():
            row = int(np.flatnonzero(wrong.any(axis=1))[0])
            from_rtl = from_netlist[row] ^ different[row]
            number = block * BLOCK + row
            raise _failure(netlist, number, vectors[row], from_netlist[row], from_rtl, wrong[row])
    verdict += f", apart from outputs that are X or not yet reset in {differing:,} of them"
    print_status(f"{netlist.unit}: the netlist {verdict}")
    return verdict
