"""The model of the systolic array, and the inputs with which to test one.

Element (r, c) of the array accumulates `a[r] * b[c]` in FP32, in each cycle in which `valid_i` is
high. `first_i` starts a new sum, and `row_i` chooses the row of sums that `y_o` shows.

The model has none of the RTL's registers that delay operands and pass them on. It accumulates whole
outer products with MPFR's correctly rounded arithmetic, and applies the array's latency only when a
row is read. `regression.py` calls `suites` for test inputs and `expected` for the right outputs.
"""

import itertools

import gmpy2
import numpy as np

from stuckat.cocotb_tb.models.common import (
    Integers,
    fp32_pattern,
    pack,
    random_below,
    unpack_values,
)
from stuckat.cocotb_tb.models.fma import corner_cases
from stuckat.cocotb_tb.verilator.rtl_ports import Columns, columns_of
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.hdl.built_in_units import BuiltInDesign


def expected(design: BuiltInDesign, inputs: Columns) -> Columns:
    """Return `y_o` just before the rising edge of each cycle of `inputs`. All sums start at 0."""
    fmt = FORMATS[design.format]
    rows, cols = design.parameters["Rows"], design.parameters["Cols"]
    fma = gmpy2.ieee(32).fma
    a_values = unpack_values(fmt, inputs["a_i"], rows)
    b_values = unpack_values(fmt, inputs["b_i"], cols)

    cleared = [[0.0] * cols] * rows
    after = [cleared]  # after[n][r][c] is the sum once the first n cycles' operands are in it
    cycles = zip(inputs["valid_i"], inputs["first_i"], a_values, b_values, strict=True)
    for valid, first, a, b in cycles:
        sums = after[-1]
        if valid:
            start = cleared if first else sums
            sums = [[float(fma(a[r], b[c], start[r][c])) for c in range(cols)] for r in range(rows)]
        after.append(sums)

    def read(cycle: int, r: int) -> int:
        if r >= rows:
            return 0
        # The operands of cycle t show in element (r, c) in cycle t + r + c + 2, and after[t + 1] is
        # the first sum that holds them.
        return pack((fp32_pattern(after[max(cycle - r - c - 1, 0)][r][c]) for c in range(cols)), 32)

    return {"y_o": [read(cycle, r) for cycle, r in enumerate(inputs["row_i"])]}


def suites(design: BuiltInDesign, vectors: int, seed: int) -> dict[str, Columns]:
    """Return the corner cases for `design`, and `vectors` random cycles drawn from `seed`."""
    fmt = FORMATS[design.format]
    rows, cols = design.parameters["Rows"], design.parameters["Cols"]
    return {
        "corner cases": _corner_cases(fmt, rows, cols),
        "random operands": _random_cases(fmt, rows, cols, vectors, seed),
    }


def _row_codes(rows: int) -> int:
    """Count the values that `row_i` can take, whether or not they name a row."""
    return 1 << max((rows - 1).bit_length(), 1)


def _corner_cases(fmt: Format, rows: int, cols: int) -> Columns:
    """Test each row of the array on edge values such as 0 and Inf, and on ties in rounding.

    The product of each pair of edge values is tested alone, cancelled by its negation, and as a
    term of a longer sum.
    """
    edges: list[int] = np.unique(corner_cases(fmt)).tolist()
    finite = [edge for edge in edges if np.isfinite(fmt.decode(np.array(edge, dtype=np.uint64)))]
    signs = pack([1 << fmt.width - 1] * rows, fmt.width)

    def window(values: list[int], start: int, count: int) -> int:
        """Pack `count` consecutive values from `start`, wrapping around at the end of the list."""
        return pack((values[(start + step) % len(values)] for step in range(count)), fmt.width)

    def product(factor: int, exponent: int) -> tuple[int, int]:
        """Return the a and b that make every product `factor * 2 ** exponent`, or nearest to it."""
        half = exponent // 2
        a, b = fmt.encode(np.array([factor * 2.0**half, 2.0 ** (exponent - half)])).tolist()
        return window([a], 0, rows), window([b], 0, cols)

    lowest = max(2 * (1 - fmt.bias - fmt.man_bits), -48)  # the lowest product exponent we use

    # Each cycle is (valid, first, a, b, row). The first cycles read the sums at power-up.
    cycles = [(0, 0, 0, 0, row) for row in range(_row_codes(rows))]
    for row in range(rows):
        for i in range(len(edges)):
            for j in range(0, len(edges), cols):
                a, b = window(edges, i, rows), window(edges, i + j, cols)
                other_a, other_b = window(finite, 5 * i + j, rows), window(finite, j + row, cols)
                cycles += [
                    (1, 1, a, b, row),
                    (1, 0, a ^ signs, b, row),  # zero, a rounding error, or Inf - Inf
                    (1, 1, other_a, other_b, row),
                    (0, (i + j // cols) % 2, a, b, row),  # not valid, so `first` is ignored
                    (1, 0, a, b, row),
                    (1, 0, other_a ^ signs, other_b, row),  # leaves what rounding kept of a * b
                ]
        # Build a sum of half a unit in the last place of the next product, which makes a tie.
        # `last_bit` moves that sum just below or just above the tie.
        for large, last_bit in itertools.product((lowest + 24, lowest + 47), (-1, 0, 1)):
            cycles += [
                (1, 1, *product(1, large - 24), row),
                (1, 0, *product(last_bit, large - 47), row),
                (1, 0, *product(1, large), row),
            ]
        cycles += [(0, 0, 0, 0, row)] * (rows + cols)
        cycles += [(0, 1, 0, 0, other) for other in range(_row_codes(rows))]
    return columns_of(("valid_i", "first_i", "a_i", "b_i", "row_i"), cycles)


def _random_cases(fmt: Format, rows: int, cols: int, count: int, seed: int) -> Columns:
    """Draw `count` cycles of matrix products, each with a random scale for its operands.

    The matrix products are short, so that a NaN or Inf in a sum is soon cleared.
    """

    def draw(purpose: str, limit: int, lanes: int = 1) -> Integers:
        """Draw integers below `limit`, as (cycles, lanes). A lane is one operand of a port."""
        return random_below(seed, f"systolic {purpose}", limit, count, lanes)

    cycle = np.arange(count)
    valid, first = draw("valid", 8) != 0, draw("first", 8) == 0
    # For each cycle, this is the cycle in which its matrix product began.
    began = np.maximum.accumulate(np.where((valid & first)[:, 0], cycle, 0))

    # `scale` is the typical exponent of `a * b`. It is 0, or anything, or as near to FP32's
    # underflow or overflow as the format allows.
    unit, top = 1 << fmt.man_bits, (1 << fmt.exp_bits) - 1
    anywhere = draw("scale", 2 * top) - 2 * fmt.bias
    scales = [0 * anywhere, anywhere, -120 - draw("low", 32), 127 - draw("high", 4)]
    scale = np.choose(np.array([0, 0, 0, 1, 1, 2, 2, 3])[draw("edge", 8)], scales)
    total = (scale + 2 * fmt.bias).clip(0, 2 * top)
    lowest, highest = (total - top).clip(0, top), total.clip(0, top)
    a_centre = lowest + draw("split", 1 << 30) % (highest - lowest + 1)
    spread = np.array([0, 1, 3, 8, 16, 32])[draw("spread", 6)][began]

    edges = np.unique(corner_cases(fmt)).astype(np.int64)
    largest = int(fmt.encode(np.array([fmt.largest]))[0])

    def operand(name: str, centre: Integers, lanes: int) -> Integers:
        exponent = centre[began] + draw(f"{name} exponent", 1 << 30, lanes) % (2 * spread + 1)
        # A mantissa that ends in zeros makes ties in rounding, and one that ends in ones makes long
        # carries.
        mantissa = draw(f"{name} mantissa", unit, lanes)
        run = (1 << draw(f"{name} run", fmt.man_bits + 1, lanes)) - 1
        shapes = [mantissa, mantissa & ~run, mantissa | run, mantissa & run]
        mantissa = np.choose(draw(f"{name} shape", len(shapes), lanes), shapes)
        magnitude = np.minimum((exponent - spread).clip(0, top) * unit + mantissa, largest)
        steered = draw(f"{name} sign", 2, lanes) << fmt.width - 1 | magnitude
        edge = edges[draw(f"{name} edge", len(edges), lanes)]
        return np.where(draw(f"{name} is edge", 64, lanes) == 0, edge, steered)

    a, b = operand("a", a_centre, rows), operand("b", total - a_centre, cols)
    # Subtracting a recent product, exactly or nearly, brings the sum's low bits into view.
    undo, earlier = draw("undo", 3) == 0, (cycle - 1 - draw("back", 2)[:, 0]).clip(0)
    a = np.where(undo, a[earlier] ^ 1 << fmt.width - 1, a)
    b = np.where(undo, b[earlier] ^ (draw("nudge", 4, cols) == 0), b)

    # We mostly read the same row for 16 cycles, since the next product can hide a wrong last bit.
    watched = draw("watched", rows)[cycle - cycle % 16]
    row = np.where(draw("glance", 4) == 0, draw("row", _row_codes(rows)), watched)
    return {
        "valid_i": valid[:, 0].astype(int).tolist(),
        "first_i": first[:, 0].astype(int).tolist(),
        "a_i": [pack(elements, fmt.width) for elements in a.tolist()],
        "b_i": [pack(elements, fmt.width) for elements in b.tolist()],
        "row_i": row[:, 0].tolist(),
    }
