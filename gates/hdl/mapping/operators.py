"""Gates for word-level operators: Brent-Kung adders, carry-save multipliers and barrel shifters.

Operands and results follow the definitions of Yosys's cells.
"""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from stuckat.gates.hdl.mapping.cells import Function
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.netlist.graph import check_size

WILDCARD = -1  # in a `casez` label
_GATES_PER_PRODUCT_BIT = 4  # a low estimate


class UnsupportedError(Exception):
    """Says what a statement does that has no gates."""


def _extend(word: Word, width: int, signed: bool) -> Word:
    return (word + [word[-1] if signed and word else 0] * (width - len(word)))[:width]


def mux(c: Circuit, choice: int, low: Word, high: Word) -> Word:
    return [c.mux(choice, a, b) for a, b in zip(low, high, strict=True)]


def _add(c: Circuit, a: Word, b: Word, carry: int = 0) -> Word:
    """Give the sum, with the carry on top."""
    differ = list(map(c.xor, a, b))
    passes, makes = differ.copy(), list(map(c.and_, a, b))
    makes[0] = c.or_(makes[0], c.and_(passes[0], carry))
    spans = [1 << level for level in range(len(a).bit_length())]
    for span in spans:
        for at in range(2 * span - 1, len(a), 2 * span):
            makes[at] = c.or_(makes[at], c.and_(passes[at], makes[at - span]))
            passes[at] = c.and_(passes[at], passes[at - span])
    for span in reversed(spans):
        for at in range(3 * span - 1, len(a), 2 * span):
            makes[at] = c.or_(makes[at], c.and_(passes[at], makes[at - span]))
    return [*map(c.xor, differ, [carry, *makes]), makes[-1]]


def _subtract(c: Circuit, a: Word, b: Word) -> Word:
    """Give the difference, with a bit on top that is set when a >= b."""
    return _add(c, a, list(map(c.not_, b)), 1)


def _negate_if(c: Circuit, negative: int, a: Word) -> Word:
    return _add(c, [c.xor(bit, negative) for bit in a], [0] * len(a), negative)[:-1]


def _significant(word: Word) -> Word:
    """Drop the copies of the top bit, which stays as the sign."""
    width = len(word)
    while width > 1 and word[width - 1] == word[width - 2]:
        width -= 1
    return word[:width]


def _less(c: Circuit, a: Word, b: Word, signed: bool) -> int:
    width = max(len(_significant(a)), len(_significant(b)))
    a, b = a[:width], b[:width]
    if signed:
        a[-1], b[-1] = b[-1], a[-1]
    return c.not_(_subtract(c, a, b)[-1])


def _multiply(c: Circuit, a: Word, b: Word) -> Word:
    width, a, b = len(a), _significant(a), _significant(b)
    bits_a, bits_b = (sum(bit > 1 for bit in word[: width // 2]) for word in (a, b))
    check_size(c.unit, gates=bits_a * bits_b * _GATES_PER_PRODUCT_BIT)
    columns: list[deque[int]] = [deque() for _ in range(width + 1)]
    constant = 0
    for i, x in enumerate(a):
        for j, y in enumerate(b[: width - i] if x else ()):
            product = c.and_(x, y)
            # A sign bit's weight is negative, and -p is (not p) - 1.
            if product and (i == len(a) - 1) != (j == len(b) - 1) and i + j < width - 1:
                product, constant = c.not_(product), constant - (1 << i + j)
            if product > 1:
                columns[i + j].append(product)
            else:
                constant += product << i + j
    for at, column in enumerate(columns[:width]):
        column.extend([1] * (constant >> at & 1))
        while len(column) > 2:
            x, y, z = column.popleft(), column.popleft(), column.popleft()
            column.append(c.xor(c.xor(x, y), z))
            columns[at + 1].append(c.or_(c.and_(x, y), c.and_(c.xor(x, y), z)))
    first, second = ([[*column, 0, 0][row] for column in columns[:width]] for row in (0, 1))
    return _add(c, first, second)[:-1]


def _divide(c: Circuit, a: Word, b: Word, signed: bool) -> tuple[Word, Word]:
    """Give the quotient and the remainder, rounding toward zero. Dividing by zero gives X."""
    width = len(a)
    signs = (a[-1], b[-1]) if signed else (0, 0)
    a, b = _negate_if(c, signs[0], a), _negate_if(c, signs[1], b)
    if max(b) == 1 and sum(b) == 1:
        quotient, rest = a[b.index(1) :], a[: b.index(1)]
    else:
        used = max((at + 1 for at, bit in enumerate(b) if bit), default=1)
        quotient, rest = [], []
        for bit in reversed(a):
            rest = [bit, *rest[:used]]
            *less, fits = _subtract(c, rest, _extend(b, len(rest), False))
            fits = c.and_(fits, c.not_(c.reduce("or", b[len(rest) :])))
            rest = mux(c, fits, rest, less)
            quotient.insert(0, fits)
    quotient = _negate_if(c, c.xor(*signs), _extend(quotient, width, False))
    rest = _negate_if(c, signs[0], _extend(rest, width, False))
    valid, unknown = c.reduce("or", b), [c.shared("x")] * width
    return mux(c, valid, unknown, quotient), mux(c, valid, unknown, rest)


def _power(c: Circuit, base: Word, exponent: Word) -> Word:
    result = one = _extend([1], len(base), False)
    for at, bit in enumerate(exponent):
        result = _multiply(c, result, mux(c, bit, one, base))
        if any(exponent[at + 1 :]):
            base = _multiply(c, base, base)
    return result


def _shift_right(c: Circuit, word: Word, amount: Word, width: int, fill: int) -> Word:
    stages = min(len(amount), (len(word) - 1).bit_length())
    # Long steps first narrow a word soonest; short steps first keep a sparse word sparse.
    order = range(stages)[:: -1 if len(word) > width else 1]
    reach = (1 << stages) - 1
    word = word + [fill] * (width + reach - len(word))
    for stage in order:
        span, reach = 1 << stage, reach - (1 << stage)
        word = mux(c, amount[stage], word[: width + reach], word[span : span + width + reach])
    return mux(c, c.reduce("or", amount[stages:]), word[:width], [fill] * width)


def _shift_either_way(c: Circuit, word: Word, amount: Word, width: int, fill: int) -> Word:
    """Shift right by a signed amount."""
    if amount[-1] == 0:
        return _shift_right(c, word, amount, width, fill)
    kept = min(len(amount) - 1, max(len(word), width).bit_length())
    too_far = c.reduce("or", (c.xor(bit, amount[-1]) for bit in amount[kept:]))
    biased = [*amount[:kept], c.not_(amount[-1])]
    shifted = _shift_right(c, [fill] * (1 << kept) + word, biased, width, fill)
    return mux(c, too_far, shifted, [fill] * width)


def _equal(c: Circuit, a: Word, b: Word) -> int:
    pairs = ((x, y) for x, y in zip(a, b, strict=True) if WILDCARD not in (x, y))
    return c.reduce("and", (x if y == 1 else c.not_(c.xor(x, y)) for x, y in pairs))


def _case(c: Circuit, signal: Word, labels: Word, counts: Sequence[int]) -> Word:
    width = len(signal)
    words = [labels[at : at + width] for at in range(0, len(labels), width)]
    exclusive = set(labels) <= {0, 1} and len(set(map(tuple, words))) == len(words)
    matches = iter([_equal(c, signal, word) for word in words])
    taken = [c.reduce("or", [next(matches) for _ in range(count)]) for count in counts]
    if exclusive:
        return [*taken, c.not_(c.reduce("or", taken))]
    earlier = 0
    for branch, match in enumerate(taken):
        taken[branch], earlier = c.and_(match, c.not_(earlier)), c.or_(earlier, match)
    return [*taken, c.not_(earlier)]


def _select(c: Circuit, taken: Word, values: Word) -> int:
    groups: dict[int, Word] = {}
    for choice, value in zip(taken, values, strict=True):
        if choice:
            groups.setdefault(value, []).append(choice)
    if len(groups) == 1:
        return next(iter(groups))
    if len(groups) == 2:
        (high, choices), (low, _) = sorted(groups.items(), key=lambda group: len(group[1]))
        return c.mux(c.reduce("or", choices), low, high)
    return c.reduce("or", [c.and_(v, c.reduce("or", group)) for v, group in groups.items() if v])


def _function(c: Circuit, function: Function, pins: Mapping[str, Word]) -> int:
    if isinstance(function, str):
        return pins[function][0]
    operands = [_function(c, operand, pins) for operand in function[1:]]
    return c.not_(operands[0]) if function[0] == "not" else c.reduce(str(function[0]), operands)


def _steer(
    c: Circuit, kind: str, pins: Mapping[str, Word], width: int, settings: Mapping[str, Any]
) -> Word:
    a, b, s = pins.get("A", []), pins.get("B", []), pins["S"]
    match kind:
        case "$mux":
            return mux(c, s[0], a, b)
        case "$bwmux":
            return list(map(c.mux, s, a, b))
        case "$bmux":
            for choice in reversed(s):
                a = mux(c, choice, a[: len(a) // 2], a[len(a) // 2 :])
            return a
        case "$demux":
            return [c.and_(decode(c, s, at), bit) for at in range(1 << len(s)) for bit in a]
        case "$case":
            return _case(c, s, b, settings["labels"])
        case "$select":
            return [_select(c, s, b[bit::width]) for bit in range(width)]
    raise UnsupportedError(f"the operation {kind}")


def decode(c: Circuit, address: Word, value: int) -> int:
    """Give the node that is set when an address has a value; the values share their halves."""
    if value >> len(address) or not address:
        return int(value == 0)
    if len(address) == 1:
        return address[0] if value else c.not_(address[0])
    half = len(address) // 2
    high, low = divmod(value, 1 << half)
    return c.and_(decode(c, address[:half], low), decode(c, address[half:], high))


def _one_bit(c: Circuit, kind: str, a: Word, b: Word, signed: bool) -> int | None:
    either = functools.partial(c.reduce, "or")
    match kind:
        case "$reduce_and" | "$reduce_or" | "$reduce_xor":
            return c.reduce(kind.removeprefix("$reduce_"), a)
        case "$reduce_xnor":
            return c.not_(c.reduce("xor", a))
        case "$reduce_bool":
            return either(a)
        case "$logic_not":
            return c.not_(either(a))
        case "$logic_and":
            return c.and_(either(a), either(b))
        case "$logic_or":
            return either(a + b)
    a, b = (_extend(word, max(len(a), len(b), 1), signed) for word in (a, b))
    match kind:
        case "$eq" | "$eqx" | "$ne" | "$nex":
            return c.xor(_equal(c, a, b), kind.startswith("$ne"))
        case "$lt" | "$ge":
            return c.xor(_less(c, a, b, signed), kind == "$ge")
        case "$gt" | "$le":
            return c.xor(_less(c, b, a, signed), kind == "$le")
    return None


def build(
    c: Circuit, kind: str, pins: Mapping[str, Word], width: int, settings: Mapping[str, Any]
) -> Word:
    """Give the `width` bits of an operator's result, or raise `UnsupportedError`."""
    if kind == "$function":
        return [_function(c, settings["function"], pins)]
    if "S" in pins:
        return _steer(c, kind, pins, width, settings)
    a, b = pins.get("A", []), pins.get("B", [])
    a_signed, b_signed = bool(settings.get("A_SIGNED")), bool(settings.get("B_SIGNED"))
    signed = a_signed and (b_signed or "B" not in pins)
    if (bit := _one_bit(c, kind, a, b, signed)) is not None:
        return _extend([int(bit)], width, False)
    wide = _extend(a, max(len(a), width), a_signed)
    match kind:
        case "$shl" | "$sshl":
            return _shift_right(c, wide[:width][::-1], b, width, 0)[::-1]
        case "$shr" | "$sshr":
            return _shift_right(c, wide, b, width, wide[-1] if kind == "$sshr" and a_signed else 0)
        case "$shift" | "$shiftx":
            word, fill = (wide, 0) if kind == "$shift" else (a, c.shared("x"))
            return _shift_either_way(c, word, b if b_signed else [*b, 0], width, fill)
        case "$pow":
            if b_signed and b[-1]:
                raise UnsupportedError("a power whose exponent can be negative")
            return _power(c, wide[:width], b)
        case "$div" | "$mod":
            a, b = (_extend(word, max(len(a), len(b), width), signed) for word in (a, b))
            return _divide(c, a, b, signed)[kind == "$mod"][:width]
    a, b = _extend(a, width, signed), _extend(b, width, signed)
    match kind:
        case "$pos":
            return a
        case "$not":
            return list(map(c.not_, a))
        case "$and" | "$or" | "$xor":
            return list(map({"$and": c.and_, "$or": c.or_, "$xor": c.xor}[kind], a, b))
        case "$xnor":
            return list(map(c.not_, map(c.xor, a, b)))
        case "$neg":
            return _negate_if(c, 1, a)
        case "$add":
            return _add(c, a, b)[:-1]
        case "$sub":
            return _subtract(c, a, b)[:-1]
        case "$mul":
            return _multiply(c, a, b)
    raise UnsupportedError(f"the operation {kind}")
