"""Finding the latch that a table of next states describes.

Vendors describe latches and clock gates by tables: a `statetable` in a Liberty file, or a
user-defined primitive in a Verilog model. `liberty.py` and `primitives.py` each know how to look a
value up in their kind of table. This module tries every input, and works out when the latch is open
and what it then stores.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

from stuckat.gates.hdl.mapping.cells import STATE, FlipFlop, Function, joined

# Gives the next state for the values of the inputs and of `STATE`, or None if that is X.
NextState = Callable[[Mapping[str, bool]], bool | None]
MAX_TABLE_INPUTS = 10


def _sum_of_products(
    names: Sequence[str], ones: Sequence[Sequence[bool]], zeros: Sequence[Sequence[bool]]
) -> Function:
    """Return a small function of `names` that is 1 in the rows `ones` and 0 in the rows `zeros`.

    Each product starts as a whole row, and loses every input that it can do without. So a latch's
    data does not read its enable, and neither reads a power pin.
    """

    def covers(product: Mapping[int, bool], row: Sequence[bool]) -> bool:
        return all(row[column] == level for column, level in product.items())

    products: list[dict[int, bool]] = []
    for row in ones:
        if any(covers(product, row) for product in products):
            continue
        product = dict(enumerate(row))
        for column in range(len(names)):
            shorter = {other: level for other, level in product.items() if other != column}
            if not any(covers(shorter, zero) for zero in zeros):
                product = shorter
        products.append(product)

    def term(product: Mapping[int, bool]) -> Function:
        literals = [names[at] if level else ("not", names[at]) for at, level in product.items()]
        return joined("and", literals)

    return joined("or", [term(product) for product in products])


def latch_of(inputs: Sequence[str], next_state: NextState, initial: int = 0) -> FlipFlop | None:
    """Return the latch that acts as a table does, or None if no latch does.

    Args:
        inputs: The names of the table's inputs. There may be up to `MAX_TABLE_INPUTS`.
        next_state: Looks a value up in the table.
        initial: The state at time 0.
    """
    if len(inputs) > MAX_TABLE_INPUTS:
        return None
    sets, clears, holds = [], [], []
    for row in itertools.product((False, True), repeat=len(inputs)):
        levels = dict(zip(inputs, row, strict=True))
        from_low, from_high = (next_state(levels | {STATE: state}) for state in (False, True))
        if from_low is True and from_high is False:  # The state would oscillate.
            return None
        if from_low is True:
            sets.append(row)
        elif from_high is False:
            clears.append(row)
        elif from_low is False and from_high is True:
            holds.append(row)
    if not sets and not clears:
        return None
    return FlipFlop(
        clock=_sum_of_products(inputs, sets + clears, holds),
        next_state=_sum_of_products(inputs, sets, clears),
        initial=initial,
        transparent=True,
    )
