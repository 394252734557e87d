"""The types of `fault_models.py`, in the form in which the fast engine applies them.

In each cycle a fault is *armed* or not. While it is armed, its site shows a function of the site's
present value alone, as under a stuck-at fault, and otherwise the site is healthy. A fault without
memory is always armed. One with memory is armed by one value of its site in the cycle before: a
slow-to-rise fault is stuck at 0 in the cycle after a 0. Nothing arms it for the first cycle.

The arrays here are indexed by `Fault.type`.
"""

import numpy as np

from stuckat.gates.netlist.fault_models import FAULT_TYPES, FaultType

_HEALTHY = (0, 1)


def _arming_value(fault_type: FaultType) -> int:
    """Return a value of the site in one cycle that arms the fault for the next."""
    if not fault_type.has_memory:
        return 0
    before = 1 - fault_type.shows.index(_HEALTHY)
    assert fault_type.shows[before][before] == before  # so the first cycle is healthy
    return before


HAS_MEMORY = np.array([fault_type.has_memory for fault_type in FAULT_TYPES])
ARMED_BY = np.array([_arming_value(fault_type) for fault_type in FAULT_TYPES])
# (types, 2): what the site of an armed fault shows for a 0, and for a 1.
SHOWN = np.array([kind.shows[before] for kind, before in zip(FAULT_TYPES, ARMED_BY, strict=True)])
# (types, 2): 1 if an armed fault inverts a 0, and 1 if it inverts a 1.
INVERTS = SHOWN ^ _HEALTHY
