"""A naive model of a core with faulty storage, which pushes every operand through, one at a time.

It shares no code with exact mode. An *array* here is a function from the bit patterns that fill the
RTL's array to the patterns that are read back. For a fault that acts in only some accesses, it is a
dict of such functions, with one for each pass through the array.
"""

import itertools

import ml_dtypes
import numpy as np

from exact_rigs import input_vectors
from stuckat.gates.simulate.bits import to_words
from support import naive_outputs

# The values that each unit's array holds, their type, and the chip's capacity that applies.
SHAPES = {
    "regfile": (32, np.dtype(np.float32), "register_file_bytes"),
    "cache": (256, np.dtype(ml_dtypes.bfloat16), "cache_bytes"),
}


def gate_level_array(netlist, fault):
    """Fill the storage from zero state and read it back, cycle by cycle in the naive simulator."""

    def array(patterns):
        line = np.arange(2 * len(patterns)) % len(patterns)
        filling = np.arange(len(line)) < len(patterns)
        control = {"write": filling, "waddr": line * filling, "raddr": line * ~filling}
        bits = input_vectors(netlist, len(line), wdata=patterns[line], **control)
        outputs = naive_outputs(netlist, bits, fault)
        return to_words(outputs[len(patterns) :, netlist.output_bits("result")])

    return array


def _read_back(values, address, capacity, unit, array):
    """Write a tile's values from `address` on, and return them as the core reads them."""
    size, dtype, _ = SHAPES[unit]
    result, held = values.copy(), {}  # `held` maps a slot of the faulty array to a value's index

    def empty_the_array(array):
        stored = np.zeros(size, dtype)
        for slot, index in held.items():
            stored[slot] = np.float32(values[index])
        written = stored.view(f"u{dtype.itemsize}")
        read = np.asarray(array(written.copy())).astype(written.dtype)
        for slot, index in held.items():
            if read[slot] != written[slot]:
                old, new = float(stored[slot]), float(read.view(dtype)[slot])
                result[index] = new + (values[index] - old) if np.isfinite(old + new) else new
        held.clear()

    for index in range(len(values)):
        slot = (address + index) % capacity
        if slot < size:
            held[slot] = index
        if held and (slot == size - 1 or index == len(values) - 1):
            empty_the_array(
                array[(address + index) // capacity] if isinstance(array, dict) else array
            )
    return result


def faulty_product(a, b, unit, array, chip, core, address):
    """Return `a @ b` in FP64, for batches of matrices, as a chip with one faulty array computes it.

    The faulty array has the first addresses of the core's storage. The core starts at `address`.
    """
    _, dtype, capacity_name = SHAPES[unit]
    capacity = getattr(chip, capacity_name) // dtype.itemsize
    a, b = a.double().numpy(), b.double().numpy()
    (batch, m, k), n, rows, cols = a.shape, b.shape[2], chip.rows, chip.cols
    a = np.pad(a, ((0, 0), (0, -m % rows), (0, 0)))
    b = np.pad(b, ((0, 0), (0, 0), (0, -n % cols)))
    product = np.zeros((batch, a.shape[1], b.shape[2]))
    tiles = itertools.product(range(batch), range(0, m, rows), range(0, n, cols))
    for number, (matrix, top, left) in enumerate(tiles):
        lines = np.concatenate([a[matrix, top : top + rows], b[matrix, :, left : left + cols].T])
        if number % chip.cores == core:
            lines = _read_back(lines.ravel(), address, capacity, unit, array).reshape(-1, k)
            address += lines.size
        with np.errstate(invalid="ignore"):
            sums = (lines[:rows, None] * lines[None, rows:]).sum(-1)
        product[matrix, top : top + rows, left : left + cols] = sums
    return product[:, :m, :n]
