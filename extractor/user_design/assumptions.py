"""Writing notes on what the fault simulation of a user's design assumes.

One note lists the flip-flops that are assumed to start at 0. The other says that the design raises
its *alarm*, the output by which it reports an error, even without a fault. `loading.py` collects
the notes. They are printed in the summary and stored in the database, so that anyone who reads the
figures can see what they rest on.
"""

import re
from collections.abc import Collection

import numpy as np

from stuckat.core.errors import OptionError, join_names
from stuckat.gates.netlist.clocking import unset_state
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus

# A note is written if the fault-free unit raises its alarm on more than the first share of the
# vectors. The unit is refused if a single alarm bit is raised on more than the second share.
_ALARM_SHARE_TO_NOTE = 0.01
_ALARM_SHARE_TO_REFUSE = 0.9
_LISTED = 5  # the most registers that a note names


def unreset_state(netlist: Netlist, initialised: Collection[str]) -> list[str]:
    """Return a note on the flip-flops that neither a reset nor an initial value sets, if any.

    We simulate those from 0, but real hardware starts them at unknown values.

    Args:
        netlist: The unit, with its resets marked.
        initialised: The names of the flip-flops that have an initial value.
    """
    if not netlist.flip_flops:
        return []
    resets = {
        port.nets[0]: int(port.role == "reset")
        for port in netlist.inputs
        if port.role in ("reset", "reset_n")
    }
    propagator = ConstantPropagator.of(netlist)
    forced = {**propagator.constants, **propagator.forced_nets(resets)}
    names = [netlist.names[net] for net in unset_state(netlist, forced)]
    names = [name for name in names if name not in initialised]
    if not names:
        return []
    registers = join_names(sorted({re.sub(r"(\[\d+\])+$", "", name) for name in names}), _LISTED)
    count = "1 flip-flop was" if len(names) == 1 else f"{len(names):,} flip-flops were"
    return [f"{count} assumed to start at 0, having no reset or initial value: {registers}"]


def false_alarms(netlist: Netlist, stimulus: Stimulus) -> list[str]:
    """Return a note if the healthy unit often raises its alarm, since that hides its detections.

    Args:
        netlist: The unit, with its alarm outputs marked.
        stimulus: The input vectors, of which the first chunk is simulated.

    Raises:
        OptionError: A bit of the alarm is nearly always raised. Nearly every error would then be
            undecided, and the alarm's active level is probably mistaken.
    """
    if not netlist.alarms:
        return []
    (outputs,) = FastEngine(netlist).simulate([next(stimulus.chunks())])
    bits, idle_levels = np.transpose(netlist.alarms)
    raised = outputs[:, bits] != idle_levels
    share = raised.any(axis=1).mean()
    finding = f"raises its alarm on {share:.0%} of the vectors without a fault"
    if raised.mean(axis=0).max() > _ALARM_SHARE_TO_REFUSE:
        raise OptionError(
            f"{netlist.unit} {finding}, so the alarm cannot reveal a fault. An alarm that "
            "is active high has the role alarm, and one that is active low has alarm_n. If the "
            "inputs must be valid, give a --stimulus"
        )
    if share > _ALARM_SHARE_TO_NOTE:
        return [
            f"the design {finding}, and an error in those counts as undecided, not as detected or "
            "silent; if the inputs must be valid, give a --stimulus"
        ]
    return []
