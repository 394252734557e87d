"""The Verilog that gives a fault its effect in the reference engine's simulator.

Every wire has one bit, or *lane*, for each copy of the circuit. Each fault has a number, its
*slot*, and a *switch* at its site. The switch changes the site's value in the lanes of `ON[slot]`,
as the fault's type says in `fault_models.py`. `lanes.py` writes the module around these wires, and
declares the signals that are named here.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from stuckat.gates.netlist import verilog
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault
from stuckat.gates.netlist.graph import STATE_KINDS, Netlist
from stuckat.gates.netlist.verilog import Wires

WIDTH = 64  # the lanes in a wire
ON = "acting"  # for each slot, the lanes in which its fault acts in this cycle
DRIVERS = "drivers"  # for the slot of each fault with memory, the value that drives its site
EARLIER = "earlier"  # in each lane, what drove the site of that lane's fault one cycle earlier
CYCLE_STARTS = "cycle_starts"  # where the clock is a net, all ones in the first step of a cycle
WRONG_STATE = "wrong_state"  # the lanes whose state differs from that of the last lane

# How a fault without memory joins its lanes to the value, by what it shows for a 0 and for a 1.
_OPERATORS = {(0, 0): "& ~", (1, 1): "| ", (1, 0): "^ "}
_COMPARED_AT_ONCE = 16


def _literal(name: str, value: int) -> str:
    return name if value else f"~{name}"


def _with_memory(slot: int, fault: Fault) -> str:
    """Write the value of a site whose fault depends on the cycle before."""
    driver, shows = f"{DRIVERS}[{slot}]", FAULT_TYPES[fault.type].shows
    changed = " | ".join(
        f"{_literal(EARLIER, before)} & {_literal(driver, now)}"
        for before, now in itertools.product((0, 1), repeat=2)
        if shows[before][now] != now
    )
    return f"({driver} ^ {ON}[{slot}] & ({changed}))"


def _changes_stored_value(netlist: Netlist, fault: Fault) -> bool:
    """Whether a fault is a flip of what a flip-flop or a latch holds, and not of a net.

    The two are the same unless the clock is a net, because a plain flip-flop loads in every cycle.
    """
    is_on_state = fault.pin == GATE_OUTPUT and netlist.kinds[fault.gate] in STATE_KINDS
    return netlist.clock is not None and is_on_state and not fault.model.is_permanent


def switched_wires(netlist: Netlist, faults: Sequence[Fault]) -> Wires:
    """Return the netlist's wires, with a switch for `faults[0]` in slot 1, and so on."""
    from stuckat.cocotb_tb.instrument import instrument

    wires, slots_at = verilog.to_wires(netlist, WIDTH), defaultdict(list)
    for slot, fault in enumerate(faults, start=1):
        if _changes_stored_value(netlist, fault):
            wires[verilog.held_wire(fault.gate)] += f" ^ {ON}[{slot}] & {CYCLE_STARTS}"
        else:
            slots_at[fault.site].append((slot, fault))
    drivers: dict[str, Wires] = defaultdict(dict)  # by the wire that reads them

    def switch(site: str, value: str) -> str:
        for slot, fault in slots_at[site]:
            fault_type = FAULT_TYPES[fault.type]
            if fault_type.has_memory:
                drivers[site if site in wires else f"n{fault.gate}"][f"{DRIVERS}[{slot}]"] = value
                value = _with_memory(slot, fault)
            else:
                value = f"({value} {_OPERATORS[fault_type.shows[0]]}{ON}[{slot}])"
        return value

    ordered: Wires = {}
    for wire, expression in instrument(wires, list(slots_at), switch).items():
        ordered |= drivers.get(wire, {})
        ordered[wire] = expression
    return ordered


def state_comparison(netlist: Netlist) -> Wires:
    """Write the wires that end in `WRONG_STATE`. They must follow the netlist's own."""
    stored = [verilog.stored_wire(netlist, gate) for gate in netlist.flip_flops]
    differences = [f"({wire} ^ -({wire} >> {WIDTH - 1}))" for wire in stored]
    wires, so_far = {}, f"{WIDTH}'d0"
    for start in range(0, len(stored), _COMPARED_AT_ONCE):
        name = f"{WRONG_STATE}{start}"
        wires[name] = " | ".join([so_far, *differences[start : start + _COMPARED_AT_ONCE]])
        so_far = name
    return wires | {WRONG_STATE: so_far}
