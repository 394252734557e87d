"""Building the gates of a memory, for `lowering.py`.

A memory becomes one flip-flop for each bit, an address decoder for each write port, and a tree of
multiplexers for each read port. A memory that nothing writes is a ROM, whose bits are constants.

A `Word` is any value of several bits, whether an address or a word of the memory. It lists the
*node* (the gate in the `Circuit`) that drives each bit.
"""

from collections.abc import Iterator

from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.elements import Storage
from stuckat.gates.hdl.mapping.operators import decode, mux
from stuckat.gates.hdl.mapping.rtlil import ONE, ZERO
from stuckat.gates.netlist.graph import check_size

# A low estimate of the gates for one bit: a flip-flop, and the multiplexers that write and read it.
_GATES_PER_BIT = 6

Words = dict[int, Word]  # a memory's contents: the nodes of each word, by address


def check_memory_size(unit: str, storage: Storage) -> None:
    """Refuse a writable memory that alone exceeds the gate limit. `unit` names the design."""
    if storage.writes:
        memory = storage.memory
        name = storage.location.inside(memory.name)
        design = f"{unit}, with its memory {name!r} ({storage.location}),"
        check_size(design, gates=len(memory.addresses) * memory.width * _GATES_PER_BIT)


def initial_bits(storage: Storage) -> Iterator[tuple[int, int, int]]:
    """Yield (address, bit, value) for each bit that `initial` blocks and `$readmemh` store.

    They come in the order in which they take effect, so a later one overrides an earlier one. A
    stored X becomes 0.
    """
    width = storage.memory.width
    for cell in sorted(storage.contents, key=lambda cell: cell.parameters["PRIORITY"]):
        start = sum(bit << position for position, bit in enumerate(cell.ports["ADDR"]))
        for offset, value in enumerate(cell.ports["DATA"]):
            word, bit = divmod(offset, width)
            if cell.ports["EN"][bit] == ONE and start + word in storage.memory.addresses:
                yield start + word, bit, value if value == ONE else ZERO


def read(circuit: Circuit, words: Words, address: Word, width: int) -> Word:
    """Build a read port, and return the word that it reads.

    Args:
        circuit: Receives the gates.
        words: The memory's contents. An address that is missing from them reads as X.
        address: The address to read.
        width: The number of bits in a word.
    """
    absent = [circuit.shared("x")] * width
    # Each address bit, from the lowest, chooses within pairs of words and so halves their number.
    for choice in address:
        words = {
            pair: mux(circuit, choice, words.get(2 * pair, absent), words.get(2 * pair + 1, absent))
            for pair in dict.fromkeys(index >> 1 for index in words)
        }
    return words.get(0, absent)


def write(
    circuit: Circuit, words: Words, address: Word, enables: Word, data: Word
) -> list[tuple[int, int]]:
    """Build a write port, and return the (address, bit) of each bit that it can write.

    Args:
        circuit: Receives the gates.
        words: The memory's contents, which are replaced by their values after the write.
        address: The address to write.
        enables: For each bit of a word, the node that enables writing it.
        data: The word to write.
    """
    enabled = [(bit, enable) for bit, enable in enumerate(enables) if enable]
    written = []
    for index, word in words.items():
        if is_addressed := decode(circuit, address, index):
            for bit, enable in enabled:
                word[bit] = circuit.mux(circuit.and_(is_addressed, enable), word[bit], data[bit])
                written.append((index, bit))
    return written
