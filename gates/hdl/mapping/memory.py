"""Gates for a memory: a flip-flop a bit, a decoder for each write, and a tree for each read."""

from collections.abc import Iterator

from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.flatten import Storage
from stuckat.gates.hdl.mapping.operators import decode, mux
from stuckat.gates.hdl.mapping.rtlil import ONE, ZERO
from stuckat.gates.netlist.graph import check_size

_GATES_PER_BIT = 6  # a low estimate: the flip-flop, and a multiplexer on each side of it

Words = dict[int, Word]  # by address


def check_memory_size(unit: str, storage: Storage) -> None:
    if storage.writes:
        memory = storage.memory
        name = f"{unit}, with its memory {storage.place.inside(memory.name)!r} ({storage.place}),"
        check_size(name, gates=len(memory.addresses) * memory.width * _GATES_PER_BIT)


def initial_bits(storage: Storage) -> Iterator[tuple[int, int, int]]:
    """Yield (address, bit, value) for what `initial` blocks and $readmemh store, in order."""
    width = storage.memory.width
    for cell in sorted(storage.contents, key=lambda cell: cell.parameters["PRIORITY"]):
        start = sum(bit << place for place, bit in enumerate(cell.ports["ADDR"]))
        for at, value in enumerate(cell.ports["DATA"]):
            word, bit = divmod(at, width)
            if cell.ports["EN"][bit] == ONE and start + word in storage.memory.addresses:
                yield start + word, bit, value if value == ONE else ZERO


def read(c: Circuit, words: Words, address: Word, width: int) -> Word:
    """An address that holds no word gives X."""
    absent = [c.shared("x")] * width
    for choice in address:
        words = {
            pair: mux(c, choice, words.get(2 * pair, absent), words.get(2 * pair + 1, absent))
            for pair in dict.fromkeys(index >> 1 for index in words)
        }
    return words.get(0, absent)


def write(c: Circuit, words: Words, address: Word, enables: Word, data: Word) -> None:
    """Change `words` into their values after a write."""
    enabled = [(bit, enable) for bit, enable in enumerate(enables) if enable]
    for index, word in words.items():
        chosen = decode(c, address, index)
        for bit, enable in enabled:
            word[bit] = c.mux(c.and_(chosen, enable), word[bit], data[bit])
