"""Checking that a user's unit computes the multiply-add that its ports' roles say it does."""

from stuckat.core.errors import OptionError
from stuckat.core.workers.progress import say
from stuckat.gates.exact.pipeline import latencies, why_not_multiply_add, why_not_pipeline
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus


def _follows_operands_alone(netlist: Netlist) -> bool:
    """Tell whether holding a clocked unit's operands decides its result."""
    found = latencies(netlist)
    ports = [port for role in ("a", "b", "addend") for port in netlist.ports_with(role)]
    others = set(range(netlist.input_bits)).difference(*(port.nets for port in ports))
    return found is not None and others.isdisjoint(found)


def check_arithmetic(netlist: Netlist, stimulus: Stimulus) -> None:
    """Refuse operand roles that the unit does not follow.

    A clocked unit with inner state or a handshake has no one right result for its operands. It is
    not refused, since it gets no severity and exact mode does not run it.
    """
    if not netlist.ports_with("a"):
        return
    is_checked = not netlist.flip_flops or _follows_operands_alone(netlist)
    if is_checked and (reason := why_not_multiply_add(netlist, next(stimulus.chunks()))):
        raise OptionError(
            f"{netlist.unit} {reason}. Check the formats and the roles, and tie the inputs that "
            "choose its operation; if it is no FMA, give its inputs the role data"
        )
    if is_checked and netlist.ports_with("addend") and (reason := why_not_pipeline(netlist)):
        say(f"{netlist.unit}: exact mode will not run it, since {reason}")
