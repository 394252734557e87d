"""Turning matmul operands into the vectors that each family of units would see."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.formats import FORMATS
from stuckat.core.seeds import random_words
from stuckat.core.trace import DEPTH, TILE
from stuckat.extractor.stimulus.operands import Floats, Operands
from stuckat.gates.netlist.graph import Netlist

# For each input port, its values: floats, (vectors, numbers) or (vectors,), or plain integers.
Values = Mapping[str, ArrayLike]


def _dot_products(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """One dot product of each tile, in order, with the true sum so far as the addend."""
    a_ports, b_ports = netlist.ports_with("a"), netlist.ports_with("b")
    block = len(a_ports)
    for batch in batches:
        tile, side = np.arange(len(batch.length)), batch.a.shape[1]
        row, column = np.divmod((tile + batch.turn) % side**2, side)
        # A unit that is wider than a tile is deep takes further rows and columns of it too.
        turns = np.arange(-(-block // DEPTH))
        a, b = (
            operand[tile[:, np.newaxis], (first[:, np.newaxis] + turns) % side].reshape(
                len(tile), -1
            )
            for operand, first in ((batch.a, row), (batch.b, column))
        )
        starts = np.arange(0, a.shape[1] - block + 1, block)
        with np.errstate(invalid="ignore"):
            steps = np.hstack([batch.c[tile, row, column, np.newaxis], a * b])
            sums = np.cumsum(steps, axis=1)[:, starts]
        real = starts < batch.length[:, np.newaxis]
        values = {port.name: sums[real] for port in netlist.ports_with("addend")}
        for ports, operand in ((a_ports, a), (b_ports, b)):
            values |= {port.name: operand[:, starts + at][real] for at, port in enumerate(ports)}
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


def _plain_numbers(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """A user's floating-point inputs take the operands in turn."""
    names = [port.name for port in netlist.operands if port.format in FORMATS]
    rows = _numbers(batches, len(names))
    while chunk := list(itertools.islice(rows, 1024)):
        yield dict(zip(names, np.transpose(chunk), strict=True))


@dataclass(frozen=True, slots=True)
class Workload:
    drive: Callable[[Netlist, Iterable[Operands], int], Iterator[Values]]
    vectors: int | None  # by default
    turns: int = 1  # how many times a trace can be gone through without repeating a vector
    tile_side: int = 1  # how many of a tile's rows and columns one turn uses


_WORKLOADS = {
    "fma": Workload(_dot_products, 32_768, turns=TILE**2),
    "tensor": Workload(_dot_products, 4_096, turns=TILE**2),
    "systolic": Workload(_array_tiles, 8_192, tile_side=TILE),
    "cache": Workload(_cached_blocks, 8_192, turns=TILE),
    "regfile": Workload(_register_traffic, 8_192, turns=TILE),
}


def workload_for(family: str, netlist: Netlist) -> Workload | None:
    """A user's design goes by its ports, and has no workload if none is floating-point."""
    if family in _WORKLOADS:
        return _WORKLOADS[family]
    products = len(netlist.ports_with("a"))
    if DEPTH < products <= DEPTH * TILE:
        return Workload(_dot_products, _WORKLOADS["tensor"].vectors, turns=TILE**2, tile_side=TILE)
    if 0 < products <= DEPTH:
        return _WORKLOADS["fma" if products == 1 else "tensor"]
    if any(port.format in FORMATS for port in netlist.inputs):
        return Workload(_plain_numbers, None, turns=TILE)
    return None
