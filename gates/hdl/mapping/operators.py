"""Building the gates for word-level operators, such as additions, comparisons and shifts.

`lowering.py` calls `build` for each operation. Adders are Brent-Kung, multipliers are carry-save,
and shifters are barrel shifters. The widths and signs of operands and results follow the
definitions of Yosys's cells.

A *node* is the number of a gate in the `Circuit`, and a `Word` lists the node of each bit of a
value, least significant first. The nodes 0 and 1 are the constants 0 and 1. So `if bit` asks
whether a bit can be anything but 0, and `bit > 1` asks whether it is a real signal.
"""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from stuckat.gates.hdl.mapping.cells import Function
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.netlist.graph import check_size

WILDCARD = -1  # stands in for a node where a `casez` label has `?`
_GATES_PER_PRODUCT_BIT = 4  # a low estimate, for each partial product of a multiplier


class UnsupportedError(Exception):
    """An operation has no gates. The message is a noun phrase that names the operation."""


def _extend(word: Word, width: int, signed: bool) -> Word:
    """Cut a word to `width` bits, or extend it with its sign bit if `signed` and else with 0."""
    return (word + [word[-1] if signed and word else 0] * (width - len(word)))[:width]


def mux(circuit: Circuit, choice: int, low: Word, high: Word) -> Word:
    """Return a word that equals `high` while the node `choice` is 1, and `low` while it is 0."""
    return [circuit.mux(choice, a, b) for a, b in zip(low, high, strict=True)]


def _add(circuit: Circuit, a: Word, b: Word, carry: int = 0) -> Word:
    """Add two words of the same width. The sum has one more bit, the carry out."""
    half_sum = list(map(circuit.xor, a, b))
    propagate, generate = half_sum.copy(), list(map(circuit.and_, a, b))
    generate[0] = circuit.or_(generate[0], circuit.and_(propagate[0], carry))
    spans = [1 << level for level in range(len(a).bit_length())]
    # The first sweep combines ever longer groups of bits, and the second fills in the positions
    # between them. `generate[i]` is then the carry out of bit i.
    for span in spans:
        for index in range(2 * span - 1, len(a), 2 * span):
            carried = circuit.and_(propagate[index], generate[index - span])
            generate[index] = circuit.or_(generate[index], carried)
            propagate[index] = circuit.and_(propagate[index], propagate[index - span])
    for span in reversed(spans):
        for index in range(3 * span - 1, len(a), 2 * span):
            carried = circuit.and_(propagate[index], generate[index - span])
            generate[index] = circuit.or_(generate[index], carried)
    return [*map(circuit.xor, half_sum, [carry, *generate]), generate[-1]]


def _subtract(circuit: Circuit, a: Word, b: Word) -> Word:
    """Return a - b, with one more bit on top that is 1 when a >= b as unsigned numbers."""
    return _add(circuit, a, list(map(circuit.not_, b)), 1)


def _negate_if(circuit: Circuit, negative: int, a: Word) -> Word:
    """Return the two's complement of `a` while the node `negative` is 1, and else `a`."""
    return _add(circuit, [circuit.xor(bit, negative) for bit in a], [0] * len(a), negative)[:-1]


def _without_sign_extension(word: Word) -> Word:
    """Drop the repeats of a word's top bit. The one that remains acts as the sign bit."""
    width = len(word)
    while width > 1 and word[width - 1] == word[width - 2]:
        width -= 1
    return word[:width]


def _less_than(circuit: Circuit, a: Word, b: Word, signed: bool) -> int:
    width = max(len(_without_sign_extension(a)), len(_without_sign_extension(b)))
    a, b = a[:width], b[:width]
    if signed:
        a[-1], b[-1] = b[-1], a[-1]  # Swapping the sign bits makes it an unsigned comparison.
    return circuit.not_(_subtract(circuit, a, b)[-1])


def _multiply(circuit: Circuit, a: Word, b: Word) -> Word:
    """Multiply two words of the same width, and return that many low bits of the product."""
    width, a, b = len(a), _without_sign_extension(a), _without_sign_extension(b)
    bits_a, bits_b = (sum(bit > 1 for bit in word[: width // 2]) for word in (a, b))
    check_size(circuit.unit, gates=bits_a * bits_b * _GATES_PER_PRODUCT_BIT)
    # Each partial product goes into the column of its weight. Those that are constant are added up
    # in `constant` instead.
    columns: list[deque[int]] = [deque() for _ in range(width + 1)]
    constant = 0
    for i, x in enumerate(a):
        for j, y in enumerate(b[: width - i] if x else ()):
            product = circuit.and_(x, y)
            # A product with exactly one sign bit has a negative weight, and -p = (not p) - 1.
            if product and (i == len(a) - 1) != (j == len(b) - 1) and i + j < width - 1:
                product, constant = circuit.not_(product), constant - (1 << i + j)
            if product > 1:
                columns[i + j].append(product)
            else:
                constant += product << i + j
    # Full adders reduce every column to two bits, which one last adder then sums.
    for position, column in enumerate(columns[:width]):
        column.extend([1] * (constant >> position & 1))
        while len(column) > 2:
            x, y, z = column.popleft(), column.popleft(), column.popleft()
            column.append(circuit.xor(circuit.xor(x, y), z))
            carry = circuit.or_(circuit.and_(x, y), circuit.and_(circuit.xor(x, y), z))
            columns[position + 1].append(carry)
    first, second = ([[*column, 0, 0][row] for column in columns[:width]] for row in (0, 1))
    return _add(circuit, first, second)[:-1]


def _divide(circuit: Circuit, a: Word, b: Word, signed: bool) -> tuple[Word, Word]:
    """Return the quotient, rounded toward zero, and the remainder. Dividing by zero gives X."""
    width = len(a)
    signs = (a[-1], b[-1]) if signed else (0, 0)
    a, b = _negate_if(circuit, signs[0], a), _negate_if(circuit, signs[1], b)
    if max(b) == 1 and sum(b) == 1:  # The divisor is a constant power of two.
        quotient, remainder = a[b.index(1) :], a[: b.index(1)]
    else:  # Long division finds one bit of the quotient at a time, from the top.
        divisor_width = max((index + 1 for index, bit in enumerate(b) if bit), default=1)
        quotient, remainder = [], []
        for bit in reversed(a):
            remainder = [bit, *remainder[:divisor_width]]
            *difference, fits = _subtract(circuit, remainder, _extend(b, len(remainder), False))
            fits = circuit.and_(fits, circuit.not_(circuit.reduce("or", b[len(remainder) :])))
            remainder = mux(circuit, fits, remainder, difference)
            quotient.insert(0, fits)
    quotient = _negate_if(circuit, circuit.xor(*signs), _extend(quotient, width, False))
    remainder = _negate_if(circuit, signs[0], _extend(remainder, width, False))
    divisor_is_nonzero, unknown = circuit.reduce("or", b), [circuit.shared("x")] * width
    return mux(circuit, divisor_is_nonzero, unknown, quotient), mux(
        circuit, divisor_is_nonzero, unknown, remainder
    )


def _power(circuit: Circuit, base: Word, exponent: Word) -> Word:
    """Raise `base` to an unsigned power by repeated squaring, keeping the width of `base`."""
    result = one = _extend([1], len(base), False)
    for index, bit in enumerate(exponent):
        result = _multiply(circuit, result, mux(circuit, bit, one, base))
        if any(exponent[index + 1 :]):
            base = _multiply(circuit, base, base)
    return result


def _shift_right(circuit: Circuit, word: Word, amount: Word, width: int, fill: int) -> Word:
    """Shift right by an unsigned amount, shifting in the node `fill`; return `width` bits."""
    stages = min(len(amount), (len(word) - 1).bit_length())
    # If the result is narrower than the word, the long shifts go first, because they narrow it
    # soonest. Otherwise the short ones go first, which keeps a word of mostly constants sparse.
    order = reversed(range(stages)) if len(word) > width else range(stages)
    reach = (1 << stages) - 1  # how far the remaining stages can still shift
    word = word + [fill] * (width + reach - len(word))
    for stage in order:
        span, reach = 1 << stage, reach - (1 << stage)
        word = mux(circuit, amount[stage], word[: width + reach], word[span : span + width + reach])
    return mux(circuit, circuit.reduce("or", amount[stages:]), word[:width], [fill] * width)


def _shift_either_way(circuit: Circuit, word: Word, amount: Word, width: int, fill: int) -> Word:
    """Shift right by a signed amount, so that a negative amount shifts left."""
    if amount[-1] == 0:
        return _shift_right(circuit, word, amount, width, fill)
    low_bits = min(len(amount) - 1, max(len(word), width).bit_length())
    too_far = circuit.reduce("or", (circuit.xor(bit, amount[-1]) for bit in amount[low_bits:]))
    # Adding 2**low_bits makes the amount unsigned. To make up for the longer shift, 2**low_bits
    # fill bits are put below the word.
    biased = [*amount[:low_bits], circuit.not_(amount[-1])]
    shifted = _shift_right(circuit, [fill] * (1 << low_bits) + word, biased, width, fill)
    return mux(circuit, too_far, shifted, [fill] * width)


def _equal(circuit: Circuit, a: Word, b: Word) -> int:
    """Return the node that is 1 when two words are equal, in all bits that are not `WILDCARD`."""
    pairs = ((x, y) for x, y in zip(a, b, strict=True) if WILDCARD not in (x, y))
    return circuit.reduce(
        "and", (x if y == 1 else circuit.not_(circuit.xor(x, y)) for x, y in pairs)
    )


def _case(circuit: Circuit, signal: Word, labels: Word, counts: Sequence[int]) -> Word:
    """Return a node for each branch of a `case`, which is 1 while that branch is taken.

    Args:
        circuit: Receives the gates.
        signal: The value that is compared.
        labels: The bits of all the labels, one label after another.
        counts: How many labels each branch has. One more branch, the default, follows those.
    """
    width = len(signal)
    words = [labels[start : start + width] for start in range(0, len(labels), width)]
    # Distinct constant labels cannot match at once, so they need no logic for their priority.
    exclusive = set(labels) <= {0, 1} and len(set(map(tuple, words))) == len(words)
    matches = iter([_equal(circuit, signal, word) for word in words])
    taken = [circuit.reduce("or", [next(matches) for _ in range(count)]) for count in counts]
    if exclusive:
        return [*taken, circuit.not_(circuit.reduce("or", taken))]
    earlier_match = 0
    for branch, match in enumerate(taken):
        taken[branch], earlier_match = (
            circuit.and_(match, circuit.not_(earlier_match)),
            circuit.or_(earlier_match, match),
        )
    return [*taken, circuit.not_(earlier_match)]


def _select(circuit: Circuit, taken: Word, values: Word) -> int:
    """Return a node that equals `values[i]` while bit `i` of the one-hot word `taken` is 1."""
    groups: dict[int, Word] = {}  # for each distinct value, the branches that give it
    for choice, value in zip(taken, values, strict=True):
        if choice:
            groups.setdefault(value, []).append(choice)
    if len(groups) == 1:
        return next(iter(groups))
    if len(groups) == 2:
        (high, choices), (low, _) = sorted(groups.items(), key=lambda group: len(group[1]))
        return circuit.mux(circuit.reduce("or", choices), low, high)
    terms = [
        circuit.and_(value, circuit.reduce("or", group)) for value, group in groups.items() if value
    ]
    return circuit.reduce("or", terms)


def _cell_function(circuit: Circuit, function: Function, pins: Mapping[str, Word]) -> int:
    """Build a library cell's function, given the node on each of its pins."""
    if isinstance(function, str):
        return pins[function][0]
    operands = [_cell_function(circuit, operand, pins) for operand in function[1:]]
    return (
        circuit.not_(operands[0])
        if function[0] == "not"
        else circuit.reduce(str(function[0]), operands)
    )


def _multiplexer(
    circuit: Circuit, kind: str, pins: Mapping[str, Word], width: int, parameters: Mapping[str, Any]
) -> Word:
    """Build one of the operators that have a select input, S."""
    a, b, select = pins.get("A", []), pins.get("B", []), pins["S"]
    match kind:
        case "$mux":
            return mux(circuit, select[0], a, b)
        case "$bwmux":
            return list(map(circuit.mux, select, a, b))
        case "$bmux":
            for choice in reversed(select):
                a = mux(circuit, choice, a[: len(a) // 2], a[len(a) // 2 :])
            return a
        case "$demux":
            return [
                circuit.and_(decode(circuit, select, value), bit)
                for value in range(1 << len(select))
                for bit in a
            ]
        case "$case":
            return _case(circuit, select, b, parameters["labels"])
        case "$select":
            return [_select(circuit, select, b[bit::width]) for bit in range(width)]
    raise UnsupportedError(f"the operation {kind}")


def decode(circuit: Circuit, address: Word, value: int) -> int:
    """Return the node that is 1 while `address` equals the constant `value`.

    Each half of the address is decoded by itself, so the decoders of different values share gates.
    """
    if value >> len(address) or not address:
        return int(value == 0)
    if len(address) == 1:
        return address[0] if value else circuit.not_(address[0])
    half = len(address) // 2
    high, low = divmod(value, 1 << half)
    return circuit.and_(decode(circuit, address[:half], low), decode(circuit, address[half:], high))


def _one_bit_operator(circuit: Circuit, kind: str, a: Word, b: Word, signed: bool) -> int | None:
    """Build a reduction, a logical operator or a comparison. Return None for any other kind."""
    any_bit = functools.partial(circuit.reduce, "or")
    match kind:
        case "$reduce_and" | "$reduce_or" | "$reduce_xor":
            return circuit.reduce(kind.removeprefix("$reduce_"), a)
        case "$reduce_xnor":
            return circuit.not_(circuit.reduce("xor", a))
        case "$reduce_bool":
            return any_bit(a)
        case "$logic_not":
            return circuit.not_(any_bit(a))
        case "$logic_and":
            return circuit.and_(any_bit(a), any_bit(b))
        case "$logic_or":
            return any_bit(a + b)
    a, b = (_extend(word, max(len(a), len(b), 1), signed) for word in (a, b))
    match kind:
        case "$eq" | "$eqx" | "$ne" | "$nex":
            return circuit.xor(_equal(circuit, a, b), kind.startswith("$ne"))
        case "$lt" | "$ge":
            return circuit.xor(_less_than(circuit, a, b, signed), kind == "$ge")
        case "$gt" | "$le":
            return circuit.xor(_less_than(circuit, b, a, signed), kind == "$le")
    return None


def build(
    circuit: Circuit, kind: str, pins: Mapping[str, Word], width: int, parameters: Mapping[str, Any]
) -> Word:
    """Build the gates of one operator, and return its result.

    Args:
        circuit: Receives the gates.
        kind: The `Operation.kind`, such as `$add`.
        pins: The operands, by pin name.
        width: The number of bits in the result.
        parameters: The `Operation.parameters`, which say for example which operands are signed.

    Raises:
        UnsupportedError: We have no gates for this operator.
    """
    if kind == "$function":
        return [_cell_function(circuit, parameters["function"], pins)]
    if "S" in pins:
        return _multiplexer(circuit, kind, pins, width, parameters)
    a, b = pins.get("A", []), pins.get("B", [])
    a_signed, b_signed = bool(parameters.get("A_SIGNED")), bool(parameters.get("B_SIGNED"))
    signed = a_signed and (b_signed or "B" not in pins)
    if (bit := _one_bit_operator(circuit, kind, a, b, signed)) is not None:
        return _extend([int(bit)], width, False)
    wide = _extend(a, max(len(a), width), a_signed)
    match kind:
        case "$shl" | "$sshl":
            return _shift_right(circuit, wide[:width][::-1], b, width, 0)[::-1]
        case "$shr" | "$sshr":
            fill = wide[-1] if kind == "$sshr" and a_signed else 0
            return _shift_right(circuit, wide, b, width, fill)
        case "$shift" | "$shiftx":
            word, fill = (wide, 0) if kind == "$shift" else (a, circuit.shared("x"))
            return _shift_either_way(circuit, word, b if b_signed else [*b, 0], width, fill)
        case "$pow":
            if b_signed and b[-1]:
                raise UnsupportedError("a power whose exponent can be negative")
            return _power(circuit, wide[:width], b)
        case "$div" | "$mod":
            a, b = (_extend(word, max(len(a), len(b), width), signed) for word in (a, b))
            quotient, remainder = _divide(circuit, a, b, signed)
            return (remainder if kind == "$mod" else quotient)[:width]
    a, b = _extend(a, width, signed), _extend(b, width, signed)
    match kind:
        case "$pos":
            return a
        case "$not":
            return list(map(circuit.not_, a))
        case "$and" | "$or" | "$xor":
            return list(
                map({"$and": circuit.and_, "$or": circuit.or_, "$xor": circuit.xor}[kind], a, b)
            )
        case "$xnor":
            return list(map(circuit.not_, map(circuit.xor, a, b)))
        case "$neg":
            return _negate_if(circuit, 1, a)
        case "$add":
            return _add(circuit, a, b)[:-1]
        case "$sub":
            return _subtract(circuit, a, b)[:-1]
        case "$mul":
            return _multiply(circuit, a, b)
    raise UnsupportedError(f"the operation {kind}")
