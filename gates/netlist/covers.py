"""Turning a BLIF `.names` table, which is called a *cover*, into gates.

A cover that computes one gate becomes that gate, so that its faults are those of the circuit that
was written. Any other becomes what it spells out: an AND for each row, and an OR of the rows.
"""

import functools
from collections.abc import Sequence

from stuckat.gates.netlist.named_gates import MAX_PINS, Gate, NamedGates

_WIDEST_TRUTH_TABLE = 10  # inputs
_INVERSE = {"and": "nand", "or": "nor", "xor": "xnor", "buf": "not", "zero": "one"}
_INVERSE |= {inverted: plain for plain, inverted in _INVERSE.items()}

_Literal = tuple[str, bool]  # a net's key, and whether it is taken as it is or else inverted


@functools.cache
def _truth_tables(inputs: int) -> tuple[list[int], dict[int, str]]:
    """Return the truth table of each input, and the kind of gate for each gate's truth table.

    A truth table is a number with one bit for each combination of the inputs.
    """
    rows = range(1 << inputs)
    columns = [sum((row >> pin & 1) << row for row in rows) for pin in range(inputs)]
    everywhere = (1 << len(rows)) - 1
    parity = sum((row.bit_count() & 1) << row for row in rows)
    plain = {1 << rows[-1]: "and", everywhere - 1: "or", parity: "xor"}
    if inputs == 1:
        plain = {parity: "buf"}
    return columns, plain | {everywhere ^ table: _INVERSE[kind] for table, kind in plain.items()}


def _single_gate(rows: Sequence[str]) -> str | None:
    """If a gate that reads every input is 1 in exactly these rows, return its kind."""
    if len(rows[0]) > _WIDEST_TRUTH_TABLE:
        return None
    columns, kinds = _truth_tables(len(rows[0]))
    table = 0
    for row in rows:
        product = (1 << (1 << len(columns))) - 1
        for symbol, column in zip(row, columns, strict=True):
            if symbol != "-":
                product &= column if symbol == "1" else ~column
        table |= product
    return kinds.get(table)


def add_cover(circuit: NamedGates, key: str, cover: Gate, rows: Sequence[str], value: bool) -> None:
    """Add the gates of one cover to a circuit.

    Args:
        circuit: The circuit.
        key: The net that the cover drives.
        cover: Its inputs, line, name and instance. The kind is not used.
        rows: Its rows, each with a "0", "1" or "-" for each input.
        value: The output's value where a row fits. Elsewhere it has the other value.
    """

    def joined(kind: str, literals: Sequence[_Literal]) -> tuple[str, list[str]]:
        """Return the kind and the pins of an "and" or an "or" of some literals."""
        if len(literals) == 1:
            return "buf" if literals[0][1] else "not", [literals[0][0]]
        if not any(is_plain for _, is_plain in literals):
            return "nor" if kind == "and" else "nand", [net for net, _ in literals]
        return kind, [
            net if is_plain else circuit.inverse(net, cover.line, cover.instance)
            for net, is_plain in literals
        ]

    def term(kind: str, literals: Sequence[_Literal]) -> _Literal:
        if len(literals) == 1:
            return literals[0]
        kind, pins = joined(kind, literals)
        gate = cover._replace(kind=kind, pins=pins, name="")
        return circuit.add(f"{key} term {len(circuit.gates)}", gate), True

    def literals_of(row: str) -> list[_Literal]:
        pairs = zip(cover.pins, row, strict=True)
        return [(net, symbol == "1") for net, symbol in pairs if symbol != "-"]

    pins: Sequence[str]
    if not rows or any(not row.strip("-") for row in rows):
        kind, pins = "one" if rows else "zero", []
    elif single := _single_gate(rows):
        kind, pins = single, cover.pins
    elif len(rows) == 1:
        kind, pins = joined("and", literals_of(rows[0]))
    else:
        terms = [term("and", literals_of(row)) for row in rows]
        while len(terms) > MAX_PINS:
            terms = [term("or", terms[at : at + MAX_PINS]) for at in range(0, len(terms), MAX_PINS)]
        kind, pins = joined("or", terms)
    circuit.add(key, cover._replace(kind=kind if value else _INVERSE[kind], pins=pins))
