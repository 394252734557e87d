"""Recognising power pins by their names, which is all that a netlist says about them."""

import re

# Matches the name of anything that may be a cell's power pin.
POWER_PIN = re.compile(r"(?:LOWL)?V(?:DD|SS|CC|PWR|GND|BB|PP|[PN][BW])\w*|KAPWR|GND", re.IGNORECASE)
# These match only names that can hardly mean anything else, such as `VDDA` but not `vdd_good`.
_GROUND = re.compile(r"(?:V(?:SS|GND|NB|PW)|GND)[A-Z]?\d*", re.IGNORECASE)
_POWER = re.compile(r"V(?:DD|CC|PWR|PB|NW)[A-Z]?\d*", re.IGNORECASE)


def supply_level(name: str) -> int | None:
    """Return 1 for the name of a power supply, 0 for that of a ground, and None for any other."""
    if _POWER.fullmatch(name):
        return 1
    return 0 if _GROUND.fullmatch(name) else None
