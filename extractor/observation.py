"""Check how a design's outputs are observed: its alarm window, and its valid flags.

The *alarm window* is the number of cycles by which an alarm may follow an error. A *valid flag* is
an output that says when data is read. Both decide which errors count, so `extract.py` refuses a
window that can mean nothing, and stores notes on what the flags hide. It also stores a note on
the faults that cause races, whose effect on a chip depends on its delays.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from stuckat.core.errors import OptionError, join_names
from stuckat.gates.netlist.clocking import clock_faults
from stuckat.gates.netlist.faults import Fault, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.valid import DATA_ROLES, qualified_by, valid_bits, valid_flags
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.races import racing_faults
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strike_plan import StrikePlan

MAX_ALARM_WINDOW = 250_000  # A batch keeps two bits for each fault and each cycle of the window.
_LISTED = 8  # the most ports that a note names


def check_alarm_window(netlist: Netlist, stimulus: Stimulus, window: int) -> None:
    """Refuse an alarm window that does not suit a unit or its stimulus. A window of 0 suits all."""
    if window == 0:
        return
    problem = None
    if not 0 < window <= MAX_ALARM_WINDOW:
        problem = f"give from 0 to {MAX_ALARM_WINDOW:,} cycles"
    elif not netlist.alarms:
        problem = f"{netlist.unit} has no alarm; mark one with --role PORT=alarm"
    elif not netlist.flip_flops:
        problem = f"{netlist.unit} has no clock, so its alarm cannot be late; leave the option out"
    elif window >= stimulus.vectors:
        problem = (
            f"the stimulus has only {stimulus.vectors:,} cycles, so no error could be found "
            "silent; give a shorter window or a longer stimulus"
        )
    if problem:
        raise OptionError(f"--alarm-window {window}: {problem}")


def _never_active(netlist: Netlist, stimulus: Stimulus) -> list[str]:
    """Name the bits of valid flags that the fault-free design never makes active."""
    idle = valid_bits(netlist)
    for outputs in FastEngine(netlist).simulate(stimulus.chunks()):
        idle = [flag for flag in idle if not np.any(outputs[:, flag.bit] == flag.active)]
        if not idle:
            break
    return [flag.name for flag in idle]


def valid_notes(netlist: Netlist, stimulus: Stimulus) -> list[str]:
    """Return notes that say which outputs each valid flag qualifies, and which are never read."""
    flags = valid_flags(netlist.outputs)
    if not flags:
        return []
    notes, always_read = [], [port.name for port in netlist.outputs if port.role in DATA_ROLES]
    for flag in flags:
        names = [port.name for port in qualified_by(flag, netlist.outputs)]
        notes.append(
            f"errors in {join_names(names, _LISTED)} count only while {flag.name} is active"
        )
        always_read = [name for name in always_read if name not in names]
    if always_read:
        notes.append(f"errors in {join_names(always_read, _LISTED)} count in every cycle")
    if idle := _never_active(netlist, stimulus):
        notes.append(
            f"the fault-free design never activates {join_names(idle, _LISTED)}, so that data is "
            "never read and its faults are not exposed; check the ties and the active level, or "
            "give a --stimulus"
        )
    return notes


def race_notes(
    netlist: Netlist, faults: Sequence[Fault], stimulus: Stimulus, plan: StrikePlan | None = None
) -> list[str]:
    """Return a note that counts the `racing_faults` among `faults`, if there are any.

    With a `plan`, a transient fault counts if any of its strikes races.
    """
    trials = list(itertools.compress(faults, clock_faults(netlist, faults)))
    if plan and trials:
        trials = [strike for turn in range(plan.strikes) for strike in plan.round(turn, trials)]
    racing = dict.fromkeys(
        fault_id(netlist.name, fault) for fault in racing_faults(netlist, trials, stimulus)
    )
    if not racing:
        return []
    return [
        f"{len(racing):,} of the {len(faults):,} simulated faults can move a clock edge onto a "
        "change of data, or open a loop of latches, so their effect on a chip depends on its "
        "delays; gates were given none, and flip-flops and latches equal ones: "
        + join_names(list(racing), 3)
    ]
