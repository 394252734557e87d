"""Turning matmul operands into the vectors that each family of units would see."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.errors import OptionError
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import random_words
from stuckat.core.trace import DEPTH, TILE, Tiles, Trace, is_trace, read_trace
from stuckat.extractor.operands import Floats, Operands, batches_of, gaussian_tiles, scaled
from stuckat.gates.bits import Bits, from_words
from stuckat.gates.netlist import Netlist
from stuckat.gates.stimulus import Stimulus
from stuckat.gates.units import Design
from stuckat.gates.vector_csv import read_chunks

BUNDLED_TRACE = Path(__file__).resolve().parent / "gpt2.trace.arrow"

# For each input port, its values: floats, (vectors, numbers) or (vectors,), or plain integers.
Values = Mapping[str, ArrayLike]


def _dot_products(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """One dot product of each tile, in order, with the true sum so far as the addend."""
    a_ports, b_ports = netlist.ports_with("a"), netlist.ports_with("b")
    block = len(a_ports)
    for batch in batches:
        tile = np.arange(len(batch.length))
        row, column = np.divmod((tile + batch.turn) % TILE**2, TILE)
        a, b = batch.a[tile, row], batch.b[tile, column]
        with np.errstate(invalid="ignore"):
            steps = np.hstack([batch.c[tile, row, column, np.newaxis], a * b])
            sums = np.cumsum(steps, axis=1)[:, :DEPTH:block]
        real = np.arange(0, DEPTH, block) < batch.length[:, np.newaxis]
        values = {port.name: sums[real] for port in netlist.ports_with("addend")}
        for ports, operand in ((a_ports, a), (b_ports, b)):
            values |= {port.name: operand[:, at::block][real] for at, port in enumerate(ports)}
        yield values


def _array_tiles(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Each tile from a zero sum, then a pause in which it drains and every row is read."""
    a_ports, b_ports = netlist.ports_with("a"), netlist.ports_with("b")
    pause = 2 * len(a_ports) + len(b_ports)
    for batch in batches:
        for a, b, length in zip(batch.a, batch.b, batch.length, strict=True):
            cycle = np.arange(length + pause)
            held = np.minimum(cycle, length - 1)
            yield {
                "valid": cycle < length,
                "first": cycle == 0,
                "row": cycle % len(a_ports),
                **{port.name: a[at % TILE, held] for at, port in enumerate(a_ports)},
                **{port.name: b[at % TILE, held] for at, port in enumerate(b_ports)},
            }


def _numbers(batches: Iterable[Operands], count: int) -> Iterator[Floats]:
    """Give real operands, `count` at a time: from each tile, a row of A and a column of B."""
    waiting = np.zeros(0)
    for batch in batches:
        real = np.arange(DEPTH) < batch.length[:, np.newaxis]
        both = np.hstack([batch.a[:, batch.turn], batch.b[:, batch.turn]])
        waiting = np.concatenate([waiting, both[np.hstack([real, real])]])
        whole = len(waiting) - len(waiting) % count
        yield from waiting[:whole].reshape(-1, count)
        waiting = waiting[whole:]


def _widths(netlist: Netlist) -> dict[str, int]:
    return {port.name: port.width for port in netlist.inputs}


def _cached_blocks(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Blocks that just fill the cache: each is read in order, then three more times at random,
    as a tiled matmul reuses it. One access in eight writes, and every eighth block flushes."""
    widths, words = _widths(netlist), netlist.grid[1]
    sets, ways, tags = (2 ** widths[name] for name in ("set", "victim", "tag"))
    lines = sets * ways
    memory: dict[int, Floats] = {}
    fresh = _numbers(batches, words)
    for block in itertools.count():
        draws = random_words(seed, "cache", 4 * lines + 1, block * (4 * lines + 1)) >> np.uint64(1)
        base, *picks = draws.tolist()
        line = np.array([*range(lines), *(pick % lines for pick in picks[lines:])])
        write = np.array([pick // lines % 8 == 0 for pick in picks])
        address = (base % tags * sets + line) % (tags * sets)
        data = []
        for place, written in zip(address.tolist(), write, strict=True):
            if written or place not in memory:
                if (numbers := next(fresh, None)) is None:
                    return
                memory[place] = numbers
            data.append(memory[place])
        yield {
            "flush": (np.arange(len(line)) == len(line) - 1) & (block % 8 == 7),
            "write": write,
            "set": address % sets,
            "tag": address // sets,
            "victim": (line // sets + base // tags % ways) % ways,
            "wdata": np.array(data),  # on a read, what the next level would supply
        }


def _register_traffic(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Fill the registers in order; then read one at random each cycle, and write in every other."""
    registers, words = netlist.grid
    for turn, numbers in enumerate(_numbers(batches, registers * words)):
        draws = random_words(seed, "registers", 3 * registers, turn * 3 * registers)
        write, written, read = (draws % np.uint64(registers)).reshape(3, -1)
        in_order = np.arange(registers)
        yield {
            "write": write % 2 if turn else np.ones(registers, np.bool_),
            "waddr": written if turn else in_order,
            "raddr": read if turn else np.maximum(in_order - 1, 0),
            "wdata": numbers.reshape(registers, words),
        }


@dataclass(frozen=True, slots=True)
class _Workload:
    drive: Callable[[Netlist, Iterable[Operands], int], Iterator[Values]]
    vectors: int  # by default
    turns: int = 1  # how many times a trace can be gone through without repeating a vector


_WORKLOADS = {
    "fma": _Workload(_dot_products, 32_768, turns=TILE**2),
    "tensor": _Workload(_dot_products, 4_096, turns=TILE**2),
    "systolic": _Workload(_array_tiles, 8_192),
    "cache": _Workload(_cached_blocks, 8_192, turns=TILE),
    "regfile": _Workload(_register_traffic, 8_192, turns=TILE),
}


def _encode(netlist: Netlist, values: Values) -> Bits:
    columns = []
    for port in netlist.inputs:
        given = np.asarray(values[port.name])
        if port.format is None:
            columns.append(from_words(given.astype(np.uint64), port.width))
        else:
            fmt = FORMATS[port.format]
            columns.append(from_words(fmt.encode(given.ravel()), fmt.width).reshape(-1, port.width))
    return np.hstack(columns)


def _drive(
    design: Design, netlist: Netlist, turns: Iterable[Iterable[Tiles]], seed: int
) -> Iterator[Bits]:
    formats = FORMATS[design.format], netlist.result_format
    batches = (scaled(each, *formats, turn) for turn, tiles in enumerate(turns) for each in tiles)
    return (
        _encode(netlist, each) for each in _WORKLOADS[design.family].drive(netlist, batches, seed)
    )


def _first(chunks: Iterable[Bits], vectors: int) -> Iterator[Bits]:
    for chunk in chunks:
        yield chunk[:vectors]
        vectors -= len(chunk)
        if vectors <= 0:
            return


def _describe(path: Path, trace: Trace) -> str:
    about = f": {trace.description}" if trace.description else ""
    return f"trace {path.name} ({trace.digest[:12]}){about}"


def make_stimulus(
    design: Design,
    netlist: Netlist,
    *,
    file: Path | None = None,
    vectors: int | None = None,
    seed: int = 0,
) -> Stimulus:
    """Give a unit's stimulus: from a CSV file or a trace, or else `vectors` random ones, or else
    from the bundled trace. With a file, `vectors` takes its first so many."""
    workload = _WORKLOADS[design.family]
    if file is None and vectors is not None:
        origin = f"Gaussian operands, seed {seed}"
        chunks = _first(_drive(design, netlist, [gaussian_tiles(seed)], seed), vectors)
    elif file is not None and not is_trace(file):
        origin, chunks = f"file {file.name}", read_chunks(file, netlist)
        chunks = _first(chunks, vectors) if vectors else chunks
    else:
        trace = read_trace(file or BUNDLED_TRACE)
        origin = _describe(file or BUNDLED_TRACE, trace)
        turns = (batches_of(trace.tiles) for _ in range(workload.turns))
        chunks = _first(_drive(design, netlist, turns, seed), vectors or workload.vectors)
    stimulus = Stimulus(chunks, width=netlist.input_bits, origin=origin)
    if vectors is not None and stimulus.vectors < vectors:
        raise OptionError(
            f"{file} gives {design.name} only {stimulus.vectors:,} vectors, not {vectors:,}; "
            "ask for fewer, or record more"
        )
    return stimulus
