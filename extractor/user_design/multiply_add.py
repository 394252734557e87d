"""Checking that a user's unit computes the multiply-add that its ports' roles say it does.

A user marks input ports with the *roles* `a`, `b` and `addend`. Two things rely on those roles:
*exact mode*, which sends a model's own operands through the gates, and a fault's *severity*, which
is its largest error in a dot product. A wrong role would give plausible but wrong numbers, so
`loading.py` runs this check before any fault is simulated.
"""

from stuckat.core.errors import NetlistError, OptionError
from stuckat.core.workers.progress import print_status
from stuckat.gates.exact.pipeline import (
    latencies,
    why_not_multiply_add,
    why_not_pipeline,
    with_one_clock,
)
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus


def _follows_operands_alone(netlist: Netlist) -> bool:
    """Tell whether a clocked unit settles to a result that depends only on its operands."""
    input_latencies = latencies(netlist)
    ports = [port for role in ("a", "b", "addend") for port in netlist.ports_with(role)]
    other_inputs = set(range(netlist.input_bits)).difference(*(port.nets for port in ports))
    return input_latencies is not None and other_inputs.isdisjoint(input_latencies)


def check_arithmetic(netlist: Netlist, stimulus: Stimulus) -> None:
    """Refuse a unit whose ports have operand roles, if it does not compute `a * b + addend`.

    A clocked unit with inner state, or a handshake or clock gate that is not tied, has no single
    right result for its operands. It is neither checked nor refused, since it gets no severity and
    exact mode does not run it.

    Args:
        netlist: The unit, with its ports' roles and formats.
        stimulus: The input vectors, of which the first chunk is simulated.

    Raises:
        OptionError: The unit computes something else.
    """
    if not netlist.ports_with("a"):
        return
    try:
        netlist = with_one_clock(netlist)
    except NetlistError as error:
        print_status(f"{netlist.unit}: exact mode will not run it, since {error}")
        return
    if netlist.flip_flops and not _follows_operands_alone(netlist):
        print_status(
            f"{netlist.unit}: exact mode will not run it, since its result depends on state that "
            "feeds back, or on inputs that are not tied"
        )
        return
    if reason := why_not_multiply_add(netlist, next(stimulus.chunks())):
        raise OptionError(
            f"{netlist.unit} {reason}. Check the formats and the roles, and tie the inputs that "
            "choose its operation; if it is no FMA, give its inputs the role data"
        )
    if netlist.ports_with("addend") and (reason := why_not_pipeline(netlist)):
        print_status(f"{netlist.unit}: exact mode will not run it, since {reason}")
