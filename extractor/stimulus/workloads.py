"""Turn matmul operands into the values that each family of units would see on its ports.

What a fault does depends on the inputs, so each unit is driven as it would be during a matmul. An
FMA works through dot products, a systolic array through whole tiles, and a cache or a register file
holds the operands. A *tile* is a few rows of A and columns of B, over DEPTH indices of the inner
dimension. Each *workload* here takes scaled tiles from `operands.py`, and yields port values for
`selection.py` to pack into input vectors.
"""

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

# The values of some consecutive vectors, by input port. A port with a floating-point format has
# floats, (vectors,) or (vectors, numbers), and any other port has (vectors,) integers.
Values = Mapping[str, ArrayLike]


def _dot_products(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Step through one dot product of each tile, with the true sum so far as the addend.

    Each pass over the tiles (`batch.turn`) picks a different pair of a row and a column in each.
    """
    a_ports, b_ports = netlist.ports_with("a"), netlist.ports_with("b")
    products = len(a_ports)
    for batch in batches:
        tile, side = np.arange(len(batch.length)), batch.a.shape[1]
        row, column = np.divmod((tile + batch.turn) % side**2, side)
        # If one step takes more products than a tile's depth, the tile's next rows and columns are
        # joined on to make the dot product long enough.
        offsets = np.arange(-(-products // DEPTH))
        a, b = (
            operand[tile[:, np.newaxis], (first[:, np.newaxis] + offsets) % side].reshape(
                len(tile), -1
            )
            for operand, first in ((batch.a, row), (batch.b, column))
        )
        starts = np.arange(0, a.shape[1] - products + 1, products)
        with np.errstate(invalid="ignore"):
            terms = np.hstack([batch.c[tile, row, column, np.newaxis], a * b])
            sums = np.cumsum(terms, axis=1)[:, starts]
        in_tile = starts < batch.length[:, np.newaxis]
        values = {port.name: sums[in_tile] for port in netlist.ports_with("addend")}
        for ports, operand in ((a_ports, a), (b_ports, b)):
            values |= {
                port.name: operand[:, starts + index][in_tile] for index, port in enumerate(ports)
            }
        yield values


def _array_tiles(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Feed an array one tile at a time, and pause after each until all its sums have been read."""
    a_ports, b_ports = netlist.ports_with("a"), netlist.ports_with("b")
    pause = 2 * len(a_ports) + len(b_ports)
    for batch in batches:
        for a, b, length in zip(batch.a, batch.b, batch.length, strict=True):
            cycle = np.arange(length + pause)
            k = np.minimum(cycle, length - 1)  # the last operands stay during the pause
            yield {
                "valid": cycle < length,
                "first": cycle == 0,
                "row": cycle % len(a_ports),
                **{port.name: a[index % TILE, k] for index, port in enumerate(a_ports)},
                **{port.name: b[index % TILE, k] for index, port in enumerate(b_ports)},
            }


def _operand_stream(batches: Iterable[Operands], count: int) -> Iterator[Floats]:
    """Yield operands `count` at a time, from one row of A and one column of B of each tile.

    The tiles' padding is left out.
    """
    waiting = np.zeros(0)
    for batch in batches:
        in_tile = np.arange(DEPTH) < batch.length[:, np.newaxis]
        both = np.hstack([batch.a[:, batch.turn], batch.b[:, batch.turn]])
        waiting = np.concatenate([waiting, both[np.hstack([in_tile, in_tile])]])
        whole = len(waiting) - len(waiting) % count
        yield from waiting[:whole].reshape(-1, count)
        waiting = waiting[whole:]


def _widths(netlist: Netlist) -> dict[str, int]:
    return {port.name: port.width for port in netlist.inputs}


def _cached_blocks(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Access a cache as a tiled matmul would, in blocks of lines that just fill it.

    A block's `n` lines are read once in order, and then `3 * n` more reads pick among them at
    random. One access in eight is a write instead, and every eighth block ends with a flush.
    """
    widths, words = _widths(netlist), netlist.grid[1]
    sets, ways, tags = (2 ** widths[name] for name in ("set", "victim", "tag"))
    lines = sets * ways
    memory: dict[int, Floats] = {}
    fresh = _operand_stream(batches, words)
    for block in itertools.count():
        draws = random_words(seed, "cache", 4 * lines + 1, block * (4 * lines + 1)) >> np.uint64(1)
        base, *picks = draws.tolist()
        line = np.array([*range(lines), *(pick % lines for pick in picks[lines:])])
        write = np.array([pick // lines % 8 == 0 for pick in picks])
        address = (base % tags * sets + line) % (tags * sets)
        data = []
        for line_address, written in zip(address.tolist(), write, strict=True):
            if written or line_address not in memory:
                numbers = next(fresh, None)
                if numbers is None:
                    return
                memory[line_address] = numbers
            data.append(memory[line_address])
        yield {
            "flush": (np.arange(len(line)) == len(line) - 1) & (block % 8 == 7),
            "write": write,
            "set": address % sets,
            "tag": address // sets,
            "victim": (line // sets + base // tags % ways) % ways,
            "wdata": np.array(data),  # on a read, this is what the memory behind would supply
        }


def _register_traffic(netlist: Netlist, batches: Iterable[Operands], seed: int) -> Iterator[Values]:
    """Fill the registers in order, and then access them at random.

    Every cycle reads a register, and half of the cycles also write one.
    """
    registers, words = netlist.grid
    for turn, numbers in enumerate(_operand_stream(batches, registers * words)):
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
    """Deal operands in turn to the floating-point inputs of a design that has no products."""
    names = [port.name for port in netlist.operands if port.format in FORMATS]
    rows = _operand_stream(batches, len(names))
    while chunk := list(itertools.islice(rows, 1024)):
        yield dict(zip(names, np.transpose(chunk), strict=True))


@dataclass(frozen=True, slots=True)
class Workload:
    """A way to drive one family of units.

    Attributes:
        drive: Takes the netlist, batches of operands and a seed, and yields the ports' values.
        vectors: The default number of vectors, or None to use the default for random bits.
        turns: How many passes can be made over the same tiles without repeating a vector.
        tile_side: How many of a tile's rows and columns one pass uses.
    """

    drive: Callable[[Netlist, Iterable[Operands], int], Iterator[Values]]
    vectors: int | None
    turns: int = 1
    tile_side: int = 1


_WORKLOADS = {
    "fma": Workload(_dot_products, 32_768, turns=TILE**2),
    "tensor": Workload(_dot_products, 4_096, turns=TILE**2),
    "systolic": Workload(_array_tiles, 8_192, tile_side=TILE),
    "cache": Workload(_cached_blocks, 8_192, turns=TILE),
    "regfile": Workload(_register_traffic, 8_192, turns=TILE),
}


def workload_for(family: str, netlist: Netlist) -> Workload | None:
    """Return the workload for a built-in family, or choose one from the ports of a user's design.

    A design that has no floating-point input has no workload, and gives None.
    """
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
