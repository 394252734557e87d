"""Choosing a design's stimulus: a CSV file, a trace's operands, or random values."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stuckat.core.errors import OptionError
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import random_words
from stuckat.core.trace import Tiles, Trace, is_trace, read_trace
from stuckat.core.workers.parallel import ahead
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimulus.operands import batches_of, gaussian_tiles, scaled
from stuckat.extractor.stimulus.workloads import Values, Workload, workload_for
from stuckat.gates.netlist.constants import Forcing
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK, Bits, from_bytes, from_words, to_bytes
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import Packed
from stuckat.gates.simulate.vector_csv import read_chunks

BUNDLED_TRACE = Path(__file__).resolve().parents[1] / "gpt2.trace.arrow"

RANDOM_VECTORS, RANDOM_CYCLES = 32_768, 8_192
_PULSE_CYCLES = (4, 8, 16, 32, 64, 128)
_FIRST_RUN = 256
_CSV_ORIGIN = "file "


@functools.lru_cache(maxsize=4)
def _pulse_cycles(netlist: Netlist) -> int:
    """Give the shortest pulse that clears all the feedback state that holding the resets would.

    Four cycles pass through a synchroniser of any depth, but a glitch filter may need more.
    """
    forcing, idle = Forcing.of(netlist), netlist.idle_resets
    active = {net: 1 - level for net, level in idle.items()}
    held = forcing.held(active)
    late = held.keys() - forcing.held(active, edges=_PULSE_CYCLES[0]).keys()
    wanted = late and late & forcing.looping(forcing.held(idle))
    for cycles in _PULSE_CYCLES:
        state, missing = dict[int, int](), set(wanted)
        # The pulse cannot take longer than this to pass through the flip-flops that it decides.
        for cycle in range(cycles + len(late & forcing.flip_flops) + _PULSE_CYCLES[0]):
            before, state = state, forcing.step(state, active if cycle < cycles else idle)
            missing -= {net for net in missing if state.get(net) == held[net]}
            if not missing:
                return cycles
            if cycle >= cycles and state == before:
                break
    raise OptionError(
        f"the reset of {netlist.unit} must last more than {_PULSE_CYCLES[-1]} cycles to act; "
        "give a CSV with --stimulus"
    )


def _random_vectors(netlist: Netlist, seed: int, start: int, count: int) -> Packed:
    """Uniform bits, but for resets.

    Those act at the start, since state that is 0 may not be a legal one. They act again after runs
    that double in length, so that both the reset logic and deep states are exercised.
    """
    width, words = netlist.input_bits, -(-netlist.input_bits // 64)
    drawn = random_words(seed, "vectors", count * words, start * words).reshape(count, words)
    drawn[:, -1] &= ~np.uint64(0) >> np.uint64(-width % 64)
    packed = drawn.view(np.uint8)[:, : -(-width // 8)]
    for role in ("reset", "reset_n"):
        for port in netlist.ports_with(role):
            run, phase = np.divmod(np.arange(start, start + count), _FIRST_RUN)
            acting = (run & (run - 1) == 0) & (phase < _pulse_cycles(netlist))
            byte, bit = divmod(port.nets[0], 8)
            packed[:, byte] &= 0xFF ^ 1 << bit
            packed[:, byte] |= (acting == (role == "reset")).astype(np.uint8) << bit
    return packed


def _encode(netlist: Netlist, chunks: Iterable[Values], seed: int) -> Iterator[Packed]:
    """Round each port's values; the ports that have none are random."""
    ports, start = {port.name: port for port in (*netlist.inputs, *netlist.operands)}, 0
    for values in chunks:
        count = len(np.asarray(next(iter(values.values()))))
        bits = from_bytes(_random_vectors(netlist, seed, start, count), netlist.input_bits)
        for name, given in values.items():
            port, own = ports[name], np.asarray(given)
            fmt = FORMATS.get(port.format or "")
            numbers = fmt.encode(own.ravel()) if fmt else own.astype(np.uint64)
            columns: Bits = from_words(numbers, fmt.width if fmt else port.width)
            bits[:, port.nets[0] : port.nets[-1] + 1] = columns.reshape(count, port.width)
        start += count
        yield to_bytes(bits)


def _drive(
    netlist: Netlist, workload: Workload, turns: Iterable[Iterable[Tiles]], seed: int
) -> Iterator[Packed]:
    floats = [p for p in (*netlist.ports_with("a"), *netlist.inputs) if p.format in FORMATS]
    operand = FORMATS[str(floats[0].format)]
    formats = operand, FORMATS.get(getattr(netlist.result_numbers, "name", ""), operand)
    batches = (scaled(each, *formats, turn) for turn, tiles in enumerate(turns) for each in tiles)
    return _encode(netlist, workload.drive(netlist, batches, seed), seed)


def _first(chunks: Iterable[Packed], vectors: int) -> Iterator[Packed]:
    for chunk in chunks:
        yield chunk[:vectors]
        vectors -= len(chunk)
        if vectors <= 0:
            return


def _describe(path: Path, trace: Trace) -> str:
    about = f": {trace.description}" if trace.description else ""
    return f"trace {path.name} ({trace.digest[:12]}){about}"


def is_generated(stimulus: Stimulus) -> bool:
    """Tell whether we chose the bits of the control inputs, which a CSV file gives itself."""
    return not stimulus.origin.startswith(_CSV_ORIGIN)


def make_stimulus(
    revision: Revision, *, file: Path | None = None, vectors: int | None = None, seed: int = 0
) -> Stimulus:
    """Give a design's stimulus: from a CSV file or a trace, or else `vectors` random ones, or else
    from the bundled trace if it has floating-point inputs. With a file, `vectors` takes its first
    so many."""
    netlist = revision.netlist
    workload = workload_for(revision.family, netlist)
    default = RANDOM_CYCLES if netlist.flip_flops else RANDOM_VECTORS
    chunks: Iterator[Packed]
    if file is not None and not is_trace(file):
        origin = f"{_CSV_ORIGIN}{file.name}"
        chunks = map(to_bytes, read_chunks(file, netlist, revision.clock))
        chunks = _first(chunks, vectors) if vectors else chunks
    elif workload is None:
        if file is not None:
            raise OptionError(
                f"{file} is a trace of floating-point operands, and no input of {netlist.unit} "
                "has such a format; give its operands one with --format"
            )
        origin, step = f"uniform random bits, seed {seed}", 4 * BLOCK
        chunks = (_random_vectors(netlist, seed, at, step) for at in itertools.count(0, step))
        chunks = _first(chunks, vectors or default)
    elif file is None and vectors is not None:
        origin, tiles = f"Gaussian operands, seed {seed}", gaussian_tiles(seed, workload.tile_side)
        chunks = _first(_drive(netlist, workload, [ahead(tiles)], seed), vectors)
    else:
        trace = read_trace(file or BUNDLED_TRACE)
        origin = _describe(file or BUNDLED_TRACE, trace)
        turns = (batches_of(trace.tiles) for _ in range(workload.turns))
        chunks = _first(
            _drive(netlist, workload, turns, seed), vectors or workload.vectors or default
        )
    stimulus = Stimulus(ahead(chunks), width=netlist.input_bits, origin=origin, packed=True)
    if vectors is not None and stimulus.vectors < vectors:
        raise OptionError(
            f"{file} gives {netlist.unit} only {stimulus.vectors:,} vectors, not {vectors:,}; "
            "ask for fewer, or record more"
        )
    return stimulus
