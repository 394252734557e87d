"""The model of a healthy cache, and the accesses with which to test one.

The cache is set-associative, and an address is a set and a tag. The model is a dictionary from
addresses to values, and shares nothing with the RTL. `regression.py` calls `suites` for test inputs
and `expected` for the right outputs. Both give `Columns`: for each port, its value in each cycle.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from stuckat.cocotb_tb.models.common import random_below, random_values
from stuckat.cocotb_tb.verilator.rtl_ports import Columns, columns_of
from stuckat.gates.hdl.built_in_units import BuiltInDesign


@dataclass(frozen=True, slots=True, kw_only=True)
class _Shape:
    """The sizes of a cache."""

    ways: int
    sets: int
    data_bits: int
    tag_bits: int


class _Access(NamedTuple):
    """The value of each input port in one cycle.

    The cache has no memory behind it. So any miss, even a read's, stores `wdata_i` in the way
    `victim_i`. The output is `wdata_i` too, except when a read hits.
    """

    set_i: int
    tag_i: int
    victim_i: int
    wdata_i: int
    write_i: int = 0
    flush_i: int = 0


def _shape(design: BuiltInDesign) -> _Shape:
    """Return a design's sizes, which default to the RTL's own values."""
    parameters = design.parameters
    return _Shape(
        ways=parameters.get("Ways", 4),
        sets=parameters.get("Sets", 16),
        data_bits=parameters.get("DataBits", 64),
        tag_bits=parameters.get("TagBits", 8),
    )


def expected(design: BuiltInDesign, inputs: Columns) -> Columns:
    """Return the outputs of `design` just before each rising edge, for the accesses in `inputs`.

    The cache starts empty. Parity and error correction change nothing in a healthy cache, so
    `corrected_o` and `error_o` stay 0. A miss fills nothing if its set or its victim way does not
    exist.
    """
    shape = _shape(design)
    data: dict[tuple[int, int], int] = {}  # (set, tag) -> value, for the addresses that are cached
    address_in: dict[
        tuple[int, int], tuple[int, int]
    ] = {}  # (set, way) -> the address that it holds
    rdata, hits = [], []
    for row in zip(*(inputs[port] for port in _Access._fields), strict=True):
        access = _Access(*row)
        address, slot = (access.set_i, access.tag_i), (access.set_i, access.victim_i)
        hit = address in data
        hits.append(int(hit))
        rdata.append(data[address] if hit and not access.write_i else access.wdata_i)
        if access.flush_i:
            data.clear()
            address_in.clear()
        elif hit:
            if access.write_i:
                data[address] = access.wdata_i
        elif access.set_i < shape.sets and access.victim_i < shape.ways:
            if slot in address_in:
                del data[address_in[slot]]
            address_in[slot] = address
            data[address] = access.wdata_i
    return {
        "rdata_o": rdata,
        "hit_o": hits,
        "corrected_o": [0] * len(hits),
        "error_o": [0] * len(hits),
    }


def _flush() -> _Access:
    return _Access(set_i=0, tag_i=0, victim_i=0, wdata_i=0, flush_i=1)


def _marches(shape: _Shape, seed: int) -> Iterator[_Access]:
    """Run a march test: fill every line, then read, invert and read each, going up and down."""
    ones, tag_ones = (1 << shape.data_bits) - 1, (1 << shape.tag_bits) - 1
    slots = list(product(range(shape.sets), range(shape.ways)))
    distinct = random_values(seed, "cache/march", len(slots), shape.data_bits)
    odd_parity = sum(1 << bit for bit in range(0, shape.data_bits, 8))  # 0x01 in every byte
    backgrounds = [[value] * len(slots) for value in (0, ones // 3, odd_parity)] + [distinct]
    for (number, values), step in product(enumerate(backgrounds), (1, -1)):
        # The tags are XORed with the background's number, so that each line gets tags of both
        # parities. They are also inverted on the way down.
        tag_mask = number ^ (0 if step > 0 else tag_ones)
        lines = [
            (index, ((index + way) ^ tag_mask) & tag_ones, way, value)
            for (index, way), value in zip(slots, values, strict=True)
        ][::step]
        for index, tag, way, value in lines:
            yield _Access(index, tag, way, value, write_i=int(step < 0))
        # Each hit names another way as its victim, and each read puts the line's inverse on
        # wdata_i. The cache must ignore both.
        for index, tag, way, value in lines:
            other = (way + 1) % shape.ways
            yield _Access(index, tag, other, value ^ ones)
            yield _Access(index, tag, other, value ^ ones, write_i=1)
        for index, tag, way, value in lines:
            yield _Access(index, tag, (way + 1) % shape.ways, value)
        # After a flush, every line must miss. Those misses fill the cache, so we flush it again.
        yield _flush()
        for index, tag, way, value in lines:
            yield _Access(index, tag, way, value)
        yield _flush()


def _single_data_bits(shape: _Shape) -> Iterator[_Access]:
    """Store a 1 among 0s and a 0 among 1s at each bit, moving through the sets and ways."""
    ones = (1 << shape.data_bits) - 1
    for bit, background in product(range(shape.data_bits), (0, ones)):
        index, way, value = bit % shape.sets, bit // shape.sets % shape.ways, background ^ 1 << bit
        tag = way % (1 << shape.tag_bits)
        yield _Access(index, tag, way, value, write_i=1)
        yield _Access(index, tag, way, value ^ ones)


def _near_tags(shape: _Shape) -> Iterator[_Access]:
    """In each way, miss on tags that differ from the stored one in a single bit."""
    ones, tag_ones = (1 << shape.data_bits) - 1, (1 << shape.tag_bits) - 1
    for way, base in product(range(shape.ways), (0, tag_ones)):
        yield _flush()
        for bit in range(shape.tag_bits):
            for tag, value in [(base, 0), (base ^ 1 << bit, ones)]:
                yield _Access(way % shape.sets, tag, way, value)
                yield _Access(way % shape.sets, tag, way, value ^ ones)


def _flushes(shape: _Shape) -> Iterator[_Access]:
    """Flush during each kind of access. The outputs must be as usual, and the cache left empty."""
    ones, index = (1 << shape.data_bits) - 1, shape.sets - 1
    for way, write, tag, probe in product(range(shape.ways), (0, 1), (0, 1), (0, 1)):
        yield _flush()
        yield _Access(index, 1, way, ones, write_i=1)
        yield _Access(index, tag, way, ones // 3, write_i=write, flush_i=1)
        yield _Access(index, probe, way, 0)


def _corner_cases(shape: _Shape, seed: int) -> Iterator[_Access]:
    # An empty cache holds tag 0 everywhere, and only the valid bits keep it from hitting.
    for index in range(shape.sets):
        yield _Access(index, tag_i=0, victim_i=0, wdata_i=(1 << shape.data_bits) - 1)
    yield _flush()
    yield from _marches(shape, seed)
    yield from _single_data_bits(shape)
    yield from _near_tags(shape)
    yield from _flushes(shape)


def _random_accesses(shape: _Shape, vectors: int, seed: int) -> Iterator[_Access]:
    """Draw random accesses.

    Six times in eight, the tag is a recent one. Otherwise it is either new, or a recent one with
    one bit flipped.
    """

    def below(limit: int, purpose: str) -> list[int]:
        values: list[int] = random_below(seed, f"cache/{purpose}", limit, vectors).tolist()
        return values

    sets, victims = below(shape.sets, "set"), below(shape.ways, "victim")
    kinds, picks = below(8, "kind"), below(shape.ways, "pick")
    bits, writes = below(shape.tag_bits, "bit"), below(4, "write")
    flushes = below(8 * shape.sets * shape.ways, "flush")  # rare enough for the sets to fill
    fresh = random_values(seed, "cache/tag", vectors, shape.tag_bits)
    # Data is drawn afresh for reads too, so a hit that returns wdata_i is seen.
    data = random_values(seed, "cache/data", vectors, shape.data_bits)
    recent: list[dict[int, int]] = [{} for _ in range(shape.sets)]  # victim -> tag, for each set
    for row, index in enumerate(sets):
        recent_tags = list(recent[index].values())
        if not recent_tags or kinds[row] == 0:
            tag = fresh[row]
        else:
            tag = recent_tags[picks[row] % len(recent_tags)]
            if kinds[row] == 1:
                tag ^= 1 << bits[row]
        if tag not in recent_tags:
            recent[index][victims[row]] = tag
        write, flush = int(writes[row] == 0), int(flushes[row] == 0)
        yield _Access(index, tag, victims[row], data[row], write_i=write, flush_i=flush)


def suites(design: BuiltInDesign, vectors: int, seed: int) -> dict[str, Columns]:
    """Return the corner cases for `design`, and `vectors` random accesses drawn from `seed`."""
    shape = _shape(design)
    return {
        "corner cases": columns_of(_Access._fields, _corner_cases(shape, seed)),
        "random operands": columns_of(_Access._fields, _random_accesses(shape, vectors, seed)),
    }
