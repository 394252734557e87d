"""What a user's signatures rest on that their design does not say, for the summary and database."""

import re
from collections.abc import Collection

import numpy as np

from stuckat.core.errors import OptionError, listed
from stuckat.gates.netlist.constants import Forcing
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus

_MOST_FALSE_ALARMS = 0.01
_MOSTLY_RAISED = 0.9
_LISTED = 5


def unreset_state(netlist: Netlist, initialised: Collection[str]) -> list[str]:
    """Give a note on the flip-flops that neither a reset nor an initial value sets, if any.

    Real hardware starts those at unknown values. `initialised` names the flip-flops that have an
    initial value.
    """
    resets = {
        port.nets[0]: int(port.role == "reset")
        for port in netlist.inputs
        if port.role in ("reset", "reset_n")
    }
    forcing = Forcing.of(netlist)
    known = forcing.held(resets).keys() | forcing.constants.keys()
    names = [netlist.names[net] for net in netlist.flip_flops if net not in known]
    if not (names := [name for name in names if name not in initialised]):
        return []
    registers = listed(sorted({re.sub(r"(\[\d+\])+$", "", name) for name in names}), _LISTED)
    count = "1 flip-flop was" if len(names) == 1 else f"{len(names):,} flip-flops were"
    return [f"{count} assumed to start at 0, having no reset or initial value: {registers}"]


def false_alarms(netlist: Netlist, stimulus: Stimulus) -> list[str]:
    """Give a note if the healthy unit often raises its alarm, which passes for detecting a fault.

    Raises `OptionError` if a bit of the alarm is nearly always raised: then nearly every error
    would count as detected, and its level is probably mistaken.
    """
    if not netlist.alarms:
        return []
    (outputs,) = FastEngine(netlist).simulate([next(stimulus.chunks())])
    bits, quiet = np.transpose(netlist.alarms)
    raised = outputs[:, bits] != quiet
    share = raised.any(axis=1).mean()
    finding = f"raises its alarm on {share:.0%} of the vectors without a fault"
    if raised.mean(axis=0).max() > _MOSTLY_RAISED:
        raise OptionError(
            f"{netlist.unit} {finding}, so the alarm could tell nothing about one. An alarm that "
            "is active high has the role alarm, and one that is active low has alarm_n. If the "
            "inputs must be valid, give a --stimulus"
        )
    if share > _MOST_FALSE_ALARMS:
        return [
            f"the design {finding}, and every error in those counts as detected; if the inputs "
            "must be valid, give a --stimulus"
        ]
    return []
