"""Choose and build a design's stimulus, from a CSV file, a trace's operands or random values.

A *stimulus* is a sequence of input vectors, and a *trace* is a recorded sample of the operands of a
model's matmuls. `make_stimulus` carries out the options `--stimulus` and `--vectors`, for any file
but a waveform (see `waveform/`).

Floating-point inputs get matmul operands, in the order in which the unit would meet them during a
matmul. That order is the unit's *workload* (see `workloads.py`). Inputs that the workload does not
drive get random bits, and resets get pulses.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stuckat.core.errors import OptionError
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import random_words
from stuckat.core.trace import Tiles, Trace, is_trace, read_trace
from stuckat.core.workers.parallel import prefetch
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimulus.operands import batches_of, gaussian_tiles, scaled
from stuckat.extractor.stimulus.workloads import Values, Workload, workload_for
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK, Bits, from_bytes, from_words, to_bytes
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import Packed

BUNDLED_TRACE = Path(__file__).resolve().parents[1] / "gpt2.trace.arrow"

RANDOM_VECTORS, RANDOM_CYCLES = 32_768, 8_192  # default lengths, without a clock and with one
_PULSE_CYCLES = (4, 8, 16, 32, 64, 128)  # the lengths of reset pulse to try
_FIRST_RUN = 256  # the cycles from the start of the first reset pulse to the start of the second
_CSV_ORIGIN = "file "  # how the origin of a stimulus from a CSV file begins
WAVEFORM_ORIGIN = "waveform "  # and that of one from a waveform


@functools.lru_cache(maxsize=4)
def _pulse_cycles(netlist: Netlist) -> int:
    """Find the shortest reset pulse that works, in cycles.

    A pulse works if each flip-flop on a feedback loop gets the value that an endless reset gives
    it.

    A pulse of four cycles passes through a synchroniser of any depth, but a glitch filter may need
    a longer one. Each length is tried in a simulation that starts from unknown state.
    """
    propagator, idle = ConstantPropagator.of(netlist), netlist.idle_resets
    active = {net: 1 - level for net, level in idle.items()}
    reset_values = propagator.forced_nets(active)
    # Only flip-flops that take longer than the shortest pulse to reset are in doubt. Of those, only
    # the ones on a feedback loop matter, since the others soon lose their old values anyway.
    late = reset_values.keys() - propagator.forced_nets(active, edges=_PULSE_CYCLES[0]).keys()
    wanted = late & propagator.feedback_flip_flops(propagator.forced_nets(idle)) if late else set()
    for cycles in _PULSE_CYCLES:
        state, missing = dict[int, int](), set(wanted)
        # Run on after the pulse, for long enough that it can pass through every late flip-flop.
        for cycle in range(cycles + len(late & propagator.flip_flops) + _PULSE_CYCLES[0]):
            before, state = state, propagator.step(state, active if cycle < cycles else idle)
            missing -= {net for net in missing if state.get(net) == reset_values[net]}
            if not missing:
                return cycles
            if cycle >= cycles and state == before:
                break
    raise OptionError(
        f"the reset of {netlist.unit} must last more than {_PULSE_CYCLES[-1]} cycles to act; "
        "give a waveform or a CSV with --stimulus"
    )


def _random_vectors(netlist: Netlist, seed: int, start: int, count: int) -> Packed:
    """Make the vectors `start` to `start + count` of a stream of uniform random bits.

    Resets are not random. They are pulsed at the start, because the all-zero state may not be a
    legal one. They are pulsed again at cycles 256, 512, 1,024 and so on, so that both the reset
    logic and states far from reset are exercised.
    """
    width, words = netlist.input_bits, -(-netlist.input_bits // 64)
    drawn = random_words(seed, "vectors", count * words, start * words).reshape(count, words)
    drawn[:, -1] &= ~np.uint64(0) >> np.uint64(-width % 64)
    packed = drawn.view(np.uint8)[:, : -(-width // 8)]
    for role in ("reset", "reset_n"):
        for port in netlist.ports_with(role):
            run, phase = np.divmod(np.arange(start, start + count), _FIRST_RUN)
            is_zero_or_power_of_two = run & (run - 1) == 0
            acting = is_zero_or_power_of_two & (phase < _pulse_cycles(netlist))
            byte, bit = divmod(port.nets[0], 8)
            packed[:, byte] &= 0xFF ^ 1 << bit
            packed[:, byte] |= (acting == (role == "reset")).astype(np.uint8) << bit
    return packed


def _encode(netlist: Netlist, chunks: Iterable[Values], seed: int) -> Iterator[Packed]:
    """Pack a workload's values into vectors, rounding floats to their ports' formats.

    Ports that have no values get random bits.
    """
    ports, start = {port.name: port for port in (*netlist.inputs, *netlist.operands)}, 0
    for values in chunks:
        count = len(np.asarray(next(iter(values.values()))))
        bits = from_bytes(_random_vectors(netlist, seed, start, count), netlist.input_bits)
        for name, port_values in values.items():
            port, array = ports[name], np.asarray(port_values)
            fmt = FORMATS.get(port.format or "")
            numbers = fmt.encode(array.ravel()) if fmt else array.astype(np.uint64)
            columns: Bits = from_words(numbers, fmt.width if fmt else port.width)
            bits[:, port.nets[0] : port.nets[-1] + 1] = columns.reshape(count, port.width)
        start += count
        yield to_bytes(bits)


def _workload_vectors(
    netlist: Netlist, workload: Workload, turns: Iterable[Iterable[Tiles]], seed: int
) -> Iterator[Packed]:
    """Scale tiles of operands for the unit's format, and turn them into vectors by its workload.

    The tiles may be used several times over. `turns` gives their batches once for each such pass.
    """
    floats = [
        port for port in (*netlist.ports_with("a"), *netlist.inputs) if port.format in FORMATS
    ]
    operand = FORMATS[str(floats[0].format)]
    accumulator = FORMATS.get(getattr(netlist.result_numbers, "name", ""), operand)
    batches = (
        scaled(batch, operand, accumulator, turn)
        for turn, tiles in enumerate(turns)
        for batch in tiles
    )
    return _encode(netlist, workload.drive(netlist, batches, seed), seed)


def _truncated(chunks: Iterable[Packed], vectors: int) -> Iterator[Packed]:
    """Yield chunks until they hold `vectors` vectors in all, cutting the last one short."""
    for chunk in chunks:
        yield chunk[:vectors]
        vectors -= len(chunk)
        if vectors <= 0:
            return


def _describe_trace(path: Path, trace: Trace) -> str:
    about = f": {trace.description}" if trace.description else ""
    return f"trace {path.name} ({trace.digest[:12]}){about}"


def is_generated(stimulus: Stimulus) -> bool:
    """Tell whether stuckat generated a stimulus, and did not read it from a CSV or a waveform."""
    return not stimulus.origin.startswith((_CSV_ORIGIN, WAVEFORM_ORIGIN))


def make_stimulus(
    revision: Revision, *, file: Path | None = None, vectors: int | None = None, seed: int = 0
) -> Stimulus:
    """Build the input vectors for a design.

    With neither `file` nor `vectors`, a design with floating-point inputs gets operands from the
    bundled trace of GPT-2, and any other design gets random bits.

    Args:
        revision: The design.
        file: A CSV file of vectors, or a trace of operands.
        vectors: How many vectors to take from the start of `file`. Without a file, how many random
            vectors to make; floating-point operands are then Gaussian.
        seed: Chooses every random value.

    Raises:
        OptionError: The file gives too few vectors, or it is a trace and the design has no
            floating-point input.
        TableError: The CSV file is malformed.
    """
    netlist = revision.netlist
    workload = workload_for(revision.family, netlist)
    default = RANDOM_CYCLES if netlist.flip_flops else RANDOM_VECTORS
    chunks: Iterator[Packed]
    if file is not None and not is_trace(file):
        from stuckat.gates.simulate.vector_csv import read_chunks  # It is slow to import.

        origin = f"{_CSV_ORIGIN}{file.name}"
        chunks = map(to_bytes, read_chunks(file, netlist, revision.clock))
        chunks = _truncated(chunks, vectors) if vectors else chunks
    elif workload is None:
        if file is not None:
            raise OptionError(
                f"{file} is a trace of floating-point operands, and no input of {netlist.unit} "
                "has such a format; give its operands one with --format"
            )
        origin, step = f"uniform random bits, seed {seed}", 4 * BLOCK
        chunks = (_random_vectors(netlist, seed, start, step) for start in itertools.count(0, step))
        chunks = _truncated(chunks, vectors or default)
    elif file is None and vectors is not None:
        origin, tiles = f"Gaussian operands, seed {seed}", gaussian_tiles(seed, workload.tile_side)
        chunks = _truncated(_workload_vectors(netlist, workload, [prefetch(tiles)], seed), vectors)
    else:
        trace = read_trace(file or BUNDLED_TRACE)
        origin = _describe_trace(file or BUNDLED_TRACE, trace)
        turns = (batches_of(trace.tiles) for _ in range(workload.turns))
        chunks = _truncated(
            _workload_vectors(netlist, workload, turns, seed),
            vectors or workload.vectors or default,
        )
    stimulus = Stimulus(prefetch(chunks), width=netlist.input_bits, origin=origin, packed=True)
    if vectors is not None and stimulus.vectors < vectors:
        raise OptionError(
            f"{file} gives {netlist.unit} only {stimulus.vectors:,} vectors, not {vectors:,}; "
            "ask for fewer, or record more"
        )
    return stimulus
