"""Checking that a user's unit computes the multiply-add that its ports' roles say it does."""

import numpy as np

from stuckat.core.errors import OptionError
from stuckat.core.formats import FORMATS
from stuckat.gates.bits import to_words
from stuckat.gates.fast import FastEngine
from stuckat.gates.netlist import Netlist
from stuckat.gates.stimulus import Stimulus

_LEAST_SHARE_RIGHT = 0.75


def check_arithmetic(netlist: Netlist, stimulus: Stimulus) -> None:
    """Refuse operand roles that the unit does not follow: its severities would mean nothing."""
    if netlist.flip_flops or not netlist.ports_with("a"):
        return
    bits = next(stimulus.chunks())
    a, b, c = (
        np.reshape(
            [
                FORMATS[str(port.format)].decode(to_words(bits[:, port.nets]))
                for port in netlist.ports_with(role)
            ],
            (-1, len(bits)),
        )
        for role in ("a", "b", "addend")
    )
    fmt, (outputs,) = netlist.result_format, FastEngine(netlist).simulate([bits])
    got = fmt.decode(to_words(outputs[:, netlist.output_bits("result")]))
    with np.errstate(invalid="ignore"):
        terms = np.vstack([a * b, c])
        exact, size = terms.sum(axis=0), np.abs(terms).sum(axis=0)
        # A large addend would hide what becomes of the products.
        telling = np.abs(c).sum(axis=0) < 0.75 * size
        usable = telling & (size > fmt.smallest_normal) & (size < fmt.largest)
        wrong = usable & ~(np.abs(got - exact) <= size * max(2.0**-fmt.man_bits, 0.02))
    if wrong.sum() > (1 - _LEAST_SHARE_RIGHT) * usable.sum():
        first = int(wrong.argmax())
        raise OptionError(
            f"{netlist.unit} does not compute a * b{' + addend' * len(c)}: {wrong.sum():,} of "
            f"{usable.sum():,} results are far off, and on vector {first} it gives "
            f"{got[first]:.4g} for {exact[first]:.4g}. Check the formats and the roles, and tie "
            "the inputs that choose its operation; if it is no FMA, give its inputs the role data"
        )
